"""`python -m flash_ext` says what this installation runs on."""

import importlib
import platform
from collections.abc import Iterator

import torch

import flash_ext
from flash_ext._backends import native


def _cpu() -> str:
    if native.load_error is not None:
        return (
            f"CPU: plain torch operators, because the extension did not load: {native.load_error}"
        )
    supported = ", ".join(native._C.supported_isas())
    return f"CPU: {native._C.selected_isa()} (of {supported}), {torch.get_num_threads()} threads"


def _vulkan() -> Iterator[str]:
    try:
        vulkan = importlib.import_module("flash_ext.vulkan")
    except ImportError as error:
        yield f"Vulkan: {error}"
        return
    if not vulkan.is_available():
        yield f"Vulkan: {vulkan.why_unavailable()}"
    for index in range(vulkan.device_count()):
        vulkan.synchronize(index)  # opening the device tries its matrix units
        device = vulkan.get_device_properties(index)
        limits = device.limits
        yield f"vulkan:{index}: {device.name} ({limits.kind.name}), {device.driver}"
        yield f"  {device.total_memory >> 20} MiB, subgroups of {limits.subgroup}"
        for dtype, shape in (
            ("float16", limits.float16_matrix),
            ("bfloat16", limits.bfloat16_matrix),
        ):
            yield f"  {dtype}: " + (
                f"matrix units, {shape.m}x{shape.n}x{shape.k}" if shape else "plain shaders"
            )
        if limits.float16_matrix and not limits.layout:
            yield "  attention: plain shaders, because it cannot use these matrix units"
        yield "  float32: plain shaders"
        yield f"  float64: {'plain shaders' if limits.float64 else 'not supported'}"


if __name__ == "__main__":
    versions = {
        "flash_ext": flash_ext.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    print(", ".join(f"{name} {version}" for name, version in versions.items()))
    print(_cpu(), *_vulkan(), sep="\n")
