"""Makes a function the Vulkan kernel of an operator, with its `out=` and in-place forms."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext.vulkan import runtime

Function = TypeVar("Function", bound=Callable[..., Any])

KEY = "PrivateUse1"
library = torch.library.Library("aten", "IMPL")


class NotCoveredError(Exception):
    """Raised before anything has changed. The CPU then runs the call, or refuses it."""


def covered_if(condition: object) -> None:
    if not condition:
        raise NotCoveredError


def format_of(*tensors: Tensor) -> torch.memory_format:
    """The memory format of a result: with its channels last, if any of these has them so."""
    form = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].dim())
    if form and any(t.is_contiguous(memory_format=form) and not t.is_contiguous() for t in tensors):
        return form
    return torch.contiguous_format


def kernel(name: str) -> Callable[[Function], Function]:
    """`name` is that of the functional overload, such as "var.correction".

    Torch derives some forms from the others, after checks of its own. Those are left to it.
    """

    def register(function: Function) -> Function:
        base, _, overload = name.partition(".")
        functional = getattr(getattr(torch.ops.aten, base), overload or "default")
        for form in itertools.filterfalse(_torch.is_composite, _forms(base, functional)):
            is_in_place = form.overloadpacket.__name__ != base
            outs = [a.name for a in _torch.schema_arguments(form) if a.is_out]
            compute = functools.partial(_new, function)
            if outs or is_in_place:
                compute = functools.partial(_write, function, outs)
            before = torch.library.get_kernel(form, KEY)
            library.impl(form, functools.partial(_run, compute, before), KEY, with_keyset=True)
        return function

    return register


def _forms(base: str, functional: Any) -> Iterator[Any]:
    def inputs(operator: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in _torch.schema_arguments(operator) if not a.is_out]

    for packet in (getattr(torch.ops.aten, name, None) for name in (base, f"{base}_")):
        for form in (getattr(packet, name) for name in packet.overloads()) if packet else ():
            if _torch.is_dispatched(form) and inputs(form) == inputs(functional):
                yield form


@functools.cache
def _has_shaders(device: torch.device, dtype: torch.dtype) -> bool:
    if dtype == torch.float64:
        return runtime.get_device_properties(device).limits.float64
    return not dtype.is_complex


def _run(compute: Callable[..., Any], before: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and not value.is_cpu:
                covered_if(_has_shaders(value.device, value.dtype))
        with _torch.outside_autocast():
            return compute(*args, **kwargs)
    except NotCoveredError:
        return before.call_boxed(keys, *args, **kwargs)


def _new(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Where there is nothing to do, a function may return its input, which an operator must not."""
    result = function(*args, **kwargs)
    is_shared = isinstance(result, Tensor) and _torch.shares_memory(result, args[0])
    return result.clone() if is_shared else result


def _write(function: Callable[..., Any], outs: list[str], *args: Any, **kwargs: Any) -> Any:
    """Puts the results into the arguments that `outs` names, or else into the first one."""
    targets = [kwargs.pop(name) for name in outs] or args[:1]
    results = function(*args, **kwargs)
    pairs = list(zip(targets, [results] if len(targets) == 1 else results, strict=True))
    for target, result in pairs:
        covered_if((target.dtype, target.device) == (result.dtype, result.device))
        covered_if(target.shape == result.shape or (outs and target.numel() == 0))
    for target, result in pairs:
        if target.shape != result.shape:
            target.resize_(result.shape)
            target.as_strided_(result.shape, torch.empty_like(result, device="meta").stride())
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)
