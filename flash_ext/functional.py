"""The public attention functions. They check and normalise their arguments, once."""

from typing import Any

import torch
from torch import Tensor

from flash_ext import autograd, batching, checks, cuda, dropout_bits, nested, options  # noqa: F401
from flash_ext.autocast import autocast_dtype, cast
from flash_ext.broadcasting import align_leading
from flash_ext.errors import ArgumentError
from flash_ext.options import Align, Window
from flash_ext.problem import Problem
from flash_ext.shortcut import shortcut
from flash_ext.symbolic import match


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
    align: Align = "top_left",
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Exact `softmax(scale * query @ key.mT + attn_mask) @ value`, in linear memory.

    It replaces `torch.nn.functional.scaled_dot_product_attention`. All options combine. A query
    that sees no key gives zeros, zero gradients and a logsumexp of `-inf`.

    Args:
        query: `(..., L, D)`. Leading dimensions broadcast, and any strides do. Query, key and
            value may also be nested tensors, which take no `attn_mask`.
        key: `(..., S, D)`.
        value: `(..., S, Dv)`.
        attn_mask: Broadcasts to `(..., L, S)`. A boolean True keeps a score. Floats are added, and
            may require a gradient.
        dropout_p: The probability of dropping an attention weight.
        is_causal: Hides the keys after each query's position. It applies on top of `attn_mask`.
        scale: Defaults to `1 / sqrt(D)`.
        enable_gqa: Lets consecutive query heads (dimension -3) share a head of key and value.
        block_size: `(queries, keys)` per tile. None chooses. It changes only the rounding.
        align: Query `i` stands at key position `i` ("top_left") or `i + S - L` ("bottom_right").
        window: A query sees `(left, right)` keys around its position, and the key there. None on a
            side is unbounded.
        alibi_slopes: `(H,)` or `(B, H)`. Adds `-slope * |position - j|` to the score of key `j`.
        softcap: Scores become `softcap * tanh(score / softcap)`, before any bias or mask.
        sinks: `(H,)`. One more logit per head in the softmax's denominator. Differentiable.
        return_lse: Also returns the log of that denominator, `(..., L)`. Differentiable.

    Returns:
        `(..., L, Dv)` in the inputs' dtype, and with `return_lse` the logsumexp in float32 or
        float64.
    """
    if attn_mask is not None and (bias_align := _causal_bias_alignment(attn_mask, query, key)):
        attn_mask, is_causal, align = None, True, bias_align
    scalars = options.scalar_fields(scale, softcap, dropout_p, is_causal, window, align, block_size)
    if sinks is None and alibi_slopes is None and return_lse is False:
        out = shortcut(query, key, value, attn_mask, enable_gqa, scalars)
        if out is not None:
            return out
    if isinstance(query, Tensor) and query.is_nested:
        if attn_mask is not None:
            raise ArgumentError("attn_mask must be None for nested tensors")
        return _nested(query, key, value, enable_gqa, sinks, alibi_slopes, scalars, return_lse)
    masks = [] if attn_mask is None else [attn_mask]
    out, lse = dense(
        [query, key, value], masks, enable_gqa, sinks, alibi_slopes, scalars, return_lse
    )
    return (out, lse.squeeze(-1)) if return_lse else out


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    block_size: tuple[int, int] | None = None,
    align: Align = "top_left",
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention within each of several sequences that are packed end to end.

    The options are those of `scaled_dot_product_attention`, and positions count within a sequence.

    Args:
        query: `(query tokens, H, D)`.
        key: `(key tokens, H or fewer, D)`.
        value: `(key tokens, H or fewer, Dv)`.
        cu_seq_q: `B + 1` integer offsets from 0: sequence `b` has the queries from `cu_seq_q[b]` up
            to `cu_seq_q[b + 1]`. Sequences may be empty. Tokens past the last offset give zeros.
        cu_seq_k: The same for the keys.

    Returns:
        `(query tokens, H, Dv)`, and with `return_lse` the logsumexp, `(H, query tokens)`.
    """
    scalars = options.scalar_fields(scale, softcap, dropout_p, is_causal, window, align, block_size)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.dense_tensor(name, tensor)
        if tensor.dim() != 3:
            raise ArgumentError(f"{name} must be (tokens, heads, width), not {tuple(tensor.shape)}")
    operands = [tensor.transpose(0, 1) for tensor in (query, key, value)]
    out, lse = packed(
        operands, cu_seq_q, cu_seq_k, enable_gqa, sinks, alibi_slopes, scalars, return_lse
    )
    return (out.transpose(0, 1), lse.squeeze(-1)) if return_lse else out.transpose(0, 1)


def solve(problem: Problem, lse_wanted: bool = False) -> tuple[Tensor, Tensor]:
    """The result and logsumexp of a checked problem, by the best kernel for its device."""
    if (
        problem.query.is_cuda
        and not lse_wanted
        and (out := cuda.fused_attention(problem)) is not None
    ):
        return out, out.new_empty(0)
    if problem.dropout_p > 0:
        problem = problem._replace(seed=dropout_bits.draw_seed())
    return autograd.attend(problem, lse_wanted)


