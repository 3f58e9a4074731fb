"""Moves an existing model onto our kernels."""

import collections
import functools
import logging
import warnings
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from flash_ext._arguments import checks
from flash_ext.errors import ArgumentError
from flash_ext.huggingface import models, norms, padding
from flash_ext.modules import linear
from flash_ext.modules.attention import MultiheadAttention
from flash_ext.modules.decoder import TransformerDecoderLayer
from flash_ext.modules.encoder import TransformerEncoderLayer

Model = TypeVar("Model", bound=nn.Module)

_log = logging.getLogger("flash_ext")
_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_REPLACEMENTS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}


def convert(model: Model, *, skip_padding: bool = False) -> Model:
    """Moves a model onto our kernels, in place, and returns it.

    - Torch's attention, encoder layers and decoder layers get our classes. A subclass keeps its own
      methods, and reaches ours through `super()`.
    - A model of transformers gets our attention if it can take it, and then our dropout too.
    - Linear layers keep their class, and use our product on the calls where that is faster.
    - After `import flash_ext.vulkan`, transformers' RMS norms become one shader on that device.

    Parameters, hooks and an optimizer all stay valid. What changed is logged to "flash_ext" at the
    level INFO, and there is a warning if that was nothing.

    Args:
        model: Any module.
        skip_padding: Padded tokens are not computed, and give zeros. It applies to torch's layers
            and to transformers' BERT family, and is an error for a model that has neither.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"model must be an nn.Module, not {type(model).__name__}")
    skipping = _layers_to_skip_in(model) if checks.flag("skip_padding", skip_padding) else []
    changes: collections.Counter[str] = collections.Counter()
    for module in model.modules():
        kind = type(module).__name__
        changes[kind] += _change_class(module) or linear.convert(module) or norms.convert(module)
    for part in models.switch_to_ours(model):
        changes[f"attention of {type(part).__name__}"] += 1
        dropouts = [module for module in part.modules() if type(module) is nn.Dropout]
        changes["Dropout"] += sum(map(linear.DropoutForward.install, dropouts))
    changes["skipping padding"] = sum(map(_skip_padding, skipping))

    name = type(model).__name__
    if summary := ", ".join(f"{count} {what}" for what, count in (+changes).items()):
        _log.info("convert changed %s: %s", name, summary)
    else:
        warnings.warn(
            f"flash_ext.convert changed nothing in {name}: its attention modules and linear "
            "layers, if it has any, are converted already or have a forward of their own",
            stacklevel=2,
        )
    return model


def _layers_to_skip_in(model: nn.Module) -> list[nn.Module]:
    found = [m for m in model.modules() if isinstance(m, _LAYERS) or padding.is_encoder_layer(m)]
    if not found:
        raise ArgumentError(
            f"skip_padding cannot apply to {type(model).__name__}: it needs torch's encoder or "
            f"decoder layers, or one of transformers' encoders {', '.join(padding.LAYERS)}"
        )
    for layer in found:
        is_taken = "forward" in layer.__dict__ and not padding.SkipPadding.is_on(layer)
        if is_taken and not isinstance(layer, _LAYERS):
            raise ArgumentError(
                f"skip_padding cannot apply to a {type(layer).__name__} whose forward has been "
                "replaced, as offloading does: call convert first"
            )
    return found


def _skip_padding(layer: Any) -> bool:
    if not isinstance(layer, _LAYERS):
        return padding.SkipPadding.install(layer)
    changed = not layer.__dict__.get("skip_padding")
    layer.__dict__["skip_padding"] = True
    return changed


def _change_class(module: nn.Module) -> bool:
    kind: Any = type(module)
    if not issubclass(kind, tuple(_REPLACEMENTS)) or issubclass(
        kind, tuple(_REPLACEMENTS.values())
    ):
        return False
    if parametrize.is_parametrized(module):
        # Torch made this class for this module, and later restores the class's first base.
        kind.__bases__ = (_converted(kind.__bases__[0]),)
    else:
        module.__class__ = _converted(kind)
    return True


@functools.cache
def _converted(kind: type) -> type:
    ours = next(ours for theirs, ours in _REPLACEMENTS.items() if issubclass(kind, theirs))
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
