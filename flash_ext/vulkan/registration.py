"""The parts of a torch device that live in Python."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from flash_ext import _torch
from flash_ext._backends import native
from flash_ext._override.kernels import sdpa_kernel
from flash_ext.vulkan import runtime
from flash_ext.vulkan.extension import GENERATED, _vulkan, cache_folder

_library = torch.library.Library("aten", "IMPL")


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _register_serialization() -> None:
    def tag(storage: Any) -> str | None:
        return str(storage.device) if storage.device.type == "vulkan" else None

    def restore(storage: Any, location: str) -> UntypedStorage | None:
        if not location.startswith("vulkan"):
            return None
        if (torch.device(location).index or 0) >= runtime.device_count():
            raise RuntimeError(
                f"this file holds tensors on {location}, which is not here: "
                "load it with map_location='cpu'"
            )
        return _bytes_of(storage).to(location).untyped_storage()

    torch.serialization.register_package(27, tag, restore)


def _for_vulkan(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    """A function that is `replacement` for first arguments on Vulkan, and `original` otherwise."""

    @functools.wraps(original)
    def either(first: Any, *args: Any, **kwargs: Any) -> Any:
        return (replacement if first.device.type == "vulkan" else original)(first, *args, **kwargs)

    return either


def _teach_torch() -> None:
    """Where torch's Python goes by a fixed list of devices."""
    UntypedStorage.clone = _for_vulkan(  # type: ignore[method-assign]
        UntypedStorage.clone, lambda storage: _bytes_of(storage).clone().untyped_storage()
    )
    _torch.wrap_tensor_printer(
        lambda text: _for_vulkan(text, lambda tensor, indent: text(tensor.cpu(), indent))
    )
    _torch.add_foreach_device("vulkan")
    if torch.distributed.is_available():
        torch.distributed.Backend.backend_capability["gloo"].append("vulkan")


def register() -> None:
    if _vulkan.is_too_late():
        raise RuntimeError(
            "import flash_ext.vulkan before the process's first backward pass: "
            "autograd has already counted its devices"
        )
    _vulkan.set_folders(os.fspath(GENERATED / "shaders"), os.fspath(cache_folder()))
    atexit.register(_vulkan.finish)
    _torch.register_device_module("vulkan", sys.modules["flash_ext.vulkan"])
    native.add_extension(_vulkan)
    _register_serialization()
    _teach_torch()
    for key in ("Vulkan", "AutogradOther"):
        _library.impl("scaled_dot_product_attention", sdpa_kernel, key)
