"""Convolution as a matrix product, and pooling, over views of an input's sliding windows."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from flash_ext import _torch
from flash_ext.vulkan.kernels.registry import KEY, covered_if, format_of, kernel, library

# A product takes as many samples as fit into so many elements of unrolled windows.
_MOST_UNROLLED = 1 << 26


@dataclasses.dataclass
class _Windows:
    """The windows over the last dimensions of a tensor. Each field has a number for each."""

    size: Sequence[int]
    count: Sequence[int]
    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]  # in front; behind there is as much as the windows need
    dilation: Sequence[int]

    def _reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def _padded(self, axis: int) -> int:
        covered = (self.count[axis] - 1) * self.stride[axis] + self._reach(axis)
        return max(covered, self.padding[axis] + self.size[axis])

    def _view(self, padded: Tensor, dim: int, axis: int) -> Tensor:
        windows = padded.unfold(dim, self._reach(axis), self.stride[axis])
        return windows.narrow(dim, 0, self.count[axis])[..., :: self.dilation[axis]]

    def of(self, x: Tensor, outside: float = 0) -> Tensor:
        """`(..., *size)` as `(..., *count, *kernel)`."""
        first = x.dim() - len(self.size)
        sides: list[int] = []
        for axis, (size, front) in enumerate(zip(self.size, self.padding, strict=True)):
            sides[:0] = front, self._padded(axis) - front - size
        x = F.pad(x, sides, value=outside) if any(sides) else x
        for axis in range(len(self.size)):
            x = self._view(x, first + axis, axis)
        return x

    def added_up(self, windows: Tensor) -> Tensor:
        """The way back, on which windows that overlap are summed, in float32 or float64."""
        first = windows.dim() - 2 * len(self.size)
        dtype = (
            torch.promote_types(windows.dtype, torch.float32)
            if windows.is_floating_point()
            else windows.dtype
        )
        for axis in reversed(range(len(self.size))):
            shape = list(windows.shape[:-1])
            shape[first + axis] = self._padded(axis)
            sums = windows.new_zeros(shape, dtype=dtype)
            view = self._view(sums, first + axis, axis)
            apart = max(self.stride[axis] // self.dilation[axis], 1)  # so many cannot collide
            for part, terms in zip(view.split(apart, -1), windows.split(apart, -1), strict=True):
                part += terms
            windows = sums.narrow(first + axis, self.padding[axis], self.size[axis])
        return windows


class _Convolution:
    """The three products between a dense side, the weight, and the side that has windows.

    The dense side is the result, or in a transposed convolution the input.
    """

    def __init__(self, windows: _Windows, weight: Tensor, groups: int) -> None:
        self.windows, self.rank = windows, len(windows.size)
        self.weight = weight.reshape(groups, weight.size(0) // groups, -1)
        unrolled = groups * self.weight.size(2) * math.prod(windows.count)
        self.samples = max(_MOST_UNROLLED // unrolled, 1)

    @staticmethod
    def _product(left: Tensor, right: Tensor) -> Tensor:
        with _torch.outside_autocast():  # under which a backward pass may be running
            return left @ right

    def _unrolled(self, x: Tensor) -> Tensor:
        """`(groups, channels * kernel, samples * count)`."""
        places, taps = range(2, 2 + self.rank), range(2 + self.rank, 2 + 2 * self.rank)
        windows = self.windows.of(x).permute(1, *taps, 0, *places)
        return windows.reshape(*self.weight.shape[::2], -1)

    def _grouped(self, dense: Tensor) -> Tensor:
        return dense.transpose(0, 1).reshape(*self.weight.shape[:2], -1)

    def to_dense(self, x: Tensor, out: Tensor) -> Tensor:
        for part, target in zip(x.split(self.samples), out.split(self.samples), strict=True):
            target.transpose(0, 1).copy_(
                self._product(self.weight, self._unrolled(part)).view(target.transpose(0, 1).shape)
            )
        return out

    def from_dense(self, dense: Tensor, out: Tensor) -> Tensor:
        taps, places = range(1, 1 + self.rank), range(2 + self.rank, 2 + 2 * self.rank)
        for part, target in zip(dense.split(self.samples), out.split(self.samples), strict=True):
            shape = (out.size(1), *self.windows.kernel, len(part), *self.windows.count)
            product = self._product(self.weight.mT, self._grouped(part)).view(shape)
            target.copy_(self.windows.added_up(product.permute(1 + self.rank, 0, *places, *taps)))
        return out

    def weight_grad(self, x: Tensor, dense: Tensor, out: Tensor) -> Tensor:
        pairs = zip(x.split(self.samples), dense.split(self.samples), strict=True)
        parts = (
            self._product(self._grouped(side), self._unrolled(part).mT) for part, side in pairs
        )
        wide = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
        return out.copy_(functools.reduce(torch.add, (p.to(wide) for p in parts)).view(out.shape))


def _empty_beside(x: Tensor, weight: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=format_of(x, weight))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = options
    if bias is not None and bias.dtype != x.dtype:
        raise RuntimeError(f"a convolution's input is {x.dtype}, but its bias is {bias.dtype}")
    taps, size = weight.shape[2:], []
    for n, k, s, p, d, more in zip(x.shape[2:], taps, *options[:3], output_padding, strict=True):
        if transposed and more >= max(s, d):
            raise RuntimeError("output padding must be smaller than either stride or dilation")
        reach = (k - 1) * d + 1
        size.append(
            (n - 1) * s + reach + more - 2 * p if transposed else (n + 2 * p - reach) // s + 1
        )
    channels = weight.size(1) * groups if transposed else weight.size(0)
    out = _empty_beside(x, weight, (len(x), channels, *size))
    windowed, dense = (out, x) if transposed else (x, out)
    windows = _Windows(windowed.shape[2:], dense.shape[2:], taps, stride, padding, dilation)
    products = _Convolution(windows, weight, groups)
    (products.from_dense if transposed else products.to_dense)(x, out)
    return out if bias is None else out.add_(bias.view(-1, *[1] * len(size)))


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups, wanted = options
    windowed, dense = (grad, x) if transposed else (x, grad)
    sides = windowed.shape[2:], dense.shape[2:], weight.shape[2:]
    products = _Convolution(_Windows(*sides, stride, padding, dilation), weight, groups)
    back = products.to_dense if transposed else products.from_dense
    empty = functools.partial(_empty_beside, x, weight)
    return (
        back(grad, empty(x.shape)) if wanted[0] else None,
        products.weight_grad(windowed, dense, empty(weight.shape)) if wanted[1] else None,
        grad.sum((0, *range(2, grad.dim())), dtype=grad.dtype) if wanted[2] else None,
    )


library.impl("convolution_overrideable", _convolution, KEY)
library.impl("convolution_backward_overrideable", _convolution_backward, KEY)


def _pooled(x: Tensor, rank: int, rounds_up: bool, *options: Sequence[int]) -> _Windows:
    """`options` are the kernel, the stride, the padding and the dilation."""
    covered_if(x.is_floating_point() and x.dim() - rank in (1, 2) and x.numel() > 0)
    given = [option or options[0] for option in options]
    covered_if(all(len(option) in (1, rank) for option in given))
    taps, stride, padding, dilation = (list(option) * (rank // len(option)) for option in given)
    size, count = x.shape[-rank:], []
    for n, k, s, p, d in zip(size, taps, stride, padding, dilation, strict=True):
        covered_if(min(k, s, d) > 0 and 0 <= p <= k // 2)
        steps = (n + 2 * p - (k - 1) * d - 1 + rounds_up * (s - 1)) // s
        count.append(steps + (not rounds_up or steps * s < n + p))  # none starts in the padding
    covered_if(min(count) > 0)
    return _Windows(size, count, taps, stride, padding, dilation)


def _max_pool(
    rank: int,
    x: Tensor,
    taps: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    windows = _pooled(x, rank, ceil_mode, taps, stride, padding, dilation)
    values, tap = windows.of(x, -torch.inf).flatten(-rank).max(-1)
    area = math.prod(windows.size)
    places = windows.of(torch.arange(area, device=x.device).view(*windows.size), area).flatten(
        -rank
    )
    found = places.expand(*tap.shape, -1).gather(-1, tap[..., None])[..., 0]
    # The padding wins only where all is -inf, and then the first place inside stands for it.
    return values, torch.where(found < area, found, places.amin(-1).clamp_(max=area - 1))


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    sums = x.new_zeros(x.shape).flatten(-rank)
    return sums.scatter_add_(-1, options[-1].flatten(-rank), grad.flatten(-rank)).view(x.shape)


def _averaged(
    rank: int,
    x: Tensor,
    taps: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[_Windows, Tensor | int]:
    """An average pool's windows, and what each is divided by."""
    covered_if(divisor != 0)
    windows = _pooled(x, rank, ceil_mode, taps, stride, padding, (1,))
    counted = windows
    if counts_padding:
        size = [n + 2 * p for n, p in zip(windows.size, windows.padding, strict=True)]
        counted = dataclasses.replace(windows, size=size, padding=[0] * rank)
    ones = x.new_ones((), dtype=torch.int32).expand(*counted.size)
    return windows, divisor or counted.of(ones).sum(tuple(range(-rank, 0)))


