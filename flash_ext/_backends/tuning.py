"""The choices that rest on measurements: the instruction set, and whose product is the faster."""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flash_ext import _torch
from flash_ext.errors import ArgumentError

_own_product: dict[torch.dtype, str] = {}
"""When the CPU's linear layers run on our product, as a member of the extension's `OwnProduct`."""

# The multiply-adds from which a product repays the Python around our operator: for a few rows, for
# many, and in training. Where the product is torch's, training still gains by skipping idle rows.
_LEAST_WORK = {
    "always": (2**17, 2**17, 2**17),
    "unless_thin": (2**18, 2**20, 2**25),
    "for_few_rows": (2**16, math.inf, 2**27),
    "never": (math.inf, math.inf, 2**27),
}
_FEW_ROWS, _THIN = 8, 16
_LARGE_WEIGHT = 2**18  # from which our product wins in training, however few the rows
_ROWS_IN_A_GRAPH = 64  # which has to serve all lengths


def choose_instruction_set(extension: Any) -> None:
    """The extension has taken the best one, unless the user names another."""
    if forced := os.environ.get("FLASH_EXT_ISA"):
        try:
            extension.select_isa(forced)
        except ValueError as error:
            raise ArgumentError(f"FLASH_EXT_ISA: {error}") from None


def choose_products(extension: Any) -> None:
    """Puts linear layers on our matrix product wherever it was measured to beat torch's.

    That is against MKL on AMD's cores, in half types that the processor cannot multiply, and in the
    other half types for a few rows.
    """
    beats_mkl = extension.is_amd() and extension.selected_isa() != "baseline"
    beats_mkl &= torch.backends.mkl.is_available()
    _own_product[torch.float32] = "unless_thin" if beats_mkl else "never"
    for dtype in (torch.bfloat16, torch.float16):
        _own_product[dtype] = "for_few_rows" if _torch.multiplies_natively(dtype) else "always"
    extension.use_own_product(*(getattr(extension.OwnProduct, w) for w in _own_product.values()))


def linear_beats_torch(x: Tensor, weight: Tensor, autocast: torch.dtype | None) -> bool:
    """Whether our linear operator is faster than `F.linear` here."""
    when = _own_product.get(autocast or weight.dtype, "never") if weight.is_cpu else "never"
    shape = weight.shape
    if len(shape) != 2 or min(shape) < (1 if when == "always" else _THIN):
        return False
    rows = _ROWS_IN_A_GRAPH if is_dynamo_compiling() else x.numel() // shape[1]
    if type(rows) is not int:
        return False
    few, many, training = _LEAST_WORK[when]
    if torch.is_grad_enabled() and (weight.requires_grad or x.requires_grad):
        is_large = when == "unless_thin" and shape[0] * shape[1] >= _LARGE_WEIGHT
        least: float = 1 if is_large else training
    elif rows > _FEW_ROWS:
        least = many
    else:  # autocast would keep its copy of the weight, where we make one for each call
        least = few if autocast in (None, weight.dtype) else math.inf
    return rows * shape[0] * shape[1] >= least


def dropout_beats_torch(x: Tensor) -> bool:
    """The same for dropout alone. Compiled graphs and other devices have fast kernels for it."""
    if torch.compiler.is_compiling() or not (x.is_cpu and x.is_floating_point()) or x.is_nested:
        return False
    return x.dtype.itemsize > 1 and x.numel() >= 2**13 and x.is_contiguous()
