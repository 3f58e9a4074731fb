"""The calls whose shaders `gpu_compile` examines. Run under a driver, it prints them as JSON.

Its arguments are a pattern for the labels to run, which may be empty, and optionally `--quick`.
"""

import importlib
import itertools
import json
import os
import re
import resource
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask

import flash_ext
from flash_ext._backends.portable.linear import Activation
from flash_ext._ops.linear_function import fused_linear
from flash_ext.flash_attn import flash_attn_with_kvcache

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
OPTIONS: dict[str, Callable[[Callable[..., torch.Tensor]], dict[str, Any]]] = {
    "": lambda new: {},
    "boolean mask": lambda new: {"attn_mask": new(1024, 1024, dtype=torch.bool)},
    "dropout": lambda new: {"dropout_p": 0.1, "is_causal": True},
    "all options": lambda new: {
        "attn_mask": new(16, 1024, 1024).requires_grad_(),
        "dropout_p": 0.1,
        "softcap": 30.0,
        "window": (300, 20),
        "alibi_slopes": new(16, dtype=torch.float32),
        "sinks": new(16, dtype=torch.float32).requires_grad_(),
    },
}


def _attention(dtype: torch.dtype, width: int, option: str, length: int = 1024) -> None:
    new = partial(torch.empty, dtype=dtype, device="vulkan")
    x = new(4, 16, length, width).requires_grad_()
    flash_ext.scaled_dot_product_attention(x, x, x, **OPTIONS[option](new)).backward(x.detach())


def _decoding(dtype: torch.dtype, width: int, group: int) -> None:
    new = partial(torch.empty, dtype=dtype, device="vulkan")
    query, cache = new(1, 8 * group, 1, width), new(1, 8, 4096, width)
    for mask in (None, new(4096, dtype=torch.bool)):
        flash_ext.scaled_dot_product_attention(query, cache, cache, mask, enable_gqa=True)


def _sparse(dtype: torch.dtype, width: int) -> None:
    x = torch.empty(4, 16, 1024, width, dtype=dtype, device="vulkan", requires_grad=True)
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 1024, 1024, "cpu")
    flash_ext.flex_attention(x, x, x, block_mask=mask).backward(x.detach())


def _paged(dtype: torch.dtype, tokens: int) -> None:
    new = partial(torch.empty, dtype=dtype, device="vulkan")
    cache, table = new(1024, 16, 8, 128), torch.arange(1024).view(4, -1)
    flash_attn_with_kvcache(new(4, tokens, 32, 128), cache, cache, block_table=table, causal=True)


def _linear(dtype: torch.dtype, rows: int, width: int, fused: bool = False) -> None:
    new = partial(torch.empty, dtype=dtype, device="vulkan", requires_grad=True)
    x, weight = new(rows, width), new(width, width)
    residual, rate, activation = (x, 0.1, Activation.GELU) if fused else (None, 0.0, 0)
    fused_linear(x, weight, new(width), residual, rate, activation).backward(x.detach())


def _experts(dtype: torch.dtype, rows: int) -> None:
    new = partial(torch.empty, dtype=dtype, device="vulkan", requires_grad=True)
    x, ends = new(rows, 2048), torch.empty(8, dtype=torch.int32, device="vulkan")
    F.grouped_mm(x, new(8, 2048, 2048).mT, offs=ends).backward(x.detach())


