"""The attention operators under `vmap`, whose dimension becomes one more leading dimension."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext._ops.attention_operators import attention, attention_backward
from flash_ext._ops.dispatch import library
from flash_ext._problem import DIFFERENTIABLE, OPERANDS, BackwardInputs, Problem, split_backward
from flash_ext.errors import ArgumentError


def _batch_first(tensor: Tensor, dim: int | None, rank: int, size: int) -> Tensor:
    """`tensor` with vmap's dimension in front of `rank` others. A missing one gets `size`."""
    tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]


def _batched(
    arguments: Mapping[str, Any],
    dims: Mapping[str, int | None],
    size: int,
    expanded: Collection[str],
) -> list[Any]:
    """Tensors that are neither batched nor `expanded` broadcast along the new dimension."""
    rank = arguments["query"].dim() - (dims["query"] is not None)
    batched = []
    for name, value in arguments.items():
        if name in ("cu_seq_q", "cu_seq_k", "page_rows", "block_pool"):
            if dims.get(name) is not None:
                raise ArgumentError(f"vmap cannot map over {name}: make one batch of it all")
        elif isinstance(value, Tensor):
            missing = size if name in expanded else 1
            value = _batch_first(value, dims[name], 0 if name == "seed" else rank, missing)
        batched.append(value)
    return batched


def _forward(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    problem = Problem(*arguments)
    dims = dict(zip(Problem._fields, in_dims, strict=False))
    results = attention.overload(*_batched(problem._asdict(), dims, info.batch_size, OPERANDS))
    return results, (0, 0 if problem.lse_wanted else None, 0)


def _backward(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    inputs, problem = split_backward(arguments)
    named = inputs._asdict() | problem._asdict()
    dims = dict(zip(named, in_dims, strict=False))
    # Each sample has gradients of its own, even for inputs that all samples share.
    computed = inputs.gradient_names
    batched = _batched(named, dims, info.batch_size, (*BackwardInputs._fields, *computed))
    grads = dict(zip(DIFFERENTIABLE, attention_backward.overload(*batched), strict=True))
    for name in computed:
        shape = [size for dim, size in enumerate(named[name].shape) if dim != dims[name]]
        grads[name] = grads[name].view(info.batch_size, *shape)
    return tuple(grads.values()), tuple(0 if name in computed else None for name in grads)


torch.library.register_vmap(attention.overload, _forward, lib=library)
torch.library.register_vmap(attention_backward.overload, _backward, lib=library)
