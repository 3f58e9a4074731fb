"""Operators that are a few others: by torch's own decompositions, or where it has none by ours."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext.vulkan.kernels.registry import KEY, covered_if, format_of, kernel, library

Function = Callable[..., Any]


def _plain(decomposition: Function, *args: Any, **kwargs: Any) -> Any:
    return decomposition(*args, **kwargs)


def _of_one_type(decomposition: Function, *args: Any, **kwargs: Any) -> Any:
    covered_if(len({value.dtype for value in args if isinstance(value, Tensor)}) == 1)
    return decomposition(*args, **kwargs)


def _on_images(decomposition: Function, x: Tensor, *args: Any) -> Tensor:
    return decomposition(x, *args).contiguous(memory_format=format_of(x))


def _contiguous(decomposition: Function, *args: Any) -> tuple[Tensor, ...]:
    return tuple(result.contiguous() for result in decomposition(*args))


def _upsampling(decomposition: Function, x: Tensor, size: list[int], *args: Any) -> Tensor:
    """Where a scale does not give the size exactly, the CPU has special cases."""
    scales = [scale for scale in args if not isinstance(scale, bool)]
    sides = zip(x.shape[2:], scales, size, strict=False)
    covered_if(all(scale is None or before * scale == after for before, scale, after in sides))
    return decomposition(x, size, *args)


def _of_probabilities(decomposition: Function, x: Tensor, target: Tensor, *args: Any) -> Tensor:
    covered_if(x.shape == target.shape)
    both = torch.stack([x, target])
    _torch.assert_later(
        ((both >= 0) & (both <= 1)).all(),
        "binary_cross_entropy's input and target must lie between 0 and 1",
    )
    return _of_one_type(decomposition, x, target, *args)


def _by_pixel(decomposition: Function, x: Tensor, target: Tensor, weight: Any, *args: Any) -> Any:
    covered_if(x.dim() == 4 and target.shape == (len(x), *x.shape[2:]))
    covered_if(weight is None or (weight.shape, weight.dtype) == (x.shape[1:2], x.dtype))
    return decomposition(x, target, weight, *args)


def _batch_norm(decomposition: Function, x: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *given, trains, _, _ = args
    covered_if(x.dim() > 1 and x.numel() > x.size(1))
    kinds = {(tensor.dtype, tensor.numel()) for tensor in given if tensor is not None}
    wide = torch.promote_types(x.dtype, torch.float32)
    covered_if(any(kinds <= {(dtype, x.size(1))} for dtype in (x.dtype, wide)))
    out, *statistics = decomposition(x, *args)
    mean, inverse = (each if trains else each.new_empty(0) for each in statistics)
    return out.contiguous(memory_format=format_of(x)), mean, inverse


# A decomposition checks less than the CPU's kernel does, and may give other strides. So each is
# called through a function that makes up for that.
_DECOMPOSED: dict[Function, str] = {
    _plain: """
        aminmax col2im count_nonzero.dim_IntList elu frac glu hardshrink hardsigmoid hardswish
        hardtanh im2col isneginf isposinf leaky_relu logaddexp logaddexp2 logit mish nan_to_num
        nansum renorm roll round.decimals rsub.Tensor sinc softplus softshrink special_entr
        special_xlog1py trace tril triu xlogy.Tensor huber_loss smooth_l1_loss multi_margin_loss
        binary_cross_entropy_backward elu_backward glu_backward hardsigmoid_backward
        hardswish_backward hardtanh_backward huber_loss_backward leaky_relu_backward
        log_sigmoid_backward logit_backward native_batch_norm_backward native_group_norm_backward
        nll_loss2d_backward _prelu_kernel_backward reflection_pad1d_backward
        reflection_pad2d_backward reflection_pad3d_backward smooth_l1_loss_backward
        softplus_backward reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d
    """,
    _of_one_type: "grid_sampler_2d heaviside linalg_cross _prelu_kernel",
    _on_images: "_adaptive_avg_pool2d channel_shuffle",
    _contiguous: "log_sigmoid_forward",
    _upsampling: """
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        upsample_trilinear3d upsample_bicubic2d
    """,
    _of_probabilities: "binary_cross_entropy",
    _by_pixel: "nll_loss2d_forward",
    _batch_norm: "native_batch_norm _native_batch_norm_legit",
}

for _caller, _names in _DECOMPOSED.items():
    for _name in _names.split():
        # What a release of torch does not decompose runs on the CPU.
        if _decomposition := _torch.decomposition_of(_name):
            kernel(_name)(functools.partial(_caller, _decomposition))


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    of_input: Tensor, of_state: Tensor, cell: Tensor, input_bias: Any = None, state_bias: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _with_bias(of_input, input_bias) + _with_bias(of_state, state_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    of_input: Tensor,
    of_state: Tensor,
    state: Tensor,
    input_bias: Any = None,
    state_bias: Any = None,
) -> tuple[Tensor, Tensor]:
    reset, keep, new = _with_bias(of_input, input_bias).chunk(3, 1)
    more_reset, more_keep, more_new = _with_bias(of_state, state_bias).chunk(3, 1)
    new = (new + (reset + more_reset).sigmoid() * more_new).tanh()
    return new + (keep + more_keep).sigmoid() * (state - new), state.new_empty(0)


# Torch's recurrent layers expect these of an accelerator. Autograd follows their operators.
for _key in (KEY, f"Autograd{KEY}"):
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, _key)
    library.impl("_thnn_fused_gru_cell", _gru_cell, _key)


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
