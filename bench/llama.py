"""The Vulkan path beside llama.cpp's Vulkan shaders, on the same device.

`--prefix` names an installation of llama.cpp with `lib/libggml-vulkan.so`, such as conda-forge's.
Both sides start with their inputs on the device, and are timed by the wall clock until they finish.
"""

import argparse
import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flash_ext
from bench import measure
from bench.report import Row

_TYPES = {torch.float32: 0, torch.float16: 1}
_FLOAT32_SUMS = 10


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("describes_only", c_bool))


class _Ggml:
    """The few calls of llama.cpp's tensor library that one operator needs."""

    def __init__(self, prefix: Path) -> None:
        self._library = ctypes.CDLL(str(prefix / "lib/libggml-vulkan.so"))
        self._backend = self.call("backend_vk_init", c_size_t(0))

    def call(self, name: str, *arguments: object) -> c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def prepare(
        self, build: Callable[..., c_void_p], inputs: list[Tensor], result: Tensor
    ) -> measure.Run:
        """Runs `build(context, *inputs)` once into `result`, and returns how to run it again."""
        context = self.call("init", _Parameters(1 << 22, None, True))
        placed = []
        for tensor in inputs:
            sizes = (c_int64 * tensor.dim())(*reversed(tensor.shape))
            placed.append(self.call("new_tensor", context, _TYPES[tensor.dtype], len(sizes), sizes))
        out, graph = build(context, *placed), self.call("new_graph", context)
        self.call("build_forward_expand", graph, out)
        self.call("backend_alloc_ctx_tensors", context, self._backend)
        for there, tensor in zip(placed, inputs, strict=True):
            self._copy("set", there, tensor)
        self.call("backend_graph_compute", self._backend, graph)
        self._copy("get", out, result)
        return lambda: self.call("backend_graph_compute", self._backend, graph)

    def _copy(self, direction: str, there: c_void_p, here: Tensor) -> None:
        whole = c_void_p(here.data_ptr()), c_size_t(0), c_size_t(here.nbytes)
        self.call(f"backend_tensor_{direction}", there, *whole)


def _compare(
    case: str, ours: Callable[[], Tensor], theirs: measure.Run, result: Tensor, seconds: float
) -> Row:
    vulkan = importlib.import_module("flash_ext.vulkan")
    torch.testing.assert_close(ours().cpu().float(), result, atol=0.05, rtol=0.05)
    runs = {"ours": lambda: (ours(), vulkan.synchronize()), "llama.cpp": theirs}
    times = measure.interleaved(runs, seconds)
    milliseconds = {f"{who}_ms": time * 1e3 for who, time in times.items()}
    return {"case": case, **milliseconds, "ratio": times["llama.cpp"] / times["ours"]}


def _attention(ggml: _Ggml, heads: tuple[int, int], shape: tuple[int, ...], seconds: float) -> Row:
    queries, keys, width = shape
    query = torch.randn(1, heads[0], queries, width).half()
    key, value = torch.randn(2, 1, heads[1], keys, width).half()

    def build(context: c_void_p, *operands: c_void_p) -> c_void_p:
        numbers = c_float(width**-0.5), c_float(0), c_float(0)
        out = ggml.call("flash_attn_ext", context, *operands, None, *numbers)
        ggml.call("flash_attn_ext_set_prec", out, c_int(_FLOAT32_SUMS))
        return out

    result = torch.empty(1, queries, heads[0], width)
    theirs = ggml.prepare(build, [query.float(), key, value], result)  # it takes float32 queries
    moved: list[Any] = [tensor.to("vulkan") for tensor in (query, key, value)]
    return _compare(
        f"attention, {heads[0]} heads over {heads[1]}, {queries}×{keys}×{width}",
        lambda: flash_ext.scaled_dot_product_attention(*moved, enable_gqa=True),
        theirs,
        result.transpose(1, 2),
        seconds,
    )


def _linear(ggml: _Ggml, rows: int, width: int, seconds: float) -> Row:
    x, weight = torch.randn(rows, width).half(), (torch.randn(width, width) / width**0.5).half()
    result = torch.empty(rows, width)
    theirs = ggml.prepare(lambda *given: ggml.call("mul_mat", *given), [weight, x.float()], result)
    x, weight = x.to("vulkan"), weight.to("vulkan").T
    return _compare(f"linear, {rows}×{width}×{width}", lambda: x @ weight, theirs, result, seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prefix", type=Path, required=True, help="where llama.cpp is installed")


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    device = importlib.import_module("flash_ext.vulkan").get_device_properties()
    print(f"Vulkan device: {device.name} ({device.limits.kind.name}), {device.driver}")
    small = device.limits.kind.name == "software"
    if small:  # which llama.cpp passes over unless it is named
        os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", "0")
    ggml, seconds = _Ggml(arguments.prefix), arguments.seconds
    yield _attention(ggml, (32, 8), (1, 4096, 128), seconds)
    yield _attention(ggml, (12, 12), (1, 1024, 64), seconds)
    for width in (64, 128):
        heads, tokens = (4, 512) if small else (32, 4096)
        yield _attention(ggml, (heads, heads), (tokens, tokens, width), seconds)
    for count in (1, 4, 64) if small else (1, 4, 4096):
        yield _linear(ggml, count, 2048 if small else 4096, seconds)
