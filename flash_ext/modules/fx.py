"""Lets `torch.fx.symbolic_trace` treat our modules as it treats torch's: as leaves."""

from typing import Any

from torch import fx, nn


def is_symbolic(value: Any) -> bool:
    return isinstance(value, fx.Proxy)


def call_as_leaf(module: nn.Module, first: Any, *rest: Any) -> Any:
    tracer = first.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (first, *rest), {})
