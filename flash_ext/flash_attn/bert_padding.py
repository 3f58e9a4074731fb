"""Moves between padded batches and sequences that are packed end to end."""

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """So many rows, of which those at `indices` hold `values` and the others zeros."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put((indices,), values)


def _packed(tokens: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero()[:, 0]
    offsets = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(tokens.flatten(0, 1), indices), indices, offsets, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `(batch, tokens, ...)` at which a `(batch, tokens)` mask is not zero.

    Returns them, their places in the flattened batch, the int32 offsets, the longest length, and
    each sequence's length without the tokens of `unused_mask`, which are packed too.
    """
    is_used = attention_mask != 0
    is_kept = is_used if unused_mask is None else is_used | (unused_mask != 0)
    return *_packed(hidden_states, is_kept, is_kept.sum(-1)), is_used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four of those, where each row holds several sequences and lists their lengths."""
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The way back from `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )
