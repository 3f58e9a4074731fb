"""The attention functions of flash-attn 2.

Tensors are `(batch, tokens, heads, width)`, heads are grouped wherever key and value have fewer,
-1 is an unbounded side of a window, and the last query stands at the last key. Results repeat bit
for bit, which on CUDA takes `deterministic=True`. With `return_attn_probs` the result comes with
its logsumexp, and with None for the weights, which are never built.
"""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

import torch
from torch import Tensor

from flash_ext._arguments import checks, pages
from flash_ext._arguments.options import problem_fields
from flash_ext._backends import cuda
from flash_ext.errors import ArgumentError
from flash_ext.flash_attn.layers.rotary import rotated
from flash_ext.functional import scaled_dot_product_attention, varlen_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Parameters = ParamSpec("Parameters")
Result = Tensor | tuple[Tensor, Tensor, None]


class _Overloads(Protocol[Parameters]):
    """Tells type checkers which result each of these functions gives."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *args: Any, return_attn_probs: Literal[True], **kwargs: Any
    ) -> tuple[Tensor, Tensor, None]: ...
    @overload
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Tensor: ...


def _overloaded(function: Callable[Parameters, Result]) -> _Overloads[Parameters]:
    return cast(Any, function)


def _keywords(scale: Any, causal: Any, window: Any, softcap: Any, slopes: Any, lse: Any) -> Any:
    """Ours, for flash-attn's."""
    if softcap is None or not isinstance(window, tuple | list) or None in window:
        raise ArgumentError(
            "softcap must be a number, and window_size two integers, not "
            f"{softcap!r} and {window!r}. 0.0 and (-1, -1) turn them off"
        )
    return {
        "scale": scale,
        "is_causal": causal,
        "window": [None if side < 0 else side for side in window],
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
        "return_lse": lse,
        "align": "bottom_right",
    }


def _check_rank(name: str, tensor: Any, packed: bool = False) -> None:
    dims = ("tokens", "heads", "width") if packed else ("batch", "tokens", "heads", "width")
    checks.dense_tensor(name, tensor)
    if tensor.dim() != len(dims):
        raise ArgumentError(f"{name} must be ({', '.join(dims)}), not {tuple(tensor.shape)}")


def _attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, ...], *given: Any, table: Any = None
) -> Result:
    """`given` are the options that every function ends with. Dense tensors have no `offsets`."""
    dropout_p, scale, causal, window, softcap, slopes, deterministic, return_lse = given
    ours = {**_keywords(scale, causal, window, softcap, slopes, return_lse), "dropout_p": dropout_p}
    _check_rank("q", q, bool(offsets))
    if table is not None:
        lengths = checks.offsets("cu_seqlens_k", offsets[1]).diff().tolist()
        cache = pages.Cache(k, v, pages.integers("block_table", table, len(lengths), None), lengths)
        out, lse = cache.attend(q, offsets[0], problem_fields(**ours))
        return out if lse is None else (out, lse, None)
    _check_rank("k", k, bool(offsets))
    _check_rank("v", v, bool(offsets))
    ours.update(enable_gqa=True, block_size=cuda.OWN_TILES if deterministic and q.is_cuda else None)
    if offsets:
        result = varlen_attention(q, k, v, offsets[0], offsets[1], **ours)
    else:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        result = scaled_dot_product_attention(q, k, v, **ours)
    out, lse = result if return_lse else (result, None)
    out = (out if offsets else out.transpose(1, 2)).contiguous()
    return out if lse is None else (out, lse, None)


def _unpack(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    checks.dense_tensor(name, packed)
    if packed.dim() < 4 or packed.shape[-3] != count:
        raise ArgumentError(
            f"{name} must be (..., {count}, heads, width), not {tuple(packed.shape)}"
        )
    return packed.unbind(-3)


@_overloaded
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Tensors are `(batch, tokens, heads, width)`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, (), *options, return_attn_probs)


@_overloaded
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`kv` is `(batch, tokens, 2, heads, width)`."""
    k, v = _unpack("kv", kv, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, (), *options, return_attn_probs)


@_overloaded
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`qkv` is `(batch, tokens, 3, heads, width)`."""
    q, k, v = _unpack("qkv", qkv, 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, (), *options, return_attn_probs)


@_overloaded
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Tensors are `(tokens, heads, width)`. The longest lengths are not needed.

    With a `(batch, pages)` `block_table`, `k` and `v` are `(pages, page size, heads, width)`, and
    there is no backward.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k), *options, return_attn_probs, table=block_table
    )


