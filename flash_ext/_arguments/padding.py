"""A padded batch as its real tokens alone, end to end."""

import torch
from torch import Tensor
from torch.nn import functional as F

from flash_ext import _torch


def can_pack(padded: Tensor) -> bool:
    """Whether shapes may depend on this mask's values."""
    if torch.compiler.is_dynamo_compiling():
        return not (_torch.is_exporting() or _torch.in_transform())
    return _torch.is_readable(padded)


class Packing:
    """Moves between `(B, L, ...)`, or `(L, B, ...)`, and `(tokens, ...)`.

    `padded` is `(B, L)` on the CPU, and True where there is no token.
    """

    def __init__(self, padded: Tensor, device: torch.device, batch_first: bool = True) -> None:
        kept = ~padded
        batch, length = kept.shape
        rows, columns = kept.nonzero().unbind(1)
        places = rows * length + columns if batch_first else columns * batch + rows
        self._places = places.to(device)
        self._shape = (batch, length) if batch_first else (length, batch)
        self.offsets = F.pad(kept.sum(1).cumsum(0), (1, 0))

    def pack(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1).index_select(0, self._places)

    def unpack(self, tokens: Tensor) -> Tensor:
        """With zeros for the padding."""
        zeros = tokens.new_zeros(self._shape[0] * self._shape[1], *tokens.shape[1:])
        return zeros.index_add_(0, self._places, tokens).unflatten(0, self._shape)
