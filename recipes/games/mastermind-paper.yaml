# Mastermind as the paper plays it, with PAPRIKA's codes and rules. Run `abbel prepare-data games` first.
env: mastermind
data: data/games
