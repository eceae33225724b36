"""A script that takes tiny models through real vLLM: start, sync, update, save and reload. It prints what it measured.

Its arguments are a folder, and pairs such as `phi3:4`, of a family and a LoRA rank.
"""

import asyncio
import json
import sys
import traceback
from pathlib import Path

from abbel_cli.core.records import Tokens
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.sampler import Request
from abbel_cli.learner.hybrid_engine import check_sync, open_hybrid_engine
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.models.layers import text_decoder
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.plan import training_memory
from tests.support.models import write_model
from tests.support.vllm_process import run_python

PROMPT = list(range(5, 45))


async def measure(folder, family, rank):
    source = write_model(folder / "model", family)
    settings = TrainSettings(lr=0.01, max_prompt_tokens=128, max_reply_tokens=8, tasks_per_step=2, compile=False)
    with open_hybrid_engine(
        "vllm", training_memory(source, Machine.detect("fp32"), settings, rank), settings
    ) as hybrid:
        backend, policy = hybrid.sampler.backend, hybrid.learner.policy
        await check_sync(hybrid, ChatFormat(source.folder, source.name))

        async def update():
            reply = await hybrid.sampler.complete(Request(PROMPT, 8, adapter=hybrid.adapter))
            return hybrid.backward([TrainingSample(Tokens(PROMPT, reply.ids, reply.logprobs), 1.0)])

        hybrid.sync()
        hybrid.step(await update())
        stale = await update()
        hybrid.sync()
        synced = await update()
        policy.save(folder / "saved")
        if rank:
            backend.load_adapter("saved", folder / "saved")
            hybrid.adapter = "saved"
        else:
            backend.load_model(source)
            backend.load_model(ModelSource.find(str(folder / "saved")))
        engines = {tensor.untyped_storage().data_ptr() for tensor in backend.weights()}
        frozen = [w for w in text_decoder(policy.model).parameters() if not w.requires_grad and w.dim() == 2]
        copies = sum(w.untyped_storage().data_ptr() not in engines for w in frozen)
        gaps = {"stale": stale.logprob_gap, "synced": synced.logprob_gap, "saved": (await update()).logprob_gap}
        return gaps | {"frozen_matrices": len(frozen), "held_twice": copies}


def through_vllm(folder, *cases):
    lines = run_python("-m", "tests.support.vllm_family", folder, *cases).splitlines()
    found = [json.loads(line) for line in lines if line.startswith("{")]
    assert [one["case"] for one in found] == list(cases)
    return found


def assert_follows(found):
    """The engine lags before a sync and not after it, and with LoRA no frozen matrix of the text model is a copy."""
    assert "error" not in found, found["error"]
    assert max(found["synced"], found["saved"]) < 1e-3 < 0.03 < found["stale"], found
    assert found["case"].endswith(":0") or found["held_twice"] == 0 < found["frozen_matrices"], found


if __name__ == "__main__":
    for case in sys.argv[2:]:
        family, rank = case.split(":")
        try:
            found = asyncio.run(measure(Path(sys.argv[1], f"{family}-{rank}"), family, int(rank)))
        except Exception:
            found = {"error": traceback.format_exc()}
        print(json.dumps({"case": case, **found}), flush=True)
