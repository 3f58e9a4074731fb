"""Products in plain torch operators that keep hidden NaNs and infinities out of their sums.

A hidden score has weight zero, but zero times NaN is NaN. These products are several times slower
than plain ones, so they serve only the inputs that need them.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from flash_ext import _torch

_LARGEST = 1e15  # below which no inner product overflows


def is_needed(tensors: Iterable[Tensor | None], if_unknown: bool = True) -> bool:
    """Whether these may hold numbers that a weight of zero does not cancel."""
    given = [tensor.detach() for tensor in tensors if tensor is not None and tensor.numel() > 0]
    if not given:
        return False
    if not _values_can_be_read(given[0]):
        return if_unknown
    sizes = torch.stack([tensor.abs().amax().float() for tensor in given])
    return not _torch.is_all_true(sizes < _LARGEST)


def _values_can_be_read(tensor: Tensor) -> bool:
    captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (_torch.is_recording_graph() or tensor.is_meta or captured)


def _finite(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isfinite(), tensor, 0)


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`. Derivatives flow only through its finite elements."""
    plain = (left @ right.mT).detach()
    return torch.where(plain.isfinite(), _finite(left) @ _finite(right).mT, plain)


def weighted_sum(weights: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:
    """`weights @ rows`, without the terms that are hidden."""
    total = weights.masked_fill(hidden, 0) @ _finite(rows)
    seen = (~hidden).to(rows.dtype)
    for infinity in (math.inf, -math.inf):  # a NaN counts as both, which add up to NaN
        counts = seen @ ((rows == infinity) | rows.isnan()).to(rows.dtype)
        total = total + counts.masked_fill(counts > 0, infinity)
    return total
