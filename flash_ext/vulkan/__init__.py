"""The "vulkan" device. After `import flash_ext.vulkan`, `x.to("vulkan")` moves a tensor to a GPU.

Import it before the process's first backward pass. It is also available as `torch.vulkan`.
"""

from flash_ext.vulkan import registration
from flash_ext.vulkan.runtime import (
    current_device,
    device,
    device_count,
    device_seconds,
    empty_cache,
    fallback_counts,
    get_device_name,
    get_device_properties,
    get_rng_state,
    is_available,
    max_memory_allocated,
    memory_allocated,
    memory_reserved,
    reset_peak_memory_stats,
    set_device,
    set_per_process_memory_fraction,
    set_rng_state,
    statistics,
    synchronize,
    why_unavailable,
)

__all__ = [
    "current_device",
    "device",
    "device_count",
    "device_seconds",
    "empty_cache",
    "fallback_counts",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "is_available",
    "max_memory_allocated",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "statistics",
    "synchronize",
    "why_unavailable",
]

registration.register()
