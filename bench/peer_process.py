"""Times a run in a process of its own. One that has Vulkan cannot run CUDA's backward passes."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from bench.measure import Run

Maker = Callable[[str], Run]  # takes the name of a device

_runs: list[Run] = []


def _start(make: Maker, device: str) -> None:
    _runs.append(make(device))


def _seconds(device: str) -> float:
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    start.record()
    _runs[0]()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


class PeerProcess(ProcessPoolExecutor):
    def __init__(self, make: Maker, device: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (make, device))
        self._device = device

    def seconds(self) -> float:
        """Of one run, by the device's own timestamps."""
        return self.submit(_seconds, self._device).result()
