# After MemAgent (arXiv 2507.02259): each chunk of a text overwrites a memory, under one undivided advantage.
# It leaves out the paper's long-document data, its prompts and its asymmetric clip.
env: whereabouts
question: first
mode: abbel
advantage: mean
