"""A learner and an engine on one device, kept in step with each other."""

import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from abbel_cli.core.records import Tokens
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.agreement import Scores, engine_logprobs, probe_tokens, require_agreement
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.launch import open_sampler
from abbel_cli.engines.sampler import Backend, Sampler
from abbel_cli.engines.speculation import choose_speculation
from abbel_cli.engines.vllm import VllmBackend
from abbel_cli.learner.learner import Learner, Update, build_learner
from abbel_cli.learner.objective import Objective
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.learner.policy import Policy
from abbel_cli.models.memory_plan import MemoryPlan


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


@dataclass
class HybridEngine:
    learner: Learner
    sampler: Sampler
    _sync: WeightSync
    adapter: str | None = None
    """The one that requests must carry to sample from the learner's weights."""

    @property
    def notes(self) -> list[str]:
        """A sentence for each slower path that the learner or the engine has had to take, and on speculation."""
        return self.learner.policy.notes + self.sampler.backend.notes

    def backward(self, samples: Sequence[TrainingSample]) -> Update:
        """Computes the gradient. The engine lends its memory until `step`."""
        self.sampler.backend.sleep()
        return self.learner.backward(samples)

    def step(self, update: Update) -> None:
        self.learner.step(update)
        self.sampler.backend.wake()

    def sync(self) -> str | None:
        """Gives the engine the learner's weights. Returns the adapter that requests must now carry, if any."""
        self.adapter = self._sync.push()
        return self.adapter


@contextmanager
def open_hybrid_engine(
    engine: str, memory_plan: MemoryPlan, settings: TrainSettings, always_sleeps: bool = False
) -> Iterator[HybridEngine]:
    sleeps = engine == "vllm" and (always_sleeps or memory_plan.must_sleep())
    objective = Objective(
        settings.loss_function, settings.kl_coef, settings.entropy_coef, settings.temperature, settings.staleness > 0
    )
    with (
        TemporaryDirectory(prefix="abbel-") as scratch,
        open_sampler(
            engine, memory_plan, memory_plan.context, settings.staleness + 1, sleeps, settings.speculate
        ) as sampler,
    ):
        source, machine, backend = memory_plan.source, memory_plan.machine, sampler.backend
        if source.random_weights and memory_plan.lora_rank:  # vLLM has drawn others.
            backend.load_weights(source.load(machine.dtype, torch.device("cpu")).state_dict().items())
        served = backend.weights() if memory_plan.shares_weights and not sleeps else ()
        learner = build_learner(memory_plan, settings, objective, sleeps, served)
        sync = WeightSync(learner.policy, backend, Path(scratch), settings.staleness)
        if isinstance(backend, VllmBackend) and backend.can_draft:
            with _perturbed(learner.policy) if memory_plan.lora_rank else nullcontext():
                backend.notes.append(choose_speculation(backend, sync.push()))
        yield HybridEngine(learner, sampler, sync)


_NEGATED_ROWS = 256
_ADAPTER_SCALE = 0.1


async def check_sync(hybrid: HybridEngine, chat: ChatFormat) -> None:
    """Checks sleep and the sync, before any stored state is loaded. It leaves the learner as it was, not the engine."""
    await check_sync_on(hybrid, probe_tokens(chat, hybrid.sampler.backend.context))


async def check_sync_on(hybrid: HybridEngine, probe: Tokens) -> None:
    policy = hybrid.learner.policy
    before = await _scores(hybrid, probe)
    hybrid.sampler.backend.sleep()
    hybrid.sampler.backend.wake()
    with _perturbed(policy):
        hybrid.sync()
        after = await _scores(hybrid, probe)
    require_agreement(before, after, policy.machine.precision, "the adapter" if policy.peft else "the trained weights")


async def _scores(hybrid: HybridEngine, probe: Tokens) -> Scores:
    served = await engine_logprobs(hybrid.sampler, probe, hybrid.adapter, hybrid.learner.policy.machine.ranks)
    return Scores(served, hybrid.learner.policy.logprobs(probe))


@contextmanager
def _perturbed(policy: Policy) -> Iterator[None]:
    """Fills the adapter's B matrices, which start at zero, or negates some rows of every matrix. Both undo exactly."""
    weights = {name: _local(weight) for name, weight in policy.trainable().items() if weight.dim() > 1}
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if not policy.peft:
            weight[..., ::_NEGATED_ROWS, :].neg_()
        elif "lora_B" in name:
            weight.copy_(torch.randn(weight.shape, generator=generator) * _ADAPTER_SCALE * weight.shape[-1] ** -0.5)
    try:
        yield
    finally:
        for name, weight in weights.items():
            if not policy.peft:
                weight[..., ::_NEGATED_ROWS, :].neg_()
            elif "lora_B" in name:
                weight.zero_()


def _local(weight: Tensor) -> Tensor:
    return weight.detach().to_local() if isinstance(weight, DTensor) else weight.detach()  # type: ignore[attr-defined]