def _average_pool(rank: int, x: Tensor, *options: Any) -> Tensor:
    windows, divisor = _averaged(rank, x, *options)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (windows.of(x).sum(tuple(range(-rank, 0)), dtype=wide) / divisor).to(x.dtype)


def _average_pool_backward(rank: int, grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    windows, divisor = _averaged(rank, x, *options)
    shares = (grad / divisor)[(..., *[None] * rank)].expand(*grad.shape, *windows.kernel)
    return x.new_empty(x.shape).copy_(windows.added_up(shares))


for _rank in (2, 3):
    for _name, _function in (
        (f"max_pool{_rank}d_with_indices", _max_pool),
        (f"max_pool{_rank}d_with_indices_backward", _max_pool_backward),
        (f"avg_pool{_rank}d", _average_pool),
        (f"avg_pool{_rank}d_backward", _average_pool_backward),
    ):
        kernel(_name)(functools.partial(_function, _rank))


@kernel("unfold_backward")
def _unfold_backward(grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    covered_if(shape and grad.numel() > 0)
    dim %= len(shape)
    windows = _Windows([shape[dim]], [grad.size(dim)], [size], [step], [0], [1])
    return grad.new_empty(shape).copy_(windows.added_up(grad.movedim(dim, -2)).movedim(-1, dim))
