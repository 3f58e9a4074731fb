"""Exact, tiled attention for PyTorch, in linear memory."""

from flash_ext import distributed, flash_attn, huggingface, reference
from flash_ext._ops.attention_function import FlashAttention
from flash_ext._override import override_sdpa
from flash_ext.flex import flex_attention
from flash_ext.functional import scaled_dot_product_attention, varlen_attention
from flash_ext.modules.attention import MultiheadAttention
from flash_ext.modules.convert import convert
from flash_ext.modules.decoder import TransformerDecoderLayer
from flash_ext.modules.encoder import TransformerEncoderLayer

__version__ = "0.1.0"

__all__ = [
    "FlashAttention",
    "MultiheadAttention",
    "TransformerDecoderLayer",
    "TransformerEncoderLayer",
    "convert",
    "distributed",
    "flash_attn",
    "flex_attention",
    "huggingface",
    "override_sdpa",
    "reference",
    "scaled_dot_product_attention",
    "varlen_attention",
]
