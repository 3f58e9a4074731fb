"""The functions of flash-attn 2 on our kernels. Code for that package changes only its import.

Tensors are `(batch, tokens, heads, width)`, heads are grouped wherever key and value have fewer,
-1 is an unbounded side of a window, and the last query stands at the last key. Results repeat bit
for bit, which on CUDA takes `deterministic=True`. With `return_attn_probs` the result comes with
its logsumexp, and with None for the weights, which are never built.
"""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, cast, overload

from torch import Tensor

from flash_ext._arguments import checks
from flash_ext._backends import cuda
from flash_ext.errors import ArgumentError
from flash_ext.functional import scaled_dot_product_attention, varlen_attention

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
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


def _attend(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, ...], *options: Any) -> Result:
    """`options` are those that every function ends with. Dense tensors have no `offsets`."""
    dropout_p, scale, causal, window, softcap, slopes, deterministic, return_lse = options
    dims = ("tokens", "heads", "width") if offsets else ("batch", "tokens", "heads", "width")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.dense_tensor(name, tensor)
        if tensor.dim() != len(dims):
            raise ArgumentError(f"{name} must be ({', '.join(dims)}), not {tuple(tensor.shape)}")
    ours: dict[str, Any] = {
        "dropout_p": dropout_p,
        "scale": scale,
        "is_causal": causal,
        "window": [None if side < 0 else side for side in window],
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": slopes,
        "block_size": cuda.OWN_TILES if deterministic and q.is_cuda else None,
        "return_lse": return_lse,
        "align": "bottom_right",
        "enable_gqa": True,
    }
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
    """Tensors are `(tokens, heads, width)`. The longest lengths are not needed."""
    if block_table is not None:
        raise ArgumentError("block_table must be None: paged caches are not supported")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, (cu_seqlens_q, cu_seqlens_k), *options, return_attn_probs)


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
) -> Result:
    """`kv` is `(tokens, 2, heads, width)`."""
    k, v = _unpack("kv", kv, 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _attend(q, k, v, (cu_seqlens_q, cu_seqlens_k), *options, return_attn_probs)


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
