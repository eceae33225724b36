"""The start-up trial of speculation. vLLM drafts on a GPU only, so the embedded engine stands in, with faults."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from abbel_cli.engines import speculation
from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.engines.vllm import VllmBackend
from abbel_cli.util.errors import AbbelError
from tests.support.models import cpu, write_model


class Drafting(EmbeddedBackend):
    """Its passes take made-up times. With drafts, it may be slow, sample too greedily, or misreport."""

    limit = clock = 0
    slow_from, temperature, shift = 1000, 1.0, 0.0

    def draft_up_to(self, calls):
        self.limit = calls

    def add(self, key, request):
        self.drafts = self.limit and not request.scored
        super().add(key, replace(request, temperature=self.temperature) if self.drafts else request)

    def step(self):
        self.clock += 2 if self.drafts and len(self._sequences) >= self.slow_from else 1
        requests = {key: sequence.request for key, sequence in self._sequences.items()}
        finished = super().step()
        for key, result in finished.items() if self.drafts else ():
            if self.temperature != 1:  # As a sampler that accepts too many drafts, it reports true log-probabilities.
                ids = self.model.model.embed_tokens.weight.new_tensor([requests[key].prompt + result.ids]).long()
                rows = self.stock(ids).logits[0, -len(result.ids) - 1 : -1].log_softmax(-1)
                result.logprobs = rows[range(len(rows)), result.ids].tolist()
            result.logprobs = [value + self.shift for value in result.logprobs]
        return finished


@pytest.mark.parametrize(
    ("faults", "limit", "said"),
    [
        ({}, 32, "on while at most 32 calls are in flight."),
        ({"slow_from": 32}, 8, "at most 8 calls are in flight (a pass of 32 calls takes 2.0 times as long"),
        ({"slow_from": 1}, 0, "off (a pass of 8 calls"),
        ({"shift": 0.05}, 0, "off (its log-probabilities are off by 0.05)"),
        ({"temperature": 0.7}, 0, "off (it samples from another distribution)"),
    ],
)
def test_speculation_is_on_only_where_it_is_exact_and_faster(tmp_path, monkeypatch, faults, limit, said):
    backend = Drafting(source := write_model(tmp_path, initializer_range=0.3), cpu())
    vars(backend).update(faults, stock=source.load(backend.machine.dtype, backend.machine.device).requires_grad_(False))
    monkeypatch.setattr(speculation, "perf_counter", lambda: backend.clock)
    monkeypatch.setattr(speculation, "BATCH_SIZES", (8, 32))
    assert said in speculation.choose_speculation(backend, None)
    assert backend.limit == limit


def test_a_vllm_that_refuses_speculation_starts_without_it(monkeypatch):
    def start(speculative_config, model):
        if speculative_config:
            raise ValueError("no Triton")
        return model

    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=start))
    backend = object.__new__(VllmBackend)
    backend.notes = []
    backend._start({"model": "it", "speculative_config": {"method": "suffix"}})
    assert (backend._llm, backend.can_draft) == ("it", False) and "no Triton" in backend.notes[0]


def test_a_trial_that_fails_names_the_flag():
    with pytest.raises(AbbelError, match="--no-speculate"):
        speculation.choose_speculation(SimpleNamespace(draft_up_to=lambda calls: 1 / 0), None)
