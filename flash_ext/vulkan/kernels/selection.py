"""Operators that pick elements out. Where values decide a result's size, they wait once."""

from typing import Any

import torch
from torch import Tensor

from flash_ext.vulkan.kernels.registry import covered_if, kernel

_MOST_COMPARED = 16  # `isin` compares with so many, and searches among more


def _owners(ends: Tensor, total: int | None = None) -> Tensor:
    """Each position i of a vector, `ends[i] - ends[i - 1]` times."""
    if total is None:
        total = int(ends[-1]) if len(ends) else 0
    return torch.searchsorted(ends, torch.arange(total, device=ends.device), right=True)


def _where_true(mask: Tensor) -> Tensor:
    """Positions in the flattened mask."""
    return _owners(mask.reshape(-1).cumsum(0))


@kernel("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    rest = _where_true(x.bool())
    out = rest.new_empty(x.dim(), len(rest)).T  # as it lies on the CPU
    for dim in reversed(range(x.dim() if len(rest) else 0)):
        torch.remainder(rest, x.size(dim), out=out[:, dim])
        rest = rest // x.size(dim)
    return out


@kernel("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    covered_if(mask.dtype == torch.bool and mask.device == x.device)
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[_where_true(mask)]


@kernel("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A source that is too short is reported as an index out of range."""
    covered_if(mask.dtype == torch.bool and x.dtype == source.dtype and source.numel() > 0)
    mask = mask.expand(x.shape)
    taken = mask.reshape(-1).cumsum(0).sub_(1).clamp_(min=0)
    return torch.where(mask, source.reshape(-1)[taken].view(x.shape), x)


@kernel("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    covered_if(repeats.dim() == 1 and repeats.dtype in (torch.int32, torch.int64) and len(repeats))
    ends = repeats.cumsum(0)
    least, total = torch.stack([repeats.amin().long(), ends[-1]]).tolist()
    covered_if(least >= 0 and output_size in (None, total))
    return _owners(ends, total).to(repeats.dtype)


@kernel("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    covered_if(index.dtype == torch.int64 and index.device == x.device)
    return x.reshape(-1)[index.reshape(-1)].view(index.shape)


@kernel("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    covered_if(index.dtype == torch.int64 and index.numel() == source.numel())
    flat = x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return flat.view(x.shape)


@kernel("flip")
def _flip(x: Tensor, dims: list[int]) -> Tensor:
    covered_if(all(-max(x.dim(), 1) <= dim < max(x.dim(), 1) for dim in dims))
    covered_if(len({dim % max(x.dim(), 1) for dim in dims}) == len(dims))
    flipped = x
    for dim in dims if x.numel() > 1 else ():
        flipped = flipped.index_select(dim, torch.arange(x.size(dim) - 1, -1, -1, device=x.device))
    return torch.empty_like(x).copy_(flipped)


@kernel("bucketize.Tensor")
def _bucketize(x: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    covered_if(boundaries.dim() == 1)
    return torch.searchsorted(boundaries, x, **options)


@kernel("isin.Tensor_Tensor")
def _isin(x: Tensor, tests: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    covered_if(torch.bool not in (x.dtype, tests.dtype) and x.device == tests.device)
    dtype = torch.result_type(x, tests)
    x, tests = x.to(dtype), tests.to(dtype).reshape(-1)
    if len(tests) == 1:
        found = x == tests[0]
    elif len(tests) <= _MOST_COMPARED:
        found = (x[..., None] == tests).any(-1)
    else:
        tests = tests.sort().values
        found = tests.take(torch.searchsorted(tests, x).clamp_(max=len(tests) - 1)) == x
    return (~found if invert else found).contiguous()


@kernel("isin.Tensor_Scalar")
def _is_number(x: Tensor, test: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    covered_if(x.dtype != torch.bool)
    return (x != test if invert else x == test).contiguous()


def _runs(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The value of each run of equal elements, each element's run, and their lengths."""
    starts = torch.cat([x.new_ones(1, dtype=torch.bool), x[1:] != x[:-1]])
    ends = starts.cumsum(0)
    first = _owners(ends)
    return x[first], ends - 1, first.diff(append=first.new_full((1,), len(x)))


@kernel("_unique2")
def _unique(
    x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    covered_if(x.numel() > 0)
    ordered, order = x.reshape(-1).sort()
    values, run, counts = _runs(ordered)
    inverse = torch.empty_like(run).index_copy_(0, order, run).view(x.shape)
    return values, inverse, counts


@kernel("unique_consecutive")
def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    covered_if(x.numel() > 0 and dim is None)
    values, run, counts = _runs(x.reshape(-1))
    return values, run.view(x.shape), counts


@kernel("_nested_tensor_from_mask_left_aligned")
def _is_left_aligned(x: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this of its padding in inference."""
    covered_if(mask.dtype == torch.bool and x.dim() == 3 and mask.shape == x.shape[:2])
    return bool((mask[:, 1:] <= mask[:, :-1]).all())
