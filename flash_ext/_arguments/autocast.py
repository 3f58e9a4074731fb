"""Torch's autocast rules, for code that casts by hand."""

from typing import Any

import torch
from torch import Tensor

from flash_ext import _torch

_CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type that autocast gives products on this tensor's device, or None if it is off."""
    if not (_torch.is_any_autocast_enabled() or tensor.is_mps):  # the first overlooks MPS
        return None
    device = tensor.device.type
    if _torch.has_autocast(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def cast(value: Any, dtype: torch.dtype | None) -> Any:
    """`value` in `dtype`, if there is one and autocast would convert it."""
    if dtype is not None and isinstance(value, Tensor) and value.dtype in _CASTABLE:
        return value.to(dtype)
    return value