def _operators(dtype: torch.dtype, quick: bool) -> None:
    """Each shader that is not tiled, and the elementwise operators with the longest code."""
    x = torch.empty(300, 5000, dtype=dtype, device="vulkan")
    index = torch.empty(300, dtype=torch.int64, device="vulkan")
    functions: list[Callable[[torch.Tensor], Any]]
    functions = [torch.neg, torch.sort, torch.argmax, lambda x: x[0, :9].neg(), lambda x: x[index]]
    functions += [lambda x: x.cumsum(1), lambda x: x.index_add(0, index, x)]
    if not quick:
        functions += [lambda x: x % x, lambda x: x // x, lambda x: x**x, lambda x: x.prod(0)]
        functions += [lambda x: torch.searchsorted(x, x), lambda x: x.index_copy(0, index, x)]
    if dtype.is_floating_point:
        functions += [torch.sin, torch.erfinv, _normalise_and_update]
        functions += [torch.tan, torch.acos, torch.asinh, torch.sinh, torch.exp2] * (not quick)
    for function in functions:
        function(x)
    torch.accelerator.current_stream().query()  # records the small ones


def _normalise_and_update(x: torch.Tensor) -> None:
    x = x.detach().requires_grad_()
    F.rms_norm(x, x.shape[1:]).softmax(1).backward(x.detach())
    torch.optim.AdamW([x], amsgrad=True, fused=True).step()


def workloads(quick: bool) -> Iterator[tuple[str, Callable[[], None]]]:
    for dtype in DTYPES[: 2 if quick else 3]:
        name = str(dtype).removeprefix("torch.")
        shapes = [(64, ""), (128, ""), (128, "all options")]
        if not quick:
            shapes = [*itertools.product((64, 128), OPTIONS)]
            shapes += itertools.product((16, 40, 80, 96), ("", "all options"))
        for width, option in shapes:
            label = f"attention, {name}, head {width}, {option}".removesuffix(", ")
            yield label, partial(_attention, dtype, width, option)
        yield f"linear, {name}", partial(_linear, dtype, 4096, 2048)
        yield f"decoding, {name}, head 128, 4 to a group", partial(_decoding, dtype, 128, 4)
        yield f"linear, {name}, 1 row", partial(_linear, dtype, 1, 2048)
        if quick:
            continue
        for width in (64, 128):
            yield f"block mask, {name}, head {width}", partial(_sparse, dtype, width)
        for tokens in (1, 512):
            yield f"pages, {name}, {tokens} queries", partial(_paged, dtype, tokens)
        for rows in (4096, 8):
            yield f"experts, {name}, {rows} rows", partial(_experts, dtype, rows)
        yield f"attention, {name}, head 128, 24 tokens", partial(_attention, dtype, 128, "", 24)
        for width, group in ((64, 1), (128, 8)):
            label = f"decoding, {name}, head {width}, {group} to a group"
            yield label, partial(_decoding, dtype, width, group)
        yield f"linear, {name}, GELU and dropout", partial(_linear, dtype, 4096, 2048, True)
        yield f"linear, {name}, 8 rows", partial(_linear, dtype, 8, 2048)
        yield f"linear, {name}, 200 wide", partial(_linear, dtype, 4096, 200)
    has_float64 = importlib.import_module("flash_ext.vulkan").get_device_properties().limits.float64
    for dtype in [torch.float32, torch.int64] + [*DTYPES[1:], torch.float64][: 2 + has_float64] * (
        not quick
    ):
        yield f"operators, {str(dtype).removeprefix('torch.')}", partial(_operators, dtype, quick)


def main() -> None:
    native = importlib.import_module("flash_ext.vulkan.extension")._vulkan
    adapter = importlib.import_module("flash_ext.vulkan").get_device_properties()
    if "radv" in adapter.driver and adapter.shares_graphics_queue:
        sys.exit("AMD's chips have a queue for compute alone, but the graphics queue was chosen")
    notes: list[dict[str, object]] = [{"workload": ""}] * len(native.compiled_shaders(0))
    limits = importlib.import_module("flash_ext.vulkan").get_device_properties().limits
    limits.inspects_all = True
    native.set_limits(0, limits)
    for label, run in workloads("--quick" in sys.argv):
        if re.search(sys.argv[1], label):
            run()
        note = {
            "workload": label,
            "peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        }
        notes += [note] * (len(native.compiled_shaders(0)) - len(notes))
    fields = ("name", "variant", "flavour", "tiling", "statistics", "spills", "launches")
    shaders = [
        {**note, **{field: getattr(shader, field) for field in fields}}
        for note, shader in zip(notes, native.compiled_shaders(0), strict=True)
    ]
    print(json.dumps(shaders), flush=True)
    os._exit(0)  # nothing ran, so there is nothing to wait for or to save


if __name__ == "__main__":
    main()
