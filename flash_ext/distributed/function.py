"""Ring attention's forward and backward, from the attention operators on pairs of runs."""

from typing import Any

import torch
from torch import Tensor

from flash_ext._ops.attention_operators import attention, attention_backward
from flash_ext._ops.snapshots import snapshot
from flash_ext._problem import STATE_STATISTICS, BackwardInputs, Problem, compute_type
from flash_ext.distributed.ring import Ring, Visit
from flash_ext.distributed.sharding import Run


def _pair(problem: Problem, query: Tensor, queries: Run, visit: Visit, keys: Run) -> Problem:
    """In the compute type, so that partial results are not rounded before they are summed."""
    key, value, *mask = visit.parts(keys)
    return problem._replace(
        query=queries.of(query),
        key=key.to(query.dtype),
        value=value.to(query.dtype),
        mask=mask[0] if mask else None,
        first_query=queries.first,
        first_key=keys.first,
    )


def _merge(out: Tensor, state: Tensor, part: Tensor, part_state: Tensor) -> None:
    """Brings a result and its rows' maxima and sums up to date with those over more keys."""
    maximum = torch.maximum(state[..., :1], part_state[..., :1])
    ours, theirs = (s[..., 1:] * (s[..., :1] - maximum).exp() for s in (state, part_state))
    total = ours + theirs
    out.lerp_(part, theirs / total.masked_fill(total == 0, 1))
    state.copy_(torch.cat([maximum, total], -1))


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: Ring, options: Problem, query: Tensor, *travelling: Tensor
    ) -> Tensor:
        """`travelling` are key, value and the padding mask if there is one."""
        wide = query.to(compute_type(query.dtype))
        out = wide.new_zeros(*query.shape[:-1], travelling[1].shape[-1])
        state = wide.new_zeros(*query.shape[:-1], STATE_STATISTICS)
        state[..., 0] = torch.finfo(wide.dtype).min
        for visit, _ in ring.visits(travelling):
            for queries, keys in ring.pairs(visit.runs):
                part, _, part_state = attention.run(_pair(options, wide, queries, visit, keys))
                _merge(queries.of(out), queries.of(state), part, part_state)
        ctx.ring, ctx.options = ring, options
        key, value, *masks = travelling
        ctx.save_for_backward(out, state, query, key, value, *[snapshot(m, m) for m in masks])
        return out.to(query.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole row's statistics, each pair's gradients are exactly its share."""
        out, state, query, *travelling = ctx.saved_tensors
        wide, out_grad = query.to(out.dtype), out_grad.to(out.dtype)
        query_grad, *grads = (out.new_zeros(t.shape) for t in (query, *travelling[:2]))
        for visit, sums in ctx.ring.visits(travelling, grads):
            for queries, keys in ctx.ring.pairs(visit.runs):
                rows = queries.of(out), queries.of(state), queries.of(out_grad)
                inputs = BackwardInputs(*rows, None, False, False, False)
                pair = _pair(ctx.options, wide, queries, visit, keys)
                shares = attention_backward.run((*inputs, *pair))
                for total, share in zip(
                    [queries.of(query_grad), *map(keys.of, sums)], shares, strict=False
                ):
                    total += share
        return None, None, query_grad, *grads, *[None] * (len(travelling) - 2)
