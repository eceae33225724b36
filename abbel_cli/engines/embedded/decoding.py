"""One new token for each of several sequences, with each layer as one compiled graph."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abbel_cli.engines.embedded.pages import PAGE, PagePool
from abbel_cli.engines.embedded.sequence import Sequence
from abbel_cli.models.attention import Attention, Layout
from abbel_cli.models.compiling import compiled
from abbel_cli.models.layers import hidden_states, run_stock

_UNSEEN = -1e30  # Finite, since a window may hide a whole page.


def decode(model: PreTrainedModel, pool: PagePool, sequences: list[Sequence]) -> Tensor:
    """Returns the last layer's state for each sequence's next token, whose keys and values go into its last page."""
    rows = sequences * 2 if len(sequences) == 1 else sequences  # A dimension of one would be compiled apart.
    # In the order in which they lie in memory, so that the processor fetches ahead.
    pages = sorted(
        (page, row, sequence.computed + 1 - PAGE * place)
        for row, sequence in enumerate(rows)
        for place, page in enumerate(sequence.pages)
    )
    most, table = max(2, *(len(sequence.pages) for sequence in rows)), [list[int]() for _ in rows]
    for number, (_, row, _) in enumerate(pages):
        table[row].append(number)
    table = [own + [-1] * (most - len(own)) for own in table]
    new = [(s.tokens[s.computed], s.computed, s.pages[-1], s.computed % PAGE) for s in rows]
    ids_S, positions_S, *indices = (torch.tensor(column) for column in (*zip(*new), *zip(*pages), table))

    def run_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], _: Any) -> Tensor:
        (cache,) = (pool.layers[part] for part in layer.children() if part in pool.layers)
        return compiled(_layer)(layer, args, kwargs, *cache, *indices)

    return hidden_states(model, ids_S, positions_S, cast(Layout, None), run_layer)[: len(sequences)]


def _layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *cache: Tensor) -> Tensor:
    return run_stock(layer, args, kwargs, cast(Layout, _OverPages(cache)))


class _OverPages:
    """Attention of one token of each sequence. P counts the pages in use; the table lists each sequence's, then -1."""

    def __init__(self, cache: tuple[Tensor, ...]) -> None:
        self.cache = cache

    def attend(self, layer: Attention, query_HSD: Tensor, key_KSD: Tensor, value_KSD: Tensor) -> Tensor:
        keys, values, last_S, offset_S, page_P, owner_P, filled_P, table_SM = self.cache
        keys[last_S, :, offset_S], values[last_S, :, offset_S] = key_KSD.transpose(0, 1), value_KSD.transpose(0, 1)
        query_SHD = query_HSD.transpose(0, 1).contiguous()
        query_SKGD = _stored(query_SHD.float() * layer.scale).unflatten(1, (keys.shape[1], -1))
        scores_PKGT = layer.capped(_products(query_SKGD[owner_P], keys[page_P].mT))
        slot_T, filled_P111 = torch.arange(PAGE), filled_P[:, None, None, None]
        scores_PKGT = scores_PKGT.masked_fill(slot_T >= filled_P111, -torch.inf)
        if layer.window:
            scores_PKGT = scores_PKGT.masked_fill(slot_T < filled_P111 - layer.window, _UNSEEN)
        # Each page takes a softmax of its own, where it lies. Their results are then weighed by their shares.
        total_PKG1 = scores_PKGT.logsumexp(-1, keepdim=True)
        by_page_PKGD = _products(_stored((scores_PKGT - total_PKG1).exp()), values[page_P])
        totals_SMKG1 = total_PKG1[table_SM].masked_fill(table_SM[..., None, None, None] < 0, -torch.inf)
        if layer.sinks is not None:
            sinks_S1KG1 = layer.sinks.float().view(totals_SMKG1.shape[2:]).expand_as(totals_SMKG1[:, :1])
            totals_SMKG1 = torch.cat([totals_SMKG1, sinks_S1KG1], 1)
        shares_SMKG1 = totals_SMKG1.softmax(1)[:, : table_SM.shape[1]]
        return (shares_SMKG1 * by_page_PKGD[table_SM]).sum(1).flatten(1, 2).to(query_HSD.dtype)


def _products(left_PKGI: Tensor, right_PKIJ: Tensor) -> Tensor:
    """Returns `left @ right` in fp32. As a sum for each head of a group, it compiles to one loop that reads once."""
    sums = [_stored((row_PKI[..., None] * right_PKIJ.float()).sum(2)) for row_PKI in left_PKGI.unbind(2)]
    return torch.stack(sums, 2)


def _stored(tensor: Tensor) -> Tensor:
    """Makes the compiler materialise `tensor` once, instead of inlining it into each reader."""
    return tensor.as_strided(tensor.shape, tensor.stride())
