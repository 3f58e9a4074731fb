"""The one description of an attention problem, which travels from the API to the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1


class Problem(NamedTuple):
    """The arguments that both attention operators begin with, in order.

    `query` has the result's leading dimensions. `key` and `value` share theirs, each of which
    divides the query's: 1 broadcasts, and any other divisor groups consecutive heads.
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

    @property
    def masks(self) -> tuple[Tensor | None, Tensor | None]:
        return self.mask, self.second_mask


FIELDS = len(Problem._fields)
TENSORS = Problem._fields.index("scale")
"""How many of the first fields hold tensors."""
OPERANDS = Problem._fields[:3]
BIASES = ("mask", "second_mask", "sinks")
"""The optional tensors that can have a gradient."""
DIFFERENTIABLE = (*OPERANDS, *BIASES)

STATE_STATISTICS = 2
"""The forward's `state` has a row per query: its maximum score, and its sum of exponentials.

For half types the unrounded result may follow. See `csrc/core/problem.h`.
"""


def split(arguments: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
    """An operator's arguments, as the problem and the rest."""
    return Problem._make(arguments[:FIELDS]), arguments[FIELDS:]


def gradient_names(biases_wanted: Sequence[bool]) -> list[str]:
    """The fields whose gradients a backward computes."""
    return [
        *OPERANDS,
        *(name for name, wanted in zip(BIASES, biases_wanted, strict=True) if wanted),
    ]


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which inputs of `dtype` are multiplied and summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def state_width(problem: Problem, for_backward: bool) -> int:
    rounds = problem.query.dtype != compute_type(problem.query.dtype)
    return STATE_STATISTICS + (problem.value.shape[-1] if for_backward and rounds else 0)
