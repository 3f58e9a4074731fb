"""Our attention in Hugging Face transformers: `register()`, then `attn_implementation="tiled"`."""

from flash_ext.huggingface import attention, lazy_mask, models
from flash_ext.huggingface.attention import NAME

__all__ = ["NAME", "register"]


def register() -> None:
    """Makes `attn_implementation="tiled"` available to every model. Needs transformers 5."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention.attend)
    AttentionMaskInterface.register(NAME, lazy_mask.create)
    models.watch()
