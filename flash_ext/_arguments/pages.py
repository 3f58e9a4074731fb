"""Caches of keys and values, whose pages the kernels read where they lie."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext._arguments import calls, checks
from flash_ext._arguments.autocast import autocast_dtype
from flash_ext._problem import Problem
from flash_ext.errors import ArgumentError


def integers(name: str, tensor: Any, *shape: int | None) -> Tensor:
    """As int64 on the CPU. None in `shape` stands for any size."""
    checks.dense_tensor(name, tensor)
    sizes = zip(shape, tensor.shape, strict=False)
    fits = tensor.dim() == len(shape) and all(want in (None, size) for want, size in sizes)
    if not fits or tensor.dtype not in (torch.int32, torch.int64):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ArgumentError(
            f"{name} must be int32 or int64 of shape ({wanted}), not {tensor.dtype} of shape "
            f"{tuple(tensor.shape)}"
        )
    return tensor.to("cpu", torch.int64)


def per_sequence(name: str, value: Any, count: int) -> list[int]:
    """One integer for each of so many sequences, from one for all or from a tensor."""
    return [value] * count if isinstance(value, int) else integers(name, value, count).tolist()


def offsets_of(lengths: Iterable[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], device="cpu")


def column(numbers: list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")[:, None]


def _rows_per_page(cache: Tensor) -> int | None:
    """How many rows apart its pages start, if that is a whole number."""
    pages, size = cache.shape[:2]
    if pages == 1 or size == 1:
        return size
    apart, rest = divmod(cache.stride(0), cache.stride(1) or 1)
    return None if rest or cache.stride(1) == 0 else apart


def _is_readable(cache: Tensor) -> bool:
    """Whether no later step would copy all of it, to cast it or to align it for a GPU's loads."""
    if autocast_dtype(cache) not in (None, cache.dtype):
        return False
    places = (cache.storage_offset(), *cache.stride()[:3], cache.shape[3])
    is_aligned = cache.stride(3) == 1 and all(n * cache.element_size() % 16 == 0 for n in places)
    return is_aligned or cache.is_cpu


def _as_rows(cache: Tensor, apart: int) -> Tensor:
    """`(heads, rows, width)`, with whatever lies between the pages."""
    pages, size, heads, width = cache.shape
    shape = heads, max((pages - 1) * apart + size, 0), width
    return cache.as_strided(shape, (cache.stride(2), cache.stride(int(size > 1)), cache.stride(3)))


