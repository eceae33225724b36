# Wordle as the paper plays it: PAPRIKA's words, and feedback that does not count repeated letters.
# Run `abbel prepare-data games` first.
env: wordle
data: data/games
letter_rule: membership
