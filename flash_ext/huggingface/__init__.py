"""Our attention in Hugging Face transformers: `register()`, then `attn_implementation="tiled"`."""

from flash_ext.huggingface.attention import NAME
from flash_ext.huggingface.models import register

__all__ = ["NAME", "register"]
