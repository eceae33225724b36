"""Handing the learner's weights to the engine, once per step."""

import shutil
from collections import deque
from itertools import count
from pathlib import Path

from abbel_cli.engines.sampler import Backend
from abbel_cli.training.policy import Policy


class WeightSync:
    """All weights go across in memory. With LoRA only the adapter does, and the base is never touched."""

    def __init__(self, policy: Policy, backend: Backend, scratch: Path, staleness: int = 0) -> None:
        self.policy, self.backend, self.scratch, self.staleness = policy, backend, scratch, staleness
        self._versions = count()
        self._served: deque[str] = deque()

    def push(self) -> str | None:
        """Returns the name of the adapter that requests must now carry, if there is one."""
        if not self.policy.peft:
            self.backend.load_weights(self.policy.weights())
            return None
        # Calls in flight finish on the adapter that they began with.
        while len(self._served) > self.staleness:
            self.backend.drop_adapter(old := self._served.popleft())
            shutil.rmtree(self.scratch / old)
        name = f"policy-{next(self._versions)}"
        self.policy.save(self.scratch / name)
        self.backend.load_adapter(name, self.scratch / name)
        self._served.append(name)
        return name
