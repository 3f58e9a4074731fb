"""The public attention function. It checks and normalises its arguments, once."""

from typing import Any, Literal

import torch
from torch import Tensor

from flash_ext import autograd, checks, cuda, dropout_bits
from flash_ext.broadcasting import align_leading
from flash_ext.errors import ArgumentError
from flash_ext.problem import Problem


def scaled_dot_product_attention(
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
    align: Literal["top_left", "bottom_right"] = "top_left",
) -> Tensor:
    """Exact `softmax(scale * query @ key.mT + attn_mask) @ value`, in linear memory.

    It replaces `torch.nn.functional.scaled_dot_product_attention`. A query that sees no key gives
    zeros, and zero gradients.

    Args:
        query: `(..., L, D)`. Leading dimensions broadcast, and any strides do.
        key: `(..., S, D)`.
        value: `(..., S, Dv)`.
        attn_mask: Broadcasts to `(..., L, S)`. A boolean True keeps a score. Floats are added, and
            may require a gradient.
        dropout_p: The probability of dropping an attention weight.
        is_causal: Hides the keys after each query's position. It applies on top of `attn_mask`.
        scale: Defaults to `1 / sqrt(D)`.
        enable_gqa: Lets consecutive query heads (dimension -3) share a head of key and value.
        block_size: `(queries, keys)` per tile. None chooses. It changes the result by rounding only.
        align: Query `i` stands at key position `i` ("top_left") or `i + S - L` ("bottom_right").

    Returns:
        `(..., L, Dv)`, in the inputs' dtype.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.dense_tensor(name, tensor)
    if torch._C._is_any_autocast_enabled():
        query, key, value, attn_mask = _autocast(query, key, value, attn_mask)
    checks.operands(query, key, value)
    query, key, value = align_leading(query, key, value, checks.flag("enable_gqa", enable_gqa))
    causal = checks.flag("is_causal", is_causal)
    if align not in ("top_left", "bottom_right"):
        raise ArgumentError(f"align must be 'top_left' or 'bottom_right', not {align!r}")
    if attn_mask is not None:
        if bias_align := _causal_bias_alignment(attn_mask, query, key):
            attn_mask, causal, align = None, True, bias_align
        else:
            checks.mask("attn_mask", attn_mask, query, key)
    block_queries, block_keys = checks.block_size(block_size)
    return solve(
        Problem(
            query,
            key,
            value,
            attn_mask,
            scale=None if scale is None else checks.number("scale", scale),
            dropout_p=checks.probability("dropout_p", dropout_p),
            causal=causal,
            bottom_right=align == "bottom_right",
            block_queries=block_queries,
            block_keys=block_keys,
        )
    )


def solve(problem: Problem) -> Tensor:
    """The result of a checked problem, by the best kernel for its device."""
    if problem.query.is_cuda and (out := cuda.fused_attention(problem)) is not None:
        return out
    if problem.dropout_p > 0:
        problem = problem._replace(seed=dropout_bits.draw_seed())
    return autograd.attend(problem)


def _autocast(
    query: Tensor, key: Tensor, value: Tensor, mask: Any
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Casts as torch's SDPA does, except that a float32 mask keeps its precision and its memory."""
    device = query.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return query, key, value, mask
    dtype = torch.get_autocast_dtype(device)
    halves = (torch.float16, torch.bfloat16)
    query, key, value = (
        t.to(dtype) if t.dtype in (torch.float32, *halves) else t for t in (query, key, value)
    )
    if isinstance(mask, Tensor) and mask.dtype in halves:
        mask = mask.to(dtype)
    return query, key, value, mask


def _causal_bias_alignment(
    mask: Any, query: Tensor, key: Tensor
) -> Literal["top_left", "bottom_right"] | None:
    """What a `torch.nn.attention.bias.CausalBias` stands for. Its storage is not a mask."""
    if type(mask) is Tensor or not hasattr(mask, "variant"):
        return None
    from torch.nn.attention.bias import CausalVariant  # takes a second, unless it is in use

    stated, lengths = (mask.seq_len_q, mask.seq_len_kv), (query.shape[-2], key.shape[-2])
    if stated != lengths:
        raise ArgumentError(f"attn_mask is a CausalBias for lengths {stated}, not {lengths}")
    return "bottom_right" if mask.variant == CausalVariant.LOWER_RIGHT else "top_left"
