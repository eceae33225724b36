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
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.plan import training_memory
from tests.support.models import write_model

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
        frozen = [w for name, w in policy.model.named_parameters() if not w.requires_grad and w.dim() > 1]
        copies = sum(w.untyped_storage().data_ptr() not in engines for w in frozen)
        gaps = {"stale": stale.logprob_gap, "synced": synced.logprob_gap, "saved": (await update()).logprob_gap}
        return gaps | {"frozen_matrices": len(frozen), "held_twice": copies}


if __name__ == "__main__":
    for case in sys.argv[2:]:
        family, rank = case.split(":")
        try:
            found = asyncio.run(measure(Path(sys.argv[1], f"{family}-{rank}"), family, int(rank)))
        except Exception:
            found = {"error": traceback.format_exc()}
        print(json.dumps({"case": case, **found}), flush=True)
