"""Operators that are a few others: by torch's own decompositions, or where it has none by ours."""

from typing import Any

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext.vulkan.kernels.registry import NotCoveredError, covered_if, kernel

_WITH_BACKWARD = """
    binary_cross_entropy elu glu hardsigmoid hardswish hardtanh huber_loss leaky_relu
    logit _prelu_kernel reflection_pad1d reflection_pad2d reflection_pad3d
    smooth_l1_loss softplus
"""
_OTHERS = """
    _adaptive_avg_pool2d native_batch_norm_backward
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d aminmax
    channel_shuffle col2im count_nonzero.dim_IntList frac grid_sampler_2d heaviside
    im2col isneginf isposinf linalg_cross log_sigmoid_backward log_sigmoid_forward logaddexp
    logaddexp2 multi_margin_loss nan_to_num nansum native_group_norm_backward nll_loss2d_backward
    nll_loss2d_forward renorm replication_pad1d replication_pad2d replication_pad3d roll
    round.decimals rsub.Tensor sinc special_entr special_xlog1py trace tril triu
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d xlogy.Tensor hardshrink mish softshrink
"""

for _name in (
    *_OTHERS.split(),
    *_WITH_BACKWARD.split(),
    *(f"{name}_backward" for name in _WITH_BACKWARD.split()),
):
    # What a release of torch does not decompose runs on the CPU.
    if _decomposition := _torch.decomposition_of(_name):
        kernel(_name)(_decomposition)


@kernel("_native_batch_norm_legit")
@kernel("native_batch_norm")
def _batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """As on the CPU, it returns statistics only in training."""
    decomposition, trains = _torch.decomposition_of("native_batch_norm"), rest[4]
    covered_if(x.dim() > 1 and x.numel() > x.size(1))
    if decomposition is None:
        raise NotCoveredError
    out, *statistics = decomposition(x, *rest)
    mean, inverse = (each if trains else each.new_empty(0) for each in statistics)
    return out, mean, inverse


@kernel("dot")
@kernel("vdot")
def _dot(a: Tensor, b: Tensor) -> Tensor:
    covered_if(a.dim() == 1 and (a.shape, a.dtype) == (b.shape, b.dtype) and a.dtype != torch.bool)
    return (a[None] @ b[:, None]).view(()) if a.is_floating_point() else (a * b).sum(dtype=a.dtype)


@kernel("addmv")
def _addmv(x: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    covered_if(x.dim() <= 1 and vector.dim() == 1 and matrix.dim() == 2)
    return torch.addmm(x[..., None], matrix, vector[:, None], **factors)[:, 0]


@kernel("addbmm")
def _addbmm(x: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    covered_if(left.dim() == right.dim() == 3 and left.shape[::2] == right.shape[:2])
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


@kernel("fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | b.isnan(), a, b)


@kernel("fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | b.isnan(), a, b)


@kernel("hardshrink_backward")
@kernel("softshrink_backward")
def _shrink_backward(grad: Tensor, x: Tensor, bound: float) -> Tensor:
    return grad.masked_fill(x.abs() <= bound, 0)
