"""`residual + dropout(activation(input @ weight.T + bias))` as one operator, and its backward.

It stores no dropout mask, and its product is ours where that is faster than torch's. Without a
weight it is the epilogue alone.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from flash_ext._backends.portable import linear as portable
from flash_ext._ops.dispatch import Operator, library

_OPTIONS = "Tensor? seed, float dropout_p, int activation"


def _define(schema: str, kernel: Callable[..., Any]) -> Operator:
    def fake(*arguments: Any) -> Any:
        return kernel(*arguments[:4], None, 0.0, *arguments[6:])  # dropout changes no shape

    operator = Operator(schema, kernel, fake)
    library.impl(operator.overload, kernel, "FuncTorchBatchedDecomposition")  # under vmap
    return operator


linear = _define(
    f"linear(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, {_OPTIONS})"
    " -> (Tensor, Tensor)",
    portable.forward,
)
"""Returns the result, and the product if GELU's backward needs it."""

linear_backward = _define(
    f"linear_backward(Tensor out_grad, Tensor? input, Tensor? weight, Tensor? saved, {_OPTIONS}, "
    "bool input_wanted, bool weight_wanted, bool bias_wanted) -> (Tensor, Tensor, Tensor)",
    portable.backward,
)
"""`saved` is GELU's input or ReLU's result."""


@register_flop_formula(torch.ops.flash_ext.linear)
def _forward_flops(x: torch.Size, weight: torch.Size | None, *_: Any, **__: Any) -> int:
    return 0 if weight is None else 2 * math.prod(x) * weight[0]


@register_flop_formula(torch.ops.flash_ext.linear_backward)
def _backward_flops(out_grad: torch.Size, x: Any, weight: Any, *rest: Any, **_: Any) -> int:
    input_wanted, weight_wanted = rest[-3:-1]
    widths = (weight[-1] if weight and input_wanted else 0) + (x[-1] if weight_wanted else 0)
    return 2 * math.prod(out_grad) * widths
