"""Cuts a problem into blocks of queries for the portable algorithm, and puts their results back."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from flash_ext._problem import UNBOUNDED, Problem
from flash_ext.errors import ArgumentError

_DEFAULT_SIZE = 256
_LARGEST_SIZE = 1024

BY_QUERY = ("query", "mask", "second_mask", "sinks", "alibi_slopes", "out_grad", "lse_grad")
"""The tensors that have a row per query, unless they broadcast."""


class Block(NamedTuple):
    rows: range
    keys: range  # all that some row can see
    origin: int  # row i stands at key position origin + i, or with `same_position` at origin


def pieces(indices: range, size: int) -> list[range]:
    """At least one piece, so that an empty range needs no case of its own."""
    size = min(size or _DEFAULT_SIZE, _LARGEST_SIZE)
    return [indices[first : first + size] for first in range(0, max(len(indices), 1), size)]


def broadcasts_along(tensor: Tensor, dim: int) -> bool:
    return tensor.dim() < -dim or tensor.shape[dim] == 1


def narrow(tensor: Tensor, indices: range, dim: int = -2) -> Tensor:
    return tensor.narrow(dim, indices.start, len(indices))


def part_of(tensor: Tensor, indices: range, dim: int = -2) -> Tensor:
    """Like `narrow`, but all of a tensor that broadcasts along `dim`."""
    return tensor if broadcasts_along(tensor, dim) else narrow(tensor, indices, dim)


def _read_offsets(name: str, tensor: Tensor, tokens: int) -> list[int]:
    offsets = tensor.tolist()
    if offsets[0] != 0:
        raise ArgumentError(f"{name} must start at 0, not {offsets[0]}")
    for index, (previous, offset) in enumerate(pairwise(offsets), 1):
        if offset < previous:
            raise ArgumentError(f"{name} decreases from {previous} to {offset} at index {index}")
    if offsets[-1] > tokens:
        raise ArgumentError(f"{name} ends at {offsets[-1]}, but there are only {tokens} tokens")
    return offsets


def _sequences(problem: Problem) -> list[tuple[range, range]]:
    queries, keys = problem.query.shape[-2], problem.key.shape[-2]
    if problem.cu_seq_q is None or problem.cu_seq_k is None:
        return [(range(queries), range(keys))]
    # Tokens past the last offset are padding, which attends to nothing.
    q = [*_read_offsets("cu_seq_q", problem.cu_seq_q, queries), queries]
    k = _read_offsets("cu_seq_k", problem.cu_seq_k, keys)
    spans = zip(pairwise(q), pairwise([*k, k[-1]]), strict=True)
    return [(range(*rows), range(*columns)) for rows, columns in spans]


def without_pages(problem: Problem) -> Problem:
    """The same problem, with the keys and values of a paged cache copied end to end."""
    if problem.page_rows is None or problem.cu_seq_k is None:
        return problem
    lengths = problem.cu_seq_k.diff()
    sequence = torch.repeat_interleave(lengths)
    position = torch.arange(len(sequence), device="cpu") - problem.cu_seq_k[sequence]
    rows = problem.page_rows[sequence, position // problem.page_size] + position % problem.page_size
    key, value = (t.index_select(-2, rows.to(t.device)) for t in (problem.key, problem.value))
    return problem._replace(key=key, value=value, page_rows=None)


def query_blocks(problem: Problem) -> Iterator[Block]:
    """In the order of their rows."""
    for queries, keys in _sequences(problem):
        step = int(not problem.same_position)
        origin = keys.start - queries.start * step
        if problem.bottom_right:
            origin = keys.stop - 1 - (queries.stop - 1) * step
        origin += problem.first_query - problem.first_key
        for rows in pieces(queries, problem.block_queries):
            first, end = keys.start, keys.stop
            if problem.left != UNBOUNDED:
                first = min(max(first, origin + rows.start * step - problem.left), end)
            if problem.right != UNBOUNDED:
                end = max(min(end, origin + (rows.stop - 1) * step + 1 + problem.right), first)
            yield Block(rows, range(first, end), origin)


def cut(tensors: Mapping[str, Tensor | None], rows: range) -> dict[str, Tensor]:
    """Those of `tensors` that are given, cut down to a block's rows."""
    return {
        name: _rows(name, tensor, rows) for name, tensor in tensors.items() if tensor is not None
    }


def _is_cut(name: str, tensor: Tensor) -> bool:
    return name in ("query", "out_grad") or (name in BY_QUERY and not broadcasts_along(tensor, -2))


def _rows(name: str, tensor: Tensor, rows: range) -> Tensor:
    return narrow(tensor, rows) if _is_cut(name, tensor) else tensor


class GradientSum:
    """The adjoint of `cut`: puts the gradients of `tensors` together from those of the blocks."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._parts: dict[str, list[Tensor]] = {name: [] for name in tensors}

    def add(self, shares: Mapping[str, Tensor]) -> None:
        for name, parts in self._parts.items():
            stacked = not parts or _is_cut(name, self._tensors[name])
            parts.append(shares[name] if stacked else parts.pop() + shares[name])

    def result(self) -> dict[str, Tensor]:
        return {n: p[0] if len(p) == 1 else torch.cat(p, -2) for n, p in self._parts.items()}
