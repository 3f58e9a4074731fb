"""Sends transformers' RMS norms, which are six or more operators each, to one shader on Vulkan."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flash_ext._patch import ForwardPatch


def _is_fusable(x: Tensor, weight: Tensor) -> bool:
    """Those modules compute in float32 even for float64, and so must we."""
    on_vulkan = not x.is_cpu and x.device.type == "vulkan"
    return on_vulkan and x.shape[-1:] == weight.shape and x.dtype == weight.dtype != torch.float64


class LlamaNorm(ForwardPatch):
    def forward(self, hidden_states: Tensor) -> Tensor:
        norm, x = self.module(), hidden_states
        if not _is_fusable(x, norm.weight):
            return type(norm).forward(norm, x)
        return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon).to(x.dtype)


class GemmaNorm(ForwardPatch):
    def forward(self, x: Tensor) -> Tensor:
        norm = self.module()
        if not _is_fusable(x, norm.weight):
            return type(norm).forward(norm, x)
        return F.rms_norm(x.float(), norm.weight.shape, 1 + norm.weight.float(), norm.eps).type_as(
            x
        )


def _code(kind: type) -> list[Any]:
    methods = [getattr(kind, name) for name in ("forward", "_norm") if hasattr(kind, name)]
    codes = [getattr(method, "__code__", None) for method in methods]
    return [code and (code.co_code, code.co_names, code.co_consts) for code in codes]


def convert(module: nn.Module) -> bool:
    """Most models copy one of two norms under a name of their own, so their code tells which."""
    kind = type(module)
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith("RMSNorm")):
        return False
    if str(torch.accelerator.current_accelerator()) != "vulkan":
        return False
    for model, patch in (("llama", LlamaNorm), ("gemma", GemmaNorm)):
        source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        if _code(kind) == _code(getattr(source, f"{model.title()}RMSNorm")):
            return patch.install(module)
    return False
