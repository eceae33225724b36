"""ColBench: question a simulated user, then submit one Python function for hidden tests."""
