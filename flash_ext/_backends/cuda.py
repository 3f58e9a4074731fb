"""On CUDA, torch's fused kernels take the problems that they cover."""

import torch
from torch import Tensor
from torch.backends import cuda

from flash_ext import _torch
from flash_ext._backends.strides import without_repeats
from flash_ext._problem import OPERANDS, Problem
from flash_ext._symbolic import surely

# Any other field that is set, a new one included, keeps the problem on our own tiles.
_UNDERSTOOD = (*OPERANDS, "mask", "scale", "dropout_p", "right", "bottom_right", "true_blocks")

OWN_TILES = (256, 256)
"""A `block_size` for callers who need our tiles. Torch's backward adds in no fixed order."""


def _asks_for_more(problem: Problem) -> bool:
    for name, default in Problem._field_defaults.items():
        value = getattr(problem, name)
        if name not in _UNDERSTOOD and (value is not None if default is None else value != default):
            return True
    return problem.right > 0


def fused_attention(problem: Problem) -> Tensor | None:
    """Torch's result, or None where it would need quadratic memory or mean something else."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    if _asks_for_more(problem) or query.dim() != 4:
        return None
    if _torch.in_transform() or _torch.in_forward_mode():
        return None  # torch's kernels have no forward mode and no second derivative
    if causal := problem.right == 0:
        shifted = problem.bottom_right and not surely(query.shape[-2] == key.shape[-2])
        if shifted or mask is not None or (problem.scale is not None and problem.scale <= 0):
            return None
    if mask is not None:
        if mask.dtype not in (torch.bool, query.dtype) or mask.requires_grad:
            return None  # torch would expand the gradient of a broadcast mask
        if mask.dtype == torch.bool:
            mask = without_repeats(mask)  # torch turns it into floats
            mask = ~mask if problem.true_blocks else mask
        mask = mask[(None,) * (4 - mask.dim())]
    grouped = key.shape[1] != query.shape[1]
    params = cuda.SDPAParams(query, key, value, mask, problem.dropout_p, causal, grouped)
    if not (cuda.can_use_flash_attention(params) or cuda.can_use_efficient_attention(params)):
        return None
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        problem.dropout_p,
        causal,
        scale=problem.scale,
        enable_gqa=grouped,
    )
