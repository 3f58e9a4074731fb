"""Turns torch's `BlockMask` into a problem's `block_map` and `block_pool`."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from flash_ext._arguments import checks
from flash_ext._arguments.recorded import Recorded, Witness
from flash_ext._problem import HIDDEN_BLOCK, KEPT_BLOCK, MASK_BLOCK, Problem
from flash_ext.errors import ArgumentError

_EMPTY, _PARTIAL, _FULL = range(3)
_BLOCKS_AT_ONCE = 32  # so that the temporaries of `mask_mod` stay in the cache
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class Blocks(NamedTuple):
    map: Tensor
    pool: Tensor
    map_on_host: Tensor


class _Kept(NamedTuple):
    """What was worked out for a mask, and all that it rests on."""

    blocks: Blocks
    demand: tuple[Any, ...]
    function: Recorded
    tensors: list[Witness]


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


def is_block_mask(mask: Any) -> bool:
    return not isinstance(mask, Tensor) and hasattr(mask, "kv_num_blocks")


def blocks_of(mask: Any, problem: Problem) -> Blocks:
    """They are worked out once, for all the calls that share the mask."""
    query, lengths = problem.query, (problem.query.shape[-2], problem.key.shape[-2])
    if not is_block_mask(mask):
        raise ArgumentError(f"block_mask must be a BlockMask, not {type(mask).__name__}")
    if query.dim() != 4:
        raise ArgumentError(
            f"with a BlockMask, query must be (B, H, L, D), not {tuple(query.shape)}"
        )
    if tuple(mask.seq_lengths) != lengths:
        raise ArgumentError(
            f"the BlockMask is for lengths {tuple(mask.seq_lengths)}, not {lengths}"
        )
    if not checks.broadcasts(leading := mask.kv_indices.shape[:-2], query.shape[:2]):
        raise ArgumentError(
            f"the BlockMask's batch and heads {tuple(leading)} do not broadcast to the query's "
            f"{tuple(query.shape[:2])}"
        )
    zeros = torch.zeros(4, dtype=torch.int64, device=query.device).unbind()
    with torch.no_grad():
        function = Recorded("mask_mod", mask.mask_mod, [zero.clone() for zero in zeros])
    # A mask whose lists serve all heads may still tell them apart within a block.
    spread = [query.shape[dim] if dim in function.uses else 1 for dim in range(2)]
    demand = (spread, lengths, mask.BLOCK_SIZE, query.device)
    tensors = [tensor for name in _LISTS if (tensor := getattr(mask, name)) is not None]
    tensors += function.captured()
    if (kept := _kept.get(mask)) and kept.demand == demand and function.is_like(kept.function):
        earlier = [witness.tensor for witness in kept.tensors if witness.holds()]
        if list(map(id, earlier)) == list(map(id, tensors)):
            return kept.blocks
    with torch.inference_mode(False), torch.no_grad():  # so that a backward may keep them
        blocks = _work_out(mask, function, spread, query.device)
    _kept[mask] = _Kept(blocks, demand, function, [Witness(tensor) for tensor in tensors])
    return blocks


def _states(mask: Any) -> Tensor:
    """`(B, H, query blocks, key blocks)`, in the mask's own blocks."""
    down, across = (
        -(-n // size) for n, size in zip(mask.seq_lengths, mask.BLOCK_SIZE, strict=True)
    )
    shape = (1, 1, *mask.kv_num_blocks.shape)[-3:]
    if shape[2] < down:
        raise ArgumentError(f"the BlockMask lists {shape[2]} rows of blocks, but needs {down}")
    states = torch.zeros(*shape, across + 1, dtype=torch.int8, device="cpu")
    for state, prefix in ((_PARTIAL, ""), (_FULL, "full_")):
        if (counts := getattr(mask, f"{prefix}kv_num_blocks")) is None:
            continue
        indices = getattr(mask, f"{prefix}kv_indices").cpu().long()
        is_listed = torch.arange(indices.shape[-1], device="cpu") < counts.cpu()[..., None]
        if (indices[is_listed] < 0).any():
            raise ArgumentError(f"the BlockMask's {prefix}kv_indices hold a negative number")
        # Whatever is not listed, or lies past the keys, goes to one more column.
        columns = indices.masked_fill(~is_listed, across).clamp_(max=across)
        states.scatter_(-1, columns.expand(*shape, -1), state)
    return states[:, :, :down, :across]


def _counts(chosen: Tensor, mask: Any) -> Tensor:
    """How many of the mask's chosen blocks reach into each of ours."""
    for dim, length, size in zip((2, 3), mask.seq_lengths, mask.BLOCK_SIZE, strict=True):
        first = torch.arange(0, length, MASK_BLOCK, device="cpu")
        last = (first + MASK_BLOCK).clamp_(max=length) - 1
        totals = F.pad(chosen.cumsum(dim, dtype=torch.int32), (0, 0, 1, 0) if dim == 2 else (1, 0))
        chosen = totals.index_select(dim, last // size + 1) - totals.index_select(
            dim, first // size
        )
    return chosen


def _work_out(mask: Any, function: Recorded, spread: list[int], device: torch.device) -> Blocks:
    states = _states(mask)
    states = states.expand(torch.broadcast_shapes(states.shape, (*spread, 1, 1)))
    is_seen, is_kept = _counts(states != _EMPTY, mask) > 0, _counts(states != _FULL, mask) == 0
    places = (is_seen & ~is_kept).nonzero()
    block_map = torch.where(is_seen, KEPT_BLOCK, HIDDEN_BLOCK)
    block_map[places.unbind(1)] = torch.arange(2, 2 + len(places), device="cpu")

    pool = torch.zeros(2 + len(places), MASK_BLOCK, MASK_BLOCK, dtype=torch.bool, device=device)
    pool[KEPT_BLOCK] = True
    evaluate = function.mapped(function.captured(), (0, 1, 2, 3), (2,), (3,))
    states = states.to(device)
    (queries, keys), (down, across) = mask.seq_lengths, mask.BLOCK_SIZE
    within = torch.arange(MASK_BLOCK, device=device)
    for first in range(0, len(places), _BLOCKS_AT_ONCE):
        batch, head, row, column = places[first : first + _BLOCKS_AT_ONCE].to(device).unbind(1)
        rows = (row[:, None] * MASK_BLOCK + within[:queries]).clamp_(max=queries - 1)
        columns = (column[:, None] * MASK_BLOCK + within[:keys]).clamp_(max=keys - 1)
        keep = evaluate(batch, head, rows, columns)
        if keep.dtype != torch.bool:
            raise ArgumentError(f"mask_mod must return torch.bool, not {keep.dtype}")
        if down % MASK_BLOCK or across % MASK_BLOCK:  # ours may then hold full and empty ones too
            state = states[batch[:, None], head[:, None], rows // down]
            state = state.gather(2, (columns // across)[:, None].expand_as(keep))
            keep = (state == _FULL) | ((state == _PARTIAL) & keep)
        pool[2 + first :][: len(keep), :queries, :keys] = keep
    return Blocks(block_map.to(device), pool, block_map)
