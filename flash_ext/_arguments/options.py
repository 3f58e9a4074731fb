"""Turns the keyword options of the attention functions into the fields of a `Problem`."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from flash_ext._arguments import checks
from flash_ext._problem import UNBOUNDED, compute_type
from flash_ext.errors import ArgumentError

Align = Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]


class Keywords(TypedDict, total=False):
    """The keywords that both attention functions take, for type checkers."""

    scale: float | None
    enable_gqa: bool
    block_size: tuple[int, int] | None
    align: Align
    window: Window | None
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None


_LARGEST = 2**40  # beyond any length, and safe in 64-bit arithmetic


def problem_fields(
    *,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    block_size: Any = None,
    align: Any = "top_left",
    window: Any = None,
    alibi_slopes: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    return_lse: Any = False,
) -> dict[str, Any]:
    """Those that differ from their defaults. The tensors among them still need `per_head`."""
    fields: dict[str, Any] = {}
    if (dropout_p := checks.probability("dropout_p", dropout_p)) > 0:
        fields["dropout_p"] = dropout_p
    if scale is not None:
        fields["scale"] = checks.number("scale", scale)
    if block_size is not None:
        fields["block_queries"], fields["block_keys"] = _block_size(block_size)
    if align == "bottom_right":
        fields["bottom_right"] = True
    elif align != "top_left":
        raise ArgumentError(f"align must be 'top_left' or 'bottom_right', not {align!r}")
    if window is not None:
        fields["left"], fields["right"] = _window(window)
    if is_causal is not False and checks.flag("is_causal", is_causal):
        fields["right"] = 0
    if alibi_slopes is not None:
        fields["alibi_slopes"] = alibi_slopes
    if softcap is not None:
        fields["softcap"] = checks.number("softcap", softcap)
        if not 1e-30 <= fields["softcap"] <= 1e30:
            raise ArgumentError(f"softcap must be positive, within [1e-30, 1e30], not {softcap}")
    if sinks is not None:
        fields["sinks"] = sinks
    if return_lse is not False and checks.flag("return_lse", return_lse):
        fields["lse_wanted"] = True
    return fields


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


def per_head(name: str, tensor: Any, query: Tensor, leading: Sequence[int]) -> Tensor:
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
