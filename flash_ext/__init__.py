"""Exact, tiled attention for PyTorch, in linear memory."""

from flash_ext import native, reference  # noqa: F401
from flash_ext.autograd import FlashAttention
from flash_ext.functional import scaled_dot_product_attention

__all__ = [
    "FlashAttention",
    "reference",
    "scaled_dot_product_attention",
]
