"""Attention with its derivatives."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from flash_ext._backends import cuda, dropout_bits
from flash_ext._backends.portable import higher_derivatives
from flash_ext._ops.attention_operators import attention, attention_backward
from flash_ext._ops.snapshots import snapshot
from flash_ext._problem import (
    BIASES,
    DIFFERENTIABLE,
    OPERANDS,
    TENSORS,
    BackwardInputs,
    Problem,
    split_backward,
)

_SCALARS = tuple(name for name in Problem._fields if name not in TENSORS)
_tensors_of = itemgetter(*map(Problem._fields.index, TENSORS))
_scalars_of = itemgetter(*map(Problem._fields.index, _SCALARS))
_in_order = itemgetter(*map((*TENSORS, *_SCALARS).index, Problem._fields))
# The caller may change these before the backward, as torch allows.
_OURS = ("seed", "block_map", "block_pool", "page_rows")
_COPIED = [index for index, name in enumerate(TENSORS) if name not in (*OPERANDS, *_OURS)]
_SEED, _FOR_BACKWARD = map(Problem._fields.index, ("seed", "for_backward"))
_NO_GRADIENTS = (None,) * (len(Problem._fields) - len(DIFFERENTIABLE))


def save(ctx: Any, problem: tuple[Any, ...], *others: Tensor | None) -> None:
    tensors = list(_tensors_of(problem))
    for index in _COPIED:
        if tensors[index] is not None:
            tensors[index] = snapshot(tensors[index], tensors[0], tensors[1])
    ctx.scalars = _scalars_of(problem)
    ctx.save_for_backward(*tensors, *others)
    ctx.set_materialize_grads(False)


def restore(ctx: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """What `save` was given."""
    saved, count = ctx.saved_tensors, len(TENSORS)
    return _in_order(saved[:count] + ctx.scalars), saved[count:]


class FlashAttention(torch.autograd.Function):
    """Exact attention that keeps two numbers per query, and recomputes its tiles in the backward.

    `flash_ext.scaled_dot_product_attention` is the checked way to call it.
    """

    @classmethod
    def apply(cls, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Takes query, key and value, and optionally the further fields of a `Problem`, in order.

        Returns the result, the logsumexp if `lse_wanted`, and the backward's state.
        """
        return attention.call(with_seed(Problem(*fields)))

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        problem = (*fields[:_FOR_BACKWARD], True, *fields[_FOR_BACKWARD + 1 :])
        out, lse, state = attention.run(problem)
        save(ctx, problem, out, state)
        ctx.mark_non_differentiable(state)
        return out, lse, state

    @staticmethod
    def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, (out, state) = restore(ctx)
        out_grad, lse_grad, _ = result_grads
        if lse_grad is not None and not Problem(*problem).lse_wanted:
            lse_grad = None  # of an empty tensor
        if out_grad is None:
            out_grad = out.new_zeros(()).expand_as(out)
        grads = gradients(problem, (out, state, out_grad, lse_grad), ctx.needs_input_grad)
        return *grads, *_NO_GRADIENTS


def gradients(
    problem: tuple[Any, ...], given: tuple[Any, ...], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Those of the `DIFFERENTIABLE` fields. `given` are the tensors of `BackwardInputs`."""
    needed = needed[: len(DIFFERENTIABLE)]
    grads = attention_backward.call((*given, *needed[-len(BIASES) :], *problem))
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


class FlashAttentionBackward(torch.autograd.Function):
    """Keeps first derivatives on the kernels even where a graph of them is recorded."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, problem = split_backward(arguments)
        ctx.computed = inputs.gradient_names
        save(ctx, problem, inputs.out_grad, inputs.lse_grad)
        return attention_backward.run(arguments)

    @staticmethod
    def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, (out_grad, lse_grad) = restore(ctx)
        cotangents = {
            name: cotangent
            for name, cotangent in zip(DIFFERENTIABLE, result_grads, strict=True)
            if cotangent is not None and name in ctx.computed
        }
        given = {"out_grad": out_grad, "lse_grad": lse_grad}
        # The result and the state are functions of the inputs, and counted in their gradients.
        names = (*BackwardInputs._fields, *Problem._fields)
        needed = [
            name
            for name, need in zip(names, ctx.needs_input_grad, strict=True)
            if need and name in (*DIFFERENTIABLE, *given)
        ]
        grads = {}
        if cotangents and needed:
            grads = higher_derivatives.double_backward(Problem(*problem), given, cotangents, needed)
        return tuple(map(grads.get, names))


attention.differentiate(FlashAttention, higher_derivatives.forward)
attention_backward.differentiate(FlashAttentionBackward, higher_derivatives.backward)


def with_seed(problem: Problem) -> Problem:
    if problem.dropout_p > 0 and problem.seed is None:
        return Problem._make((*problem[:_SEED], dropout_bits.draw_seed(), *problem[_SEED + 1 :]))
    return problem


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    """The result and the `(..., L, 1)` logsumexp of a problem that has been checked."""
    if problem.query.is_cuda and (out := cuda.fused_attention(problem)) is not None:
        return out, out.new_empty(0)
    return attention.call(with_seed(problem))[:2]
