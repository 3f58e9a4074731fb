"""Sends linear layers and dropout to our operator, on the calls where that is faster than torch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flash_ext import _torch
from flash_ext._arguments.autocast import autocast_dtype, cast
from flash_ext._arguments.checks import DTYPES
from flash_ext._backends import native, tuning
from flash_ext._ops.linear_function import fused_linear
from flash_ext._patch import ForwardPatch

_PLAIN = (nn.Parameter, Tensor)
_LINEAR = nn.Linear.forward


def _product(x: Any, weight: Tensor, bias: Any) -> Tensor | None:
    """`F.linear`'s result, or None if the call is torch's to run or to refuse."""
    if not isinstance(x, Tensor) or type(weight) not in _PLAIN or weight.dtype not in DTYPES:
        return None
    dtype = autocast_dtype(x)
    if not tuning.linear_beats_torch(x, weight, dtype) or not native.serves((x, weight, bias)):
        return None
    if dtype is not None:
        x, weight, bias = cast(x, dtype), cast(weight, dtype), cast(bias, dtype)
    if x.shape[-1:] != weight.shape[1:]:
        return None
    if (x.dtype, x.device) != (weight.dtype, weight.device):
        return None
    if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:1], weight.dtype):
        return None
    return fused_linear(x.contiguous(), weight, bias)


class LinearForward(ForwardPatch):
    """For `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            module = self.module()
            parameters = _torch.own_parameters(module)
            # Pruning and parametrizations keep the two elsewhere, and compute them on demand.
            if not (
                _has_torchs_forward(module) and "weight" in parameters and "bias" in parameters
            ):
                return type(module).forward(module, input)
            weight, bias = parameters["weight"], parameters["bias"]
            out = _product(input, weight, bias)
            return F.linear(input, weight, bias) if out is None else out
        # TorchScript takes `self` for the module.
        return F.linear(input, self.weight, self.bias)  # type: ignore[attr-defined]


class TransposedForward(ForwardPatch):
    """For transformers' `Conv1D`, which is a linear layer with its weight transposed."""

    def forward(self, x: Tensor) -> Tensor:
        module = self.module()
        out = _product(x, module.weight.T, module.bias) if _is_conv1d(module) else None
        return type(module).forward(module, x) if out is None else out


class DropoutForward(ForwardPatch):
    """For `nn.Dropout`, whose pattern torch draws one number at a time."""

    def forward(self, input: Tensor) -> Tensor:
        module = self.module()
        drops = module.training and 0 < module.p < 1 and not module.inplace
        if drops and tuning.dropout_beats_torch(input) and native.serves((input,)):
            return fused_linear(input, None, dropout_p=float(module.p))
        return type(module).forward(module, input)


def _has_torchs_forward(module: nn.Module) -> bool:
    """Whether its class has `nn.Linear`'s forward, and nothing hides its weight."""
    kind = type(module)
    return kind.forward is _LINEAR and not (hasattr(kind, "weight") or "weight" in module.__dict__)


def _is_conv1d(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__ == "transformers.pytorch_utils"


def convert(module: nn.Module) -> bool:
    """Whether this was a linear layer that had torch's `forward` until now."""
    if type(module).forward is _LINEAR:
        return LinearForward.install(module)
    return _is_conv1d(module) and TransposedForward.install(module)
