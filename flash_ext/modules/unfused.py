"""The modules' attention in torch's own operators, with the masks merged.

It serves callers who ask for the weights, and TorchScript and ONNX, whose files have to run where
this package is not installed. Everything here compiles under `torch.jit.script`.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from flash_ext import _torch


def exporting() -> bool:
    """Whether a graph of torch's own operators is being recorded."""
    if torch.jit.is_scripting():
        return True
    return torch.jit.is_tracing() or (_torch.is_exporting() and _exporting_onnx())


@torch.jit.unused
def _exporting_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A module's mask as numbers to add. A boolean True blocks."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, float("-inf"))


def _merge(masks: list[Tensor | None], causal: bool, query: Tensor, key: Tensor) -> Tensor | None:
    merged: Tensor | None = None
    if causal:
        merged = query.new_full([query.size(-2), key.size(-2)], float("-inf")).triu(1)
    for mask in masks:
        if mask is not None:
            bias = additive(mask, query.dtype).to(query.dtype)
            merged = bias if merged is None else merged + bias
    return merged


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor | None],
    dropout_p: float,
    causal: bool,
    need_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    mask = _merge(masks, causal, query, key)
    if not need_weights:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p), None
    query = query * query.size(-1) ** -0.5
    if mask is None:
        weights = (query @ key.transpose(-2, -1)).softmax(-1)
    else:
        # A weight of zero times NaN is NaN. So a token that is not finite takes part as zeros, and
        # the queries that give it any weight become NaN afterwards.
        largest = torch.maximum(key.detach().abs(), value.detach().abs()).amax(-1, keepdim=True)
        broken = (largest < float("inf")).logical_not()
        key, value = key.masked_fill(broken, 0), value.masked_fill(broken, 0)
        no_key = (mask == float("-inf")).all(-1, keepdim=True)
        weights = (query @ key.transpose(-2, -1) + mask.masked_fill(no_key, 0)).softmax(-1)
        sees_broken = weights.detach() @ broken.to(weights.dtype) > 0
        factor = torch.ones_like(sees_broken, dtype=weights.dtype)
        weights = weights * factor.masked_fill(sees_broken, float("nan")).masked_fill(no_key, 0)
    weights = F.dropout(weights, dropout_p) if dropout_p > 0 else weights
    return weights @ value, weights
