"""Turns the keyword options of the attention functions into the fields of a `Problem`."""

import operator
from typing import Any, Literal

import torch
from torch import Tensor

from flash_ext import checks
from flash_ext.errors import ArgumentError
from flash_ext.problem import UNBOUNDED, compute_type

Align = Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]

_LARGEST = 2**40  # beyond any length, and safe in 64-bit arithmetic


def scalar_fields(
    scale: Any,
    softcap: Any,
    dropout_p: Any,
    is_causal: Any,
    window: Any,
    align: Any,
    block_size: Any,
) -> tuple[Any, ...]:
    """The fields from `scale` on, in order."""
    if align not in ("top_left", "bottom_right"):
        raise ArgumentError(f"align must be 'top_left' or 'bottom_right', not {align!r}")
    if softcap is not None and not 1e-30 <= checks.number("softcap", softcap) <= 1e30:
        raise ArgumentError(f"softcap must be positive, within [1e-30, 1e30], not {softcap}")
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window(window)
    return (
        None if scale is None else checks.number("scale", scale),
        0.0 if softcap is None else float(softcap),
        checks.probability("dropout_p", dropout_p),
        left,
        0 if checks.flag("is_causal", is_causal) else right,
        align == "bottom_right",
        0,
        0,
        False,
        *((0, 0) if block_size is None else _block_size(block_size)),
    )


def _integer_pair(value: Any, least: int, allow_none: bool) -> list[int] | None:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        return None
    pair = []
    for side in value:
        if side is None and allow_none:
            pair.append(UNBOUNDED)
        elif hasattr(type(side), "__index__") and side >= least:
            pair.append(min(operator.index(side), _LARGEST))
    return pair if len(pair) == 2 else None


def _window(value: Any) -> list[int]:
    if (pair := _integer_pair(value, 0, allow_none=True)) is None:
        raise ArgumentError(
            f"window must be (left, right), each None or an integer of 0 or more, not {value!r}"
        )
    return pair


def _block_size(value: Any) -> list[int]:
    if (pair := _integer_pair(value, 1, allow_none=False)) is None:
        raise ArgumentError(
            f"block_size must be None or two positive integers (queries, keys), not {value!r}"
        )
    return pair


def per_head(name: str, tensor: Any, query: Tensor, leading: tuple[int, ...]) -> Tensor:
    """One number for each head of `leading`, or for each batch entry and head, as `(..., 1, 1)`."""
    checks.dense_tensor(name, tensor)
    checks.same_device(name, tensor, query)
    if not tensor.is_floating_point():
        raise ArgumentError(f"{name} must be floating-point, not {tensor.dtype}")
    if not checks.broadcasts(tensor.shape, leading):
        raise ArgumentError(
            f"{name} of shape {tuple(tensor.shape)} does not broadcast to {tuple(leading)}"
        )
    if name == "alibi_slopes" and tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "alibi_slopes gets no gradient: detach it, or learn a bias in attn_mask"
        )
    return tensor.to(compute_type(query.dtype))[..., None, None]
