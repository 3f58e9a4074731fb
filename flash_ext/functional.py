"""The public attention functions."""

from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from flash_ext._arguments import calls, checks
from flash_ext._arguments.block_masks import is_block_mask
from flash_ext._arguments.options import Align, Keywords, Window, problem_fields
from flash_ext.errors import ArgumentError

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

__all__ = ["scaled_dot_product_attention", "varlen_attention"]


@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: "Tensor | BlockMask | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Tensor: ...
@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: "Tensor | BlockMask | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: "Tensor | BlockMask | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    return_lse: bool,
    **keywords: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: "Tensor | BlockMask | None" = None,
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
    """Exact `softmax(scale * query @ key.mT + attn_mask) @ value`, in linear memory.

    It replaces `torch.nn.functional.scaled_dot_product_attention`. All options combine. A query
    that sees no key gives zeros, zero gradients and a logsumexp of `-inf`.

    Args:
        query: `(..., L, D)`. Leading dimensions broadcast, and any strides do. Query, key and
            value may also be nested tensors, which take no `attn_mask`.
        key: `(..., S, D)`.
        value: `(..., S, Dv)`.
        attn_mask: Broadcasts to `(..., L, S)`. A boolean True keeps a score. Floats are added, and
            may require a gradient. Torch's `BlockMask` works too, for `(B, H, L, D)` inputs.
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
    if attn_mask is not None and (stated := checks.causal_bias_alignment(attn_mask, query, key)):
        attn_mask, is_causal, align = None, True, stated
    fields = problem_fields(
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        block_size=block_size,
        align=align,
        window=window,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
    )
    if isinstance(query, Tensor) and query.is_nested:
        if attn_mask is not None:
            raise ArgumentError("attn_mask must be None for nested tensors")
        return calls.of_nested(query, key, value, enable_gqa, fields)
    if attn_mask is None:
        out, lse = calls.dense((query, key, value), enable_gqa, fields)
    elif is_block_mask(attn_mask):
        out, lse = calls.sparse((query, key, value), attn_mask, enable_gqa, fields)
    else:
        out, lse = calls.dense((query, key, value, attn_mask), enable_gqa, fields)
    return (out, lse.squeeze(-1)) if return_lse else out


@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_lse: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Tensor: ...
@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_lse: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_lse: bool,
    **keywords: Unpack[Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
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
) -> Tensor | tuple[Tensor, Tensor]:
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
    fields = problem_fields(
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        block_size=block_size,
        align=align,
        window=window,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
    )
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.dense_tensor(name, tensor)
        if tensor.dim() != 3:
            raise ArgumentError(f"{name} must be (tokens, heads, width), not {tuple(tensor.shape)}")
    operands = [tensor.transpose(0, 1) for tensor in (query, key, value)]
    out, lse = calls.packed(operands, (cu_seq_q, cu_seq_k), enable_gqa, fields)
    return (out.transpose(0, 1), lse.squeeze(-1)) if return_lse else out.transpose(0, 1)
