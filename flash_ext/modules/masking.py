"""What the modules' masks mean, beyond what the kernels do with them."""

from typing import Any

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext._backends.strides import without_repeats
from flash_ext._ops.dispatch import needs_grad
from flash_ext._symbolic import surely

_ROWS_AT_ONCE = 256


def _takes_inference_path(module: Any, attention: Any, x: Tensor) -> bool:
    """Whether torch would run its fused path, which follows the mask and ignores `is_causal`."""
    return (
        not module.training
        and torch.backends.mha.get_fastpath_enabled()
        and getattr(attention, "_tiled_across_ranks", None) is None
        and getattr(attention, "batch_first", False)
        and getattr(attention, "in_proj_bias", None) is not None
        and attention.num_heads % 2 == 0
        and isinstance(x, Tensor)
        and x.dim() == 3
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and needs_grad([x, *module.parameters()]))
    )


def attention_ignores_hint(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any
) -> bool:
    return (
        _takes_inference_path(module, module, query)
        and query is key
        and key is value
        and getattr(mask, "dtype", None) == torch.bool
        and module.bias_k is None
        and not module.add_zero_attn
    )


def layer_ignores_hint(layer: Any, x: Tensor) -> bool:
    return (
        _takes_inference_path(layer, layer.self_attn, x)
        and bool(layer.activation_relu_or_gelu)
        and getattr(layer.norm1, "eps", None) == getattr(layer.norm2, "eps", None)
        and not any(_torch.forward_hooks(part) for part in layer.modules())
    )


def hidden_keys(
    masks: list[Tensor | None], causal: bool, queries: int, keys: int, device: torch.device
) -> Tensor | None:
    """`(B or 1, keys)`: the keys that one of the masks, or the causal rule, hides from everyone."""
    hidden = torch.arange(keys, device=device)[None] >= queries if causal else None
    for mask in masks:
        if mask is not None and not surely(mask.numel() == 0):
            mask = without_repeats(mask.detach())[(None,) * (4 - mask.dim())]
            by_mask = mask.all((1, 2)) if mask.dtype == torch.bool else mask.amax((1, 2)).isneginf()
            hidden = by_mask if hidden is None else hidden | by_mask
    return hidden


def is_causal(mask: Tensor, length: int) -> bool:
    """Whether this is known to be the causal mask over so many tokens, and nothing else."""
    if mask.shape[-2:] != (length, length) or needs_grad([mask]) or not _torch.is_readable(mask):
        return False
    hidden = True if mask.dtype == torch.bool else -torch.inf
    pieces = mask.cpu().split(_ROWS_AT_ONCE, -2)
    return all(
        torch.equal(rows, torch.full_like(rows, hidden).triu_(index * _ROWS_AT_ONCE + 1))
        for index, rows in enumerate(pieces)
    )


def is_padding(mask: Tensor) -> Tensor:
    """Where a key padding mask, boolean or additive, hides its token."""
    return mask if mask.dtype == torch.bool else mask == float("-inf")


def padded_rows(mask: Tensor, batch_first: bool) -> Tensor:
    """The same, in a shape that broadcasts to the layer's input."""
    padded = is_padding(mask)
    return (padded if batch_first else padded.t()).unsqueeze(-1)


def only_hides(mask: Tensor) -> bool:
    """Whether a key padding mask is known to add nothing to the keys that it keeps."""
    if mask.dtype == torch.bool:
        return True
    if needs_grad([mask]) or not _torch.is_readable(mask):
        return False
    return bool(((mask == 0) | is_padding(mask)).all())
