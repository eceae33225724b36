"""An engine that does not serve the learner's weights stops the job before it trains or scores."""

import asyncio
from pathlib import Path

import pytest

from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.engines.sampler import Sampler
from abbel_cli.evaluation.engine_check import EngineCheck
from abbel_cli.runs.models import find_model
from abbel_cli.util.errors import UserError
from tests.support.models import cpu, write_adapter


def pass_over(monkeypatch, part):
    """Makes the engine ignore the weights and adapters of the layers whose names hold `part`."""
    load_weights, load_adapter = EmbeddedBackend.load_weights, EmbeddedBackend.load_adapter

    def some_of_an_adapter(self, name, folder):
        load_adapter(self, name, folder)
        adapter = self._adapters[name]
        adapter.matrices = {layer: pair for layer, pair in adapter.matrices.items() if part not in layer}

    monkeypatch.setattr(EmbeddedBackend, "load_adapter", some_of_an_adapter)
    monkeypatch.setattr(
        EmbeddedBackend, "load_weights", lambda self, all: load_weights(self, (w for w in all if part not in w[0]))
    )


@pytest.mark.parametrize("part", ["model", "q_proj"])
@pytest.mark.parametrize("rank", [0, 4])
def test_training_stops_at_start_up(abbel, toy_recipe, monkeypatch, rank, part):
    pass_over(monkeypatch, part)
    assert abbel("train", toy_recipe, "--lora-rank", rank, "--out", "run").refused("does not serve")
    assert not Path("run/episodes").exists()


@pytest.mark.parametrize("ignored", ["nothing", "q_proj"])
def test_an_evaluation_checks_each_kind_of_adapter(tiny, tmp_path, monkeypatch, ignored):
    write_adapter(tmp_path, tiny().folder)
    pass_over(monkeypatch, ignored)
    subject, backend = find_model(str(tmp_path)), EmbeddedBackend(tiny(), cpu())
    backend.load_adapter(str(tmp_path), tmp_path)

    async def refusal():
        await (check := EngineCheck(Sampler(backend), cpu())).model(subject)
        try:
            await check.adapter(subject)
        except UserError as error:
            return str(error)
        return ""

    assert ("does not serve" in asyncio.run(refusal())) == (ignored != "nothing")
