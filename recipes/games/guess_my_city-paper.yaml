# As the paper plays it: until the simulator says that the goal is reached. Run `abbel prepare-data games` first.
env: guess_my_city
stop_on: marker
