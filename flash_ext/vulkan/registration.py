"""The parts of a torch device that live in Python."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import optimizer
from torch.utils import _foreach_utils

from flash_ext import direct, override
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


def _for_vulkan(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function for first arguments on Vulkan. It is handed the original too."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(first: Any, *args: Any, **kwargs: Any) -> Any:
        if first.device.type == "vulkan":
            return replacement(original, first, *args, **kwargs)
        return original(first, *args, **kwargs)

    setattr(owner, name, either)


def _teach_torch() -> None:
    """Where torch's Python goes by a fixed list of devices."""
    _for_vulkan(
        UntypedStorage, "clone", lambda _, storage: _bytes_of(storage).clone().untyped_storage()
    )
    _for_vulkan(
        torch._tensor_str, "_tensor_str", lambda text, tensor, indent: text(tensor.cpu(), indent)
    )
    # Optimisers and gradient clipping then default to their multi-tensor forms.
    devices = _foreach_utils._get_foreach_kernels_supported_devices
    for module in (_foreach_utils, optimizer):
        setattr(module, devices.__name__, lambda: [*devices(), "vulkan"])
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
    torch._register_device_module("vulkan", sys.modules["flash_ext.vulkan"])
    direct.extensions.append(_vulkan)
    _register_serialization()
    _teach_torch()
    for key in ("Vulkan", "AutogradOther"):
        _library.impl("scaled_dot_product_attention", override.sdpa_kernel, key)
