"""On CUDA, torch's fused kernels take the problems that they cover."""

import torch
from torch import Tensor
from torch.backends import cuda

from flash_ext.problem import UNBOUNDED, Problem


def fused_attention(problem: Problem) -> Tensor | None:
    """Torch's result, or None where it would need quadratic memory or mean something else."""
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    extras = (problem.second_mask, problem.sinks, problem.alibi_slopes, problem.cu_seq_q)
    if any(extra is not None for extra in extras) or problem.softcap or query.dim() != 4:
        return None
    if problem.left != UNBOUNDED or problem.right > 0:
        return None
    if causal := problem.right == 0:
        shifted = problem.bottom_right and query.shape[-2] != key.shape[-2]
        if shifted or mask is not None or (problem.scale is not None and problem.scale <= 0):
            return None
    if mask is not None:
        if mask.dtype not in (torch.bool, query.dtype) or mask.requires_grad:
            return None  # torch would expand the gradient of a broadcast mask
        if mask.dtype == torch.bool and problem.true_blocks:
            mask = ~mask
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
