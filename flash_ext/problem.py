"""The one description of an attention problem, which travels from the API to the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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
    # int64, for dropout. Its dimensions, if any, pair with the query's first ones.
    seed: Tensor | None = None
    scale: float | None = None
    dropout_p: float = 0.0
    causal: bool = False
    bottom_right: bool = False
    # Whether True in a boolean mask blocks, as in the modules, or keeps, as in SDPA.
    true_blocks: bool = False
    # 0 leaves the choice to the kernel.
    block_queries: int = 0
    block_keys: int = 0

    @property
    def masks(self) -> tuple[Tensor | None, Tensor | None]:
        return self.mask, self.second_mask

    def select_masks(self, wanted: Sequence[bool]) -> list[Tensor]:
        return [m for m, w in zip(self.masks, wanted, strict=True) if w and m is not None]


FIELDS = len(Problem._fields)
TENSORS = Problem._fields.index("seed") + 1
"""The leading fields that hold tensors."""
DIFFERENTIABLE = Problem._fields.index("seed")
"""The leading fields that can have a gradient."""

STATE_STATISTICS = 2
"""The forward's `state` has a row per query: its maximum score, and its sum of exponentials.

For half types the unrounded result may follow. See `csrc/core/problem.h`.
"""


def compute_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which inputs of `dtype` are multiplied and summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def state_width(problem: Problem, for_backward: bool) -> int:
    rounds = problem.query.dtype != compute_type(problem.query.dtype)
    return STATE_STATISTICS + (problem.value.shape[-1] if for_backward and rounds else 0)
