"""Runs a layer's submodules, fused wherever skipping a call cannot change the answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear as OutputProjection

from flash_ext import _torch
from flash_ext._arguments import checks
from flash_ext._arguments.autocast import autocast_dtype, cast
from flash_ext._backends import native
from flash_ext._backends.portable.linear import Activation
from flash_ext._ops.linear_function import fused_linear
from flash_ext._symbolic import surely_equal
from flash_ext.modules.linear import LinearForward
from flash_ext.modules.shard_dropout import ShardDropout

# As they are at import, so that a class which is patched later is called again.
_FORWARDS = {
    kind: kind.forward for kind in (nn.Linear, OutputProjection, nn.Dropout, nn.ReLU, nn.GELU)
}


def unhooked(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`, and nothing else."""
    if "forward" in module.__dict__ and not (
        LinearForward.is_on(module) or ShardDropout.is_only_patch(module.forward)
    ):
        return False
    return not _torch.has_hooks(module)


def _is_stock(module: Any, kind: type[nn.Module]) -> bool:
    return type(module) is kind and kind.forward is _FORWARDS[kind] and unhooked(module)


def _fusable(activation: Any) -> int | None:
    if activation is None:
        return Activation.NONE
    if activation is F.relu or activation is torch.relu or _is_stock(activation, nn.ReLU):
        return Activation.RELU
    if activation is F.gelu or (
        _is_stock(activation, nn.GELU) and activation.approximate == "none"
    ):
        return Activation.GELU
    return None


def linear(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    dropout: Any = None,
    activation: Callable[[Tensor], Tensor] | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(activation(F.linear(x, weight, bias)))`, leaving out what is None.

    The operator takes the longest prefix of these steps that it can. There is an activation or a
    residual, but not both.
    """
    if weight is not None and (dtype := autocast_dtype(x)):
        x, weight, bias = cast(x, dtype), cast(weight, dtype), cast(bias, dtype)
    if not native.serves((x, weight, bias, residual)):
        x = x if weight is None else F.linear(x, weight, bias)
        x = x if activation is None else activation(x)
    elif (kind := _fusable(activation)) is None:
        x = x if weight is None else fused_linear(x, weight, bias)
        return linear(activation(x), None, None, dropout)  # type: ignore[misc]
    else:
        dropout_p, shard, added = 0.0, 0, None
        if _is_stock(dropout, nn.Dropout):
            dropout_p = checks.probability("dropout", dropout.p) if dropout.training else 0.0
            shard = dropout.forward.rank() if "forward" in dropout.__dict__ else 0
            dropout = None
        if dropout is None and residual is not None and residual.dtype == x.dtype:
            width = x.shape[-1] if weight is None else weight.shape[0]
            if surely_equal(residual.shape, (*x.shape[:-1], width)):
                added, residual = residual, None
        if weight is not None or added is not None or dropout_p > 0 or kind != Activation.NONE:
            x = fused_linear(x, weight, bias, added, dropout_p, kind, shard)
    x = x if dropout is None else dropout(x)
    return x if residual is None else residual + x


def apply(module: Any, x: Tensor, dropout: Any = None, **rest: Any) -> Tensor:
    """`linear`, for a module that is usually an `nn.Linear`."""
    if _is_stock(module, nn.Linear) or _is_stock(module, OutputProjection):
        return linear(x, module.weight, module.bias, dropout, **rest)
    return linear(module(x), None, None, dropout, **rest)
