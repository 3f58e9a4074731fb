"""Tiled attention in plain torch operators.

It serves devices that have no kernel of ours. It changes no tensor in place and branches on no
value, so torch can also differentiate and batch it, which gives the higher derivatives.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from flash_ext import dropout_bits
from flash_ext.problem import STATE_STATISTICS, Problem, compute_type

_DEFAULT_BLOCK = 256
_LARGEST_BLOCK = 1024


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Keeps autocast away from products that are meant to run in the compute type."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _blocks(length: int, size: int) -> list[slice]:
    """At least one block, so that an empty dimension needs no case of its own."""
    size = min(size or _DEFAULT_BLOCK, _LARGEST_BLOCK)
    return [slice(first, min(first + size, length)) for first in range(0, max(length, 1), size)]


def rows_of(tensor: Tensor, rows: slice, dim: int = -2) -> Tensor:
    """Those rows of `tensor`, or all of it if it broadcasts along them."""
    if tensor.dim() < -dim or tensor.shape[dim] == 1:
        return tensor
    return tensor.narrow(dim, rows.start, rows.stop - rows.start)


def _spread(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    """Repeats grouped heads, so that `tensor` broadcasts to `leading`."""
    for dim in range(-3, -tensor.dim() - 1, -1):
        if tensor.shape[dim] not in (1, leading[dim + 2]):
            tensor = tensor.repeat_interleave(leading[dim + 2] // tensor.shape[dim], dim)
    return tensor


def _sum_heads(grad: Tensor, leading: Sequence[int]) -> Tensor:
    """The adjoint of `_spread` and of broadcasting."""
    for dim, size in enumerate(leading):
        if grad.shape[dim] != size:
            grad = grad.unflatten(dim, (size, grad.shape[dim] // size)).sum(dim + 1)
    return grad


def _join(parts: Sequence[Tensor], like: Tensor, dim: int) -> Tensor:
    """The gradient of `like` from those of its blocks along `dim`."""
    if like.dim() < -dim or like.shape[dim] == 1:
        return sum(parts[1:], parts[0])
    return torch.cat(list(parts), dim)


class QueryBlock:
    """Some consecutive queries of a problem, and their tiles of scores.

    `problem` holds only the block's rows of the query and of the masks.
    """

    def __init__(self, problem: Problem, rows: slice, all_queries: int) -> None:
        self.problem = problem
        self._rows = rows
        self._dtype = compute_type(problem.query.dtype)
        self._leading = problem.query.shape[:-2]
        width, keys = problem.query.shape[-1], problem.key.shape[-2]
        self._scale = max(width, 1) ** -0.5 if problem.scale is None else problem.scale
        self._query = problem.query.to(self._dtype) * self._scale
        self._offset = keys - all_queries if problem.bottom_right else 0
        self._key_blocks = _blocks(keys, problem.block_keys)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The unrounded result, and each row's maximum and sum, by the online softmax."""
        # A finite start spares a row with no key the case -inf - -inf.
        maximum = self._query.new_full((*self._query.shape[:-1], 1), torch.finfo(self._dtype).min)
        total = torch.zeros_like(maximum)
        out = self._query.new_zeros(*self._query.shape[:-1], self.problem.value.shape[-1])
        for keys in filter(self._sees, self._key_blocks):
            scores = self._scores(keys)
            new_maximum = torch.maximum(maximum, scores.detach().amax(-1, keepdim=True))
            weights, decay = (scores - new_maximum).exp(), (maximum - new_maximum).exp()
            total = total * decay + weights.sum(-1, keepdim=True)
            out = out * decay + self._drop(weights, keys) @ self._load(self.problem.value, keys)
            maximum = new_maximum
        return out / total.masked_fill(total == 0, 1), torch.cat([maximum, total], -1)

    def backward(
        self, out: Tensor, state: Tensor, out_grad: Tensor, masks_wanted: Sequence[bool]
    ) -> list[Tensor]:
        """This block's share of the gradients of query, key, value and each mask wanted."""
        problem = self.problem
        masks = problem.select_masks(masks_wanted)
        maximum, total = state[..., :1], state[..., 1:STATE_STATISTICS]
        total = total.masked_fill(total == 0, 1)
        out_grad = out_grad.to(self._dtype)
        delta = (out_grad * out).sum(-1, keepdim=True)
        query_grad = torch.zeros_like(self._query)
        by_key_block = []
        for keys in self._key_blocks:
            key, value = self._load(problem.key, keys), self._load(problem.value, keys)
            mask_tiles = [rows_of(mask, keys, -1) for mask in masks]
            if not self._sees(keys):
                unseen = [problem.key[..., keys, :], problem.value[..., keys, :], *mask_tiles]
                by_key_block.append([torch.zeros_like(t, dtype=self._dtype) for t in unseen])
                continue
            weights = (self._scores(keys) - maximum).exp() / total
            score_grad = weights * (self._drop(out_grad @ value.mT, keys) - delta)
            query_grad = query_grad + score_grad @ key
            by_key_block.append(
                [
                    _sum_heads(score_grad.mT @ self._query, problem.key.shape[:-2]),
                    _sum_heads(self._drop(weights, keys).mT @ out_grad, problem.key.shape[:-2]),
                    *(score_grad.sum_to_size(tile.shape) for tile in mask_tiles),
                ]
            )
        key_parts, value_parts, *mask_parts = zip(*by_key_block, strict=True)
        return [
            query_grad * self._scale,
            torch.cat(key_parts, -2),
            torch.cat(value_parts, -2),
            *(_join(parts, mask, -1) for parts, mask in zip(mask_parts, masks, strict=True)),
        ]

    def _sees(self, keys: slice) -> bool:
        above_diagonal = self.problem.causal and keys.start >= self._rows.stop + self._offset
        return keys.stop > keys.start and not above_diagonal

    def _load(self, tensor: Tensor, keys: slice) -> Tensor:
        return _spread(tensor[..., keys, :].to(self._dtype), self._leading)

    def _indices(self, block: slice) -> Tensor:
        return torch.arange(block.start, block.stop, device=self._query.device)

    def _scores(self, keys: slice) -> Tensor:
        scores = self._query @ self._load(self.problem.key, keys).mT
        for mask in self.problem.masks:
            if mask is None:
                continue
            tile = rows_of(mask, keys, -1)
            if tile.dtype == torch.bool:
                scores = scores.masked_fill(tile if self.problem.true_blocks else ~tile, -math.inf)
            else:
                scores = (scores + tile.to(self._dtype)).masked_fill(tile == -math.inf, -math.inf)
        if self.problem.causal and keys.stop - 1 > self._rows.start + self._offset:
            hidden = self._indices(keys) > self._indices(self._rows)[:, None] + self._offset
            scores = scores.masked_fill(hidden, -math.inf)
        return scores

    @cached_property
    def _bits(self) -> dropout_bits.DropoutBits:
        seed, probability = self.problem.seed, self.problem.dropout_p
        assert seed is not None, "dropout needs a seed"
        return dropout_bits.DropoutBits(seed, probability, self._leading, self._query.device)

    def _drop(self, tile: Tensor, keys: slice) -> Tensor:
        if self.problem.dropout_p == 0:
            return tile
        keep = self._bits.keep(self._indices(self._rows)[:, None], self._indices(keys))
        return tile * keep * dropout_bits.gain(self.problem.dropout_p)


