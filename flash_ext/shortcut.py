"""The usual call of attention, with its tensors checked natively instead of in Python."""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from flash_ext import autograd, direct, dropout_bits
from flash_ext.problem import TENSORS, Problem

_DROPOUT_P = Problem._fields.index("dropout_p") - TENSORS
_NO_EXTRAS = (None,) * (TENSORS - 4)


def shortcut(
    query: Any, key: Any, value: Any, mask: Any, enable_gqa: Any, scalars: tuple[Any, ...]
) -> Tensor | None:
    """The result, or None if the arguments are to be cast, reshaped, traced or refused."""
    if direct.is_watched() or _is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None
    tensors = (query, key, value, mask)
    try:
        recorded = is_grad_enabled() and (
            query.requires_grad
            or key.requires_grad
            or value.requires_grad
            or (mask is not None and mask.requires_grad)
        )
    except AttributeError:
        return None
    for extension in direct.extensions:
        fields = _NO_EXTRAS + scalars
        if scalars[_DROPOUT_P] > 0 and extension.is_ready(tensors, enable_gqa):
            fields = (None, None, None, dropout_bits.draw_seed(), None, None, *scalars)
        if results := extension.attend_if_ready(tensors + fields + (False, recorded), enable_gqa):
            return autograd.record(*tensors, [fields, results]) if recorded else results[0]
    return None
