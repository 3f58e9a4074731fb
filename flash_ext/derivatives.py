"""Attaches derivatives to our operators, in a way that all of torch's transforms follow.

`torch.library.register_autograd` fails under `torch.func`, and `torch.compile` cannot trace every
`autograd.Function`. So each operator's autograd kernel applies its `Function` at one level of
transforms, as a built-in operator's kernel does, and leaves the other levels to the dispatcher.
"""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from flash_ext import direct

_transforms_active = torch._C._are_functorch_transforms_active


def needs_grad(values: Iterable[Any]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if value is not None and value.requires_grad:
                return True
    return False


def _run_kernel(operator: Any, arguments: tuple[Any, ...]) -> Any:
    if (results := direct.call(operator, arguments)) is not None:
        return results
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def below_autograd(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """Runs an operator's kernel, for use inside its `Function.forward`."""
    if not _transforms_active():
        return _run_kernel(operator, arguments)
    # Function.apply switches both modes off, which would blind the transforms further out.
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return _run_kernel(operator, arguments)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the checks in Python that it begins with. Not for transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _has_tangent(tensors: Iterable[Tensor | None]) -> bool:
    return any(
        t is not None and forward_ad.unpack_dual(t, level=0).tangent is not None for t in tensors
    )


def differentiate(
    library: torch.library.Library,
    operator: Any,
    function: type[torch.autograd.Function],
    decomposition: Callable[..., Any],
) -> Callable[..., Any]:
    """Gives `operator` its derivatives, and returns the quickest way to call it.

    That way may give None for the results that are not wanted.

    Reverse mode is `function`. Forward mode runs `decomposition`, the same computation in plain
    torch operators, whose tangents torch works out to any order.
    """
    schema = operator._schema.arguments
    positions = [i for i, argument in enumerate(schema) if "Tensor" in str(argument.type)]
    tensors_among = itemgetter(*positions)
    apply = bare_apply(function)
    passes = {name: staticmethod(getattr(function, name)) for name in ("forward", "backward")}
    at_this_level: Any = type(function.__name__, (_SingleLevelFunction,), passes)

    def kernel(*arguments: Any) -> Any:
        tensors = tensors_among(arguments)
        # A compiled jvp enters its level without telling forward_ad.
        if (forward_ad._current_level >= 0 or _transforms_active()) and _has_tangent(tensors):
            return decomposition(*arguments)
        if not needs_grad(tensors):
            return _run_kernel(operator, arguments)
        if not _transforms_active():
            return apply(*arguments)
        with enable_single_level_autograd_function():
            return at_this_level.apply(*arguments)

    def call(*arguments: Any) -> Any:
        differentiating = torch.is_grad_enabled() or forward_ad._current_level >= 0
        if not differentiating and (results := direct.call(operator, arguments, True)):
            return results
        # Plain eager calls spare themselves the dispatcher's round trip to `kernel`.
        if torch.compiler.is_compiling() or _transforms_active() or torch.jit.is_tracing():
            return operator(*arguments)
        return kernel(*arguments)

    library.impl(operator, kernel, "Autograd")
    return call
