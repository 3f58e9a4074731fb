"""Gives one module another `forward`, and leaves its class as it is."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from flash_ext import _torch


class ForwardPatch:
    """An object whose `forward`, which a subclass defines, takes the place of a module's.

    A copy of the module, shallow, deep or pickled, gets a patch of its own. A patch does not keep
    its module alive.
    """

    forward: Callable[..., Any]

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = weakref.ref(module)

    @classmethod
    def install(cls, module: nn.Module) -> bool:
        """Returns False, and does nothing, if something else has replaced `forward` already."""
        if "forward" in module.__dict__:
            return False
        patch = cls(module)
        module.__dict__.update(forward=patch.forward, __reduce_ex__=patch.reduce_module)
        _torch.set_replicator(module, patch.replicate)
        return True

    @classmethod
    def is_on(cls, module: nn.Module) -> bool:
        return isinstance(getattr(module.forward, "__self__", None), cls)

    def replicate(self) -> nn.Module:
        """`nn.DataParallel`'s copy for another device, which needs a patch of its own."""
        replica = _torch.replicate(self.module())
        del replica.__dict__["forward"]
        self.install(replica)
        return replica

    def reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, which `copy` and `pickle` call."""
        module = self.module()
        entries = module.__getstate__().items()
        state = {k: v for k, v in entries if getattr(v, "__self__", None) is not self}
        return new_patched, (type(self), type(module)), state

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)


def new_patched(patch: type[ForwardPatch], kind: type[nn.Module]) -> nn.Module:
    """An empty module with a patch. Pickles refer to this function by name."""
    patch.install(module := kind.__new__(kind))
    return module
