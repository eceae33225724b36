"""The KV cache: fixed-size pages, attention over them for a batch of new tokens, and the prefix cache."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abbel_cli.engines.embedded.linear import Adapter
from abbel_cli.engines.embedded.sequence import Page, Sequence
from abbel_cli.models.attention import Attention, as_bias, masked_attention, suits_matmul
from abbel_cli.models.probe import AttentionShape
from abbel_cli.models.recurrent import advance
from abbel_cli.util.sequences import common_prefix

PAGE = 64
# The number of pages is rounded up to this, since each new shape makes the CPU's kernels compile again.
_PAGE_GRAIN = 8


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class PagePool:
    """Each page has one owner. Those in use are kept together at the start, since decoding reads them as one block."""

    def __init__(self, model: PreTrainedModel, shapes: dict[str, AttentionShape]) -> None:
        # Keys and values of one shape lie in one tensor, so that moving a page takes one copy.
        sizes = Counter[tuple[int, int]]()
        self._places: dict[nn.Module, list[tuple[tuple[int, int], int]]] = {}
        for name, shape in shapes.items():
            for kind in ((shape.key_heads, shape.key_width), (shape.key_heads, shape.value_width)):
                self._places.setdefault(model.get_submodule(name), []).append((kind, sizes[kind]))
                sizes[kind] += 1
        like = {"dtype": model.dtype, "device": model.device}
        self._stores = {kind: torch.zeros(size, 0, kind[0], PAGE, kind[1], **like) for kind, size in sizes.items()}
        self.dtype, self.device, self._capacity = model.dtype, model.device, 0
        self.layers: dict[nn.Module, list[Tensor]] = {}
        """Each attention layer's keys and values, as [pages, K, PAGE, D]."""
        self._owners: list[Sequence] = []

    def cover(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.pages) < pages_for(tokens):
            if (used := len(self._owners)) == self._capacity:
                self._grow(max(used // (2 * _PAGE_GRAIN), 4) * _PAGE_GRAIN)
            sequence.pages.append(used)
            self._owners.append(sequence)

    def _grow(self, pages: int) -> None:
        self._capacity += pages
        self._stores = {kind: nn.functional.pad(x, (0, 0, 0, 0, 0, 0, 0, pages)) for kind, x in self._stores.items()}
        # As views of one tensor, the compiler would copy the whole store to write to them.
        self.layers = {
            layer: [self._stores[kind][place].data for kind, place in places] for layer, places in self._places.items()
        }

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's pages, and moves the last page into each."""
        for page in sorted(sequence.pages, reverse=True):
            moved, last = self._owners.pop(), len(self._owners)
            if page != last:
                for store in self._stores.values():
                    store[:, page] = store[:, last]
                self._owners[page] = moved
                moved.pages[moved.pages.index(last)] = page
        sequence.pages = []

    def copy_out(self, sequence: Sequence) -> list[Page]:
        """Returns copies of a sequence's pages. Full pages never change, so an existing copy is shared."""
        new = sequence.pages[len(sequence.copies) :]
        pages = sequence.copies + [[store[:, page].clone() for store in self._stores.values()] for page in new]
        sequence.copies = pages[: sequence.computed // PAGE]
        return pages

    def copy_in(self, sequence: Sequence, pages: list[Page], tokens: int) -> None:
        self.cover(sequence, tokens)
        for page, contents in zip(sequence.pages, pages):
            for store, content in zip(self._stores.values(), contents):
                store[:, page] = content
        sequence.computed, sequence.copies = tokens, pages[: tokens // PAGE]


class PagedLayout:
    """One pass. The batch's single tokens (decoding) come first, then its longer runs (prompts)."""

    def __init__(self, pool: PagePool, batch: list[tuple[Sequence, int]]) -> None:
        self.pool, self.batch = pool, batch
        spots = [(s.pages[p // PAGE], p % PAGE) for s, count in batch for p in range(s.computed, s.computed + count)]
        self.page_N, self.offset_N = torch.tensor(spots, device=pool.device).unbind(1)
        self.singles = sum(count == 1 for _, count in batch)
        self.parts: list[_Gathered] = [_InPlace(batch[: self.singles], pool)] if self.singles else []
        self.parts += [_Gathered(run, pool) for run in _similar_runs(batch[self.singles :])]

    def attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        keys, values = self.pool.layers[layer.module]
        keys[self.page_N, :, self.offset_N] = key_KND.transpose(0, 1)
        values[self.page_N, :, self.offset_N] = value_KND.transpose(0, 1)
        queries = query_HND.transpose(0, 1).split([part.size for part in self.parts])
        outputs = [part.attend(layer, query, keys, values) for part, query in zip(self.parts, queries)]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def recur(self, mixer: nn.Module, hidden_NC: Tensor) -> Tensor:
        """Moves each sequence's state on. Neighbours with as many tokens go through the layer as one batch."""
        outputs, start = [], 0
        for (count, _), items in groupby(self.batch, lambda item: (item[1], item[0].computed > 0)):
            group = [sequence for sequence, _ in items]
            states = [sequence.states.get(mixer, {}) for sequence in group]
            joined = {name: torch.cat([state[name] for state in states]) for name in states[0]}
            output, after = advance(mixer, hidden_NC[start:][: count * len(group)].unflatten(0, (-1, count)), joined)
            for row, sequence in enumerate(group):
                sequence.states[mixer] = {name: part[row : row + 1] for name, part in after.items()}
            outputs.append(output.flatten(0, 1))
            start += count * len(group)
        return torch.cat(outputs)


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

    def __init__(self, batch: list[tuple[Sequence, int]], pool: PagePool) -> None:
        device, most = pool.device, max(len(s.pages) for s, _ in batch)
        self.table_SP = torch.tensor([s.pages + [0] * (most - len(s.pages)) for s, _ in batch], device=device)
        counts_S, computed_S = torch.tensor([(n, s.computed) for s, n in batch], device=device).unbind(1)
        self.size = sum(n for _, n in batch)
        steps_Q = torch.arange(max(n for _, n in batch), device=device)
        within_SQ = torch.minimum(steps_Q, counts_S[:, None] - 1)
        self.query_SQ = within_SQ + (counts_S.cumsum(0) - counts_S)[:, None]
        self.real = (steps_Q < counts_S[:, None]).nonzero(as_tuple=True)
        self.back_SQL = (computed_S[:, None] + within_SQ)[..., None] - torch.arange(most * PAGE, device=device)
        self._biases: dict[int | None, Tensor] = {None: as_bias(self.back_SQL >= 0, pool.dtype)}

    def bias(self, window: int | None) -> Tensor:
        if window and window not in self._biases:
            self._biases[window] = self._biases[None].masked_fill(self.back_SQL >= window, -torch.inf)
        return self._biases[window or None]

    def attend(self, layer: Attention, query_NHD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        table = self.table_SP
        key, value = (
            cache.index_select(0, table.flatten()).unflatten(0, table.shape).transpose(1, 2).flatten(2, 3)
            for cache in (keys, values)
        )
        output = masked_attention(layer, query_NHD[self.query_SQ].transpose(1, 2), key, value, self.bias(layer.window))
        return output.transpose(1, 2)[self.real]


class _InPlace(_Gathered):
    """Decoding is bound by memory traffic, so each page meets its owner's query where it lies; only scores move."""

    def __init__(self, batch: list[tuple[Sequence, int]], pool: PagePool) -> None:
        super().__init__(batch, pool)
        most = self.table_SP.shape[1]
        self.top = -(-(max(max(s.pages) for s, _ in batch) + 1) // _PAGE_GRAIN) * _PAGE_GRAIN
        owner, place, owned = [0] * self.top, [0] * self.top, torch.zeros(len(batch), self.top, dtype=pool.dtype)
        for row, (sequence, _) in enumerate(batch):
            owned[row, sequence.pages] = 1
            for column, page in enumerate(sequence.pages):
                owner[page], place[page] = row, row * most + column
        self.owner_P, self.place_P = torch.tensor([owner, place], device=pool.device)
        self.owned_SP = owned.to(pool.device)

    def attend(self, layer: Attention, query_NHD: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not suits_matmul(layer, query_NHD):
            return super().attend(layer, query_NHD, keys, values)
        (rows, most), (_, heads, width), key_heads = self.table_SP.shape, query_NHD.shape, keys.shape[1]
        query_PKGD = (query_NHD * layer.scale).index_select(0, self.owner_P).view(self.top, key_heads, -1, width)
        by_page = (query_PKGD @ keys[: self.top].mT).view(self.top, heads, PAGE)
        scores = by_page.index_select(0, self.table_SP.flatten()).view(rows, most, heads, PAGE).transpose(1, 2)
        weights = layer.softmax(layer.capped(scores.reshape(rows, heads, -1)) + self.bias(layer.window))
        weights = weights.reshape(rows, heads, most, PAGE).transpose(1, 2).reshape(rows * most, key_heads, -1, PAGE)
        partial = weights.index_select(0, self.place_P) @ values[: self.top]
        return (self.owned_SP @ partial.view(self.top, -1)).view(rows, heads, -1)


class PrefixStore:
    """Holds at most `capacity` distinct pages, and forgets the least recently used sequence first."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._users = capacity, Counter[int]()
        self._sorted: dict[Adapter | None, list[tuple[int, ...]]] = {}
        self._pages: OrderedDict[tuple[Adapter | None, tuple[int, ...]], list[Page]] = OrderedDict()

    def longest(self, adapter: Adapter | None, tokens: list[int]) -> tuple[int, list[Page]]:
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

    def add(self, adapter: Adapter | None, tokens: list[int], pages: list[Page]) -> None:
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
