"""The attention operators: schemas, portable and fake kernels, batching rules and FLOP counts.

The native extension adds the CPU kernels, and `flash_ext.autograd` the derivatives.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from flash_ext import layout, portable
from flash_ext.problem import (
    FIELDS,
    STATE_STATISTICS,
    TENSORS,
    Problem,
    compute_type,
    state_width,
)

library = torch.library.Library("flash_ext", "DEF")

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | None: "float?",
    float: "float",
    bool: "bool",
    int: "int",
}
_PROBLEM = ", ".join(f"{_SCHEMA_TYPES[t]} {name}" for name, t in Problem.__annotations__.items())

# Returns the result and the state that the backward needs.
library.define(
    f"attention({_PROBLEM}, bool for_backward) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# Returns the gradients of query, key, value and both masks. A mask's is in the compute type, and
# empty unless wanted.
library.define(
    f"attention_backward({_PROBLEM}, Tensor out, Tensor state, Tensor out_grad, "
    "bool mask_wanted, bool second_mask_wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
attention = torch.ops.flash_ext.attention.default
attention_backward = torch.ops.flash_ext.attention_backward.default


def split(arguments: Sequence[Any]) -> tuple[Problem, Sequence[Any]]:
    """An operator's arguments, as the problem and the rest."""
    return Problem._make(arguments[:FIELDS]), arguments[FIELDS:]


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem, (for_backward,) = split(arguments)
    query = problem.query
    shape = (*query.shape[:-1], state_width(problem, for_backward))
    state = query.new_empty(shape, dtype=compute_type(query.dtype))
    return layout.empty_like(query, problem.value.shape[-1]), state


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (_, state, _, *wanted) = split(arguments)
    shapes = [m.shape if w and m is not None else 0 for m, w in zip(problem.masks, wanted, strict=True)]
    grads = [layout.empty_like(tensor, tensor.shape[-1]) for tensor in problem[:3]]
    return *grads, *map(state.new_empty, shapes)


def _portable_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, state = _empty_results(*arguments)
    with portable.full_precision(out.device):
        unrounded, statistics = portable.forward(split(arguments)[0])
    keeps_result = state.shape[-1] > STATE_STATISTICS
    state.copy_(torch.cat([statistics, unrounded], -1) if keeps_result else statistics)
    return out.copy_(unrounded), state


def _portable_backward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (out, state, out_grad, *wanted) = split(arguments)
    if state.shape[-1] > STATE_STATISTICS:
        out = state[..., STATE_STATISTICS:]
    with portable.full_precision(out.device):
        grads = portable.backward(problem, out, state, out_grad, wanted)
    results = _empty_gradients(*arguments)
    for result, grad in zip(results, grads, strict=True):
        if grad is not None:
            result.copy_(grad)
    return results


def _batch_first(tensor: Tensor, dim: int | None, rank: int, size: int) -> Tensor:
    """`tensor` with vmap's dimension in front of `rank` others. A missing one gets `size`."""
    tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
    return tensor[(slice(None), *[None] * (rank + 1 - tensor.dim()))]


def _batched(
    arguments: Sequence[Any], dims: Sequence[int | None], size: int, expanded: set[str]
) -> tuple[Problem, list[Any]]:
    """The arguments with one more leading dimension. Those not `expanded` broadcast along it."""
    rank = arguments[0].dim() - (dims[0] is not None)
    tensors = [
        tensor
        if tensor is None
        else _batch_first(tensor, dim, 0 if name == "seed" else rank, size if name in expanded else 1)
        for name, tensor, dim in zip(Problem._fields[:TENSORS], arguments, dims, strict=False)
    ]
    rest = [
        _batch_first(value, dim, rank, size) if isinstance(value, Tensor) else value
        for value, dim in zip(arguments[FIELDS:], dims[FIELDS:], strict=True)
    ]
    return Problem(*tensors, *arguments[TENSORS:FIELDS]), rest


def _vmap_forward(info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    problem, rest = _batched(arguments, dims, info.batch_size, {"query", "key", "value"})
    return attention(*problem, *rest), (0, 0)


def _vmap_backward(info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    # Each sample has gradients of its own, even for inputs that all samples share.
    masks = dict(zip(("mask", "second_mask"), arguments[-2:], strict=True))
    expanded = {"query", "key", "value", *(name for name, wanted in masks.items() if wanted)}
    problem, rest = _batched(arguments, dims, info.batch_size, expanded)
    grads, out_dims = list(attention_backward(*problem, *rest)), []
    for index, name in enumerate(Problem._fields[: len(grads)]):
        has_gradient = name in expanded and arguments[index] is not None
        if has_gradient:
            shape = [n for d, n in enumerate(arguments[index].shape) if d != dims[index]]
            grads[index] = grads[index].view(info.batch_size, *shape)
        out_dims.append(0 if has_gradient else None)
    return tuple(grads), tuple(out_dims)


def _product_flops(query: Sequence[int], key: Sequence[int], widths: int) -> int:
    """As torch counts its own attention: every score, whether hidden or not."""
    return 2 * math.prod(query[:-1]) * key[-2] * widths


@register_flop_formula(torch.ops.flash_ext.attention)
def _forward_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return _product_flops(query, key, key[-1] + value[-1])


@register_flop_formula(torch.ops.flash_ext.attention_backward)
def _backward_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return _product_flops(query, key, 3 * key[-1] + 2 * value[-1])


library.impl(attention, _portable_forward, "CompositeExplicitAutograd")
library.impl(attention_backward, _portable_backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _empty_results, lib=library)
torch.library.register_fake(attention_backward, _empty_gradients, lib=library)
torch.library.register_vmap(attention, _vmap_forward, lib=library)
torch.library.register_vmap(attention_backward, _vmap_backward, lib=library)
