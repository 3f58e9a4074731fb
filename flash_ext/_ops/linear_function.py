"""The fused linear layer with its derivatives."""

from typing import Any

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext._backends import dropout_bits
from flash_ext._backends.portable import linear as portable
from flash_ext._backends.portable.linear import Activation
from flash_ext._ops.linear_operators import linear, linear_backward


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        x, weight, bias, residual, seed, *ctx.options = arguments
        activation = ctx.options[1]
        if activation == Activation.RELU and residual is not None:
            raise ValueError("ReLU takes no residual")
        out, product = linear.run(arguments)
        saved = (None, out, x if weight is None else product)[activation]
        if activation != Activation.GELU:  # whose second derivative recomputes the product
            x, bias = x if ctx.needs_input_grad[1] else None, None
            if weight is not None and not ctx.needs_input_grad[0]:
                weight = weight.new_zeros(()).expand_as(weight)  # as in torch, it may then change
        ctx.save_for_backward(x, weight, saved, seed, bias)
        if product is not None:
            ctx.mark_non_differentiable(product)
        ctx.set_materialize_grads(False)
        return out, product

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        out_grad, wanted = out_grads[0], ctx.needs_input_grad[:3]
        if out_grad is None:
            return (None,) * 7
        x, weight, saved, seed, bias = ctx.saved_tensors
        # Only the portable backward can be differentiated again.
        again = torch.is_grad_enabled() or _torch.in_forward_mode()
        if again and weight is not None and ctx.options[1] == Activation.GELU:
            saved = portable.forward(x, weight, bias, None, None, 0, Activation.NONE)[0]
        arguments = (out_grad, x, weight, saved, seed, *ctx.options, *wanted)
        grads = portable.backward(*arguments) if again else linear_backward.run(arguments)
        return (
            *(grad if needed else None for grad, needed in zip(grads, wanted, strict=True)),
            out_grad if ctx.needs_input_grad[3] else None,
            *(None,) * 3,
        )


linear.differentiate(Linear, portable.forward)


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
    return linear.call((x, weight, bias, residual, seed, dropout_p, activation))[0]
