"""One new token for each of several sequences, with each layer as one compiled graph."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from abbel_cli.engines.embedded.pages import PAGE
from abbel_cli.engines.embedded.sequence import Sequence
from abbel_cli.models.compiling import compiled
from abbel_cli.models.layers import after_attention, before_attention, embed


def decode(model: PreTrainedModel, store: Tensor, sequences: list[Sequence]) -> Tensor:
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
    hidden_SC, rotation = embed(model, ids_S, positions_S)
    for layer, (keys, values) in zip(model.model.layers, store):
        # As views of one tensor, the compiler would copy the whole store to write to them.
        hidden_SC = compiled(_layer)(layer, hidden_SC, *rotation, keys.data, values.data, *indices)
    return model.model.norm(hidden_SC[: len(sequences)])


def _layer(
    layer: Any, hidden_SC: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor, *indices: Tensor
) -> Tensor:
    """Runs one layer. P counts the pages in use, and the table lists each sequence's, padded with -1."""
    last_S, offset_S, page_P, owner_P, filled_P, table_SM = indices
    query_SHD, keys[last_S, :, offset_S], values[last_S, :, offset_S] = before_attention(layer, hidden_SC, cos, sin)
    query_SKGD = _stored(query_SHD.float() * layer.self_attn.scaling).unflatten(1, (keys.shape[1], -1))
    scores_PKGT = _products(query_SKGD[owner_P], keys[page_P].mT)
    scores_PKGT = scores_PKGT.masked_fill(torch.arange(PAGE) >= filled_P[:, None, None, None], -torch.inf)
    # Each page takes a softmax of its own, where it lies. Their results are then weighed by their shares of the whole.
    total_PKG1 = scores_PKGT.logsumexp(-1, keepdim=True)
    by_page_PKGD = _products(_stored((scores_PKGT - total_PKG1).exp()), values[page_P])
    shares_SMKG1 = total_PKG1[table_SM].masked_fill(table_SM[..., None, None, None] < 0, -torch.inf).softmax(1)
    attended_SKGD = (shares_SMKG1 * by_page_PKGD[table_SM]).sum(1)
    return after_attention(layer, hidden_SC, attended_SKGD.flatten(1, 2).to(hidden_SC.dtype))


def _products(left_PKGI: Tensor, right_PKIJ: Tensor) -> Tensor:
    """Returns `left @ right` in fp32. As a sum for each head of a group, it compiles to one loop that reads once."""
    sums = [_stored((row_PKI[..., None] * right_PKIJ.float()).sum(2)) for row_PKI in left_PKGI.unbind(2)]
    return torch.stack(sums, 2)


def _stored(tensor: Tensor) -> Tensor:
    """Makes the compiler materialise `tensor` once, instead of inlining it into each reader."""
    return tensor.as_strided(tensor.shape, tensor.stride())
