"""Our attention in Hugging Face transformers: `register()`, then `attn_implementation="tiled"`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from flash_ext import functional, options
from flash_ext.errors import ArgumentError

NAME = "tiled"  # transformers treats a name with "flash" or "sdpa" in it specially

# Arguments by which a model asks for something that we do not do.
_REFUSED = ("output_attentions", "head_mask", "indices", "block_indices", "block_table")

_NEVER_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def register() -> None:
    """Makes `attn_implementation="tiled"` available to every model. Needs transformers 5."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


class _Rule(NamedTuple):
    """Which scores a mask keeps."""

    mask: Tensor | None = None  # on top of the rest
    causal: bool = False
    window: options.Window | None = None
    keys: int | None = None  # the last query stands at the last of these; later ones are hidden


class _LazyMask(Tensor):
    """The additive mask of eager attention, which is built only if a model computes with it.

    Our attention reads `rule` instead, so padding and windows take linear memory. A model that
    changes its mask, or that has attention code of its own, still gets the right numbers.
    """

    rule: _Rule
    build: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        masks = [arg for arg in args if isinstance(arg, cls)]
        args, kwargs = tree_map_only(cls, lambda mask: mask.build(), (args, kwargs or {}))
        if func._schema.is_mutable:
            for mask in masks:
                mask.rule = _Rule(mask.build())
        return func(*args, **kwargs)


def _band(mask_function: Any, size: int | None) -> tuple[bool, options.Window | None] | None:
    """Causality and window, if this is one of the library's plain mask functions."""
    from transformers import masking_utils as masks

    plain = {masks.causal_mask_function: True, masks.bidirectional_mask_function: False}
    if mask_function in plain:
        return plain[mask_function], None
    if size is None or getattr(mask_function, "__code__", None) is not masks.and_masks().__code__:
        return None
    (parts,) = inspect.getclosurevars(mask_function).nonlocals.values()
    windows: dict[Any, options.Window] = {
        (masks.sliding_window_overlay(size).__code__, True): (size - 1, 0),
        (masks.sliding_window_bidirectional_overlay(size).__code__, False): (size, size),
    }
    causal = plain.get(parts[-1], False)
    window = windows.get((getattr(parts[0], "__code__", None), causal))
    return (causal, window) if window and len(parts) == 2 and parts[-1] in plain else None


def _rule(arguments: dict[str, Any]) -> _Rule:
    from transformers import masking_utils as masks

    length, first = arguments["kv_length"], int(arguments.get("kv_offset", 0))
    keys = arguments["q_offset"] + arguments["q_length"] - first
    band = _band(
        arguments.get("mask_function", masks.causal_mask_function), arguments.get("local_size")
    )
    if band == (False, None):
        keys = length
    if band is None or not (keys == length or (band[0] and 0 < keys < length)):
        return _Rule(masks.sdpa_mask(**{**arguments, **_NEVER_SKIP}))
    padding = masks.prepare_padding_mask(arguments.get("attention_mask"), length, first)
    if padding is not None:
        padding = padding[:, None, None, first : first + keys]
    return _Rule(None if padding is None or padding.all() else padding, *band, keys)


def _mask(**arguments: Any) -> Tensor:
    from transformers import masking_utils as masks

    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        # Additive, as a model with attention code of its own expects. Only -inf lets tiles be
        # skipped, but such a model would turn a whole row of it into NaN.
        keep: Any = masks.sdpa_mask(**{**arguments, **_NEVER_SKIP})
        zero = torch.zeros((), dtype=arguments.get("dtype", torch.float32), device=keep.device)
        return torch.where(keep | ~keep.any(-1, keepdim=True), zero, -torch.inf)
    # A static cache advances this tensor in place, before the mask may be built.
    arguments["q_offset"] = int(arguments.get("q_offset", 0))
    mask = Tensor._make_wrapper_subclass(
        _LazyMask,
        (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]),
        dtype=arguments.get("dtype", torch.float32),
        device=arguments.get("device", "cpu"),
    )
    mask.rule = _rule(arguments)
    mask.build = functools.cache(lambda: masks.eager_mask(**{**arguments, **_NEVER_SKIP}))
    return mask


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Tensors are `(B, H, tokens, D)`, and the result is `(B, tokens, H, D)`."""
    if getattr(getattr(module, "config", None), "output_attentions", False):
        others.setdefault("output_attentions", True)
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ArgumentError(f'attn_implementation="{NAME}" cannot honour {name}: use "eager"')
    if isinstance(attention_mask, _LazyMask):
        rule = attention_mask.rule
    elif attention_mask is not None:
        rule = _Rule(attention_mask[..., : key.shape[2]])
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        # With no mask, several queries start at the first key: the rest is unused static cache.
        rule = _Rule(
            None, bool(causal), window, query.shape[2] if causal and query.shape[2] > 1 else None
        )
    if (
        rule.keys is not None
        and rule.keys != key.shape[2]
        and (rule.causal or rule.mask is not None)
    ):
        key, value = key[:, :, : rule.keys], value[:, :, : rule.keys]
        position_bias = None if position_bias is None else position_bias[..., : rule.keys]

    sinks = others.get("s_aux") if others.get("sinks") is None else others["sinks"]
    scalars = options.scalar_fields(
        scaling, softcap, dropout, rule.causal, rule.window, "bottom_right", None
    )
    masks = [mask for mask in (rule.mask, position_bias) if mask is not None]
    if cu_seq_lens_q is None or cu_seq_lens_k is None:
        out, _ = functional.dense([query, key, value], masks, True, sinks, None, scalars, False)
    elif not masks:
        rows = [tensor.transpose(0, 1).flatten(1, 2) for tensor in (query, key, value)]
        out, _ = functional.packed(
            rows, cu_seq_lens_q, cu_seq_lens_k, True, sinks, None, scalars, False
        )
        out = out.unflatten(1, (query.shape[0], query.shape[2])).transpose(0, 1)
    else:
        together = _sequence_of(query, cu_seq_lens_q).mT == _sequence_of(key, cu_seq_lens_k)
        first = masks[0]
        masks[0] = (
            first & together
            if first.dtype == torch.bool
            else torch.where(together, first, -torch.inf)
        )
        out, _ = functional.dense([query, key, value], masks, True, sinks, None, scalars, False)
    return out.transpose(1, 2).contiguous(), None


def _sequence_of(tensor: Tensor, offsets: Tensor) -> Tensor:
    """The sequence that each token belongs to, as `(B, 1, 1, tokens)`."""
    batch, _, tokens, _ = tensor.shape
    flat = torch.arange(batch * tokens, device=offsets.device)
    return (
        torch.bucketize(flat, offsets.long(), right=True)
        .view(batch, 1, 1, tokens)
        .to(tensor.device)
    )