@_overloaded
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """`kv` is `(tokens, 2, heads, width)`, or with `block_table` has pages of such tokens."""
    k, v = _unpack("kv", kv, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(
        q, k, v, (cu_seqlens_q, cu_seqlens_k), *options, return_attn_probs, table=block_table
    )


@_overloaded
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`qkv` is `(tokens, 3, heads, width)`."""
    q, k, v = _unpack("qkv", qkv, 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, (cu_seqlens, cu_seqlens), *options, return_attn_probs)


def _check_new(name: str, new: Any, q: Tensor, cache: Tensor, tokens: int) -> None:
    _check_rank(name, new)
    wanted = (len(q), tokens, *cache.shape[2:]), cache.dtype, cache.device
    if (found := (tuple(new.shape), new.dtype, new.device)) != wanted:
        raise ArgumentError(f"to go into {name}_cache, {name} must be {wanted}, not {found}")


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to a cache, in place, and attends to it. It has no backward.

    A call that is refused has written nothing.

    Args:
        q: `(batch, tokens, heads, width)`.
        k_cache: `(rows, tokens, heads or fewer, width)`, or with `block_table` pages of any size.
        v_cache: Likewise.
        k: `(batch, new tokens, heads or fewer, width)`. They go in from `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `(positions, pairs)`. `k` is turned by its positions in the cache. So is `q`
            with `causal` or a window, and otherwise all of it by the first of them.
        rotary_sin: Likewise.
        cache_seqlens: How much of each sequence's cache is filled. None is all of it.
        cache_batch_idx: `(batch,)`. Each sequence's row of the cache, or of `block_table`.
        cache_leftpad: `(batch,)`. Where each sequence starts, in a cache that has no pages.
        block_table: `(batch, most pages)`. Entries past a sequence's end may hold anything.
        softmax_scale: Defaults to `1 / sqrt(width)`.
        causal: The last query stands at the last key.
        window_size: The keys that a query sees on its left and its right. -1 is unbounded.
        softcap: Bounds the scores, if it is positive.
        rotary_interleaved: Pairs are neighbours, as in GPT-J. Otherwise they lie `pairs` apart.
        alibi_slopes: `(heads,)` or `(batch, heads)`.
        num_splits: Ignored: the kernels choose.
        return_softmax_lse: Also returns the `(batch, heads, tokens)` logsumexp.
    """
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        _check_rank(name, tensor)
    batch, length = q.shape[:2]
    if block_table is None:
        table = torch.arange(len(k_cache), device="cpu")[:, None]
    elif cache_leftpad is None:
        table = pages.integers("block_table", block_table, None, None)
    else:
        raise ArgumentError("cache_leftpad does not go with block_table")
    if cache_batch_idx is not None:
        rows = pages.integers("cache_batch_idx", cache_batch_idx, batch)
        if not all(0 <= row < len(table) for row in rows.tolist()):
            raise ArgumentError(f"cache_batch_idx must lie below {len(table)}, not {rows.tolist()}")
        table = table[rows]
    elif len(table) < batch:
        raise ArgumentError(f"q has {batch} sequences, but the cache only {len(table)}")

    room = k_cache.shape[1] * table.shape[1]
    filled = pages.per_sequence(
        "cache_seqlens", room if cache_seqlens is None else cache_seqlens, batch
    )
    starts = None
    if cache_leftpad is not None:
        starts = pages.per_sequence("cache_leftpad", cache_leftpad, batch)
    if any(end < start for start, end in zip(starts or [0] * batch, filled, strict=True)):
        raise ArgumentError(f"cache_seqlens {filled} lie before the sequences' starts")
    added = 0
    if k is not None or v is not None:
        _check_rank("k", k)
        assert k is not None
        _check_new("k", k, q, k_cache, added := k.shape[1])
        _check_new("v", v, q, v_cache, added)
    cache = pages.Cache(k_cache, v_cache, table[:batch], [n + added for n in filled], starts)

    if rotary_cos is not None or rotary_sin is not None:
        if k is None or rotary_cos is None or rotary_sin is None:
            raise ArgumentError("rotary_cos and rotary_sin go together, and with k and v")
        moves = causal or list(window_size or ()) != [-1, -1]
        first, steps = pages.column(filled), torch.arange(max(length, added), device="cpu")
        of_q, of_k = first + steps[:length] * moves, first + steps[:added]
        q = rotated(q, rotary_cos, rotary_sin, of_q, rotary_interleaved)
        k = rotated(k, rotary_cos, rotary_sin, of_k, rotary_interleaved)

    ours = _keywords(softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse)
    offsets, fields = pages.offsets_of([length] * batch), problem_fields(**ours)
    out, lse = cache.attend(q.flatten(0, 1), offsets, fields, k, v)
    out = out.view(batch, length, *out.shape[1:])
    if lse is None:
        return out
    return out, lse.unflatten(1, (batch, length)).transpose(0, 1).contiguous()
