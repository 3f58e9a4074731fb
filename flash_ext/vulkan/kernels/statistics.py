"""Reductions that take more than one pass, or a sort."""

from typing import Any

import torch
from torch import Tensor

from flash_ext.vulkan.kernels.registry import covered_if, kernel

Dims = list[int] | None


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _moments(
    x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in float32 or float64."""
    covered_if(x.is_floating_point() and x.numel() > 0)
    x = _wide(x)
    mean = x.mean(dim, keepdim=True)
    freedom = x.numel() // mean.numel() - (1 if correction is None else correction)
    covered_if(freedom > 0)
    # The mean is rounded, which shows where the spread is small beside it.
    centred = x - mean
    centred -= centred.mean(dim, keepdim=True)
    variance = centred.square_().sum(dim, keepdim=keepdim).div_(freedom)
    return variance, mean.view(variance.shape)


@kernel("var_mean.correction")
def _var_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(x, *args, **kwargs)
    return variance.to(x.dtype), mean.to(x.dtype)


@kernel("std_mean.correction")
def _std_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _moments(x, *args, **kwargs)
    return variance.sqrt_().to(x.dtype), mean.to(x.dtype)


kernel("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
kernel("std.correction")(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])


@kernel("norm.ScalarOpt_dim_dtype")
@kernel("norm.ScalarOpt_dim")
def _norm(x: Tensor, p: Any, dim: list[int], keepdim: bool = False, dtype: Any = None) -> Tensor:
    covered_if(x.numel() > 0)
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


@kernel("prod")
def _prod(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.reshape(-1).prod(0, dtype=dtype)


@kernel("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    covered_if(a.device == b.device)
    return a.shape == b.shape and bool(a.eq(b).all())


@kernel("kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    covered_if(x.dtype != torch.bool and x.dim() > 0 and 0 < k <= x.size(dim))
    values, indices = (t.narrow(dim, k - 1, 1) for t in x.topk(k, dim, largest=False))
    shape = values.shape if keepdim else values.squeeze(dim).shape
    return values.reshape(shape).contiguous(), indices.reshape(shape).contiguous()


@kernel("median")
def _median(x: Tensor) -> Tensor:
    covered_if(x.numel() > 0 and x.dtype != torch.bool)
    ordered = x.reshape(-1).sort().values
    return torch.where(ordered[-1].isnan(), ordered[-1], ordered[(x.numel() - 1) // 2])


def _totals(bins: Tensor, count: int, weights: Tensor) -> Tensor:
    return weights.new_zeros(count).index_add_(0, bins, weights.expand(bins.shape))


@kernel("histc")
def _histc(x: Tensor, bins: int = 100, min: Any = 0, max: Any = 0) -> Tensor:
    """As on CUDA, it takes integers too, which mixtures of experts count on."""
    covered_if(bins > 0 and x.dtype != torch.bool)
    low, high = min, max
    if low == high and x.numel() > 0:
        low, high = torch.stack(x.aminmax()).tolist()
    if low == high:
        low, high = low - 1, high + 1
    covered_if(-torch.inf < low < high < torch.inf)
    flat = x.reshape(-1)
    if x.is_floating_point():
        flat = _wide(flat)
        position = ((flat - low) * bins / (high - low)).long()
    else:
        flat, low, high = flat.long(), int(low), int(high)
        covered_if(low < high)
        position = (flat - low) * bins // (high - low)
    counted = ((flat >= low) & (flat <= high)).long()
    return _totals(position.clamp_(0, bins - 1), bins, counted).to(x.dtype)


@kernel("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    covered_if(x.dim() == 1 and x.numel() > 0 and x.dtype in (torch.int32, torch.int64))
    covered_if(weights is None or weights.shape == x.shape)
    least, most = torch.stack(x.aminmax()).tolist()
    covered_if(least >= 0 and minlength >= 0)
    if weights is None:
        weights = x.new_ones((), dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return _totals(x, max(most + 1, minlength), weights)