def split_queries(problem: Problem) -> Iterator[tuple[slice, Problem]]:
    """Each block of rows, and the problem cut down to it."""
    for rows in _blocks(problem.query.shape[-2], problem.block_queries):
        mask, second_mask = (m if m is None else rows_of(m, rows) for m in problem.masks)
        query = problem.query[..., rows, :]
        yield rows, problem._replace(query=query, mask=mask, second_mask=second_mask)


class GradientSum:
    """Puts together the gradients of some of a problem's tensors from those of its query blocks."""

    def __init__(self, tensors: Sequence[Tensor], has_query_rows: Sequence[bool]) -> None:
        self._stacked = [
            by_row and tensor.dim() >= 2 and tensor.shape[-2] != 1
            for tensor, by_row in zip(tensors, has_query_rows, strict=True)
        ]
        self._parts: list[list[Tensor]] = [[] for _ in tensors]

    def add(self, shares: Sequence[Tensor]) -> None:
        for parts, share, stacked in zip(self._parts, shares, self._stacked, strict=True):
            parts.append(share if stacked or not parts else parts.pop() + share)

    def result(self) -> list[Tensor]:
        return [parts[0] if len(parts) == 1 else torch.cat(parts, -2) for parts in self._parts]


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The unrounded result and the row statistics."""
    length = problem.query.shape[-2]
    blocks = [QueryBlock(part, rows, length).forward() for rows, part in split_queries(problem)]
    outs, statistics = zip(*blocks, strict=True)
    return torch.cat(outs, -2), torch.cat(statistics, -2)


def backward(
    problem: Problem, out: Tensor, state: Tensor, out_grad: Tensor, masks_wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The unrounded gradients of query, key, value and both masks; None for a mask not wanted."""
    masks = problem.select_masks(masks_wanted)
    total = GradientSum([*problem[:3], *masks], [True, False, False] + [True] * len(masks))
    for rows, part in split_queries(problem):
        block = QueryBlock(part, rows, problem.query.shape[-2])
        out_rows, state_rows, grad_rows = (t[..., rows, :] for t in (out, state, out_grad))
        total.add(block.backward(out_rows, state_rows, grad_rows, masks_wanted))
    grads = iter(total.result())
    return [next(grads) if wanted else None for wanted in (True, True, True, *masks_wanted)]
