"""Which tokens each rank holds."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from flash_ext.errors import ArgumentError

Layout = Literal["contiguous", "balanced"]


class Run(NamedTuple):
    """Consecutive tokens: where they start in their shard, and in the whole sequence."""

    local: int
    first: int
    length: int

    def of(self, tensor: Tensor, dim: int = -2) -> Tensor:
        return tensor.narrow(dim, self.local, self.length)

    def part(self, which: int, count: int) -> "Run":
        begin, end = (self.length * i // count for i in (which, which + 1))
        return Run(self.local + begin, self.first + begin, end - begin)


def check_layout(layout: Any) -> None:
    if layout not in ("contiguous", "balanced"):
        raise ArgumentError(f"layout must be 'contiguous' or 'balanced', not {layout!r}")


def runs(lengths: Sequence[int], layout: Layout) -> list[list[Run]]:
    """Each rank's runs, given the lengths of the shards.

    A balanced shard's first half comes from the front of the sequence and its second from the back,
    so that under the causal rule all ranks have as much to do.
    """
    check_layout(layout)
    fronts = lengths if layout == "contiguous" else [(length + 1) // 2 for length in lengths]
    result, end = [], sum(lengths)
    for length, front, first in zip(lengths, fronts, accumulate(fronts, initial=0), strict=False):
        end -= length - front
        result.append(
            [Run(0, first, front), *([Run(front, end, length - front)] * (length > front))]
        )
    return result


def shard(
    tensor: Tensor, dim: int = -2, *, group: Any = None, layout: Layout = "contiguous"
) -> Tensor:
    """This rank's part of a tensor that holds the whole sequence along `dim`. Differentiable."""
    ranks, total = dist.get_world_size(group), tensor.shape[dim]
    lengths = [total // ranks + (rank < total % ranks) for rank in range(ranks)]
    own = runs(lengths, layout)[dist.get_rank(group)]
    return torch.cat([tensor.narrow(dim, run.first, run.length) for run in own], dim)


def unshard(
    tensor: Tensor, dim: int = -2, *, group: Any = None, layout: Layout = "contiguous"
) -> Tensor:
    """The whole sequence on every rank, from each rank's part. No gradient flows back."""
    shards: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shards, tensor.detach().cpu().clone(), group)
    placed = zip(shards, runs([part.shape[dim] for part in shards], layout), strict=True)
    pieces = [(run.first, run.of(part, dim)) for part, own in placed for run in own]
    pieces.sort(key=lambda piece: piece[0])
    return torch.cat([piece for _, piece in pieces], dim).to(tensor.device)
