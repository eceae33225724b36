"""Compares an evaluation's engine with the stock transformers model, on the host, before it plays."""

import torch

from abbel_cli.core.records import Tokens
from abbel_cli.engines.agreement import Scores, engine_logprobs, probe_tokens, require_agreement
from abbel_cli.engines.sampler import Sampler
from abbel_cli.models.adapters import read_adapter
from abbel_cli.models.machine import Machine
from abbel_cli.models.rope import hold_rope
from abbel_cli.runs.models import ModelUnderTest


class EngineCheck:
    """Serves one engine. Whether it takes weights in full depends on the architecture, so one swap is enough."""

    def __init__(self, sampler: Sampler, machine: Machine) -> None:
        self.sampler, self.machine = sampler, machine
        self._bases: list[Scores] = []

    async def model(self, subject: ModelUnderTest) -> None:
        """Checks the base model that has just been loaded."""
        if len(self._bases) < 2 or subject.adapter:
            self._bases.append(await self._scores(subject, adapted=False))
            require_agreement(self._bases[0], self._bases[-1], self.machine.precision, subject.base.name)

    async def adapter(self, subject: ModelUnderTest) -> None:
        """Checks an adapter that has just been loaded."""
        assert subject.adapter
        scores = await self._scores(subject, adapted=True)
        require_agreement(self._bases[-1], scores, self.machine.precision, f"the adapter {subject.adapter.name}")

    async def _scores(self, subject: ModelUnderTest, adapted: bool) -> Scores:
        ranks = self.machine.ranks
        probe = probe_tokens(subject.chat(), self.sampler.backend.context)
        name = str(subject.adapter.folder) if subject.adapter and adapted else None
        served = await engine_logprobs(self.sampler, probe, name, ranks)
        return Scores(served, ranks.on_leader(lambda: self._stock_logprobs(subject, adapted, probe)))

    @torch.no_grad()
    def _stock_logprobs(self, subject: ModelUnderTest, adapted: bool, probe: Tokens) -> list[float]:
        model = subject.base.load(self.machine.dtype, torch.device("cpu"))
        hold_rope(model, self.sampler.backend.context)
        for name, (down, up) in read_adapter(subject.adapter.folder).items() if subject.adapter and adapted else ():
            matrices = down.to(model.dtype).T, up.to(model.dtype).T
            model.get_submodule(name).register_forward_hook(
                lambda _, inputs, output, pair=matrices: output + inputs[0] @ pair[0] @ pair[1]
            )
        logits = model(input_ids=torch.tensor([probe.prompt + probe.reply[:-1]])).logits[0, len(probe.prompt) - 1 :]
        return logits.log_softmax(-1, dtype=torch.float32)[range(len(probe.reply)), probe.reply].tolist()
