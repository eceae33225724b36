"""The KV cache: fixed-size pages, attention over them for a batch of new tokens, and the prefix cache."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abbel_cli.engines.embedded.linear import Adapter
from abbel_cli.engines.embedded.sequence import Sequence
from abbel_cli.models.attention import as_bias, masked_attention, suits_matmul
from abbel_cli.util.sequences import common_prefix

PAGE = 64
# The number of pages is rounded up to this, since each new shape makes the CPU's kernels compile again.
_PAGE_GRAIN = 8


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """Each page has one owner. Those in use are kept together at the start, since decoding reads them as one block."""

    def __init__(self, model: PreTrainedModel) -> None:
        config, width = model.config, model.model.layers[0].self_attn.head_dim
        shape = (config.num_hidden_layers, 2, 0, config.num_key_value_heads, PAGE, width)
        self.store = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self._owners: list[Sequence] = []

    def cover(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) < pages_for(tokens):
            if (used := len(self._owners)) == self.store.shape[2]:
                more = max(used // (2 * _PAGE_GRAIN), 4) * _PAGE_GRAIN
                self.store = nn.functional.pad(self.store, (0, 0, 0, 0, 0, 0, 0, more))
            sequence.pages.append(used)
            self._owners.append(sequence)

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's pages, and moves the last page into each."""
        for page in sorted(sequence.pages, reverse=True):
            moved, last = self._owners.pop(), len(self._owners)
            if page != last:
                self.store[:, :, page] = self.store[:, :, last]
                self._owners[page] = moved
                moved.pages[moved.pages.index(last)] = page
        sequence.pages = []

    def copy_out(self, sequence: Sequence) -> list[Tensor]:
        """Returns copies of a sequence's pages. Full pages never change, so an existing copy is shared."""
        pages = sequence.copies + [self.store[:, :, page].clone() for page in sequence.pages[len(sequence.copies) :]]
        sequence.copies = pages[: sequence.computed // PAGE]
        return pages

    def copy_in(self, sequence: Sequence, pages: list[Tensor], tokens: int) -> None:
        self.cover(sequence, tokens)
        for page, content in zip(sequence.pages, pages):
            self.store[:, :, page] = content
        sequence.computed, sequence.copies = tokens, pages[: tokens // PAGE]


class PagedLayout:
    """One pass. The batch's single tokens (decoding) come first, then its longer runs (prompts)."""

    def __init__(self, pool: PagePool, batch: list[tuple[Sequence, int]]) -> None:
        self.store = pool.store
        spots = [(s.pages[p // PAGE], p % PAGE) for s, count in batch for p in range(s.computed, s.computed + count)]
        self.page_N, self.offset_N = torch.tensor(spots, device=self.store.device).unbind(1)
        self.singles = sum(count == 1 for _, count in batch)
        self.decoding = _InPlace(batch[: self.singles], self.store) if self.singles else None
        self.prompts = [_Gathered(run, self.store) for run in _similar_runs(batch[self.singles :])]

    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        keys, values = self.store[layer.layer_idx]  # type: ignore[index]
        keys[self.page_N, :, self.offset_N] = key_KND.transpose(0, 1)
        values[self.page_N, :, self.offset_N] = value_KND.transpose(0, 1)
        parts = [*([self.decoding] if self.decoding else []), *self.prompts]
        queries = query_HND.transpose(0, 1).split([part.size for part in parts])
        outputs = [part.attend(layer, query, keys, values, scale) for part, query in zip(parts, queries)]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _similar_runs(batch: list[tuple[Sequence, int]]) -> list[list[tuple[Sequence, int]]]:
    """Groups neighbours that can be padded to one shape without more than doubling their work."""
    runs: list[list[tuple[Sequence, int]]] = []
    for item in batch:
        joined = [*runs[-1], item] if runs else []
        padded = (
            len(joined) * max((n for _, n in joined), default=0) * max((len(s.pages) for s, _ in joined), default=0)
        )
        if joined and padded <= 2 * sum(n * len(s.pages) for s, n in joined):
            runs[-1] = joined
        else:
            runs.append([item])
    return runs


class _Gathered:
    """Copies each sequence's pages into a padded row."""

    def __init__(self, batch: list[tuple[Sequence, int]], store: Tensor) -> None:
        device, most = store.device, max(len(s.pages) for s, _ in batch)
        self.table_SP = torch.tensor([s.pages + [0] * (most - len(s.pages)) for s, _ in batch], device=device)
        counts_S, computed_S = torch.tensor([(n, s.computed) for s, n in batch], device=device).unbind(1)
        self.size = sum(n for _, n in batch)
        steps_Q = torch.arange(max(n for _, n in batch), device=device)
        within_SQ = torch.minimum(steps_Q, counts_S[:, None] - 1)
        self.query_SQ = within_SQ + (counts_S.cumsum(0) - counts_S)[:, None]
        self.real = (steps_Q < counts_S[:, None]).nonzero(as_tuple=True)
        visible = torch.arange(most * PAGE, device=device) <= (computed_S[:, None] + within_SQ)[..., None]
        self.bias_SQL = as_bias(visible, store.dtype)

    def attend(self, layer: nn.Module, query_NHD: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        table = self.table_SP
        key, value = (
            cache.index_select(0, table.flatten()).unflatten(0, table.shape).transpose(1, 2).flatten(2, 3)
            for cache in (keys, values)
        )
        output = masked_attention(layer, query_NHD[self.query_SQ].transpose(1, 2), key, value, self.bias_SQL, scale)
        return output.transpose(1, 2)[self.real]


class _InPlace(_Gathered):
    """Decoding is bound by memory traffic, so each page meets its owner's query where it lies; only scores move."""

    def __init__(self, batch: list[tuple[Sequence, int]], store: Tensor) -> None:
        super().__init__(batch, store)
        most = self.table_SP.shape[1]
        self.top = -(-(max(max(s.pages) for s, _ in batch) + 1) // _PAGE_GRAIN) * _PAGE_GRAIN
        owner, place, owned = [0] * self.top, [0] * self.top, torch.zeros(len(batch), self.top, dtype=store.dtype)
        for row, (sequence, _) in enumerate(batch):
            owned[row, sequence.pages] = 1
            for column, page in enumerate(sequence.pages):
                owner[page], place[page] = row, row * most + column
        self.owner_P, self.place_P = torch.tensor([owner, place], device=store.device)
        self.owned_SP = owned.to(store.device)

    def attend(self, layer: nn.Module, query_NHD: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        if not suits_matmul(layer, query_NHD):
            return super().attend(layer, query_NHD, keys, values, scale)
        (rows, most), (_, heads, width), key_heads = self.table_SP.shape, query_NHD.shape, keys.shape[1]
        query_PKGD = (query_NHD * scale).index_select(0, self.owner_P).view(self.top, key_heads, -1, width)
        by_page = (query_PKGD @ keys[: self.top].mT).view(self.top, heads, PAGE)
        scores = by_page.index_select(0, self.table_SP.flatten()).view(rows, most, heads, PAGE).transpose(1, 2)
        weights = (scores.reshape(rows, heads, -1) + self.bias_SQL).softmax(-1)
        weights = weights.view(rows, heads, most, PAGE).transpose(1, 2).reshape(rows * most, key_heads, -1, PAGE)
        partial = weights.index_select(0, self.place_P) @ values[: self.top]
        return (self.owned_SP @ partial.view(self.top, -1)).view(query_NHD.shape)


class PrefixStore:
    """Holds at most `capacity` distinct pages, and forgets the least recently used sequence first."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._users = capacity, Counter[int]()
        self._sorted: dict[Adapter | None, list[tuple[int, ...]]] = {}
        self._pages: OrderedDict[tuple[Adapter | None, tuple[int, ...]], list[Tensor]] = OrderedDict()

    def longest(self, adapter: Adapter | None, tokens: list[int]) -> tuple[int, list[Tensor]]:
        """Returns the length and pages of the longest cached prefix. In sorted order, that is a neighbour's."""
        known, wanted = self._sorted.get(adapter, []), tuple(tokens)
        place = bisect_left(known, wanted)
        shared, best = max(
            ((common_prefix(k, wanted), k) for k in known[max(place - 1, 0) : place + 1]), default=(0, ())
        )
        if not shared:
            return 0, []
        self._pages.move_to_end((adapter, best))
        return shared, self._pages[adapter, best]

    def add(self, adapter: Adapter | None, tokens: list[int], pages: list[Tensor]) -> None:
        known, new = self._sorted.setdefault(adapter, []), tuple(tokens)
        place = bisect_left(known, new)
        if place < len(known) and known[place][: len(new)] == new:
            return
        if place and new[: len(known[place - 1])] == known[place - 1]:
            self._forget(adapter, known[place - 1])
        insort(known, new)
        self._pages[adapter, new] = pages
        self._users.update(map(id, pages))
        while len(self._users) > self.capacity:
            self._forget(*next(iter(self._pages)))

    def clear(self) -> None:
        self._users.clear()
        self._sorted.clear()
        self._pages.clear()

    def _forget(self, adapter: Adapter | None, tokens: tuple[int, ...]) -> None:
        known = self._sorted[adapter]
        del known[bisect_left(known, tokens)]
        for page in map(id, self._pages.pop((adapter, tokens))):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
