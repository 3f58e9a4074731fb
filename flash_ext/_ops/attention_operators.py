"""The attention operators: schemas, portable and fake kernels, and FLOP counts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from flash_ext._backends import strides
from flash_ext._backends.portable import attention as portable
from flash_ext._ops.dispatch import Operator
from flash_ext._problem import (
    BIASES,
    DIFFERENTIABLE,
    STATE_STATISTICS,
    BackwardInputs,
    Problem,
    compute_type,
    split_backward,
    state_width,
)

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | None: "float?",
    float: "float",
    bool: "bool",
    int: "int",
}


def schema_of(fields: Any) -> str:
    defaults = {name: f"={value}" for name, value in fields._field_defaults.items()}
    return ", ".join(
        f"{_SCHEMA_TYPES[kind]} {name}{defaults.get(name, '')}"
        for name, kind in fields.__annotations__.items()
    )


def empty_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = Problem(*arguments)
    query, rows = problem.query, problem.query.shape[:-1]
    state = query.new_empty((*rows, state_width(problem)), dtype=compute_type(query.dtype))
    lse = state.new_empty(*rows, 1) if problem.lse_wanted else query.new_empty(0)
    return strides.empty_like(query, problem.value.shape[-1]), lse, state


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, problem = split_backward(arguments)
    grads = {name: inputs.out.new_empty(0) for name in DIFFERENTIABLE}
    for name in inputs.gradient_names:
        tensor = getattr(problem, name)
        if name in BIASES:
            grads[name] = inputs.state.new_empty(tensor.shape)
        else:
            grads[name] = strides.empty_like(tensor, tensor.shape[-1])
    return tuple(grads.values())


def portable_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem = Problem(*arguments)
    out, lse, state = empty_results(*problem)
    unrounded, statistics = portable.forward(problem)
    keeps_result = state.shape[-1] > STATE_STATISTICS
    state.copy_(torch.cat([statistics, unrounded], -1) if keeps_result else statistics)
    if problem.lse_wanted:
        lse.copy_(portable.logsumexp(statistics))
    return out.copy_(unrounded), lse, state


def portable_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, problem = split_backward(arguments)
    if inputs.state.shape[-1] > STATE_STATISTICS:
        inputs = inputs._replace(out=inputs.state[..., STATE_STATISTICS:])
    grads = portable.backward(problem, inputs)
    results = zip(DIFFERENTIABLE, _empty_gradients(*arguments), strict=True)
    return tuple(result.copy_(grads[name]) if name in grads else result for name, result in results)


attention = Operator(
    f"attention({schema_of(Problem)}) -> (Tensor, Tensor, Tensor)",
    portable_forward,
    empty_results,
)
"""Returns the result, the `(..., L, 1)` logsumexp, and the state that the backward needs."""

attention_backward = Operator(
    f"attention_backward({schema_of(BackwardInputs)}, {schema_of(Problem)})"
    f" -> ({', '.join('Tensor' for _ in DIFFERENTIABLE)})",
    portable_backward,
    _empty_gradients,
)
"""Returns the gradients of query, key and value, and in the compute type those of the biases."""


def _product_flops(shapes: Sequence[Any], along_keys: int, along_values: int) -> int:
    """As torch counts its own attention: every score, whether hidden or not."""
    query, key, value = shapes[:3]
    return 2 * math.prod(query[:-1]) * key[-2] * (along_keys * key[-1] + along_values * value[-1])


@register_flop_formula(torch.ops.flash_ext.attention)
def _forward_flops(*shapes: Any, **_: Any) -> int:
    return _product_flops(shapes, 1, 1)


@register_flop_formula(torch.ops.flash_ext.attention_backward)
def _backward_flops(*shapes: Any, **_: Any) -> int:
    return _product_flops(split_backward(shapes)[1], 3, 2)
