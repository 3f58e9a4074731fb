"""Calls our kernels without torch's dispatcher, whenever nothing in torch would notice.

The dispatcher and the checks in Python cost some 15 µs, and small problems less than that.
"""

from typing import Any

import torch
from torch.compiler import is_compiling

from flash_ext import native

extensions: list[Any] = [native._C] if native.load_error is None else []
"""One for each kind of device. Each answers None or False for tensors that are not its own."""

_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_transforms = torch._C._are_functorch_transforms_active
_tracing = torch._C._is_tracing
_profiling = torch._C._autograd._profiler_enabled


def is_watched() -> bool:
    """Whether some part of torch has to see each operator that runs."""
    return (
        is_compiling()
        or _dispatch_modes() > 0
        or _function_mode()
        or _transforms()
        or _tracing()
        or _profiling()
    )


def call(operator: Any, arguments: tuple[Any, ...], sparing: bool = False) -> Any:
    """An operator's results, with no derivatives, or None if it takes the dispatcher.

    With `sparing`, results that are not wanted are None instead of empty.
    """
    if not is_watched():
        for extension in extensions:
            if (results := getattr(extension, operator._opname)(arguments, sparing)) is not None:
                return results
    return None
