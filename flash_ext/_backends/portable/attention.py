"""Tiled attention in plain torch operators.

It serves devices that have no kernel of ours. It changes no tensor in place, so torch can also
differentiate and batch it, which gives the higher derivatives.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from flash_ext._backends import dropout_bits
from flash_ext._backends.portable import blocks, guard
from flash_ext._backends.portable.blocks import Block, narrow, part_of
from flash_ext._backends.portable.precision import full_precision
from flash_ext._problem import (
    MASK_BLOCK,
    STATE_STATISTICS,
    UNBOUNDED,
    BackwardInputs,
    Problem,
    compute_type,
)


def _spread(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    """Repeats grouped heads, so that `tensor` broadcasts to `leading`."""
    for dim, size in enumerate(leading):
        if tensor.shape[dim] not in (1, size):
            tensor = tensor.repeat_interleave(size // tensor.shape[dim], dim)
    return tensor


def _sum_heads(grad: Tensor, leading: Sequence[int]) -> Tensor:
    """The adjoint of `_spread` and of broadcasting."""
    for dim, size in enumerate(leading):
        if grad.shape[dim] != size:
            grad = grad.unflatten(dim, (size, grad.shape[dim] // size)).sum(dim + 1)
    return grad


def _statistics(state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's maximum, its sum made safe to divide by, and whether it is empty."""
    total = state[..., 1:STATE_STATISTICS]
    return state[..., :1], total.masked_fill(total == 0, 1), total == 0


def logsumexp(state: Tensor) -> Tensor:
    maximum, total, empty = _statistics(state)
    return (maximum + total.log()).masked_fill(empty, -math.inf)


