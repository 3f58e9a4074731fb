"""Rotary position embeddings."""

import torch
from torch import Tensor

from flash_ext._arguments import checks, pages
from flash_ext._problem import compute_type
from flash_ext.errors import ArgumentError

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x` is `(..., heads, width)`. `positions`, on the CPU, broadcast to its first dimensions."""
    checks.dense_tensor("cos", cos)
    checks.dense_tensor("sin", sin)
    if cos.dim() != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ArgumentError(
            f"cos and sin must both be (positions, at most {x.shape[-1] // 2}), not "
            f"{tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if not torch.compiler.is_compiling() and positions.numel() > 0:
        least, most = map(int, positions.aminmax())
        if least < 0 or most >= len(cos):
            raise ArgumentError(
                f"positions {least} to {most} are needed, but cos and sin have {len(cos)} rows"
            )
    index, pairs = positions.to(cos.device), cos.shape[1]
    cos, sin = (table[index].unsqueeze(-2).to(compute_type(x.dtype)) for table in (cos, sin))
    shape, side = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(side)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], side)
    turned = turned.flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns pairs of each head's first `2 * cos.shape[1]` numbers by the angles of their position.

    Args:
        x: `(batch, tokens, heads, width)`, or with `cu_seqlens` `(tokens, heads, width)`.
        cos: `(positions, pairs)`.
        sin: Likewise.
        interleaved: Pairs are neighbours, as in GPT-J. Otherwise they lie `pairs` apart.
        inplace: Writes the result into `x`.
        seqlen_offsets: The position of each sequence's first token, as one number or `(batch,)`.
        cu_seqlens: The `batch + 1` offsets of sequences that are packed end to end.
        max_seqlen: Not needed.
    """
    checks.dense_tensor("x", x)
    if x.dim() != (4 if cu_seqlens is None else 3):
        raise ArgumentError(f"x must have 4 dimensions, or 3 with cu_seqlens, not {tuple(x.shape)}")
    offsets = None if cu_seqlens is None else checks.offsets("cu_seqlens", cu_seqlens)
    batch = len(x) if offsets is None else len(offsets) - 1
    starts = pages.column(pages.per_sequence("seqlen_offsets", seqlen_offsets, batch))
    tokens = torch.arange(x.shape[-3], device="cpu")
    if offsets is None:
        positions = starts + tokens
    else:
        sequence = torch.bucketize(tokens, offsets[1:], right=True).clamp(max=batch - 1)
        # Tokens past the last offset are padding.
        positions = (tokens + (starts[:, 0] - offsets[:-1])[sequence]) * (tokens < offsets[-1])
    out = rotated(x, cos, sin, positions, interleaved)
    return x.copy_(out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb
