"""Gives models our attention, and looks each over for what one attention call cannot tell."""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from flash_ext import _torch
from flash_ext.errors import ArgumentError
from flash_ext.huggingface import attention, batching, lazy_mask
from flash_ext.huggingface.attention import NAME

# transformers passes a forward's keywords to every attention. These describe the text alone.
_TEXT_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "is_causal", "sliding_window")

_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_(decoder_)?att|EncDecAtt", re.IGNORECASE)


def register() -> None:
    """Makes `attn_implementation="tiled"` available to every model. Needs transformers 5."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention.attend)
    AttentionMaskInterface.register(NAME, lazy_mask.create)
    _watch()


class Registration:
    """Kept on a model, so that unpickling it in a new process registers our attention."""

    def __init__(self) -> None:
        register()

    def __reduce__(self) -> tuple[Any, ...]:
        return Registration, ()


def switch_to_ours(module: nn.Module) -> list[nn.Module]:
    """Switches the outermost models in `module` that can take our attention, and returns them."""
    library: Any = sys.modules.get("transformers.modeling_utils")
    if library is None or not sys.modules["transformers"].__version__.startswith("5."):
        return []
    if isinstance(module, library.PreTrainedModel) and _can_switch(module):
        register()
        for part in module.modules():
            if isinstance(part, library.PreTrainedModel):
                part._tiled_replaces = part.config._attn_implementation or "eager"
        module.set_attn_implementation(NAME)
        return [module] * _is_ours(module)
    return [model for child in module.children() for model in switch_to_ours(child)]


def _can_switch(model: Any) -> bool:
    """A model that is to return its weights, or that has other kernels already, stays as it is."""
    config = model.config
    if config._attn_implementation not in (None, "eager", "sdpa") or config.output_attentions:
        return False
    return any(map(_interface_callers, set(map(type, model.modules()))))


@functools.cache
def _watch() -> None:
    """Has `_prepare` run whenever a model is built or switched. transformers has no hook for it."""
    from transformers import PreTrainedModel

    for name in ("post_init", "set_attn_implementation"):
        setattr(PreTrainedModel, name, _then_prepare(getattr(PreTrainedModel, name)))
    batching.admit(NAME)


def _then_prepare(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(model, *args, **kwargs)
        if any(_is_ours(module) for module in model.modules()):
            _prepare(model)
        return result

    return wrapper


def _is_ours(module: nn.Module) -> bool:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) == NAME


def _is_part(model: nn.Module) -> bool:
    """Whether a larger model's constructor is building this one."""
    from transformers import PreTrainedModel

    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _prepare(model: Any) -> None:
    model._tiled_registration = Registration()
    attentions = {path: m for path, m in model.named_modules() if _interface_callers(m.__class__)}
    text = _text_self_attention(model, attentions)
    for module in set(attentions.values()) - text:
        if _drop_text_keywords not in _torch.forward_hooks(module):
            module.register_forward_pre_hook(_drop_text_keywords, with_kwargs=True)

    for part in model.modules():
        is_watched = _mind_weights in _torch.forward_hooks(part)
        if hasattr(part, "set_attn_implementation") and not is_watched:
            part.register_forward_pre_hook(_mind_weights, with_kwargs=True)

    used = any(_is_ours(m) or not hasattr(m, "config") for m in attentions.values())
    if not (used or _is_part(model) or hasattr(model, "_warned_of_unused_attention")):
        model._warned_of_unused_attention = True
        warnings.warn(
            f'attn_implementation="{NAME}" has no effect on {type(model).__name__}: none of its '
            'layers calls transformers\' attention interface, so it runs as it does with "eager".',
            stacklevel=1,
        )


@functools.cache
def _interface_callers(kind: Any) -> list[Any]:
    """The methods of this class that look their attention function up in transformers' table."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [
        method
        for method in methods
        if method.__module__ != "transformers.modeling_utils"
        and "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names
    ]


def _text_self_attention(model: Any, attentions: dict[str, nn.Module]) -> set[nn.Module]:
    """Those that attend within the model's text, which is the decoder's if it has two."""
    text = model.config.get_text_config(decoder=True)
    if not hasattr(text, "vocab_size") and "text" not in model.input_modalities:
        return set()  # the whole model is a tower
    found = {
        module
        for path, module in attentions.items()
        if not _CROSS_ATTENTION.search(f"{path} {type(module).__name__}")
    }
    clues, decoder = [], model
    while hasattr(decoder, "get_decoder") and (inner := decoder.get_decoder()) is not decoder:
        clues.append(set(inner.modules()) if isinstance(inner, nn.Module) else set())
        decoder = inner
    clues.append({m for m in found if type(getattr(m, "config", model.config)) is type(text)})
    for clue in clues:
        found = found & clue or found  # a clue that rules out everything tells nothing
    return found


def _drop_text_keywords(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Runs before the module adds options of its own, so that those are still honoured."""
    return args, {k: v for k, v in kwargs.items() if k not in _TEXT_KEYWORDS or v is False}


def _mind_weights(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Some models keep `output_attentions` from their attention, and would return no weights."""
    wanted = kwargs.get("output_attentions")
    if not (model.config.output_attentions if wanted is None else wanted):
        return
    if not any(_is_ours(m) and _interface_callers(m.__class__) for m in model.modules()):
        return
    if (earlier := getattr(model, "_tiled_replaces", None)) is None:
        raise ArgumentError(
            f'attn_implementation="{NAME}" cannot honour output_attentions: use "eager"'
        )
    model.set_attn_implementation(earlier)
    warnings.warn(
        f"{type(model).__name__} was asked for output_attentions, so it goes back to its "
        f'"{earlier}" attention. Call flash_ext.convert again when it no longer needs them.',
        stacklevel=1,
    )
