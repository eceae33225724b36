# As the paper plays it: until the simulator says that the goal is reached. Run `abbel prepare-data games` first.
env: murder_mystery
stop_on: marker
