"""Passes blocks of keys and values round the ranks, and their gradients back to their owners."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from flash_ext._problem import UNBOUNDED, Problem
from flash_ext.distributed.sharding import Run

LAPS = 4
"""A shard travels, and is computed on, in this many parts, which keeps the buffers small."""

# The dimensions along which key, value and the padding mask hold their tokens.
_TOKEN_DIMS = (-2, -2, -1)
_BLOCK_TAG, _SUM_TAG, _RETURN_TAG = 0, 4, 8


class Visit(NamedTuple):
    """Some rank's part of a shard while it is here."""

    tensors: list[Tensor]  # key, value and the mask if there is one
    runs: list[Run]  # counted within these tensors

    def parts(self, run: Run) -> list[Tensor]:
        return [run.of(t, dim) for t, dim in zip(self.tensors, _TOKEN_DIMS, strict=False)]


class _Transfer:
    """Tensors on their way. They are staged through the host, where gloo can reach them."""

    def __init__(self, move: Any, tensors: Sequence[Tensor], tag: int, **where: Any) -> None:
        self._tensors = tensors
        self._works = [move(t, tag=tag + i, **where) for i, t in enumerate(tensors) if t.numel()]

    def wait(self) -> list[Tensor]:
        while self._works:
            self._works.pop().wait()
        return list(self._tensors)


class Ring:
    """One call's ranks, and the runs of queries and of keys that each holds."""

    def __init__(
        self, group: Any, problem: Problem, queries: list[list[Run]], keys: list[list[Run]]
    ) -> None:
        self._group, self._queries, self._keys = group, queries, keys
        self._left, self._right = problem.left, problem.right
        self._rank, self._size = dist.get_rank(group), len(keys)

    def pairs(self, key_runs: Sequence[Run], rank: int | None = None) -> list[tuple[Run, Run]]:
        """The runs of a rank's queries and of these keys that are not hidden from each other."""
        own = self._queries[self._rank if rank is None else rank]
        count = LAPS // len(own)
        queries = [run.part(which, count) for run in own for which in range(count)]
        return [(q, k) for q in queries for k in key_runs if self._sees(q, k)]

    def visits(
        self, own: Sequence[Tensor], grads: Sequence[Tensor] = ()
    ) -> Iterator[tuple[Visit, list[Tensor]]]:
        """Yields each block that comes by, while the next is on its way.

        If `grads` are given for our keys and values, each block comes with zeroed gradients. What
        the caller adds to those ends up in its owner's `grads`.
        """
        for lap in range(LAPS):
            yield from self._lap(lap, own, grads)

    def _sees(self, queries: Run, keys: Run) -> bool:
        behind = queries.first - (keys.first + keys.length - 1)
        ahead = keys.first - (queries.first + queries.length - 1)
        limits = ((behind, self._left), (ahead, self._right))
        near = all(limit == UNBOUNDED or gap <= limit for gap, limit in limits)
        return near and queries.length > 0 and keys.length > 0

    def _parts(self, owner: int, lap: int) -> list[Run]:
        return [run.part(lap, LAPS) for run in self._keys[owner % self._size]]

    def _hops(self, owner: int, lap: int) -> int:
        """How far a block travels: to the last rank that can see any of it."""
        parts = self._parts(owner, lap)
        seen = [hop for hop in range(self._size) if self.pairs(parts, (owner + hop) % self._size)]
        return max(seen, default=0)

    def _send(self, tensors: Sequence[Tensor], to: int, tag: int) -> _Transfer:
        staged = [tensor.cpu().contiguous() for tensor in tensors]
        return _Transfer(dist.isend, staged, tag, group=self._group, group_dst=to % self._size)

    def _receive(
        self, like: Sequence[Tensor], owner: int, lap: int, source: int, tag: int
    ) -> _Transfer:
        tokens, buffers = sum(run.length for run in self._parts(owner, lap)), []
        for tensor, dim in zip(like, _TOKEN_DIMS, strict=False):
            shape = list(tensor.shape)
            shape[dim] = tokens
            buffers.append(torch.empty(shape, dtype=tensor.dtype, device="cpu"))
        return _Transfer(dist.irecv, buffers, tag, group=self._group, group_src=source % self._size)

    def _lap(
        self, lap: int, own: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> Iterator[tuple[Visit, list[Tensor]]]:
        rank, device = self._rank, own[0].device
        mine = Visit(list(own), self._parts(rank, lap))
        hops = [self._hops(rank - step, lap) for step in range(self._size)]
        sending: list[_Transfer] = []
        arriving = returning = None
        if hops[0] > 0:
            packed = zip(*map(mine.parts, mine.runs), strict=True)
            block = [torch.cat(parts, dim) for parts, dim in zip(packed, _TOKEN_DIMS, strict=False)]
            sending.append(self._send(block, rank + 1, _BLOCK_TAG))
            returning = self._receive(grads, rank, lap, rank + hops[0], _RETURN_TAG)

        for step in range(self._size):
            owner, is_here, goes_on = rank - step, step <= hops[step], step < hops[step]
            earlier, sending = sending, []
            block = arriving.wait() if arriving else []
            arriving = None
            if step + 1 < self._size and step < hops[step + 1]:
                arriving = self._receive(own, owner - 1, lap, rank - 1, _BLOCK_TAG)
            if step == 0:
                yield mine, list(grads)
            elif is_here:
                if goes_on:
                    sending.append(self._send(block, rank + 1, _BLOCK_TAG))
                so_far = self._receive(grads if step > 1 else [], owner, lap, rank - 1, _SUM_TAG)
                visit = Visit([t.to(device) for t in block], _packed(self._parts(owner, lap)))
                sums = [g.new_zeros(t.shape) for g, t in zip(grads, block, strict=False)]
                yield visit, sums
                for total, part in zip(sums, so_far.wait(), strict=False):
                    total += part.to(device)
                target = (rank + 1, _SUM_TAG) if goes_on else (owner, _RETURN_TAG)
                sending.append(self._send(sums, *target))
            for transfer in earlier:
                transfer.wait()

        for transfer in sending:
            transfer.wait()
        for grad, returned in zip(grads, returning.wait() if returning else [], strict=False):
            for here, there in zip(mine.runs, _packed(mine.runs), strict=True):
                here.of(grad).add_(there.of(returned).to(device))


def _packed(runs: Sequence[Run]) -> list[Run]:
    """The same runs once they lie end to end."""
    return [run._replace(local=sum(r.length for r in runs[:i])) for i, run in enumerate(runs)]
