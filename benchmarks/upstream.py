"""Upstream's schedule for one training step, on stock transformers and peft.

It keeps what costs upstream time, and adds no delay:

1. Turns run in lock-step, and an episode that has ended keeps generating on a dummy prompt.
2. Before every turn the engine gets the weights and loses its cache; on a GPU it sleeps between turns.
3. The update makes three passes (old log-probabilities, reference, training), two unpadded sequences at a time,
   with gradient checkpointing and logits for every token, and repeats rows to fill a multiple of 16.

Sampling uses the same engine as abbel's step, and the optimizer is fused, as abbel's is.
"""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from abbel_cli import TokenBatch
from abbel_cli.bench.workload import INSTRUCTION_TOKENS, PlannedCall, PlannedEpisode, replay_call
from abbel_cli.engines.sampler import Sampler
from abbel_cli.learner.objective import kl_estimate
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.models.machine import Stopwatch
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.training.losses import clipped
from abbel_cli.util.concurrency import gather

MICRO_BATCH = 2
BATCH_MULTIPLE = 16


class Upstream:
    def __init__(self, memory_plan: MemoryPlan, sampler: Sampler, scratch: Path) -> None:
        self.machine, self.sampler, self.scratch, self.lora = (
            memory_plan.machine,
            sampler,
            scratch,
            memory_plan.lora_rank,
        )
        source, device, dtype = memory_plan.source, self.machine.device, self.machine.dtype
        # As in upstream's FSDP mixed precision: bf16 weights and activations, stepped through fp32 copies.
        self.model = source.load(dtype, device).train()
        self.model.activation_checkpointing_enable({"use_reentrant": False})
        self.reference = self.model if self.lora else source.load(dtype, device).requires_grad_(False)
        if self.lora:
            config = LoraConfig(r=self.lora, lora_alpha=self.lora, target_modules="all-linear", task_type="CAUSAL_LM")
            self.model = get_peft_model(self.model, config, autocast_adapter_dtype=False)
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.masters = [weight.detach().to(torch.float32, copy=True) for weight in self.weights]
        self.optimizer = torch.optim.AdamW(self.masters, lr=1e-6, weight_decay=0.01, fused=True)
        self.adapter: str | None = None
        self._versions = count()

    async def step(self, work: Sequence[PlannedEpisode], rows_trained: int | None = None) -> dict[str, float]:
        """A warm-up needs only a few of the longest rows trained, since no pass holds more than two."""
        watch, rows, rng = Stopwatch(self.machine), [], random.Random(0)
        for turn in range(max(len(episode.calls) for episode in work)):
            live = [episode for episode in work if turn < len(episode.calls)]
            calls = [episode.calls[turn] for episode in live]
            # A dummy's prompt is all cached, and its reply is as long as a real one, so it never lengthens the turn.
            dummies = [
                PlannedCall(calls[0].prompt[:INSTRUCTION_TOKENS], rng.choice(calls).reply_tokens)
                for _ in work[len(live) :]
            ]
            with watch.timing("sync"):
                self.sampler.backend.wake()
                self._sync()
            with watch.timing("rollout"):
                replies = await gather(
                    replay_call(self.sampler, call, n, self.adapter) for n, call in enumerate(calls + dummies)
                )
            with watch.timing("sync"):
                self.sampler.backend.sleep()
            rows += [TrainingSample(tokens, episode.advantage) for tokens, episode in zip(replies, live)]
        with watch.timing("update"):
            rows += rng.choices(rows, k=-len(rows) % BATCH_MULTIPLE)
            self.update(sorted(rows, key=lambda row: -len(row.inputs))[:rows_trained] if rows_trained else rows)
        return watch.result()

    def _sync(self) -> None:
        backend = self.sampler.backend
        if not self.lora:
            return backend.load_weights((name, weight.detach()) for name, weight in self.model.named_parameters())
        if self.adapter:
            backend.drop_adapter(self.adapter)
        self.adapter = f"upstream-{next(self._versions)}"
        self.model.save_pretrained(self.scratch / "adapter", save_embedding_layers=False)
        backend.load_adapter(self.adapter, self.scratch / "adapter")
        backend.clear_cache()

    def update(self, rows: Sequence[TrainingSample]) -> None:
        batches = [rows[start : start + MICRO_BATCH] for start in range(0, len(rows), MICRO_BATCH)]
        with torch.no_grad():
            old = [self._pass(self.model, batch, entropy=True)[0] for batch in batches]
            with self.model.disable_adapter() if self.lora else nullcontext():
                reference = [self._pass(self.reference, batch, entropy=False)[0] for batch in batches]
        for batch, old_logprob, reference_logprob in zip(batches, old, reference):
            logprob, entropy = self._pass(self.model, batch, entropy=True)
            advantage = torch.tensor([row.advantage for row in batch for _ in row.tokens.reply], device=logprob.device)
            losses = clipped(TokenBatch(logprob, old_logprob, advantage, torch.zeros_like(advantage).long()))
            losses = losses + 0.01 * kl_estimate(logprob, reference_logprob)
            ((losses - 0.001 * entropy).mean() / len(batches)).backward()
        with torch.no_grad():
            for master, weight in zip(self.masters, self.weights):
                master.grad, weight.grad = weight.grad.float(), None
            nn.utils.clip_grad_norm_(self.masters, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            for master, weight in zip(self.masters, self.weights):
                weight.copy_(master)

    def _pass(self, model: nn.Module, batch: Sequence[TrainingSample], entropy: bool) -> tuple[Tensor, Tensor]:
        """Each reply token's log-probability and entropy, cut from those of every token.

        Upstream joins the two sequences under FlashAttention, which keeps them apart at no cost. Stock attention
        would pay for a full mask, so here each goes through alone on a CPU, where a longer row is no faster.
        """
        joined = [batch] if self.machine.has_gpu else [[row] for row in batch]
        logprobs, entropies = [], []
        for rows in joined:
            sequences = [row.tokens.prompt + row.tokens.reply for row in rows]
            ids = torch.tensor([token for sequence in sequences for token in sequence], device=self.machine.device)
            positions = torch.cat([torch.arange(len(sequence), device=ids.device) for sequence in sequences])
            flags = [
                len(row.tokens.prompt) - 1 <= n < len(s) - 1 for row, s in zip(rows, sequences) for n in range(len(s))
            ]
            replies = torch.tensor(flags, device=ids.device)
            everything = (
                model(input_ids=ids[None], position_ids=positions[None], use_cache=False)
                .logits[0]
                .log_softmax(-1, dtype=torch.float32)
            )
            logprobs.append(everything.gather(1, ids.roll(-1)[:, None])[:, 0][replies])
            entropies.append(-(everything.exp() * everything).sum(-1)[replies] if entropy else logprobs[-1])
        return torch.cat(logprobs), torch.cat(entropies)
