"""Attention under a `score_mod`, for a few queries at a time.

Torch computes their scores, and our kernel takes those as the mask of a problem whose own scores
are zero. The backward computes them again. Nothing outlives a part, since even small allocations
would keep the heap from reusing the large ones between them.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flash_ext import _torch
from flash_ext._arguments.block_masks import Blocks
from flash_ext._arguments.recorded import Recorded
from flash_ext._backends.portable import guard
from flash_ext._backends.portable.precision import full_precision
from flash_ext._ops.attention_function import attend
from flash_ext._problem import HIDDEN_BLOCK, KEPT_BLOCK, MASK_BLOCK, Problem, compute_type
from flash_ext.errors import ArgumentError

_SCORES_AT_ONCE = 1 << 19
_LEAST_ROWS = 32


class _Part(NamedTuple):
    """Some queries, the keys that any of them sees, and which sees which."""

    rows: slice
    columns: Tensor
    keep: Tensor | None
    span: slice | None  # the same as `columns`, if they leave no gap

    def of(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        seen = self.span or self.columns
        return [query[:, :, self.rows], key[:, :, seen], value[:, :, seen]]


def _parts(query: Tensor, keys: int, blocks: Blocks | None) -> Iterator[_Part]:
    device, length = query.device, query.shape[2]
    columns, entries = torch.arange(keys, device=device), None
    span: slice | None = slice(None)
    for row, first in enumerate(range(0, length, MASK_BLOCK)):
        if blocks is not None:
            entries = blocks.map_on_host[:, :, row]
            seen = (entries != HIDDEN_BLOCK).flatten(0, 1).any(0).nonzero()[:, 0]
            if len(seen) == 0:
                continue
            entries = entries[:, :, seen]
            entries = None if (entries == KEPT_BLOCK).all() else entries.to(device)
            columns = (
                seen[:, None] * MASK_BLOCK + torch.arange(MASK_BLOCK, device="cpu")
            ).flatten()
            columns = columns[columns < keys]
            begin, end = int(columns[0]), int(columns[-1]) + 1
            span = slice(begin, end) if end - begin == len(columns) else None
            columns = columns.to(device)
        count = max(_SCORES_AT_ONCE // (math.prod(query.shape[:2]) * len(columns)), _LEAST_ROWS)
        height = min(MASK_BLOCK, length - first)
        for start in range(0, height, count):
            stop, keep = min(start + count, height), None
            if blocks is not None and entries is not None:
                keep = blocks.pool[:, start:stop][entries].transpose(2, 3).flatten(3)
                keep = keep[..., : len(columns)]
            yield _Part(slice(first + start, first + stop), columns, keep, span)


def _attend_part(
    score_mod: Recorded, part: _Part, tensors: list[Tensor], is_guarded: bool = False
) -> tuple[Tensor, Tensor]:
    """`is_guarded` is slow, and keeps even a hidden NaN out of the gradients."""
    query, key, value, *captured = tensors
    grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    with full_precision(query.device):
        scores = guard.inner_products(grouped, key) if is_guarded else grouped @ key.mT
        scores = scores.view(*query.shape[:3], -1)
        if is_guarded and part.keep is not None:
            batch, heads, rows, at = places = part.keep.expand_as(scores).nonzero().unbind(1)
            modify = score_mod.mapped(captured, range(5))
            kept = scores[places]
            if len(kept) > 0:
                kept = modify(kept, batch, heads, rows + part.rows.start, part.columns[at])
            scores = torch.zeros_like(scores).index_put(places, kept.to(query.dtype))
        else:
            batch, heads, rows = (torch.arange(n, device=query.device) for n in query.shape[:3])
            modify = score_mod.mapped(captured, (0, 1), (0, 2), (0, 3), (0, 4))
            scores = modify(scores, batch, heads, rows + part.rows.start, part.columns)
            scores = scores.to(query.dtype)
    blank = query.new_zeros(())
    operands = blank.expand(*query.shape[:3], 1), blank.expand(*key.shape[:3], 1), value
    return attend(Problem(*operands, scores, part.keep, lse_wanted=True))


class _Modified(torch.autograd.Function):
    """Its tensors are the scaled query, the key, the value, and those that `score_mod` captures."""

    @staticmethod
    def forward(
        ctx: Any, score_mod: Recorded, blocks: Blocks | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        query, key, value, *captured = tensors
        ctx.score_mod, ctx.blocks = score_mod, blocks
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*(t.clone() if t.is_inference() else t for t in tensors))
        out = query.new_zeros(*query.shape[:3], value.shape[3])
        lse = query.new_full((*query.shape[:3], 1), -torch.inf)
        for part in _parts(query, key.shape[2], blocks):
            given = [tensor.detach() for tensor in part.of(query, key, value) + captured]
            out[:, :, part.rows], lse[:, :, part.rows] = _attend_part(score_mod, part, given)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *result_grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        needed = [n for n, need in enumerate(ctx.needs_input_grad[2:]) if need]
        attempt = functools.partial(
            _gradients, ctx.score_mod, ctx.blocks, tensors, needed, result_grads
        )
        totals = attempt(False)
        if ctx.blocks is not None and not all(total.isfinite().all() for total in totals.values()):
            totals = attempt(True)
        return None, None, *map(totals.get, range(len(tensors)))


def _gradients(
    score_mod: Recorded,
    blocks: Blocks | None,
    tensors: Sequence[Tensor],
    needed: list[int],
    result_grads: Sequence[Tensor],
    is_guarded: bool,
) -> dict[int, Tensor]:
    query, key, value, *captured = tensors
    totals = {n: torch.zeros_like(tensors[n], dtype=compute_type(tensors[n].dtype)) for n in needed}
    for part in _parts(query, key.shape[2], blocks):
        given = [tensor.detach() for tensor in part.of(query, key, value) + captured]
        leaves = [given[n].requires_grad_() for n in needed]
        with torch.enable_grad():
            results = _attend_part(score_mod, part, given, is_guarded)
        if not results[0].requires_grad:  # score_mod ignores all that needs a gradient
            break
        cotangents = [grad[:, :, part.rows] for grad in result_grads]
        grads = torch.autograd.grad(results, leaves, cotangents, materialize_grads=True)
        for n, grad in zip(needed, grads, strict=True):
            if n in (1, 2) and part.span is None:
                totals[n].index_add_(2, part.columns, grad)
            else:
                places = (part.rows, part.span, part.span)
                (totals[n][:, :, places[n]] if n < 3 else totals[n]).add_(grad)
    return totals


def attend_modified(
    problem: Problem, score_mod: Any, blocks: Blocks | None
) -> tuple[Tensor, Tensor]:
    """The result and the `(..., L, 1)` logsumexp, in the type in which they are computed."""
    if _torch.in_transform():
        raise ArgumentError("a score_mod does not work under torch.func: use autograd")
    dtype, scale = compute_type(problem.query.dtype), problem.scale
    query, key, value = (tensor.to(dtype) for tensor in problem[:3])
    query = query * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    examples = [query.new_zeros((), dtype=kind) for kind in (dtype, *[torch.int64] * 4)]
    recorded = Recorded("score_mod", score_mod, examples)
    results: Any = _Modified.apply(recorded, blocks, query, key, value, *recorded.captured())
    return results[0], results[1]
