"""Measures time, peak memory and the processor's arithmetic limit."""

import ctypes
import functools
import gc
import importlib
import math
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from flash_ext import _C

Run = Callable[[], object]
Clock = Callable[[Run], float]


def wall_seconds(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def _wall_clock(run: Run) -> Clock:
    """Repeats a short run until it is long enough to time."""
    repeats = max(1, int(0.005 / wall_seconds(run, 1)))
    return functools.partial(wall_seconds, repeats=repeats)


def interleaved(
    runs: Mapping[str, Run], seconds: float, clocks: Mapping[str, Clock] | None = None
) -> dict[str, float]:
    """The median time of each run. They take turns, so that all see the same machine."""
    for run in runs.values():
        run()  # compiles, and fills the allocator
    clocks = clocks or {name: _wall_clock(run) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        for name, run in runs.items():
            samples[name].append(clocks[name](run))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def on_vulkan(runs: Mapping[str, Run], seconds: float) -> dict[str, str | float]:
    """The columns that compare two runs on the current Vulkan device, by its own clock."""
    vulkan = importlib.import_module("flash_ext.vulkan")
    times = interleaved(runs, seconds, dict.fromkeys(runs, vulkan.device_seconds))
    columns: dict[str, str | float] = {f"{name}_ms": time * 1e3 for name, time in times.items()}
    columns["ratio"] = list(times.values())[-1] / times["ours"]
    for name, run in runs.items():
        vulkan.reset_peak_memory_stats()
        run()
        columns[f"{name}_MiB"] = (vulkan.max_memory_allocated() - vulkan.memory_allocated()) / 2**20
    return {**columns, "device": vulkan.get_device_name()}


def _status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found, f"/proc/self/status has no {field}"
    return int(found[1]) / 1024


def peak_mib(run: Run) -> float:
    """How far resident memory rises during a run, results included. Only Linux can tell."""
    if sys.platform != "linux":
        return math.nan
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    run()
    return _status_mib("VmHWM") - before


@functools.cache
def fma_limit(threads: int, float64: bool) -> float:
    """FLOP/s of bare multiply-adds on the selected instruction set, on all threads at once."""
    threads = min(threads, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        rounds = []
        for _ in range(12):
            start = time.perf_counter()
            done = sum(pool.map(lambda _: _C.multiply_adds(4e9, float64), range(threads)))
            rounds.append(done / (time.perf_counter() - start))
    return max(rounds)


def machine() -> dict[str, object]:
    described = Path("/proc/cpuinfo")
    model = described.exists() and re.search(r"model name\s*: (.*)", described.read_text())
    return {
        "processor": model[1] if model else platform.processor(),
        "instruction_set": _C.selected_isa(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "fma_limit_gflops": round(fma_limit(torch.get_num_threads(), False) / 1e9, 1),
    }
