"""`torch.amp.GradScaler`'s two operators. Neither waits."""

import torch
from torch import Tensor

from flash_ext import _torch
from flash_ext.vulkan.kernels.registry import KEY, library

_LARGEST_SCALE = 2.0**126  # a driver may flush the inverse of a larger one to zero


def _check_and_unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    if grads := [grad for grad in grads if grad.numel() > 0]:
        largest = torch.stack(_torch.norms_of_each(grads, torch.inf)).amax()
        found_inf.masked_fill_(~(largest < torch.inf), 1)
        _torch.multiply_each(grads, inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed = found_inf.reshape(()) != 0
    grows = streak.add_(1) == interval
    streak.masked_fill_(failed | grows, 0)
    grown = scale * growth
    kept = torch.where(grows & (grown <= _LARGEST_SCALE), grown, scale)
    return torch.where(failed, scale * backoff, kept, out=scale)


library.impl("_amp_foreach_non_finite_check_and_unscale_", _check_and_unscale, KEY)
library.impl("_amp_update_scale_", _update_scale, KEY)
