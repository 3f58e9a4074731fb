"""The functions of flash-attn 2 on our kernels. Code for that package changes only its import.

Tensors are `(batch, tokens, heads, width)`, heads are grouped wherever key and value have fewer,
-1 is an unbounded side of a window, and the last query stands at the last key. Results repeat bit
for bit, which on CUDA takes `deterministic=True`. With `return_attn_probs` the result comes with
its logsumexp, and with None for the weights, which are never built.
"""

from typing import Any

from torch import Tensor

from flash_ext import checks, cuda
from flash_ext.errors import ArgumentError
from flash_ext.functional import scaled_dot_product_attention, varlen_attention


def _options(
    q: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> dict[str, Any]:
    """The options that every function ends with, in flash-attn's order, as ours."""
    return {
        "dropout_p": dropout_p,
        "scale": softmax_scale,
        "is_causal": causal,
        "window": [None if side < 0 else side for side in window_size],
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "block_size": cuda.OWN_TILES if deterministic and q.is_cuda else None,
        "return_lse": return_attn_probs,
        "align": "bottom_right",
        "enable_gqa": True,
    }


def _unpack(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    checks.dense_tensor(name, packed)
    if packed.dim() < 4 or packed.shape[-3] != count:
        raise ArgumentError(
            f"{name} must be (..., {count}, heads, width), not {tuple(packed.shape)}"
        )
    return packed.unbind(-3)


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Then come `dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
    deterministic, return_attn_probs`, as in all of these functions.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        checks.dense_tensor(name, tensor)
        if tensor.dim() != 4:
            raise ArgumentError(
                f"{name} must be (batch, tokens, heads, width), not {tuple(tensor.shape)}"
            )
    options = _options(q, *args, **kwargs)
    result = scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options
    )
    if options["return_lse"]:
        return result[0].transpose(1, 2).contiguous(), result[1], None
    return result.transpose(1, 2).contiguous()


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`kv` is `(batch, tokens, 2, heads, width)`."""
    k, v = _unpack("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`qkv` is `(batch, tokens, 3, heads, width)`."""
    q, k, v = _unpack("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    block_table: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """Tensors are `(tokens, heads, width)`. The longest lengths are not needed."""
    if block_table is not None:
        raise ArgumentError("block_table must be None: paged caches are not supported")
    checks.dense_tensor("q", q)
    options = _options(q, *args, **kwargs)
    result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return (
        (result[0].contiguous(), result[1], None) if options["return_lse"] else result.contiguous()
    )


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`kv` is `(tokens, 2, heads, width)`. The rest is as in `flash_attn_varlen_func`."""
    k, v = _unpack("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`qkv` is `(tokens, 3, heads, width)`."""
    q, k, v = _unpack("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )
