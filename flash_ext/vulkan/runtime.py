"""Queries and controls of the Vulkan devices, named as in `torch.cuda`."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from flash_ext.errors import ArgumentError
from flash_ext.vulkan.extension import _vulkan

Device = torch.device | str | int | None


def index_of(which: Device) -> int:
    if isinstance(which, (str, torch.device)):
        which = torch.device(which)
        if which.type != "vulkan":
            raise ArgumentError(f"expected a Vulkan device, not {which}")
        which = which.index
    index = current_device() if which is None else which
    if not 0 <= index < device_count():
        reason = why_unavailable() or f"only {device_count()} in all"
        raise ArgumentError(f"there is no device vulkan:{index}: {reason}")
    return index


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    """Whether any device has been opened, which its first use does."""
    return _vulkan.is_any_open()


def is_bf16_supported() -> bool:
    """Every device computes in it, on matrix units or not."""
    return is_available()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def why_unavailable() -> str | None:
    """What is missing, or None if there is a device."""
    return None if is_available() else _vulkan.problems()


def device_count() -> int:
    """Real GPUs are numbered before software ones."""
    return len(_vulkan.adapters())


def get_device_properties(device: Device = None) -> "_vulkan.Adapter":
    """Its `name`, `driver`, `total_memory`, and the `limits` from which shaders are chosen."""
    return _vulkan.adapters()[index_of(device)]


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def current_device() -> int:
    """The index that plain "vulkan" stands for on this thread."""
    return _vulkan.current_device()


def set_device(device: Device) -> None:
    _vulkan.set_device(index_of(device))


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    """Makes a device the current one within a `with` block."""
    previous = current_device()
    set_device(device)
    try:
        yield
    finally:
        _vulkan.set_device(previous)


def synchronize(device: Device = None) -> None:
    """Waits for all work. Like any read, it raises `IndexError` if a shader met a bad index."""
    _vulkan.synchronize(index_of(device))


def _named(which: Device) -> torch.device:
    return torch.device("vulkan", index_of(which))


class Stream(torch.Stream):
    """All streams of a device share its one queue, so work runs in the order of the calls."""

    def __new__(cls, device: Device = None, priority: int = 0) -> "Stream":
        return super().__new__(cls, _named(device), priority=priority)


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_named(device))


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    """Makes a stream the current one within a `with` block."""
    return contextlib.nullcontext() if stream is None else stream


def device_seconds(function: Callable[[], object], device: Device = None) -> float:
    """How long the work that `function` queues takes, by the device's own timestamps."""
    queue = current_stream(device)
    start, end = (torch.Event(queue.device, enable_timing=True) for _ in range(2))
    start.record(queue)
    function()
    end.record(queue)
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def statistics(device: Device = None) -> dict[str, int]:
    """Bytes of memory, and running counts of dispatches, barriers, submissions and transfers."""
    return _vulkan.statistics(index_of(device))


def fallback_counts() -> dict[str, int]:
    """How often each operator has run on the CPU for want of a shader."""
    return _vulkan.fallback_counts()


def memory_allocated(device: Device = None) -> int:
    return statistics(device)["allocated"]


def max_memory_allocated(device: Device = None) -> int:
    return statistics(device)["peak_allocated"]


def memory_reserved(device: Device = None) -> int:
    return statistics(device)["reserved"]


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The bytes that are free, counting what other programs use, and the bytes in all."""
    return torch.accelerator.get_memory_info(index_of(device))


def empty_cache(device: Device = None) -> None:
    """Returns unused memory to the driver."""
    _vulkan.empty_cache(index_of(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Beyond this share of the device's memory, allocations raise `torch.OutOfMemoryError`."""
    if not 0 <= fraction <= 1:
        raise ArgumentError(f"fraction must lie in [0, 1], not {fraction}")
    _vulkan.set_memory_limit(
        index_of(device), int(fraction * get_device_properties(device).total_memory)
    )


def get_rng_state(device: Device = None) -> Tensor:
    """The default generator of every Vulkan device is torch's CPU generator."""
    return torch.get_rng_state()


def set_rng_state(state: Tensor, device: Device = None) -> None:
    torch.set_rng_state(state)


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
