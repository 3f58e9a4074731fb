"""Remembers which kinds of tensors have passed the checks as they stood.

A model repeats the same few calls, and checking one takes as long as computing a small one.
"""

import contextlib
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from torch.compiler import is_compiling

from flash_ext import _torch
from flash_ext._arguments.autocast import autocast_dtype

_MOST = 1024
_signatures: set[tuple[Any, ...]] = set()
# Raised for what is no tensor, for a nested one, and for symbolic sizes.
_NO_SIGNATURE = (AttributeError, RuntimeError, TypeError)
# All that the checks look at in a tensor.
_facts = attrgetter("shape", "dtype", "device", "layout")


def _signature(tensors: Sequence[Any], enable_gqa: bool) -> tuple[Any, ...]:
    return enable_gqa, autocast_dtype(tensors[0]), *map(_facts, tensors)


def before(tensors: Sequence[Any], enable_gqa: bool) -> bool:
    if is_compiling() or _torch.is_tracing():
        return False
    try:
        return _signature(tensors, enable_gqa) in _signatures
    except _NO_SIGNATURE:
        return False


def remember(tensors: Sequence[Any], enable_gqa: bool) -> None:
    if is_compiling() or _torch.is_tracing():
        return
    if len(_signatures) >= _MOST:  # as lengths grow during decoding
        _signatures.clear()
    with contextlib.suppress(*_NO_SIGNATURE):
        _signatures.add(_signature(tensors, enable_gqa))
