"""The weights of attention, for `MultiheadAttention`'s callers who ask for them.

The kernels recompute them from the forward's state. This serves plain eager calls, with neither a
soft cap nor sinks nor grouped heads.
"""

from typing import Any

import torch
from torch import Tensor

from flash_ext._backends.portable.precision import full_precision
from flash_ext._ops.attention_function import FlashAttention, restore, save, with_seed
from flash_ext._ops.attention_operators import schema_of
from flash_ext._ops.dispatch import Operator
from flash_ext._problem import DIFFERENTIABLE, Problem


def _empty_weights(state: Tensor, average: bool, *fields: Any) -> Tensor:
    *batch, heads, queries, _ = fields[0].shape
    return state.new_empty(
        *batch, min(heads, 1) if average else heads, queries, fields[1].shape[-2]
    )


attention_weights = Operator(
    f"attention_weights(Tensor state, bool average, {schema_of(Problem)}) -> Tensor",
    None,
    _empty_weights,
)
"""Returns `(..., H, L, S)` after dropout, or the mean `(..., 1, L, S)`, in the compute type."""


class Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: Tensor, average: bool, *problem: Any) -> Tensor:
        ctx.average = average
        save(ctx, problem, state)
        return attention_weights.run((state, average, *problem))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """It runs only if a loss depends on the weights, and then builds those of every head."""
        fields, (state,) = restore(ctx)
        problem, grads = Problem(*fields), {}
        needed = dict(zip(DIFFERENTIABLE, ctx.needs_input_grad[2:], strict=False))
        if grad is not None:
            weights = Weights.apply(state, False, *problem._replace(dropout_p=0.0))
            kept = Weights.apply(state, False, *problem) if problem.dropout_p > 0 else weights
            terms = kept * (grad / weights.shape[-3] if ctx.average else grad)
            score_grad = torch.addcmul(terms, weights, terms.sum(-1, keepdim=True), value=-1)
            grads = _through_scores(problem, score_grad, needed)
        return None, None, *map(grads.get, Problem._fields)


def _through_scores(problem: Problem, grad: Tensor, needed: dict[str, bool]) -> dict[str, Tensor]:
    masks = {name: getattr(problem, name) for name in ("mask", "second_mask") if needed[name]}
    grads = {name: grad.sum_to_size(mask.shape) for name, mask in masks.items()}
    scale = problem.query.shape[-1] ** -0.5 if problem.scale is None else problem.scale
    for name, tile, other in (("query", grad, problem.key), ("key", grad.mT, problem.query)):
        if needed[name]:
            # A NaN that is seen has spoilt `grad` already, and one that is hidden must not.
            finite = torch.where(other.abs() < torch.inf, other, 0).to(grad.dtype)
            with full_precision(grad.device):
                grads[name] = tile @ finite * scale
    return grads


def attend_with_weights(problem: Problem, average: bool) -> tuple[Tensor, Tensor]:
    """The result, and the weights that gave it, of which `average` takes the heads' mean."""
    problem = with_seed(problem)
    out, _, state = FlashAttention.apply(*problem)
    return out, Weights.apply(state, average, *problem).to(out.dtype)
