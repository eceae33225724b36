# As the paper plays it: until the simulator says that the goal is reached. Run `abbel prepare-data games` first.
env: customer_service
stop_on: marker
