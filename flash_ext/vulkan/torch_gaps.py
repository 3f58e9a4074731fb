"""What torch does for its own accelerators, but not for one from outside."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flash_ext import _torch
from flash_ext.vulkan import runtime

Function = Callable[..., Any]

_STREAM_MISMATCH = re.compile(r"_stream\b.*INTERNAL ASSERT|does not match .* stream's device type")


def _add_methods() -> None:
    """Torch's generator of these refuses, since `is_vulkan` exists for a type of its own."""

    def vulkan(self: Any, device: runtime.Device = None, non_blocking: bool = False) -> Any:
        """The same on a Vulkan device, by default the current one."""
        return self.to(torch.device("vulkan", runtime.index_of(device)), non_blocking=non_blocking)

    for kind in (Tensor, nn.Module):
        kind.vulkan = vulkan  # type: ignore[union-attr]
    Tensor.is_vulkan = property(lambda self: self.device.type == "vulkan")  # type: ignore[assignment]


def _printing_from_the_host(text: Function) -> Function:
    """Torch would wait for the device once for each number."""
    return lambda tensor, indent: text(tensor.cpu() if tensor.is_vulkan else tensor, indent)


def _running_as_traced(compile_graph: Function) -> Function:
    """Inductor writes no shaders, and its decompositions would only take ours apart."""

    def is_ours(node: Any) -> bool:
        values = _torch.tree_leaves(node.meta.get("example_value"))
        return any(isinstance(value, Tensor) and value.is_vulkan for value in values)

    @functools.wraps(compile_graph)
    def compile_or_not(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(is_ours, module.graph.nodes)):
            return module.forward
        return compile_graph(backend, module, *args, **kwargs)

    return compile_or_not


def _serving_the_cpu_too(configure: Function) -> Function:
    """Our tensors travel as CPU tensors, so a process group for Vulkan needs that back end."""

    @functools.wraps(configure)
    def with_cpu(config: Any, *args: Any, **kwargs: Any) -> None:
        configure(config, *args, **kwargs)
        if backend := config.device_backend_map.get("vulkan"):
            config.device_backend_map = {"cpu": backend, **config.device_backend_map}

    return with_cpu


def _unless_ours(device_type: Function) -> Function:
    """`nn.DataParallel` can scatter only on CUDA. Without a device it calls its module as it is."""
    return lambda: None if (found := device_type()) == "vulkan" else found


def _explaining(run_backward: Function, other: str) -> Function:
    """Autograd knows the streams of one kind of accelerator, and trips over those of another."""

    @functools.wraps(run_backward)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except RuntimeError as error:
            if not _STREAM_MISMATCH.search(str(error)):
                raise
            raise RuntimeError(
                f"this process cannot run a backward pass on {other}, because importing "
                "flash_ext.vulkan has made Vulkan torch's one accelerator: use the two in "
                "separate processes"
            ) from error

    return explained


def close(displaced: torch.device | None) -> None:
    """`displaced` is the accelerator that torch was built for, if any."""
    _add_methods()
    _torch.wrap_tensor_printer(_printing_from_the_host)
    _torch.wrap_default_compiler(_running_as_traced)
    _torch.hide_from_fast_paths()  # which need nested tensors, and kernels that only the CPU has
    _torch.wrap_parallel_device(_unless_ours)
    _torch.profile_with_events("vulkan")
    other = displaced.type if displaced else "another accelerator"
    _torch.wrap_backward(functools.partial(_explaining, other=other))
    if torch.distributed.is_available():
        torch.distributed.Backend.backend_capability["gloo"].append("vulkan")
        torch.distributed.Backend.default_device_backend_map["vulkan"] = "gloo"
        _torch.wrap_backend_config(_serving_the_cpu_too)