class Cache:
    """Sequence s has the positions up to `ends[s]` of the pages that `table[s]` names.

    Keys and values are `(pages, page size, heads, width)`. The table is int64 on the CPU.
    `starts` leaves out each sequence's first positions, where it has only one page. All of it is
    checked here, so that a bad call changes nothing.
    """

    def __init__(
        self,
        keys: Any,
        values: Any,
        table: Tensor,
        ends: list[int],
        starts: list[int] | None = None,
    ) -> None:
        checks.dense_tensor("the cache of keys", keys)
        checks.dense_tensor("the cache of values", values)
        if keys.dim() != 4 or keys.shape[:3] != values.shape[:-1]:
            raise ArgumentError(
                "the caches must both be (pages or batch, tokens, heads, width), not "
                f"{tuple(keys.shape)} and {tuple(values.shape)}"
            )
        self._keys, self._values, self._table = keys, values, table
        self._ends, self._starts = ends, starts
        pages, size = keys.shape[:2]
        room, firsts = size * table.shape[1], starts or [0] * len(ends)
        for sequence, (first, end) in enumerate(zip(firsts, ends, strict=True)):
            if not 0 <= first <= end <= room:
                raise ArgumentError(
                    f"sequence {sequence} would reach from position {first} to {end}, but its "
                    f"cache has room for {room}"
                )
        if table.numel() == 0 or all(0 <= int(page) < pages for page in table.aminmax()):
            return
        if (is_bad := self._is_used() & ((table < 0) | (table >= pages))).any():
            sequence, entry = is_bad.nonzero()[0].tolist()
            raise ArgumentError(
                f"sequence {sequence} names page or row {int(table[sequence, entry])} of a cache "
                f"that has only {pages}"
            )

    def attend(
        self,
        query: Tensor,
        cu_seq_q: Any,
        fields: calls.Fields,
        keys: Any = None,
        values: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The `(tokens, heads, width)` result, and if it is wanted the `(heads, tokens)` logsumexp.

        `keys` and `values`, of `(sequences, tokens, heads, width)`, first become each sequence's
        last tokens.
        """
        problem, dtype = self._describe(query, cu_seq_q, fields)
        if keys is not None and keys.numel() > 0:
            self._write(keys, values)
            pairs = (problem.key, self._keys), (problem.value, self._values)
            if not all(_torch.shares_memory(*pair) for pair in pairs):  # it holds earlier copies
                problem, dtype = self._describe(query, cu_seq_q, fields)
        return _run(problem, dtype)

    def _write(self, keys: Tensor, values: Tensor) -> None:
        is_frozen = self._keys.is_inference() or self._values.is_inference()
        if is_frozen and not torch.is_inference_mode_enabled():
            raise ArgumentError("a cache that was made under inference_mode can grow only there")
        positions = column(self._ends) + torch.arange(-keys.shape[1], 0, device="cpu")
        size = self._keys.shape[1]
        pages, rows = self._table.gather(1, positions // size), positions % size
        places = pages.to(keys.device), rows.to(keys.device)
        self._keys.index_put_(places, keys)
        self._values.index_put_(places, values)

    def _is_used(self) -> Tensor:
        firsts = torch.arange(self._table.shape[1], device="cpu") * self._keys.shape[1]
        return firsts < column(self._ends)

    def _gathered(self) -> tuple[Tensor, Tensor, Tensor]:
        """A dense copy of the keys and of the values that are in use, and its table."""
        is_used, longest = self._is_used(), max(self._ends, default=0)
        pages = self._table[is_used].to(self._keys.device)
        keys, values = (cache[pages, :longest].contiguous() for cache in (self._keys, self._values))
        return keys, values, is_used.flatten().cumsum(0).view_as(is_used) - 1

    def _describe(
        self, query: Tensor, cu_seq_q: Any, fields: calls.Fields
    ) -> tuple[Problem, torch.dtype]:
        if "dropout_p" in fields:
            raise ArgumentError("attention over a paged cache takes no dropout")
        keys, values, table = self._keys, self._values, self._table
        apart = _rows_per_page(keys)
        in_place = _is_readable(keys) and _is_readable(values)
        if not in_place or apart is None or apart != _rows_per_page(values):
            keys, values, table = self._gathered()
            apart = keys.shape[1]
        page_rows, lengths = table * apart, self._ends
        if self._starts is not None:
            page_rows += column(self._starts)
            lengths = [end - start for start, end in zip(self._starts, lengths, strict=True)]
        operands = query.transpose(0, 1), _as_rows(keys, apart), _as_rows(values, apart)
        fields = {**fields, "page_rows": page_rows, "page_size": max(keys.shape[1], 1)}
        offsets = cu_seq_q, offsets_of(lengths)
        return calls.describe_packed(operands, offsets, True, fields)


def _run(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Where each sequence has one query, the heads that share keys become its rows, and so read
    those keys once.
    """
    heads, tokens, _ = problem.query.shape
    shared = problem.key.shape[0]
    group, offsets = heads // max(shared, 1), problem.cu_seq_q
    assert offsets is not None
    if group <= 1 or offsets.tolist() != list(range(tokens + 1)):
        out, lse = calls.run(problem, dtype)
        return out.transpose(0, 1).contiguous(), lse.squeeze(-1) if problem.lse_wanted else None

    def folded(tensor: Tensor) -> Tensor:
        width = tensor.shape[-1]
        by_group = tensor.expand(heads, tokens, width).view(shared, group, tokens, width)
        return by_group.transpose(1, 2).reshape(shared, tokens * group, width)

    def unfolded(rows: Tensor) -> Tensor:
        width = rows.shape[-1]
        return rows.view(shared, tokens, group, width).transpose(0, 1).reshape(tokens, heads, width)

    given = {name: getattr(problem, name) for name in ("query", "sinks", "alibi_slopes")}
    rows: dict[str, Any] = {name: folded(t) for name, t in given.items() if t is not None}
    problem = problem._replace(**rows, cu_seq_q=offsets * group, same_position=True)
    out, lse = calls.run(problem, dtype)
    return unfolded(out).contiguous(), unfolded(lse).squeeze(-1).T if problem.lse_wanted else None
