"""Attention by its definition, in quadratic memory: the oracle for tests and benchmarks."""

import math
from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from flash_ext._arguments.options import Align, Keywords, Window
from flash_ext._backends import dropout_bits
from flash_ext._backends.portable import guard


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Tensor: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: bool,
    **keywords: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    block_size: tuple[int, int] | None = None,
    align: Align = "top_left",
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """What `flash_ext.scaled_dot_product_attention` computes, in the inputs' own dtype.

    It takes dense tensors only, checks nothing, and has no tiles for `block_size` to change.
    After the same `torch.manual_seed`, both drop the same weights. If an input is not finite, every
    query gets a copy of the keys and values that it sees, which takes more memory still.
    """
    if enable_gqa and query.dim() > 2:
        key, value = (
            t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) if t.dim() > 2 else t
            for t in (key, value)
        )
    queries, keys = query.shape[-2], key.shape[-2]
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    row = torch.arange(queries, device=query.device)[:, None]
    column = torch.arange(keys, device=query.device)
    position = row + (keys - queries if align == "bottom_right" else 0)

    hidden = query.new_zeros((), dtype=torch.bool)
    if attn_mask is not None:
        hidden = ~attn_mask if attn_mask.dtype == torch.bool else attn_mask == -math.inf
    left, right = window or (None, None)
    if left is not None:
        hidden = hidden | (column < position - left)
    if right is not None or is_causal:
        hidden = hidden | (column > position + (0 if is_causal else right or 0))

    # Zero times NaN is NaN, so a weight of zero does not hide such a number.
    copies = guard.is_needed([query, key, value], if_unknown=False)
    if copies:
        pairs = (query.unsqueeze(-2), key.unsqueeze(-3), value.unsqueeze(-3))
        query_copies, key, value = (torch.where(hidden[..., None], 0, t) for t in pairs)
    scores = (query_copies * key).sum(-1) if copies else query @ key.mT
    scores = scores * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = scores.expand(*leading, queries, keys)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(scores.dtype)[..., None, None] * (position - column).abs()
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        scores = scores + attn_mask.to(scores.dtype)
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        sink = sinks.to(scores.dtype)[..., None, None].expand(*leading, queries, 1)
        scores = torch.cat([scores, sink], -1)

    no_key = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(no_key, 0)
    weights = scores.softmax(-1).masked_fill(no_key, 0)[..., :keys].masked_fill(hidden, 0)
    if dropout_p > 0:
        bits = dropout_bits.DropoutBits(dropout_bits.draw_seed(), dropout_p, leading, query.device)
        weights = weights * bits.keep(row, column) * dropout_bits.gain(dropout_p)
    out = (weights[..., None] * value).sum(-2) if copies else weights @ value
    if return_lse:
        return out, scores.logsumexp(-1).masked_fill(no_key[..., 0], -math.inf)
    return out
