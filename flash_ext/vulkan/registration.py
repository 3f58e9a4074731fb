"""Takes torch's slot for an outside device, PrivateUse1, and gives it the name "vulkan"."""

import atexit
import importlib
import os
import sys
from typing import Any

import torch

from flash_ext import _torch
from flash_ext._backends import native
from flash_ext._override.kernels import sdpa_kernel
from flash_ext.vulkan import runtime, torch_gaps, transformers_gaps
from flash_ext.vulkan.extension import GENERATED, _vulkan, cache_folder

_library = torch.library.Library("aten", "IMPL")


def _refuse_to_load(storage: Any, location: str) -> None:
    if location.startswith("vulkan"):
        raise RuntimeError(
            f"this file holds tensors on {location}, but there is no Vulkan device "
            f"({runtime.why_unavailable()}): load it with map_location='cpu'"
        )


def _take_slot() -> None:
    if (owner := _torch.slot_name()) != "privateuseone":
        raise RuntimeError(
            f'flash_ext.vulkan needs torch\'s one slot for an outside device, which "{owner}" has '
            "taken: use the two in separate processes"
        )
    if _vulkan.is_too_late():
        raise RuntimeError(
            "import flash_ext.vulkan before the process's first backward pass: "
            "autograd has already counted its devices"
        )
    displaced = torch.accelerator.current_accelerator()
    _vulkan.set_folders(os.fspath(GENERATED / "shaders"), os.fspath(cache_folder()))
    atexit.register(_vulkan.finish)
    native.add_extension(_vulkan)
    torch.utils.rename_privateuse1_backend("vulkan")
    _vulkan.install()
    importlib.import_module("flash_ext.vulkan.kernels")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("scaled_dot_product_attention", sdpa_kernel, key)
    torch_gaps.close(displaced)
    transformers_gaps.close()


def register() -> None:
    """Without a device it leaves the slot free, and torch's own accelerator as it is."""
    if runtime.is_available():
        _take_slot()
    else:
        torch.serialization.register_package(27, lambda storage: None, _refuse_to_load)
    _torch.register_device_module("vulkan", sys.modules["flash_ext.vulkan"])
