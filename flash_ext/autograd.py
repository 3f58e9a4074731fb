"""The derivatives of attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext import higher_order, ops
from flash_ext.derivatives import below_autograd, differentiate, needs_grad
from flash_ext.problem import DIFFERENTIABLE, FIELDS, TENSORS, Problem


def _save(ctx: Any, arguments: Sequence[Any], *tensors: Tensor) -> None:
    ctx.options = arguments[TENSORS:FIELDS]
    ctx.save_for_backward(*arguments[:TENSORS], *tensors)
    ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> tuple[Problem, Sequence[Tensor]]:
    saved = ctx.saved_tensors
    return Problem(*saved[:TENSORS], *ctx.options), saved[TENSORS:]


class FlashAttention(torch.autograd.Function):
    """Exact attention that keeps two numbers per query, and recomputes its tiles in the backward.

    `apply` takes the fields of a `flash_ext.problem.Problem` in order, of which query, key and
    value are required, and returns the result and the backward's state.
    `flash_ext.scaled_dot_product_attention` is the checked way to call it.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        problem = Problem(*arguments[:FIELDS])
        for_backward = arguments[FIELDS] if len(arguments) > FIELDS else True
        out, state = below_autograd(ops.attention, (*problem, for_backward))
        _save(ctx, problem, out, state)
        ctx.mark_non_differentiable(state)
        return out, state

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = [*ctx.needs_input_grad, False, False][:DIFFERENTIABLE]
        grads: list[Tensor | None] = [None] * max(len(ctx.needs_input_grad), DIFFERENTIABLE)
        if out_grads[0] is not None:
            problem, (out, state) = _restore(ctx)
            results = _attention_backward(*problem, out, state, out_grads[0], *needed[3:])
            grads[:DIFFERENTIABLE] = [g if n else None for g, n in zip(results, needed, strict=True)]
        return tuple(grads)


class FlashAttentionBackward(torch.autograd.Function):
    """Keeps first derivatives on the kernels even where a graph of them is recorded."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _, _, out_grad, *ctx.masks_wanted = arguments[FIELDS:]
        _save(ctx, arguments, out_grad)
        return below_autograd(ops.attention_backward, arguments)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, (out_grad,) = _restore(ctx)
        *grads, out_grad_grad = higher_order.double_backward(
            problem, out_grad, ctx.masks_wanted, cotangents, ctx.needs_input_grad[:DIFFERENTIABLE]
        )
        # The result and the state are functions of the inputs, and counted in their gradients.
        return *grads, *[None] * (FIELDS - DIFFERENTIABLE + 2), out_grad_grad, None, None


_attention = differentiate(ops.library, ops.attention, FlashAttention, higher_order.forward)
_attention_backward = differentiate(
    ops.library, ops.attention_backward, FlashAttentionBackward, higher_order.backward
)


def attend(problem: Problem) -> Tensor:
    """The differentiable result of a problem that has been checked."""
    # Under vmap, a tensor does not show that a gradient will be asked of it.
    for_backward = needs_grad(problem[:DIFFERENTIABLE]) or (
        torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()
    )
    return _attention(*problem, for_backward)[0]
