"""Attention together with its weights, for `MultiheadAttention`'s callers who ask for them.

This serves plain eager calls on our native kernels, with no soft cap, sinks or grouped heads.
"""

from typing import Any

import torch
from torch import Tensor

from flash_ext._backends.portable.precision import full_precision
from flash_ext._ops.attention_function import gradients, restore, save, with_seed
from flash_ext._ops.attention_operators import empty_results, schema_of
from flash_ext._ops.dispatch import Operator, needs_grad
from flash_ext._problem import DIFFERENTIABLE, Problem


def _empty_results(query: Tensor, average: bool, *fields: Any) -> tuple[Tensor, ...]:
    out, lse, state = empty_results(*fields)
    *batch, heads, queries, _ = query.shape
    heads = min(heads, 1) if average else heads
    return out, lse, state, state.new_empty(*batch, heads, queries, Problem(*fields).key.shape[-2])


attention_with_weights = Operator(
    f"attention_with_weights(Tensor on_device, bool average, {schema_of(Problem)})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    None,
    _empty_results,
)
"""Adds to attention's results its weights after dropout, in the compute type.

They are `(..., H, L, S)`, or their mean `(..., 1, L, S)`.
"""


class AttentionWithWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, average: bool, *problem: Any) -> tuple[Tensor, Tensor]:
        out, _, state, weights = attention_with_weights.run((problem[0], average, *problem))
        ctx.average = average
        save(ctx, problem, out, state)
        return out, weights

    @staticmethod
    def backward(ctx: Any, *result_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        fields, (out, state) = restore(ctx)
        (out_grad, weights_grad), needed = result_grads, ctx.needs_input_grad[1:]
        grads: dict[str, Any] = {}
        if out_grad is not None:
            through_out = gradients(fields, (out, state, out_grad, None), needed)
            grads.update(zip(DIFFERENTIABLE, through_out, strict=True))
        if weights_grad is not None:
            problem = Problem(*fields)
            score_grad = _score_grad(problem, weights_grad, ctx.average)
            wanted = dict(zip(DIFFERENTIABLE, needed, strict=False))
            for name, grad in _through_scores(problem, score_grad, wanted).items():
                grads[name] = grad if grads.get(name) is None else grads[name] + grad
        return None, *map(grads.get, Problem._fields)


def _score_grad(problem: Problem, grad: Tensor, averaged: bool) -> Tensor:
    """Only a loss that depends on the weights needs this, which builds those of every head."""
    _, weights = AttentionWithWeights.apply(False, *problem._replace(dropout_p=0.0))
    kept = AttentionWithWeights.apply(False, *problem)[1] if problem.dropout_p > 0 else weights
    terms = kept * (grad / weights.shape[-3] if averaged else grad)
    return torch.addcmul(terms, weights, terms.sum(-1, keepdim=True), value=-1)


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
    learns = needs_grad(problem[: len(DIFFERENTIABLE)])
    problem = with_seed(problem)._replace(for_backward=learns)
    out, weights = AttentionWithWeights.apply(average, *problem)
    return out, weights.to(out.dtype)
