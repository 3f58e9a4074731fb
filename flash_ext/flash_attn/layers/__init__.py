"""Of flash-attn's layers, the rotary embedding."""

from flash_ext.flash_attn.layers import rotary

__all__ = ["rotary"]
