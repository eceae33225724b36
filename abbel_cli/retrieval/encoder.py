"""Texts to unit vectors, as e5 was trained: a prefix, 256 tokens, and the mean of the last layer."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError, first_line

MAX_TOKENS = 256


class Encoder:
    def __init__(self, name: str, precision: str = "auto") -> None:
        source, machine = ModelSource.find(name), Machine.detect(precision)
        source.config  # noqa: B018
        source.weight_files()
        dtype = torch.float16 if machine.has_gpu and precision == "auto" else machine.dtype
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
            self.model = AutoModel.from_pretrained(
                source.folder, dtype=dtype, device_map=machine.device, use_safetensors=True, trust_remote_code=False
            ).eval()
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load the encoder {name} ({first_line(error)}); use an e5 model.") from None
        self.name, self.dimension = name, int(self.model.config.hidden_size)
        # A pass has a fixed cost, here in tokens. On a CPU it is so small that padding soon costs more.
        self._batch_tokens, self._pass_cost = (512 * MAX_TOKENS, 8192) if machine.has_gpu else (768, 80)

    @torch.inference_mode()
    def encode(self, texts: Sequence[str], kind: Literal["query", "passage"]) -> np.ndarray:
        ids = self.tokenizer([f"{kind}: {text}" for text in texts], truncation=True, max_length=MAX_TOKENS).input_ids
        vectors = np.empty((len(ids), self.dimension), np.float32)
        for batch in self._batches([len(tokens) for tokens in ids]):
            padded = np.full((len(batch), len(ids[batch[0]])), -1)
            for line, place in zip(padded, batch):
                line[: len(ids[place])] = ids[place]
            tokens = torch.from_numpy(padded).to(self.model.device)
            mask = tokens >= 0
            hidden = self.model(input_ids=tokens.clamp(min=0), attention_mask=mask.long()).last_hidden_state
            summed = hidden.float().masked_fill(~mask[..., None], 0).sum(1)
            vectors[batch] = torch.nn.functional.normalize(summed, dim=-1).cpu().numpy()
        return vectors

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yields batches of like length, longest first. A batch is cut where that saves more than a pass costs."""
        order = np.argsort(lengths, kind="stable")[::-1]
        while len(order):
            sizes = np.array([lengths[place] for place in order[: self._batch_tokens // lengths[order[0]]]])
            saved = (sizes[0] - sizes) * np.arange(len(sizes), 0, -1)
            cut = saved.argmax() if saved.max() > self._pass_cost else len(sizes)
            yield order[:cut].tolist()
            order = order[cut:]
