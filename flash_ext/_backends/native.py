"""Loads the native extension, which registers the CPU kernels of our operators."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided  # torch also loads the libraries that the extension links to
from torch.compiler import is_compiling
from torch.jit import is_tracing
from torch.overrides import has_torch_function

from flash_ext import _torch
from flash_ext._backends import tuning
from flash_ext._backends.history import History
from flash_ext._problem import BackwardInputs, Problem

extensions: list[Any] = []
"""The CPU's, then Vulkan's. Each one's `call` answers None for tensors that are not its own."""

load_error: str | None = None
"""Why the CPU's extension is missing, or None if it loaded."""


def add_extension(extension: Any) -> None:
    # Its kernels are registered by now and would misread their arguments, so nothing can run.
    if extension.argument_names() != [*BackwardInputs._fields, *Problem._fields]:
        raise RuntimeError(f"{extension.__file__} was built from other sources: rebuild flash_ext")
    extensions.append(extension)


_function_modes = History(initial=False)


def _is_intercepted(tensors: Sequence[Tensor | None]) -> bool:
    intercepted = has_torch_function(tensors)
    if is_compiling() or not (intercepted or len(_function_modes.changes) > 1):
        return intercepted
    kinds: list[Any] = [type(t) for t in tensors if t is not None and type(t) is not Tensor]
    by_subclass = any(kind.__torch_function__ is not _torch.no_torch_function for kind in kinds)
    return _function_modes.recall(_torch.in_function_mode()) or by_subclass


def serves(tensors: Sequence[Tensor | None]) -> bool:
    """Whether our native kernels take these.

    Tensor subclasses, modes, tracers and the tools behind an export know only torch's operators.
    """
    if _is_intercepted(tensors) or _torch.is_exporting() or is_tracing():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        if (
            tensor.is_nested
            or tensor.layout is not strided
            or hasattr(tensor, "__tensor_flatten__")
        ):
            return False
        if load_error is not None if tensor.is_cpu else tensor.device.type != "vulkan":
            return False
    return True


try:
    import flash_ext._C as _C
except ImportError as error:
    load_error = str(error)
    warnings.warn(
        f"flash_ext could not load its native extension ({error}). Attention on the CPU falls back "
        "to a slower version in plain torch operators. Reinstall the package to rebuild it.",
        RuntimeWarning,
        stacklevel=1,
    )
else:
    add_extension(_C)
    tuning.choose_instruction_set(_C)
    tuning.choose_products(_C)
