"""An advantage: `abbel train demo --advantage leave_one_out.py:leave_one_out`."""

from abbel_cli import Episode


def leave_one_out(group: list[Episode]) -> list[float]:
    """Returns each reward less the mean of the group's others, as in RLOO."""
    rewards = [episode.reward or 0.0 for episode in group]
    others = len(rewards) - 1
    return [reward - (sum(rewards) - reward) / others if others else 0.0 for reward in rewards]
