"""Loads the native extension, which registers the CPU kernels of our operators."""

import os
import warnings
from collections.abc import Iterable

import torch  # also loads the libraries that the extension links to
from torch import Tensor

from flash_ext.errors import ArgumentError

load_error: str | None = None
"""Why the extension is missing, or None if it loaded."""


def serves(tensors: Iterable[Tensor | None]) -> bool:
    """Whether our kernels take these. Wrapper subclasses know only torch's own operators."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.is_nested or hasattr(tensor, "__tensor_flatten__"):
            return False
        if load_error is not None if tensor.is_cpu else tensor.device.type != "vulkan":
            return False
    return True


def _force_isa() -> None:
    if forced := os.environ.get("FLASH_EXT_ISA"):
        try:
            _C.select_isa(forced)
        except ValueError as error:
            raise ArgumentError(f"FLASH_EXT_ISA: {error}") from None


def choose_products() -> None:
    """Puts linear layers on our matrix product wherever it was measured to beat torch's.

    That is against MKL on AMD's cores, and in half types that the processor cannot multiply.
    """
    onednn = torch.backends.mkldnn.is_available()
    bfloat16 = onednn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # where oneDNN also emulates it
        bfloat16 &= torch.cpu._is_avx512_bf16_supported()
    float16 = onednn and torch.ops.mkldnn._is_mkldnn_fp16_supported()
    beats_mkl = _C.is_amd() and _C.selected_isa() != "baseline"
    _C.use_own_product(beats_mkl and torch.backends.mkl.is_available(), not bfloat16, not float16)


try:
    import flash_ext._C as _C
except ImportError as error:
    load_error = str(error)
    warnings.warn(
        f"flash_ext could not load its native extension ({error}). Attention on the CPU falls back "
        "to a slower version in plain torch operators. Reinstall the package to rebuild it.",
        RuntimeWarning,
        stacklevel=1,
    )
else:
    _force_isa()
    choose_products()
