"""Measures time, peak memory and the processor's arithmetic limit."""

import ctypes
import functools
import gc
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from flash_ext import _C

Run = Callable[[], object]


def _seconds(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def interleaved(runs: Mapping[str, Run], seconds: float) -> dict[str, float]:
    """The median time of each run. They take turns, so that all see the same machine."""
    repeats = {}
    for name, run in runs.items():
        run()  # compiles, and fills the allocator
        repeats[name] = max(1, int(0.005 / _seconds(run, 1)))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 3 or time.perf_counter() < deadline:
        for name, run in runs.items():
            samples[name].append(_seconds(run, repeats[name]))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _status_mib(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found, f"/proc/self/status has no {field}"
    return int(found[1]) / 1024


def peak_mib(run: Run) -> float:
    """How far resident memory rises during a run, results included. Needs Linux and glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_mib("VmRSS")
    run()
    return _status_mib("VmHWM") - before


@functools.cache
def fma_limit(threads: int, float64: bool) -> float:
    """FLOP/s of bare multiply-adds on the fastest instruction set, on all threads at once."""
    selected = _C.selected_isa()
    _C.select_isa(_C.supported_isas()[0])
    threads = min(threads, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        rounds = []
        for _ in range(12):
            start = time.perf_counter()
            done = sum(pool.map(lambda _: _C.multiply_adds(4e9, float64), range(threads)))
            rounds.append(done / (time.perf_counter() - start))
    _C.select_isa(selected)
    return max(rounds)


def machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "instruction_set": _C.selected_isa(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "fma_limit_gflops": round(fma_limit(torch.get_num_threads(), False) / 1e9, 1),
    }