class QueryBlock:
    """A block of queries and its tiles of scores. `tensors` replace the problem's, cut to it."""

    def __init__(
        self, problem: Problem, block: Block, tensors: Mapping[str, Any], guarded: bool
    ) -> None:
        self._guarded = guarded
        self._problem = problem = problem._replace(
            **{n: t for n, t in tensors.items() if n in Problem._fields}
        )
        self._block = block
        self._dtype = compute_type(problem.query.dtype)
        self._leading = problem.query.shape[:-2]
        width = max(problem.query.shape[-1], 1)
        self._scale = width**-0.5 if problem.scale is None else problem.scale
        self._query = problem.query.to(self._dtype) * self._scale
        self._key_blocks = blocks.pieces(block.keys, problem.block_keys)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The unrounded result, and each row's maximum and sum, by the online softmax."""
        # A finite start spares a row with no key the case -inf - -inf.
        maximum = self._query.new_full((*self._query.shape[:-1], 1), torch.finfo(self._dtype).min)
        total = torch.zeros_like(maximum)
        if (sinks := self._problem.sinks) is not None:
            maximum = torch.maximum(maximum, sinks.detach())
            total = (sinks - maximum).exp()
        out = self._query.new_zeros(*self._query.shape[:-1], self._problem.value.shape[-1])
        for keys in self._key_blocks:
            scores = self._bias(self._capped_products(keys), keys)
            new_maximum = maximum
            if keys:
                new_maximum = torch.maximum(maximum, scores.detach().amax(-1, keepdim=True))
            weights, decay = (scores - new_maximum).exp(), (maximum - new_maximum).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            values = self._load(self._problem.value, keys)
            out = out * decay + self._sum(self._drop(weights, keys), values, scores)
            maximum = new_maximum
        return out / total.masked_fill(total == 0, 1), torch.cat([maximum, total], -1)

    def backward(
        self,
        out: Tensor,
        state: Tensor,
        out_grad: Tensor,
        lse_grad: Tensor | None,
        names: Sequence[str],
    ) -> dict[str, Tensor]:
        """This block's share of the gradients of the fields named."""
        problem, (maximum, total, empty) = self._problem, _statistics(state)
        masks = {name: getattr(problem, name) for name in names if name.endswith("mask")}
        out_grad = out_grad.to(self._dtype)
        delta = (out_grad * out).sum(-1, keepdim=True)
        shift = 0.0 if lse_grad is None else torch.where(empty, 0, lse_grad)
        delta = delta - shift
        query_grad = torch.zeros_like(self._query)
        parts: dict[str, list[Tensor]] = {name: [] for name in ("key", "value", *masks)}
        for keys in self._key_blocks:
            products = self._capped_products(keys)
            scores = self._bias(products, keys)
            weights = self._seen((scores - maximum).exp() / total, scores)
            weight_grad = self._drop(self._inner(out_grad, self._load(problem.value, keys)), keys)
            score_grad = weights * self._seen(weight_grad - delta, scores)
            # Where one key has all the weight, that difference is only rounding, or NaN.
            score_grad = torch.where(weights == 1, 0 * score_grad + shift, score_grad)
            for name, mask in masks.items():
                parts[name].append(score_grad.sum_to_size(part_of(mask, keys, -1).shape))
            if problem.softcap:
                score_grad = score_grad * (
                    1 - (self._seen(products, scores) / problem.softcap).square()
                )
            query_grad = query_grad + self._sum(score_grad, self._load(problem.key, keys), scores)
            shares = {
                "key": self._sum(score_grad.mT, self._query, scores.mT),
                "value": self._sum(self._drop(weights, keys).mT, out_grad, scores.mT),
            }
            for name, share in shares.items():
                parts[name].append(_sum_heads(share, problem.key.shape[:-2]))

        grads = {name: self._join(name, parts[name]) for name in parts}
        if problem.sinks is not None:
            sink_weights = (problem.sinks - maximum).exp() / total
            grads["sinks"] = (-sink_weights * delta).sum_to_size(problem.sinks.shape)
        return {"query": query_grad * self._scale, **grads}

    def _join(self, name: str, parts: list[Tensor]) -> Tensor:
        """A gradient over all keys, from its parts on the blocks of keys that were seen."""
        unseen = (self._block.keys.start, self._problem.key.shape[-2] - self._block.keys.stop)
        if name in ("key", "value"):
            return F.pad(torch.cat(parts, -2), (0, 0, *unseen))
        if blocks.broadcasts_along(getattr(self._problem, name), -1):
            return sum(parts[1:], parts[0])
        return F.pad(torch.cat(parts, -1), unseen)

    def _inner(self, left: Tensor, right: Tensor) -> Tensor:
        return guard.inner_products(left, right) if self._guarded else left @ right.mT

    def _sum(self, tile: Tensor, rows: Tensor, scores: Tensor) -> Tensor:
        return guard.weighted_sum(tile, rows, scores == -math.inf) if self._guarded else tile @ rows

    def _seen(self, tile: Tensor, scores: Tensor) -> Tensor:
        return tile.masked_fill(scores == -math.inf, 0) if self._guarded else tile

    def _load(self, tensor: Tensor, keys: range) -> Tensor:
        return _spread(narrow(tensor, keys).to(self._dtype), self._leading)

    def _indices(self, indices: range) -> Tensor:
        return torch.arange(indices.start, indices.start + len(indices), device=self._query.device)

    def _capped_products(self, keys: range) -> Tensor:
        products = self._inner(self._query, self._load(self._problem.key, keys))
        cap = self._problem.softcap
        return cap * torch.tanh(products / cap) if cap else products

    def _bias(self, scores: Tensor, keys: range) -> Tensor:
        """Adds ALiBi, the masks and the window."""
        problem = self._problem
        rows, columns = self._indices(self._block.rows)[:, None], self._indices(keys)
        ahead = columns - rows * (not problem.same_position) - self._block.origin
        if problem.alibi_slopes is not None:
            scores = scores - problem.alibi_slopes * ahead.abs()
        tiles = [part_of(mask, keys, -1) for mask in problem.masks if mask is not None]
        for tile in tiles:
            scores = scores if tile.dtype == torch.bool else scores + tile.to(self._dtype)
        for tile in tiles:
            if tile.dtype != torch.bool:
                scores = scores.masked_fill(tile == -math.inf, -math.inf)
            else:
                scores = scores.masked_fill(tile if problem.true_blocks else ~tile, -math.inf)
        if problem.block_map is not None and problem.block_pool is not None:
            block = problem.block_map[..., rows // MASK_BLOCK, columns // MASK_BLOCK]
            keep = problem.block_pool[block, rows % MASK_BLOCK, columns % MASK_BLOCK]
            scores = scores.masked_fill(~keep, -math.inf)
        for distance, limit in ((-ahead, problem.left), (ahead, problem.right)):
            if limit != UNBOUNDED:
                scores = scores.masked_fill(distance > limit, -math.inf)
        return scores

    @cached_property
    def _bits(self) -> dropout_bits.DropoutBits:
        seed, probability = self._problem.seed, self._problem.dropout_p
        assert seed is not None, "dropout needs a seed"
        return dropout_bits.DropoutBits(seed, probability, self._leading, self._query.device)

    def _drop(self, tile: Tensor, keys: range) -> Tensor:
        if self._problem.dropout_p == 0:
            return tile
        rows = self._indices(self._block.rows)[:, None] + self._problem.first_query
        keep = self._bits.keep(rows, self._indices(keys) + self._problem.first_key)
        return tile * keep * dropout_bits.gain(self._problem.dropout_p)


def by_query(problem: Problem) -> dict[str, Tensor | None]:
    return {name: getattr(problem, name) for name in blocks.BY_QUERY if name in Problem._fields}


def needs_guard(problem: Problem, *others: Tensor | None) -> bool:
    """`others` are what the backward multiplies besides the query, key and value."""
    unbounded = problem.left == problem.right == UNBOUNDED
    if unbounded and all(mask is None for mask in (*problem.masks, problem.block_map)):
        return False
    return guard.is_needed([problem.query, problem.key, problem.value, *others])


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The unrounded result and the row statistics."""
    problem = blocks.without_pages(problem)
    guarded = needs_guard(problem)
    with full_precision(problem.query.device):
        results = [
            QueryBlock(problem, block, blocks.cut(by_query(problem), block.rows), guarded).forward()
            for block in blocks.query_blocks(problem)
        ]
    outs, statistics = zip(*results, strict=True)
    return torch.cat(outs, -2), torch.cat(statistics, -2)


def backward(problem: Problem, inputs: BackwardInputs) -> dict[str, Tensor]:
    """The unrounded gradients that are wanted, by the names of their fields."""
    if problem.page_rows is not None:
        raise RuntimeError("flash_ext: attention over a paged cache has no backward")
    names = inputs.gradient_names
    total = blocks.GradientSum({name: getattr(problem, name) for name in names})
    tensors = {**by_query(problem), "out_grad": inputs.out_grad, "lse_grad": inputs.lse_grad}
    guarded = needs_guard(problem, inputs.out, inputs.out_grad, inputs.lse_grad)
    with full_precision(problem.query.device):
        for block in blocks.query_blocks(problem):
            part = blocks.cut(tensors, block.rows)
            saved = narrow(inputs.out, block.rows), narrow(inputs.state, block.rows)
            grads = part["out_grad"], part.get("lse_grad")
            total.add(QueryBlock(problem, block, part, guarded).backward(*saved, *grads, names))
    return total.result()
