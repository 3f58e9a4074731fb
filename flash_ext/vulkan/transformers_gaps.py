"""Puts Vulkan on the fixed lists of devices that transformers keeps."""

import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from flash_ext.vulkan import runtime

_CHOICES = ("ACCELERATE_TORCH_DEVICE", "ACCELERATE_USE_CPU")


def _device(arguments: Any, chosen: torch.device) -> torch.device:
    """The one that accelerate has picked, if that is ours."""
    state = arguments.distributed_state
    if state.device.type != "vulkan":
        if not (arguments.use_cpu or any(name in os.environ for name in _CHOICES)):
            warnings.warn(
                f"Trainer will move the model to {chosen}, since this accelerate does not know "
                "Vulkan: update it, or set ACCELERATE_TORCH_DEVICE=vulkan",
                stacklevel=1,
            )
        return chosen
    if int(os.environ.get("WORLD_SIZE", "1")) > state.num_processes:
        raise RuntimeError(
            "each process would train by itself, since accelerate shares work on Vulkan only in "
            "its mode for the CPU: pass use_cpu=True, and set ACCELERATE_TORCH_DEVICE=vulkan"
        )
    arguments._n_gpu = 1  # or it would count CUDA's
    return torch.device("vulkan", runtime.index_of(state.device))


def _patch_training(module: Any) -> None:
    """`Trainer` would move a model to the CPU, and say nothing.

    The variable ACCELERATE_TORCH_DEVICE prevents that too, but it overrides `use_cpu=True`.
    """
    choice = vars(module.TrainingArguments).get("_setup_devices")
    if not isinstance(choice, functools.cached_property):
        return
    choose = choice.func

    choice.func = functools.wraps(choose)(lambda arguments: _device(arguments, choose(arguments)))
    module.is_torch_bf16_gpu_available = runtime.is_bf16_supported


def _patch_loading(module: Any) -> None:
    """By default `from_pretrained` looks for kernels on the hub, and refuses an unknown device."""
    switch = getattr(module.PreTrainedModel, "set_use_kernels", None)
    if switch is None:
        return

    @functools.wraps(switch)
    def switch_elsewhere(model: Any, use_kernels: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(parameter.is_vulkan for parameter in model.parameters())
        return switch(model, use_kernels and not is_ours, *args, **kwargs)

    module.PreTrainedModel.set_use_kernels = switch_elsewhere


class _AfterImport:
    """A finder that patches one module once it has run. Importing it here would take seconds."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch, self._is_searching = name, patch, False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), self._patch(module))
        return spec


def close() -> None:
    for name, patch in (
        ("transformers.training_args", _patch_training),
        ("transformers.modeling_utils", _patch_loading),
    ):
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, patch))
