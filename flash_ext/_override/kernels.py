"""The kernels that take the place of torch's for attention on CPU tensors.

The operator is replaced, and not the Python function, which `CausalBias` knows by identity and
which models import by name. The first block installs the replacements, and they stay: torch's
dispatcher takes no lock, so removing a kernel crashes any thread that is calling it. Outside a
block they pass each call on to torch.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import flash_sdp_enabled, math_sdp_enabled  # the CPU obeys these too
from torch.compiler import config as compiler
from torch.nn import attention
from torch.nn import functional as F

from flash_ext import _torch
from flash_ext._backends import native
from flash_ext._ops.dispatch import needs_grad
from flash_ext._override import switch, varlen
from flash_ext._symbolic import surely
from flash_ext.errors import ArgumentError
from flash_ext.functional import scaled_dot_product_attention

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_FLASH = attention.SDPBackend.FLASH_ATTENTION.value
_KEYS = _torch.DispatchKey
_BACKEND_SELECT = torch.DispatchKeySet(_KEYS.BackendSelect)
_KEY_PADDING = 1  # torch's `mask_type` for a (batch, keys) mask
# Keeps graphs that hold our operator apart from torch's own in the compiler's caches on disk.
CACHE_TAG = "+flash_ext"

_library = torch.library.Library("aten", "IMPL")
_torchs_sdpa = _torch.kernel_of(_SDPA, _KEYS.CompositeImplicitAutograd)
# The key is named so that fake and Vulkan tensors get the CPU's answer too.
_torchs_choice = _torch.kernel_of(_torch.fused_attention_choice, _KEYS.CPU)


def sdpa_kernel(*arguments: Any, **options: Any) -> Tensor:
    """A kernel for `aten::scaled_dot_product_attention` that honours `sdpa_kernel(MATH)`.

    Arguments that we refuse go to torch, which either takes them or raises its own error.
    """
    if flash_sdp_enabled():
        try:
            return _like_torchs(*arguments, **options)
        except ArgumentError:
            pass
    return _torchs_sdpa(*arguments, **options)


def _like_torchs(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Our result, with the strides that torch's would have, and as free to be changed in place."""
    operands = query, key, value
    recorded = needs_grad((*operands, *rest[:1]))
    contiguous = type(query) is Tensor and query.is_contiguous()  # and so is every result
    if contiguous and not recorded:
        return scaled_dot_product_attention(*operands, *rest, **options)
    if not math_sdp_enabled() or _torchs_choice(*operands, *rest, **options) == _FLASH:
        out = scaled_dot_product_attention(*operands, *rest, **options)
        return out if contiguous or out.shape != query.shape else _laid_out_like(query, out)
    if not recorded:
        return scaled_dot_product_attention(*operands, *rest, **options).contiguous()
    return _on_copies(*operands, *rest, **options).clone(memory_format=torch.contiguous_format)


def _on_copies(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    """The backward of torch's math back end reads copies of the operands, and not the result."""
    return scaled_dot_product_attention(query.clone(), key.clone(), value.clone(), *rest, **options)


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    other = torch.empty_like(query)
    dims = zip(out.shape, out.stride(), other.stride(), strict=True)
    return other.copy_(out) if any(surely(n > 1) and surely(a != b) for n, a, b in dims) else out


def _applies(*tensors: Tensor | None) -> bool:
    """Whether the override is on, and our operator may stand in for torch's on these tensors."""
    if not (switch.is_on() and flash_sdp_enabled()) or native.load_error is not None:
        return False
    for tensor in tensors:
        if isinstance(tensor, (_torch.FakeTensor, _torch.FunctionalTensor)):
            # An exported program has to run without us.
            if _torch.is_exporting() or not compiler.cache_key_tag.endswith(CACHE_TAG):
                return False
        elif tensor is not None and _torch.has_own_dispatch(tensor):
            return False  # a subclass that knows only torch's operators
    return True


def _dense(*arguments: Any, **options: Any) -> Tensor:
    return (sdpa_kernel if _applies(*arguments[:4]) else _torchs_sdpa)(*arguments, **options)


def _without_autograd(keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Tensor:
    """Calls under inference mode, on any device."""
    keys = keys - _BACKEND_SELECT
    if keys.highestPriorityTypeId() == _KEYS.CPU:
        return _dense(*arguments, **options)
    return _SDPA.redispatch(keys, *arguments, **options)


def _jagged(
    original: Callable[..., Tensor], query: Any, key: Any, value: Any, *rest: Any, **options: Any
) -> Tensor:
    """Jagged tensors choose their back end in Python, and never reach the operator."""
    operands = query, key, value
    jagged = all(t.layout == torch.jagged and t.is_cpu for t in operands)
    if jagged and _applies(*map(_torch.jagged_values, operands)):
        with contextlib.suppress(ArgumentError):
            if not needs_grad(operands):
                return scaled_dot_product_attention(*operands, *rest, **options)
            return _on_copies(*operands, *rest, **options).clone()
    return original(*operands, *rest, **options)


def _inference_path(
    original: Any,
    keys: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`aten::_native_multi_head_attention`, which torch's modules call in eval instead of SDPA."""
    if need_weights or not (query is key is value and _applies()):
        given = (query, key, value, width, heads, in_weight, in_bias, out_weight, out_bias)
        return original.call_boxed(keys, *given, mask, need_weights, average, mask_type)
    projected = F.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        mask = mask if mask.dtype in (torch.bool, torch.float32) else mask.to(query.dtype)
    q, k, v = projected.permute(2, 0, 3, 1, 4)
    out = scaled_dot_product_attention(q, k, v, mask)
    return F.linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


@functools.cache
def install() -> None:
    # With a kernel for "CPU" itself, torch's compilers would stop decomposing the operator.
    _library.impl(_SDPA, _dense, "AutogradCPU")
    _library.impl(_SDPA, _without_autograd, "BackendSelect", with_keyset=True)
    fused = _torch.fused_multihead_attention
    kernel = functools.partial(_inference_path, torch.library.get_kernel(fused, "CPU"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        _library.impl(fused, kernel, "CPU", with_keyset=True)
    varlen.install()
    _torch.wrap_jagged_attention(lambda original: functools.partial(_jagged, original))
