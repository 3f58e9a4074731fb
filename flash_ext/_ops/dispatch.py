"""How a call of one of our operators reaches its derivatives, and then its kernel.

`torch.library.register_autograd` fails under `torch.func`, and `torch.compile` cannot trace every
`autograd.Function`. So each operator's autograd kernel applies its `Function` at one level of
transforms, as a built-in operator's kernel does, and leaves the other levels to the dispatcher.
"""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from flash_ext import _torch
from flash_ext._backends import native
from flash_ext._torch import in_forward_mode, in_transform, is_tracing

library = torch.library.Library("flash_ext", "DEF")


def needs_grad(tensors: Iterable[Any]) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _has_tangent(tensors: Iterable[Tensor | None]) -> bool:
    return any(
        t is not None and forward_ad.unpack_dual(t, level=0).tangent is not None for t in tensors
    )


class Operator:
    """An operator of our library.

    `call` and `run` take all of its arguments, in order. A result that is not wanted comes back as
    None, or through the dispatcher as an empty tensor of the first argument's dtype.

    Args:
        schema: In torch's notation.
        portable: The kernel for devices that have no native one.
        fake: Gives the results' shapes and strides.
    """

    def __init__(
        self, schema: str, portable: Callable[..., Any] | None, fake: Callable[..., Any]
    ) -> None:
        self.name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.flash_ext, self.name).default
        if portable is not None:
            library.impl(self.overload, portable, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, fake, lib=library)
        arguments = _torch.schema_arguments(self.overload)
        self._defaults = tuple(argument.default_value for argument in arguments)
        self._tensors = itemgetter(*(i for i, a in enumerate(arguments) if "Tensor" in str(a.type)))

    def differentiate(
        self, function: type[torch.autograd.Function], decomposition: Callable[..., Any]
    ) -> None:
        """Reverse mode is `function`, whose forward calls `run`. Forward mode is `decomposition`,
        the same computation in plain torch operators, whose tangents torch works out.
        """
        self._decomposition = decomposition
        # This skips the checks in Python with which `Function.apply` begins.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
        passes = {name: staticmethod(getattr(function, name)) for name in ("forward", "backward")}
        self._at_this_level: Any = type(function.__name__, (_torch.SingleLevelFunction,), passes)

        def kernel(*arguments: Any) -> Any:
            # The dispatcher leaves out the last arguments where they have their default values.
            results = self._autograd_kernel((*arguments, *self._defaults[len(arguments) :]))
            return tuple(arguments[0].new_empty(0) if r is None else r for r in results)

        library.impl(self.overload, kernel, "Autograd")

    def call(self, arguments: tuple[Any, ...]) -> Any:
        """The results, with their derivatives."""
        if is_compiling() or in_transform() or is_tracing():
            return self.overload(*arguments)
        return self._autograd_kernel(arguments)  # where the dispatcher would send it

    def _autograd_kernel(self, arguments: tuple[Any, ...]) -> Any:
        tensors, transformed = self._tensors(arguments), in_transform()
        # A compiled jvp enters its level without telling forward_ad.
        if (transformed or in_forward_mode()) and _has_tangent(tensors):
            return self._decomposition(*arguments)
        if not needs_grad(tensors):
            return self._kernel(arguments)
        if not transformed:
            return self._apply(*arguments)
        with _torch.allow_single_level():
            return self._at_this_level.apply(*arguments)

    def run(self, arguments: tuple[Any, ...]) -> Any:
        """The results without derivatives, for use inside a `Function`."""
        if not in_transform():
            return self._kernel(arguments)
        # Function.apply switches both modes off, which would blind the transforms further out.
        with torch.enable_grad(), _torch.set_forward_mode(True):
            return self._kernel(arguments)

    def _kernel(self, arguments: tuple[Any, ...]) -> Any:
        # The dispatcher takes longer than a small problem does, so it is skipped where possible.
        if native.extensions and not _torch_sees_operators():
            extension = native.extensions[0 if arguments[0].is_cpu else -1]
            if (results := extension.call(self.name, arguments)) is not None:
                return results
        with _torch.below_autograd():
            return self.overload(*arguments)


def _torch_sees_operators() -> bool:
    """Whether a compiler, mode, transform, tracer or profiler has to see each operator."""
    return (
        is_compiling()
        or _torch.dispatch_mode_count() > 0
        or _torch.in_function_mode()
        or in_transform()
        or is_tracing()
        or _torch.is_profiling()
    )
