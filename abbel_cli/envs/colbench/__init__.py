"""ColBench: question a simulated user, then submit one Python function for hidden tests."""

from abbel_cli.envs.colbench.environment import ColBench

__all__ = ["ColBench"]
