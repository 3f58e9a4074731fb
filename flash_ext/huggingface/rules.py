"""Turns transformers' description of a mask into options of our attention."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext._arguments.options import Window

NEVER_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class Rule(NamedTuple):
    """Which scores a mask keeps."""

    mask: Tensor | None = None  # on top of the rest
    causal: bool = False
    window: Window | None = None
    keys: int | None = None  # the last query stands at the last of these; later ones are hidden
    starts: tuple[int, ...] = ()  # of packed sequences, counted along the batch's rows end to end


def read(arguments: dict[str, Any]) -> Rule:
    """The rule for the arguments of a mask interface. Unknown patterns get a boolean mask."""
    from transformers import masking_utils as masks

    function = arguments.get("mask_function", masks.causal_mask_function)
    queries, length = arguments["q_length"], arguments["kv_length"]
    first = int(arguments.get("kv_offset", 0))
    keys = arguments["q_offset"] + queries - first

    causal, window, separated, known = False, None, False, True
    for name, captured in _terms(function):
        if name == "causal_mask_function":
            causal = True
        elif name == "sliding_window_overlay" and window is None:
            window = (captured["sliding_window"] - 1, None)
        elif name == "sliding_window_bidirectional_overlay" and window is None:
            window = (captured["sliding_window"], captured["sliding_window"])
        elif name in ("packed_sequence_mask_function", "chunked_overlay"):
            separated = True
            known &= arguments["q_offset"] == first == 0
        elif name != "bidirectional_mask_function":
            known = False
    if not (causal or window or separated):
        keys = length
    if not known or not (keys == length or (causal and 0 < keys < length)):
        return Rule(masks.sdpa_mask(**{**arguments, **NEVER_SKIP}))

    padding = masks.prepare_padding_mask(arguments.get("attention_mask"), length, first)
    if padding is not None:
        padding = padding[:, None, None, first : first + keys]
        padding = None if _torch.is_readable(padding) and padding.all() else padding
    starts = _starts(function, arguments) if separated else ()
    return Rule(padding, causal, window, keys, starts)


def _terms(function: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The conditions that a mask function joins by "and". One that we cannot use is named ""."""
    name, captured = _origin(function)
    if name == "and_masks":
        for part in captured["mask_functions"]:
            yield from _terms(part)
    elif name == "or_masks":
        parts = [part for part in captured["mask_functions"] if not _keeps_nothing(part)]
        yield from _terms(parts[0]) if len(parts) == 1 else [("", {})]
    elif name == "remap_positions_for_packed_sequence":
        # Positions rise by one within a packed sequence, so distances stay as they are.
        yield from _terms(captured["mask_function"])
    elif name == "packed_sequence_mask_function":
        ids = captured["packed_sequence_mask"]
        in_runs = _torch.is_readable(ids) and (ids[:, 1:] >= ids[:, :-1]).all()
        yield name if in_runs else "", captured
    elif name == "chunked_overlay":
        yield name if _torch.is_readable(captured["left_padding"]) else "", captured
    else:
        yield name, captured


def _origin(function: Any) -> tuple[str, dict[str, Any]]:
    """The function of transformers that this is or that made it, and the values it captured."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return "", {}
    return function.__qualname__.partition(".")[0], dict(inspect.getclosurevars(function).nonlocals)


def _keeps_nothing(function: Any) -> bool:
    """Whether this lets the tokens of each image see one another, in a batch without images."""
    name, captured = _origin(function)
    if name != "blockwise_overlay":
        return False
    ids = captured["block_sequence_ids"]
    return _torch.is_readable(ids) and bool((ids < 0).all())


def _starts(function: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    """The tokens that do not see the token before them."""
    batch, length, device = arguments["batch_size"], arguments["q_length"], arguments.get("device")
    rows = torch.arange(batch, device=device)[:, None]
    tokens = torch.arange(1, length, device=device)
    joined = function(rows, 0, tokens, tokens - 1).expand(batch, -1)
    return tuple((rows * length + tokens).cpu()[~joined.cpu()].tolist())
