"""The attention operators: schemas, portable and fake kernels, and FLOP counts.

The native extension adds the CPU kernels, `flash_ext.autograd` the derivatives, and
`flash_ext.batching` the rules for vmap.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from flash_ext import layout, portable
from flash_ext.autocast import full_precision
from flash_ext.problem import (
    BIASES,
    DIFFERENTIABLE,
    STATE_STATISTICS,
    Problem,
    compute_type,
    gradient_names,
    split,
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

# Returns the result, the (..., L, 1) logsumexp, and the state that the backward needs. Here and
# below, a tensor that is not wanted comes back empty.
library.define(
    f"attention({_PROBLEM}, bool lse_wanted, bool for_backward) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
# Returns the gradients of query, key and value, and in the compute type those of the biases.
library.define(
    f"attention_backward({_PROBLEM}, Tensor out, Tensor state, Tensor out_grad, Tensor? lse_grad, "
    f"{', '.join(f'bool {name}_wanted' for name in BIASES)})"
    f" -> ({', '.join('Tensor' for _ in DIFFERENTIABLE)})",
    tags=(torch.Tag.pt2_compliant_tag,),
)
attention = torch.ops.flash_ext.attention.default
attention_backward = torch.ops.flash_ext.attention_backward.default


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, (lse_wanted, for_backward) = split(arguments)
    query, rows = problem.query, problem.query.shape[:-1]
    state = query.new_empty(
        (*rows, state_width(problem, for_backward)), dtype=compute_type(query.dtype)
    )
    lse = state.new_empty((*rows, 1) if lse_wanted else 0)
    return layout.empty_like(query, problem.value.shape[-1]), lse, state


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (_, state, _, _, *wanted) = split(arguments)
    names = gradient_names(wanted)
    return (
        *(layout.empty_like(tensor, tensor.shape[-1]) for tensor in problem[:3]),
        *(state.new_empty(getattr(problem, name).shape if name in names else 0) for name in BIASES),
    )


def _portable_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, (lse_wanted, _) = split(arguments)
    out, lse, state = _empty_results(*arguments)
    with full_precision(out.device):
        unrounded, statistics = portable.forward(problem)
    keeps_result = state.shape[-1] > STATE_STATISTICS
    state.copy_(torch.cat([statistics, unrounded], -1) if keeps_result else statistics)
    if lse_wanted:
        lse.copy_(portable.logsumexp(statistics))
    return out.copy_(unrounded), lse, state


def _portable_backward(*arguments: Any) -> tuple[Tensor, ...]:
    problem, (out, state, out_grad, lse_grad, *wanted) = split(arguments)
    if state.shape[-1] > STATE_STATISTICS:
        out = state[..., STATE_STATISTICS:]
    with full_precision(out.device):
        grads = portable.backward(problem, out, state, out_grad, lse_grad, gradient_names(wanted))
    results = zip(DIFFERENTIABLE, _empty_gradients(*arguments), strict=True)
    return tuple(result.copy_(grads[name]) if name in grads else result for name, result in results)


def _product_flops(query: Sequence[int], key: Sequence[int], widths: int) -> int:
    """As torch counts its own attention: every score, whether hidden or not."""
    return 2 * math.prod(query[:-1]) * key[-2] * widths


@register_flop_formula(torch.ops.flash_ext.attention)
def _forward_flops(
    query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any
) -> int:
    return _product_flops(query, key, key[-1] + value[-1])


@register_flop_formula(torch.ops.flash_ext.attention_backward)
def _backward_flops(
    query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any
) -> int:
    return _product_flops(query, key, 3 * key[-1] + 2 * value[-1])


library.impl(attention, _portable_forward, "CompositeExplicitAutograd")
library.impl(attention_backward, _portable_backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _empty_results, lib=library)
torch.library.register_fake(attention_backward, _empty_gradients, lib=library)
