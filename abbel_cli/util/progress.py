"""How long jobs tell a display what they are doing. The library never prints."""

from collections.abc import Mapping


class Progress:
    """Receives a job's news. This base class ignores it all."""

    def note(self, text: str) -> None:
        """Receives something that the user should read: a default that was chosen, or a failure that was survived."""

    def transcript(self, text: str) -> None:
        """Receives a few lines of a recent episode, which are a note unless a display sets them apart."""
        self.note(text)

    def begin(self, phase: str, total: int | None = None, done: int = 0) -> None:
        """Starts a new phase, of `total` units if that is known."""

    def advance(self, **figures: float) -> None:
        """Counts one unit of the phase as done."""

    def update(self, **figures: float) -> None:
        """Receives figures that changed, though no unit is done."""

    def step(self, metrics: Mapping[str, float]) -> None:
        """Receives a training step's metrics line."""
