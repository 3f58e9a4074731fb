"""Keeps a tensor's present contents for the backward, wherever torch's would have read a copy.

The caller may then change the tensor in place, or have made it under `inference_mode`.
"""

import contextlib
import threading
import weakref

import torch
from torch import Tensor, UntypedStorage, nn

from flash_ext import _torch
from flash_ext._backends.strides import without_repeats
from flash_ext._ops.dispatch import library

_sharing = threading.Lock()  # the first lazy clone of a storage rewrites that storage's record
_sharers: weakref.WeakKeyDictionary[UntypedStorage, weakref.WeakSet[UntypedStorage]] = (
    weakref.WeakKeyDictionary()
)


def is_plain(tensor: Tensor) -> bool:
    """Whether this is a tensor with memory of its own, in a call that nothing is tracing."""
    if torch.compiler.is_compiling() or _torch.is_tracing():
        return False
    return type(tensor) in (Tensor, nn.Parameter) and not _torch.in_transform()


def snapshot(tensor: Tensor, *operands: Tensor) -> Tensor:
    """A copy of `tensor` if it is no larger than the `operands` together, as key padding is.

    A larger tensor shares its memory until someone writes to it. Where torch cannot arrange that,
    it is returned as it is, and autograd raises if it changes before the backward.
    """
    if not is_plain(tensor):
        compiled = isinstance(tensor, _torch.FunctionalTensor) and not _torch.is_exporting()
        return _in_graph(tensor.detach()) if compiled and tensor.is_cpu else tensor
    if tensor.requires_grad and not torch.is_grad_enabled():
        with torch.enable_grad():  # a second derivative reaches `tensor` through its snapshot
            return snapshot(tensor, *operands)
    distinct = tensor if tensor.requires_grad else without_repeats(tensor)
    if distinct.numel() > sum(map(Tensor.numel, operands)):
        if (shared := _shared(tensor)) is not None:
            return shared
        if not tensor.is_inference():
            return tensor
    return tensor.clone() if distinct is tensor else distinct.clone().expand_as(tensor)


def _shared(tensor: Tensor) -> Tensor | None:
    # A write moves the writer's memory, so numpy must not hold its address. FSDP resizes the memory
    # of parameters before the backward, which torch 2.13 cannot do while that is shared.
    is_parameter = any(isinstance(t, nn.Parameter) for t in (tensor, _torch.view_base(tensor)))
    if tensor.is_cpu and not is_parameter and tensor.untyped_storage().resizable():
        with _sharing, contextlib.suppress(RuntimeError):  # for shared, pinned or mapped memory
            shared, source = _torch.lazy_clone(tensor), tensor.untyped_storage()
            _sharers.setdefault(source, weakref.WeakSet()).add(shared.untyped_storage())
            weakref.finalize(shared.untyped_storage(), _unshare_after_backward, source)
            return shared
    return None


def _unshare_after_backward(source: UntypedStorage) -> None:
    """Makes the caller's memory ordinary again, so that it can be resized."""

    def unshare() -> None:
        with _sharing, contextlib.suppress(RuntimeError):  # if it has been resized meanwhile
            if not _sharers[source]:
                source.data_ptr()  # its last holder gets it without a copy

    if _torch.backward_id() >= 0:
        _torch.after_backward(unshare)


def _empty_with_same_strides(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _snapshot_kernel(tensor: Tensor) -> Tensor:
    if tensor.storage_offset() == 0 and (shared := _shared(tensor)) is not None:
        return shared
    copy = _empty_with_same_strides(tensor)
    without_repeats(copy).copy_(without_repeats(tensor))
    return copy


# The compiler would see through a clone, and save the caller's tensor after all.
library.define("snapshot(Tensor tensor) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_in_graph = torch.ops.flash_ext.snapshot.default
library.impl(_in_graph, _snapshot_kernel, "CPU")
torch.library.register_fake(_in_graph, _empty_with_same_strides, lib=library)