def checked_operands(
    query: Any, key: Any, value: Any, *, enable_gqa: Any
) -> tuple[Tensor, Tensor, Tensor, torch.dtype]:
    """The operands of a `Problem`, and the type in which the user expects its result."""
    checks.dense_tensor("query", query)
    checks.dense_tensor("key", key)
    checks.dense_tensor("value", value)
    if dtype := autocast_dtype(query):
        query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
    checks.operands(query, key, value)
    return *align_leading(query, key, value, checks.flag("enable_gqa", enable_gqa)), query.dtype


def dense(
    operands: list[Tensor],
    masks: list[Any],
    enable_gqa: bool,
    sinks: Tensor | None,
    slopes: Tensor | None,
    scalars: tuple[Any, ...],
    lse_wanted: bool,
) -> tuple[Tensor, Tensor]:
    """Checks and solves a problem with up to two masks. `scalars` come from `scalar_fields`."""
    query, key, value, dtype = checked_operands(*operands, enable_gqa=enable_gqa)
    checked: list[Any] = [None, None]
    for index, mask in enumerate(masks):
        # Autocast need not copy a float32 mask.
        wide = getattr(mask, "dtype", None) == torch.float32
        checked[index] = mask if wide else cast(mask, autocast_dtype(query))
        checks.mask("attn_mask", checked[index], query, key, dtype)
    if sinks is not None:
        sinks = options.per_head("sinks", sinks, query, query.shape[:-2])
    if slopes is not None:
        slopes = options.per_head("alibi_slopes", slopes, query, query.shape[:-2])
    problem = Problem(
        query, key, value, checked[0], checked[1], sinks, slopes, None, None, None, *scalars
    )
    out, lse = solve(problem, checks.flag("return_lse", lse_wanted))
    return out.to(dtype), lse


def packed(
    operands: list[Tensor],
    cu_seq_q: Any,
    cu_seq_k: Any,
    enable_gqa: bool,
    sinks: Tensor | None,
    slopes: Tensor | None,
    scalars: tuple[Any, ...],
    lse_wanted: bool,
) -> tuple[Tensor, Tensor]:
    """The same for packed sequences, whose `operands` are `(..., tokens, width)`."""
    query, key, value, dtype = checked_operands(*operands, enable_gqa=enable_gqa)
    cu_seq_q, cu_seq_k = checks.offsets("cu_seq_q", cu_seq_q), checks.offsets("cu_seq_k", cu_seq_k)
    if not match(cu_seq_q.shape, cu_seq_k.shape):
        raise ArgumentError(
            f"cu_seq_q has {len(cu_seq_q)} offsets, but cu_seq_k has {len(cu_seq_k)}"
        )
    heads = query.shape[:-2]
    if sinks is not None:
        sinks = options.per_head("sinks", sinks, query, heads)
    if slopes is not None:
        slopes = options.per_head("alibi_slopes", slopes, query, (cu_seq_q.shape[0] - 1, *heads))
        if slopes.dim() > query.dim():  # each token takes its sequence's slope
            tokens = torch.arange(query.shape[-2], device=cu_seq_q.device)
            sequence = torch.bucketize(tokens, cu_seq_q[1:], right=True).clamp(
                max=slopes.shape[0] - 1
            )
            slopes = slopes.index_select(0, sequence.to(slopes.device)).transpose(0, -2)[0]
    problem = Problem(
        query, key, value, None, None, sinks, slopes, None, cu_seq_q, cu_seq_k, *scalars
    )
    out, lse = solve(problem, checks.flag("return_lse", lse_wanted))
    return out.to(dtype), lse


def _nested(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, *rest: Any) -> Any:
    q, k, v = nested.pack("query", query), nested.pack("key", key), nested.pack("value", value)
    nested.check_same_lengths(k, v)
    out, lse = packed([q.values, k.values, v.values], q.offsets, k.offsets, enable_gqa, *rest)
    return (q.nest(out), q.nest(lse.squeeze(-1))) if rest[-1] else q.nest(out)


def _causal_bias_alignment(mask: Any, query: Tensor, key: Tensor) -> Align | None:
    """What a `torch.nn.attention.bias.CausalBias` stands for. Its storage is not a mask."""
    if type(mask) is Tensor or not hasattr(mask, "variant"):
        return None
    from torch.nn.attention.bias import CausalVariant  # takes a second, unless it is in use

    stated, lengths = (mask.seq_len_q, mask.seq_len_kv), (query.shape[-2], key.shape[-2])
    if not match(stated, lengths):
        raise ArgumentError(f"attn_mask is a CausalBias for lengths {stated}, not {lengths}")
    return "bottom_right" if mask.variant == CausalVariant.LOWER_RIGHT else "top_left"
