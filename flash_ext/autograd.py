"""The derivatives of attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext import higher_order, ops
from flash_ext.derivatives import bare_apply, below_autograd, differentiate, needs_grad
from flash_ext.problem import DIFFERENTIABLE, FIELDS, OPERANDS, TENSORS, Problem, gradient_names
from flash_ext.snapshots import snapshot

_GRADIENTS = len(DIFFERENTIABLE)
_SEED = Problem._fields.index("seed")
_DEFAULTS = (None, None, None, *Problem._field_defaults.values(), False, True)
_BACKWARD_TENSORS = (*Problem._fields, "out", "state", "out_grad", "lse_grad")


def _kept(tensors: Sequence[Any]) -> list[Tensor | None]:
    """A problem's tensors for its backward. Masks and the like stay the caller's to change."""
    kept = list(tensors)
    for index in range(len(OPERANDS), len(kept)):
        if kept[index] is not None and index != _SEED:
            kept[index] = snapshot(kept[index], kept[0], kept[1])
    return kept


def _save(ctx: Any, arguments: Sequence[Any], *tensors: Tensor | None) -> None:
    ctx.options = arguments[TENSORS:FIELDS]
    ctx.save_for_backward(*_kept(arguments[:TENSORS]), *tensors)
    ctx.set_materialize_grads(False)


class FlashAttention(torch.autograd.Function):
    """Exact attention that keeps two numbers per query, and recomputes its tiles in the backward.

    `apply` takes the fields of a `flash_ext.problem.Problem` in order, of which query, key and
    value are required. It returns the result, the logsumexp if wanted, and the backward's state.
    `flash_ext.scaled_dot_product_attention` is the checked way to call it.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        if type(arguments[-1]) is list:  # from `record`
            ctx.options, (out, _, state) = arguments[-1]
            ctx.save_for_backward(*_kept(arguments[:-1]), out, state)
            return out
        arguments += _DEFAULTS[len(arguments) :]
        out, lse, state = below_autograd(ops.attention, arguments)
        _save(ctx, arguments, out, state)
        ctx.mark_non_differentiable(*([state] if arguments[FIELDS] else [lse, state]))
        return out, lse, state

    @staticmethod
    def backward(
        ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None = None, _: None = None
    ) -> tuple[Tensor | None, ...]:
        *tensors, out, state = ctx.saved_tensors
        if out_grad is None:
            out_grad = out.new_zeros(()).expand_as(out)
        needed = ctx.needs_input_grad
        wanted = (*needed, False, False, False)[3:_GRADIENTS]
        grads = _attention_backward(*tensors, *ctx.options, out, state, out_grad, lse_grad, *wanted)
        given = [grad if need else None for grad, need in zip(grads, needed, strict=False)]
        return *given, *(None,) * (len(needed) - len(given))


class FlashAttentionBackward(torch.autograd.Function):
    """Keeps first derivatives on the kernels even where a graph of them is recorded."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        _, _, out_grad, lse_grad, *wanted = arguments[FIELDS:]
        ctx.computed = gradient_names(wanted)
        _save(ctx, arguments, out_grad, lse_grad)
        return below_autograd(ops.attention_backward, arguments)

    @staticmethod
    def backward(ctx: Any, *out_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *tensors, out_grad, lse_grad = ctx.saved_tensors
        cotangents = {
            name: cotangent
            for name, cotangent in zip(DIFFERENTIABLE, out_grads, strict=True)
            if cotangent is not None and name in ctx.computed
        }
        given = {"out_grad": out_grad, "lse_grad": lse_grad}
        # The result and the state are functions of the inputs, and counted in their gradients.
        needed = [
            name
            for name, need in zip(_BACKWARD_TENSORS, ctx.needs_input_grad, strict=False)
            if need and name in (*DIFFERENTIABLE, *given)
        ]
        grads = {}
        if cotangents and needed:
            problem = Problem(*tensors, *ctx.options)
            grads = higher_order.double_backward(problem, given, cotangents, needed)
        return *map(grads.get, _BACKWARD_TENSORS), None, None, None


_attention = differentiate(ops.library, ops.attention, FlashAttention, higher_order.forward)
_attention_backward = differentiate(
    ops.library, ops.attention_backward, FlashAttentionBackward, higher_order.backward
)

record = bare_apply(FlashAttention)
"""`record(query, key, value, mask, [other fields, results])` gives the derivatives to a result that
is already there. Autograd spends time on each input and output, so this form has the fewest."""


def attend(problem: Problem, lse_wanted: bool) -> tuple[Tensor, Tensor]:
    """The differentiable result and `(..., L, 1)` logsumexp of a problem that has been checked."""
    # Under vmap, a tensor does not show that a gradient will be asked of it.
    for_backward = needs_grad(problem[:_GRADIENTS]) or (
        torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()
    )
    return _attention(*problem, lse_wanted, for_backward)[:2]
