"""The implementations that the tests run on, and how to see which one ran."""

import collections
import contextlib
import io
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import measure
from flash_ext import _C
from flash_ext._ops import attention_operators as operators

try:
    from flash_ext import vulkan
    from flash_ext.vulkan.extension import _vulkan

    WHY_NO_VULKAN = vulkan.why_unavailable()
except ImportError as error:
    vulkan = _vulkan = None
    WHY_NO_VULKAN = str(error)

ROOT = Path(__file__).parents[2]
DEVICES = ["cpu", pytest.param("vulkan", marks=pytest.mark.vulkan)]
BACKENDS = [*_C.supported_isas(), "portable", DEVICES[1]]


def use_device(name):
    return torch.device("vulkan:0" if name == "vulkan" else name)


class _Portable(TorchDispatchMode):
    """Gives CPU tensors the kernels that a device without ours gets."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kernels = {
            operators.attention.overload: operators.portable_forward,
            operators.attention_backward.overload: operators.portable_backward,
        }
        return kernels.get(func, func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def use_backend(name):
    if name == "portable":
        with _Portable(), runs_kernel(False):
            yield torch.device("cpu")
        return
    if name == "vulkan":
        yield use_device(name)
        return
    selected = _C.selected_isa()
    _C.select_isa(name)
    try:
        yield torch.device("cpu")
    finally:
        _C.select_isa(selected)


def device_limits():
    """A copy of them, once opening the device has settled them."""
    vulkan.statistics()
    return _vulkan.Limits(vulkan.get_device_properties().limits)


@contextlib.contextmanager
def use_limits(limits):
    real = device_limits()
    _vulkan.set_limits(0, limits)
    try:
        yield
    finally:
        _vulkan.set_limits(0, real)


@contextlib.contextmanager
def unchained():
    """Even small elementwise operators then get the shaders that are specialised for large ones."""
    limits = device_limits()
    limits.chained_elements = 0
    with use_limits(limits):
        yield


@contextlib.contextmanager
def counted():
    """A dict that ends up with how the device's statistics grew, and with what fell back."""
    before, fallbacks, counts = vulkan.statistics(), vulkan.fallback_counts(), {}
    yield counts
    counts.update({name: count - before[name] for name, count in vulkan.statistics().items()})
    counts["fallbacks"] = [k for k, n in vulkan.fallback_counts().items() if n != fallbacks.get(k)]


@contextlib.contextmanager
def launched_shaders():
    """A list that ends up with the shaders that ran."""
    before, ran = [shader.launches for shader in _vulkan.compiled_shaders(0)], []
    yield ran
    after = itertools.zip_longest(_vulkan.compiled_shaders(0), before, fillvalue=0)
    ran += [shader for shader, launches in after if shader.launches > launches]


def uses_matrix_units(device, dtype):
    """In attention."""
    if device.type != "vulkan":
        return dtype == torch.bfloat16 and _C.selected_isa() in ("avx512_bf16", "amx", "neon_bf16")
    limits = device_limits()
    shapes = {torch.float16: limits.float16_matrix, torch.bfloat16: limits.bfloat16_matrix}
    return limits.layout is not None and shapes.get(dtype) is not None


def shader_runs():
    runs = collections.Counter()
    for shader in _vulkan.compiled_shaders(0) if not WHY_NO_VULKAN else []:
        runs[f"{shader.name}.{shader.flavour}"] += shader.launches
    return runs


def kernel_work():
    """A number that grows whenever one of our attention kernels runs."""
    return _C.scores_computed() + sum(n for name, n in shader_runs().items() if "attention" in name)


@contextlib.contextmanager
def runs_kernel(expected=True):
    before = kernel_work()
    yield
    assert (kernel_work() > before) == expected


def peak_mib(run):
    if sys.platform != "linux":
        pytest.skip("only Linux tells a run's peak memory")
    return measure.peak_mib(run)


def child_environment(**extra):
    """The environment of a child interpreter that imports what this one does."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **extra}


def run_python(code, env=None, check=True, prefix=()):
    """Runs a snippet in a new interpreter."""
    environment = child_environment(**(env or {}))
    command = [*prefix, sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchscript(module, *inputs):
    """The module scripted, or traced if there are inputs, and then saved and loaded."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this release of torch has no TorchScript")
    compiled = torch.jit.trace(module, inputs) if inputs else torch.jit.script(module)
    torch.jit.save(compiled, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))
