"""Nested tensors as packed sequences."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext.errors import ArgumentError


class Packed(NamedTuple):
    values: Tensor  # without the batch dimension; the tokens of all sequences lie along -2
    offsets: Tensor
    nest: Callable[[Tensor], Tensor]  # gives other such values the original's structure

    def padded(self) -> tuple[Tensor, Tensor]:
        """`(tokens, width)` values as `(B, longest, width)`, and where that holds a token."""
        lengths = self.offsets.diff().to(self.values.device)
        padded = torch.nn.utils.rnn.pad_sequence(
            list(self.values.split(lengths.tolist())), batch_first=True
        )
        return padded, torch.arange(padded.shape[1], device=lengths.device) < lengths[:, None]


def check_same_lengths(key: Packed, value: Packed) -> None:
    if key.offsets is not value.offsets and not torch.equal(key.offsets, value.offsets):
        raise ArgumentError("the sequences of key and value differ in length")


def pack(name: str, tensor: Tensor) -> Packed:
    """`tensor` is `(B, ..., tokens, width)`. A jagged one costs no copy."""
    if not (isinstance(tensor, Tensor) and tensor.is_nested) or tensor.dim() < 3:
        raise ArgumentError(
            f"{name} must be a nested tensor of three or more dimensions, as its peers are"
        )
    jagged_dim = tensor.dim() - 2
    if tensor.layout == torch.strided:
        parts = tensor.unbind()
        lengths = [part.shape[-2] for part in parts]
        return Packed(
            torch.cat(parts, -2),
            torch.tensor([0, *accumulate(lengths)]),
            lambda values: torch.nested.as_nested_tensor(
                list(values.split(lengths, jagged_dim - 1))
            ),
        )
    if _torch.jagged_dim(tensor) != jagged_dim:
        raise ArgumentError(
            f"{name} must be jagged in dimension -2, but has shape {tuple(tensor.shape)}"
        )
    if tensor.lengths() is not None:  # type: ignore[attr-defined]
        raise ArgumentError(
            f"{name} has gaps between its sequences: call .contiguous() on it first"
        )
    offsets = tensor.offsets()  # type: ignore[attr-defined]
    return Packed(tensor.values(), offsets, lambda values: _torch.jagged_like(tensor, values))
