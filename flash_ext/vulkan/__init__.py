"""The "vulkan" device. After `import flash_ext.vulkan`, `x.to("vulkan")` moves a tensor to a GPU.

Import it before the process's first backward pass. It is also available as `torch.vulkan`.
"""

from torch import Event
from torch.accelerator import set_stream

from flash_ext.vulkan import registration
from flash_ext.vulkan.extension import _vulkan
from flash_ext.vulkan.runtime import (
    Stream,
    current_device,
    current_stream,
    device,
    device_count,
    device_seconds,
    empty_cache,
    fallback_counts,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    get_rng_state,
    is_available,
    is_bf16_supported,
    is_initialized,
    manual_seed,
    max_memory_allocated,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    reset_peak_memory_stats,
    set_device,
    set_per_process_memory_fraction,
    set_rng_state,
    statistics,
    stream,
    synchronize,
    why_unavailable,
)

__all__ = [
    "Event",
    "Stream",
    "current_device",
    "current_stream",
    "device",
    "device_count",
    "device_seconds",
    "empty_cache",
    "fallback_counts",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_stream",
    "statistics",
    "stream",
    "synchronize",
    "why_unavailable",
]

# Torch looks for these two in a device's module.
manual_seed_all = manual_seed
_is_in_bad_fork = _vulkan.is_forked

registration.register()
