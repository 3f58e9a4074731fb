"""The counter-based dropout bits of `csrc/core/dropout.h`, in plain torch operators.

Torch lacks uint32 arithmetic, so words are int64, masked after each step that can overflow.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = 0x85EBCA6B, 0xC2B2AE35


def draw_seed(shard: int = 0) -> Tensor:
    """A seed from torch's CPU generator: a tensor, so that compiled graphs draw it on each call.

    Generators that are in step give each `shard` a different seed, and stay in step.
    """
    return torch.randint(shard, 2**62 + shard, (), dtype=torch.int64, device="cpu")


def gain(probability: float) -> float:
    """The factor on the elements that are kept."""
    return 1 / (1 - probability) if probability < 1 else 0.0


def _avalanche(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER & _WORD
    x = (x ^ (x >> 13)) * _SECOND_MULTIPLIER & _WORD
    return x ^ (x >> 16)


class DropoutBits:
    """Which elements dropout keeps in a tensor of shape `(*leading, rows, columns)`."""

    def __init__(
        self, seed: Tensor, probability: float, leading: Sequence[int], device: torch.device
    ) -> None:
        counted = leading[seed.dim() :]
        head = torch.arange(math.prod(counted), device=device).reshape(*counted, 1, 1)
        seed = seed.to(device).reshape(*seed.shape, *[1] * head.dim())
        self._keys = []
        for index in range(4):
            key = _avalanche((seed ^ (index + 1) * 0x9E3779B9) & _WORD)
            key = _avalanche(key ^ (seed >> 32 & _WORD))
            self._keys.append(_avalanche(key ^ head))
        self._threshold = min(int(probability * 2**32), _WORD)

    def keep(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Booleans for the elements at a column of row indices and a row of column indices."""
        row_keys = _avalanche(_avalanche(rows ^ self._keys[0]) + self._keys[1] & _WORD)
        column_keys = _avalanche(_avalanche(columns ^ self._keys[2]) + self._keys[3] & _WORD)
        x = (row_keys ^ column_keys) * _FIRST_MULTIPLIER & _WORD
        x = (x ^ (x >> 16)) * _SECOND_MULTIPLIER & _WORD
        return x ^ 2**31 >= self._threshold  # flipping the top bit orders words as signed numbers
