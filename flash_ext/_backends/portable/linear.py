"""The linear operators in plain torch operators. `_ops/linear_operators.py` describes them."""

import math
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import functional as F

from flash_ext._backends import dropout_bits
from flash_ext._backends.portable.precision import full_precision


class Activation:
    NONE: Final = 0
    RELU: Final = 1  # takes no residual, because its backward reads the result
    GELU: Final = 2


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _drop(x: Tensor, seed: Any, probability: float) -> Tensor:
    if probability == 0:
        return x
    rows, columns = (torch.arange(size, device=x.device) for size in _rows(x).shape)
    keep = dropout_bits.DropoutBits(seed, probability, (), x.device).keep(rows[:, None], columns)
    return torch.where(keep.reshape(x.shape), x * dropout_bits.gain(probability), 0)


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, bias, residual, seed, dropout_p, activation = arguments
    with full_precision(x.device):
        product = x.clone() if weight is None else F.linear(x, weight, bias)
    out = product if activation == Activation.NONE else (F.relu, F.gelu)[activation - 1](product)
    out = _drop(out, seed, dropout_p)
    out = out if residual is None else out + residual
    keeps_product = weight is not None and activation == Activation.GELU
    return out.contiguous(), product.contiguous() if keeps_product else x.new_empty(0)


def _weight_grad(grad: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
    """It lies as the weight does, which saves autograd a copy."""
    by_column = weight is not None and weight.stride(0) == 1 and weight.stride(1) > 1
    return (x.mT @ grad).mT if by_column else grad.mT @ x


def backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out_grad, x, weight, saved, seed, dropout_p, activation, *wanted = arguments
    grad = _drop(out_grad, seed, dropout_p)
    if activation == Activation.RELU:
        grad = grad.masked_fill(saved <= 0, 0)
    elif activation == Activation.GELU:
        grad = torch.ops.aten.gelu_backward(grad, saved)
    grad = grad.contiguous()
    with full_precision(grad.device):
        return (
            (grad.clone() if weight is None else grad @ weight) if wanted[0] else grad.new_empty(0),
            _weight_grad(_rows(grad), _rows(x), weight) if wanted[1] else grad.new_empty(0),
            _rows(grad).sum(0) if wanted[2] else grad.new_empty(0),
        )
