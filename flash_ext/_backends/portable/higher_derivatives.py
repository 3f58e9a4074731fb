"""Forward-mode and second derivatives of attention, from the portable algorithm."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext._backends.portable import attention as portable
from flash_ext._backends.portable import blocks
from flash_ext._backends.portable.precision import full_precision
from flash_ext._problem import DIFFERENTIABLE, OPERANDS, Problem, split_backward


def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The attention operator, in operators whose tangents torch can follow."""
    problem = Problem(*arguments)
    out, state = portable.forward(problem)
    lse = portable.logsumexp(state) if problem.lse_wanted else problem.query.new_empty(0)
    return out.to(problem.query.dtype), lse, state


def backward(*arguments: Any) -> tuple[Tensor, ...]:
    """Its backward likewise. The saved state has no tangent, so it is recomputed."""
    inputs, problem = split_backward(arguments)
    out, state = portable.forward(problem)
    grads = portable.backward(problem, inputs._replace(out=out, state=state))
    grads.update({name: grads[name].to(problem.query.dtype) for name in OPERANDS})
    return tuple(grads.get(name, inputs.out.new_empty(0)) for name in DIFFERENTIABLE)


def double_backward(
    problem: Problem,
    given: Mapping[str, Tensor | None],
    cotangents: Mapping[str, Tensor],
    needed: Sequence[str],
) -> dict[str, Tensor]:
    """Pulls cotangents of the gradients back to the fields, `out_grad` and `lse_grad` named.

    `given` holds the last two. The gradients are sums over blocks of queries, so only one block's
    graph is alive at a time.
    """
    tensors = {**portable.by_query(problem), "key": problem.key, "value": problem.value, **given}
    guarded = portable.needs_guard(problem, *given.values())

    def weighted_gradients(block: blocks.Block, varied: dict[str, Tensor]) -> Tensor:
        part = {**blocks.cut(tensors, block.rows), **varied}
        tiles = portable.QueryBlock(problem, block, part, guarded)
        grads = tiles.backward(
            *tiles.forward(), part["out_grad"], part.get("lse_grad"), list(cotangents)
        )
        weights = blocks.cut(cotangents, block.rows)
        return torch.stack([(grads[name] * weights[name]).sum() for name in weights]).sum()

    inputs: dict[str, Any] = {name: tensors[name] for name in needed}
    total = blocks.GradientSum(inputs)
    with full_precision(problem.query.device):
        for block in blocks.query_blocks(problem):
            share = torch.func.grad(functools.partial(weighted_gradients, block))
            total.add(share(blocks.cut(inputs, block.rows)))
    return total.result()
