"""The attention operators under `vmap`, whose dimension becomes one more leading dimension."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext import ops
from flash_ext.errors import ArgumentError
from flash_ext.problem import DIFFERENTIABLE, FIELDS, OPERANDS, Problem, gradient_names


def _batch_first(tensor: Tensor, dim: int | None, rank: int, size: int) -> Tensor:
    """`tensor` with vmap's dimension in front of `rank` others. A missing one gets `size`."""
    tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]


def _batched(
    arguments: Sequence[Any], dims: Sequence[int | None], size: int, expanded: Collection[str]
) -> list[Any]:
    """Fields that are neither batched nor `expanded` broadcast along the new dimension."""
    rank = arguments[0].dim() - (dims[0] is not None)
    batched = []
    for index, (value, dim) in enumerate(zip(arguments, dims, strict=True)):
        name = Problem._fields[index] if index < FIELDS else None
        if name in ("cu_seq_q", "cu_seq_k"):
            if dim is not None:
                raise ArgumentError(f"vmap cannot map over {name}: pack the sequences together")
        elif isinstance(value, Tensor):
            full = name is None or name in expanded
            value = _batch_first(value, dim, 0 if name == "seed" else rank, size if full else 1)
        batched.append(value)
    return batched


def _forward(info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    results = ops.attention(*_batched(arguments, dims, info.batch_size, OPERANDS))
    return results, (0, 0 if arguments[FIELDS] else None, 0)


def _backward(info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    # Each sample has gradients of its own, even for inputs that all samples share.
    names = gradient_names(arguments[-3:])
    grads = list(ops.attention_backward(*_batched(arguments, dims, info.batch_size, names)))
    for index, name in enumerate(DIFFERENTIABLE):
        if name in names:
            shape = [n for d, n in enumerate(arguments[index].shape) if d != dims[index]]
            grads[index] = grads[index].view(info.batch_size, *shape)
    return tuple(grads), tuple(0 if name in names else None for name in DIFFERENTIABLE)


torch.library.register_vmap(ops.attention, _forward, lib=ops.library)
torch.library.register_vmap(ops.attention_backward, _backward, lib=ops.library)
