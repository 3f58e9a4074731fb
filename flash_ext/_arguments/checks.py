"""Checks of the attention functions' arguments. Each error names the argument and its value."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext._arguments.autocast import autocast_dtype, cast
from flash_ext._symbolic import match, same_size, surely
from flash_ext.errors import ArgumentError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def dense_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise ArgumentError(f"{name} must be a dense tensor, not {kind}")


def same_device(name: str, tensor: Tensor, query: Tensor) -> None:
    if not (tensor.is_cpu and query.is_cpu) and tensor.device != query.device:
        raise ArgumentError(f"{name} is on {tensor.device}, but query is on {query.device}")


def operand_type(query: Tensor, key: Tensor, value: Tensor) -> torch.dtype:
    """The dtype that they share, as they must their device."""
    dtype = query.dtype
    if dtype not in DTYPES or key.dtype is not dtype or value.dtype is not dtype:
        raise ArgumentError(
            "query, key and value must share a dtype among float64, float32, bfloat16 and float16, "
            f"but have {dtype}, {key.dtype} and {value.dtype}"
        )
    if not (query.is_cpu and key.is_cpu and value.is_cpu):
        same_device("key", key, query)
        same_device("value", value, query)
    return dtype


def shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(_fits(size, full) for size, full in pairs)


def _fits(size: int, full: int) -> bool:
    return surely(size == full) or surely(size == 1) or same_size(size, full)


def mask(tensor: Tensor, query: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask in a type that the kernels take beside operands of `dtype`."""
    dense_tensor("attn_mask", tensor)
    same_device("attn_mask", tensor, query)
    types = (torch.bool, torch.float32, dtype)
    if tensor.dtype not in types and (tensor := cast(tensor, autocast_dtype(query))).dtype != dtype:
        raise ArgumentError(
            f"attn_mask must be torch.bool, torch.float32 or the query's {dtype}, "
            f"not {tensor.dtype}"
        )
    scores = (*query.shape[:-1], key.size(-2))
    if not broadcasts(tensor.shape, scores):
        raise ArgumentError(
            f"attn_mask of shape {tuple(tensor.shape)} does not broadcast to the scores' {scores}"
        )
    return tensor


def causal_bias_alignment(mask: Any, query: Tensor, key: Tensor) -> Any:
    """What a `torch.nn.attention.bias.CausalBias` stands for. Its storage is not a mask."""
    if type(mask) is Tensor or not hasattr(mask, "variant"):
        return None
    from torch.nn.attention.bias import CausalVariant  # takes a second, unless it is in use

    stated, lengths = (mask.seq_len_q, mask.seq_len_kv), (query.shape[-2], key.shape[-2])
    if not match(stated, lengths):
        raise ArgumentError(f"attn_mask is a CausalBias for lengths {stated}, not {lengths}")
    return "bottom_right" if mask.variant == CausalVariant.LOWER_RIGHT else "top_left"


def number(name: str, value: Any) -> float:
    """A finite number. Like torch, it may come as a tensor of one element that has no gradient."""
    if (
        type(value) is not float
        and isinstance(value, Tensor)
        and value.numel() == 1
        and not value.requires_grad
    ):
        value = value.item()
    if not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        raise ArgumentError(f"{name} must be a number, not {value!r}")
    value = float(value)
    if not -math.inf < value < math.inf:
        raise ArgumentError(f"{name} must be finite, not {value}")
    return value


def probability(name: str, value: Any) -> float:
    if type(value) is not float:
        value = number(name, value)
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} must lie in [0, 1], not {value}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, torch.SymBool)):
        raise ArgumentError(f"{name} must be a bool, not {value!r}")
    return bool(value)


def offsets(name: str, tensor: Any) -> Tensor:
    """As int64 on the CPU. The kernels check the values, so that a compiled graph does too."""
    dense_tensor(name, tensor)
    if (
        tensor.dtype not in (torch.int32, torch.int64)
        or tensor.dim() != 1
        or surely(tensor.shape[0] == 0)
    ):
        raise ArgumentError(
            f"{name} must be a vector of one or more int32 or int64 offsets, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    return tensor.cpu().long()
