"""The choices that the CPU's extension is given as it loads."""

import os
from typing import Any

import torch

from flash_ext import _torch
from flash_ext.errors import ArgumentError


def choose_instruction_set(extension: Any) -> None:
    """The extension has taken the best one, unless the user names another."""
    if forced := os.environ.get("FLASH_EXT_ISA"):
        try:
            extension.select_isa(forced)
        except ValueError as error:
            raise ArgumentError(f"FLASH_EXT_ISA: {error}") from None


def choose_products(extension: Any) -> None:
    """Puts linear layers on our matrix product wherever it was measured to beat torch's.

    That is against MKL on AMD's cores, and in half types that the processor cannot multiply.
    """
    beats_mkl = extension.is_amd() and extension.selected_isa() != "baseline"
    extension.use_own_product(
        float32=beats_mkl and torch.backends.mkl.is_available(),
        bfloat16=not _torch.multiplies_natively(torch.bfloat16),
        float16=not _torch.multiplies_natively(torch.float16),
    )
