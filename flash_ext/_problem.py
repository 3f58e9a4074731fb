"""The one description of an attention problem, which travels from the API to the kernels.

The operators' schemas and the C++ structures that read their arguments are made from the two
classes here. The build reads this file alone, so it imports nothing of ours.
"""

from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1

MASK_BLOCK = 128
"""The side of a block in `Problem.block_pool`, whose first hides all and whose second nothing."""
HIDDEN_BLOCK, KEPT_BLOCK = 0, 1


class Problem(NamedTuple):
    """The arguments of the attention operator, in order.

    `query` has the result's leading dimensions. `key` and `value` share theirs, each of which
    divides the query's: 1 broadcasts, and any other divisor groups consecutive heads.

    Exported programs hold these by position. So a new field goes last, with a default that
    changes nothing.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    # The modules have two masks, and their sum would be as large as the scores.
    mask: Tensor | None = None
    second_mask: Tensor | None = None
    # In the compute type, and broadcast to (..., L, 1).
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    # int64, for dropout. Its dimensions, if any, pair with the query's first ones.
    seed: Tensor | None = None
    # int64 offsets that cut the rows into sequences. They go together, and with no mask.
    cu_seq_q: Tensor | None = None
    cu_seq_k: Tensor | None = None
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    # The keys that a query sees on each side of its position. Causal is right = 0.
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = False
    # Where the first query and key stand in a longer sequence, for positions and dropout bits.
    first_query: int = 0
    first_key: int = 0
    # Whether True in a boolean mask blocks, as in the modules, or keeps, as in SDPA.
    true_blocks: bool = False
    # 0 leaves the choice to the kernel.
    block_queries: int = 0
    block_keys: int = 0
    lse_wanted: bool = False
    # Whether a backward will read the state. `FlashAttention` sets it.
    for_backward: bool = False
    # A sparse mask, in place of `mask`. For each block of scores, the int64 map names one of the
    # pool's `(MASK_BLOCK, MASK_BLOCK)` boolean masks, in which True keeps.
    block_map: Tensor | None = None
    block_pool: Tensor | None = None
    # A paged cache, for packed sequences and with no backward. `cu_seq_k` then gives only their
    # lengths. Row s of this int64 table says at which row of `key` each page of sequence s starts.
    page_rows: Tensor | None = None
    page_size: int = 0
    # Whether all queries of a sequence stand at one position, as the heads of one token do.
    same_position: bool = False

    @property
    def masks(self) -> tuple[Tensor | None, Tensor | None]:
        return self.mask, self.second_mask


class BackwardInputs(NamedTuple):
    """The arguments that the backward operator takes ahead of the problem."""

    out: Tensor
    state: Tensor
    out_grad: Tensor
    lse_grad: Tensor | None
    mask_wanted: bool
    second_mask_wanted: bool
    sinks_wanted: bool

    @property
    def gradient_names(self) -> list[str]:
        """The fields whose gradients it computes."""
        return [*OPERANDS, *(name for name in BIASES if getattr(self, f"{name}_wanted"))]


OPERANDS = ("query", "key", "value")
BIASES = ("mask", "second_mask", "sinks")
"""The optional tensors that can have a gradient."""
DIFFERENTIABLE = (*OPERANDS, *BIASES)
"""The problem's first fields, and the backward's results."""
TENSORS = tuple(n for n, kind in Problem.__annotations__.items() if kind in (Tensor, Tensor | None))

STATE_STATISTICS = 2
"""The forward's `state` has a row per query: its maximum score, and its sum of exponentials.

For half types the unrounded result may follow. See `csrc/core/problem.h`.
"""


def split_backward(arguments: tuple) -> tuple[BackwardInputs, Problem]:
    count = len(BackwardInputs._fields)
    return BackwardInputs(*arguments[:count]), Problem(*arguments[count:])


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which inputs of `dtype` are multiplied and summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def state_width(problem: Problem) -> int:
    rounds = problem.query.dtype != compute_type(problem.query.dtype)
    return STATE_STATISTICS + (problem.value.shape[-1] if problem.for_backward and rounds else 0)
