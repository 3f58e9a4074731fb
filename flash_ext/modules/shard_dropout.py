"""Dropout on one shard of a sequence, independent of the other shards'."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flash_ext._backends import dropout_bits


class ShardDropout:
    """Takes the place of a dropout module's `forward`, and runs it on a seed of this rank's own.

    That seed is one draw from torch's generator. Checkpointing therefore repeats it, and ranks
    whose generators were in step stay in step, whatever the lengths of their shards.
    """

    def __init__(self, module: nn.Module, rank: Callable[[], int]) -> None:
        self.rank, self._module = rank, module
        patch = module.__dict__.get("forward")
        self._patch: Any = patch._patch if isinstance(patch, ShardDropout) else patch

    @staticmethod
    def is_only_patch(forward: Any) -> bool:
        """Whether the fused operator may stand in, given the rank."""
        return isinstance(forward, ShardDropout) and forward._patch is None

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        module = self._module
        forward = self._patch or type(module).forward.__get__(module)
        if type(module) is nn.Dropout and not (module.training and module.p > 0):
            return forward(input, *args, **kwargs)
        with _seeded(input.device, int(dropout_bits.draw_seed(self.rank()))):
            return forward(input, *args, **kwargs)


@contextlib.contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    # Vulkan draws from the CPU's generator.
    devices = [] if device.type in ("cpu", "vulkan") else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
