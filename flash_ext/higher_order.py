"""Forward-mode and second derivatives of attention, from the portable algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext import ops, portable
from flash_ext.problem import DIFFERENTIABLE, Problem


def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`ops.attention` in operators that torch can differentiate."""
    problem, _ = ops.split(arguments)
    with portable.full_precision(problem.query.device):
        out, statistics = portable.forward(problem)
    return out.to(problem.query.dtype), statistics


def backward(*arguments: Any) -> tuple[Tensor, ...]:
    """`ops.attention_backward` likewise. The saved state has no tangent, so it is recomputed."""
    problem, (_, state, out_grad, *wanted) = ops.split(arguments)
    with portable.full_precision(problem.query.device):
        grads = portable.backward(problem, *portable.forward(problem), out_grad, wanted)
    dtypes = [problem.query.dtype] * 3 + [state.dtype] * 2
    return tuple(
        state.new_empty(0) if grad is None else grad.to(dtype)
        for grad, dtype in zip(grads, dtypes, strict=True)
    )


def double_backward(
    problem: Problem,
    out_grad: Tensor,
    masks_wanted: Sequence[bool],
    cotangents: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Pulls cotangents of the five gradients back to the `needed` inputs, and to `out_grad`.

    The gradients are sums over blocks of queries, so only one block's graph is alive at a time.
    """
    names = [name for name, need in zip(Problem._fields, needed, strict=False) if need]
    has_query_rows = {name: name not in ("key", "value") for name in Problem._fields[:DIFFERENTIABLE]}
    computed = [True, True, True, *masks_wanted]
    given = [
        (cotangent, by_row)
        for cotangent, by_row, used in zip(cotangents, has_query_rows.values(), computed, strict=True)
        if used
    ]

    def block_share(rows: slice, part: Problem) -> Sequence[Tensor]:
        def weighted_gradients(*inputs: Tensor) -> Tensor:
            varied: dict[str, Any] = dict(zip(names, inputs[:-1], strict=True))
            block = portable.QueryBlock(part._replace(**varied), rows, problem.query.shape[-2])
            grads = block.backward(*block.forward(), inputs[-1], masks_wanted)
            total = grads[0].new_zeros(())
            for grad, (cotangent, by_row) in zip(grads, given, strict=True):
                if cotangent is not None:
                    weight = portable.rows_of(cotangent, rows) if by_row else cotangent
                    total = total + (grad * weight).sum()
            return total

        inputs = [*(getattr(part, name) for name in names), out_grad[..., rows, :]]
        return torch.func.grad(weighted_gradients, tuple(range(len(inputs))))(*inputs)

    total = portable.GradientSum(
        [*(getattr(problem, name) for name in names), out_grad],
        [*(has_query_rows[name] for name in names), True],
    )
    with portable.full_precision(out_grad.device):
        for rows, part in portable.split_queries(problem):
            total.add(block_share(rows, part))
    grads = iter(total.result())
    return [next(grads) if need else None for need in (*needed, True)]
