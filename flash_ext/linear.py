"""`residual + dropout(activation(input @ weight.T + bias))` as one operator.

It stores no dropout mask, and its product is ours where that is faster than torch's. Without a
weight it is the epilogue alone.
"""

import math
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.flop_counter import register_flop_formula

from flash_ext import direct, dropout_bits
from flash_ext.autocast import full_precision
from flash_ext.derivatives import below_autograd, differentiate
from flash_ext.ops import library


class Activation:
    NONE: Final = 0
    RELU: Final = 1  # takes no residual, because its backward reads the result
    GELU: Final = 2


_OPTIONS = "Tensor? seed, float dropout_p, int activation"
# Returns the result, and the product if GELU's backward needs it.
library.define(
    f"linear(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# `saved` is GELU's input or ReLU's result. A gradient that is not wanted comes back empty.
library.define(
    f"linear_backward(Tensor out_grad, Tensor? input, Tensor? weight, Tensor? saved, {_OPTIONS}, "
    "bool input_wanted, bool weight_wanted, bool bias_wanted) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
forward_op = torch.ops.flash_ext.linear.default
backward_op = torch.ops.flash_ext.linear_backward.default


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _drop(x: Tensor, seed: Any, probability: float) -> Tensor:
    if probability == 0:
        return x
    rows, columns = (torch.arange(size, device=x.device) for size in _rows(x).shape)
    keep = dropout_bits.DropoutBits(seed, probability, (), x.device).keep(rows[:, None], columns)
    return torch.where(keep.reshape(x.shape), x * dropout_bits.gain(probability), 0)


def _portable_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, bias, residual, seed, dropout_p, activation = arguments
    with full_precision(x.device):
        product = x.clone() if weight is None else F.linear(x, weight, bias)
    out = product if activation == Activation.NONE else (F.relu, F.gelu)[activation - 1](product)
    out = _drop(out, seed, dropout_p)
    out = out if residual is None else out + residual
    keeps_product = weight is not None and activation == Activation.GELU
    return out.contiguous(), product.contiguous() if keeps_product else x.new_empty(0)


def _portable_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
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
            _rows(grad).mT @ _rows(x) if wanted[1] else grad.new_empty(0),
            _rows(grad).sum(0) if wanted[2] else grad.new_empty(0),
        )


@register_flop_formula(torch.ops.flash_ext.linear)
def _forward_flops(x: torch.Size, weight: torch.Size | None, *_: Any, **__: Any) -> int:
    return 0 if weight is None else 2 * math.prod(x) * weight[0]


@register_flop_formula(torch.ops.flash_ext.linear_backward)
def _backward_flops(out_grad: torch.Size, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    input_wanted, weight_wanted = rest[-3:-1]
    widths = (weight[-1] if weight and input_wanted else 0) + (x[-1] if weight_wanted else 0)
    return 2 * math.prod(out_grad) * widths


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, weight, bias, residual, seed, *ctx.options = arguments
        activation = ctx.options[1]
        if activation == Activation.RELU and residual is not None:
            raise ValueError("ReLU takes no residual")
        out, product = below_autograd(forward_op, arguments)
        saved = (None, out, x if weight is None else product)[activation]
        if activation != Activation.GELU:  # whose second derivative recomputes the product
            x, bias = x if ctx.needs_input_grad[1] else None, None
        ctx.save_for_backward(x, weight, saved, seed, bias)
        ctx.mark_non_differentiable(product)
        ctx.set_materialize_grads(False)
        return out, product

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        out_grad, wanted = out_grads[0], ctx.needs_input_grad[:3]
        if out_grad is None:
            return (None,) * 7
        x, weight, saved, seed, bias = ctx.saved_tensors
        backward = _backward
        if torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0:
            backward = _portable_backward  # which can be differentiated again
            if weight is not None and ctx.options[1] == Activation.GELU:
                saved = _portable_forward(x, weight, bias, None, None, 0, Activation.NONE)[0]
        grads = backward(out_grad, x, weight, saved, seed, *ctx.options, *wanted)
        return (
            *(grad if needed else None for grad, needed in zip(grads, wanted, strict=True)),
            out_grad if ctx.needs_input_grad[3] else None,
            *(None,) * 3,
        )


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return direct.call(backward_op, arguments, True) or below_autograd(backward_op, arguments)


def _register(operator: Any, portable: Any) -> None:
    def fake(*arguments: Any) -> Any:
        return portable(*arguments[:4], None, 0.0, *arguments[6:])  # dropout changes no shape

    library.impl(operator, portable, "CompositeExplicitAutograd")
    library.impl(operator, portable, "FuncTorchBatchedDecomposition")  # under vmap
    torch.library.register_fake(operator, fake, lib=library)


_register(forward_op, _portable_forward)
_register(backward_op, _portable_backward)
_forward = differentiate(library, forward_op, Linear, _portable_forward)


def fused_linear(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dropout_p: float = 0.0,
    activation: int = Activation.NONE,
    shard: int = 0,
) -> Tensor:
    """The operator's result, for tensors of one dtype. Each `shard` has a dropout of its own."""
    seed = dropout_bits.draw_seed(shard) if dropout_p > 0 else None
    return _forward(x, weight, bias, residual, seed, dropout_p, activation)[0]
