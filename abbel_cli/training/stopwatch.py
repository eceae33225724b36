"""The time that a step spends in each phase."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from abbel_cli.models.machine import Machine


class Stopwatch:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.seconds = machine, defaultdict[str, float](float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = perf_counter()
        yield
        self.machine.synchronize()
        self.seconds[f"{phase}_s"] += perf_counter() - began

    def result(self) -> dict[str, float]:
        return {**self.seconds, "step_s": sum(self.seconds.values())}
