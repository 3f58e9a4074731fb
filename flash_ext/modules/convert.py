"""Upgrades the attention modules of an existing model."""

import functools
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from flash_ext.errors import ArgumentError
from flash_ext.modules.attention import MultiheadAttention
from flash_ext.modules.encoder import TransformerEncoderLayer

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}


def convert(model: Model) -> Model:
    """Moves every `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` onto our kernels.

    Only the modules' classes change, so parameters, hooks and an optimizer all stay valid. A
    subclass keeps its own methods, and reaches ours through `super()`. Returns `model`.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be an nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if not isinstance(module, tuple(_REPLACEMENTS)):
            continue
        kind: type = type(module)
        if parametrize.is_parametrized(module):
            # Torch made this class for this module, and later restores the class's first base.
            kind.__bases__ = (_converted(kind.__bases__[0]),)
        else:
            module.__class__ = _converted(kind)
    return model


@functools.cache
def _converted(kind: type) -> type:
    ours = next(ours for theirs, ours in _REPLACEMENTS.items() if issubclass(kind, theirs))
    if issubclass(kind, ours):
        return kind
    if kind in _REPLACEMENTS:
        return ours

    def reduce(self: nn.Module, protocol: int) -> Any:
        # Pickle finds classes by name, and this one has none of its own.
        return new_converted, (kind,), self.__getstate__()

    members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "__reduce_ex__": reduce}
    return type(kind.__name__, (kind, ours), members)


def new_converted(kind: type) -> object:
    """An empty instance of a converted subclass. Pickles refer to this function by name."""
    return object.__new__(_converted(kind))
