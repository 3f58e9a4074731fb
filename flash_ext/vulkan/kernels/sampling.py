"""Draws whose distribution is on the device. The host makes the noise, as the CPU's kernel does."""

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext.vulkan.kernels.registry import covered_if, kernel


@kernel("multinomial")
def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, generator: torch.Generator | None = None
) -> Tensor:
    covered_if(weights.is_floating_point() and weights.dim() in (1, 2) and weights.numel() > 0)
    covered_if(count > 0 and (replacement or count <= weights.size(-1)))
    # The largest of a row is NaN if any is, and so one check covers all that can be wrong.
    largest = weights.masked_fill(weights < 0, torch.nan).amax(-1)
    _torch.assert_later(
        ((largest > 0) & (largest < torch.inf)).all(),
        "multinomial's probabilities hold inf, NaN or a negative number, or are all zero",
    )
    if replacement and count > 1:
        ends = weights.cumsum(-1, dtype=torch.promote_types(weights.dtype, torch.float32))
        noise = weights.new_empty(*weights.shape[:-1], count, dtype=torch.float64)
        noise.uniform_(generator=generator)
        # Zero would pick a first class that has no weight.
        points = noise.to(ends).clamp_(min=2**-64) * ends[..., -1:]
        return torch.searchsorted(ends, points).clamp_(max=weights.size(-1) - 1)
    scores = weights / torch.empty_like(weights).exponential_(generator=generator)
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


@kernel("bernoulli.Tensor")
def _bernoulli(x: Tensor, chances: Tensor, generator: torch.Generator | None = None) -> Tensor:
    covered_if(chances.is_floating_point() and chances.device == x.device)
    _torch.assert_later(((chances >= 0) & (chances <= 1)).all(), "bernoulli expects p in [0, 1]")
    noise = torch.empty_like(x, dtype=torch.promote_types(chances.dtype, torch.float32))
    return (noise.uniform_(generator=generator) < chances.expand(x.shape)).to(x.dtype)
