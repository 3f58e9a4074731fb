"""The Vulkan path beside CUDA on the same GPU, and beside other attention on Vulkan.

Times are the devices' own timestamps. A peer that is not installed is left out.
"""

import argparse
import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_ext
from bench import layer, measure
from bench.attention import Case, Workload
from bench.report import Row


def _cuda_seconds(run: measure.Run) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _row(
    case: object,
    against: str,
    ours: measure.Run,
    other: measure.Run,
    other_clock: Any,
    seconds: float,
) -> Row:
    clocks = {
        "ours": importlib.import_module("flash_ext.vulkan").device_seconds,
        "other": other_clock,
    }
    times = measure.interleaved({"ours": ours, "other": other}, seconds, clocks)
    return {
        "case": str(case),
        **{f"{who}_ms": t * 1e3 for who, t in times.items()},
        "speed_ratio": times["other"] / times["ours"],
        "against": against,
    }


def _under(backend: SDPBackend, run: measure.Run) -> measure.Run:
    return sdpa_kernel(backend)(run)


def _attention_rows(case: Case, seconds: float) -> Iterator[Row]:
    def on(device: str, function: Callable[..., Any], **change: Any) -> measure.Run:
        return Workload(dataclasses.replace(case, device=device, **change)).run(function)

    ours, theirs = flash_ext.scaled_dot_product_attention, F.scaled_dot_product_attention
    cuda_rows: list[tuple[dict[str, Any], SDPBackend]] = [
        ({"forward_only": True}, SDPBackend.FLASH_ATTENTION),
        ({}, SDPBackend.FLASH_ATTENTION),
        ({"dtype": "float32"}, SDPBackend.EFFICIENT_ATTENTION),
    ]
    for change, backend in cuda_rows * torch.cuda.is_available():
        runs = on("vulkan", ours, **change), _under(backend, on("cuda", theirs, **change))
        yield _row(
            dataclasses.replace(case, **change),
            f"CUDA {backend.name.lower()}",
            *runs,
            _cuda_seconds,
            seconds,
        )
    clock = importlib.import_module("flash_ext.vulkan").device_seconds
    yield _row(
        case,
        "unfused, on Vulkan",
        on("vulkan", ours),
        Workload(dataclasses.replace(case, device="vulkan")).unfused(),
        clock,
        seconds,
    )


def _product_rows(seconds: float) -> Iterator[Row]:
    """A linear layer's products and a decoding step, beside torch's on CUDA."""

    def product(shape: tuple[int, int, int], dtype: torch.dtype, device: str) -> measure.Run:
        x, weight = (torch.randn(n, shape[2]).to(device, dtype) for n in shape[:2])
        return lambda: F.linear(x, weight)

    for shape, dtype in (
        ((4096, 4096, 4096), torch.float16),
        ((4096, 4096, 4096), torch.float32),
        ((1, 16384, 4096), torch.float16),
    ):
        ours, theirs = (product(shape, dtype, device) for device in ("vulkan", "cuda"))
        name = f"linear, {'×'.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
        yield _row(name, "cuBLAS", ours, theirs, _cuda_seconds, seconds)
    case = Case(16, 32, 1, 128, keys=4096, key_heads=8, dtype="float16", forward_only=True)
    ours = Workload(dataclasses.replace(case, device="vulkan")).run(
        flash_ext.scaled_dot_product_attention
    )
    theirs = Workload(dataclasses.replace(case, device="cuda")).run(F.scaled_dot_product_attention)
    yield _row(case, "CUDA's default", ours, theirs, _cuda_seconds, seconds)


def _aule_rows(seconds: float) -> Iterator[Row]:
    """It takes arrays on the host, so both sides are timed from host to host, by the wall clock."""
    peer, workload = importlib.import_module("aule.vulkan").Aule(), Workload(Case(1, 4, 512, 64))
    arrays, grad = [t.detach().numpy() for t in workload.inputs], workload.out_grad

    def ours(backward: bool) -> object:
        q, k, v = (t.to("vulkan") for t in workload.inputs)
        out = flash_ext.scaled_dot_product_attention(q, k, v).cpu()
        return torch.autograd.grad(out, workload.inputs, grad) if backward else out

    def both_passes() -> object:
        out, lse = peer.attention_forward_with_lse(*arrays)
        return peer.attention_backward(*arrays, out, grad.numpy(), lse)

    for name, runs in {
        "forward": {"ours": lambda: ours(False), "other": lambda: peer.attention(*arrays)},
        "forward + backward": {"ours": lambda: ours(True), "other": both_passes},
    }.items():
        times = measure.interleaved(runs, seconds)
        milliseconds = {f"{who}_ms": t * 1e3 for who, t in times.items()}
        yield {
            "case": f"{workload.case}, {name}",
            **milliseconds,
            "speed_ratio": times["other"] / times["ours"],
            "against": "aule-attention",
        }


def _host_rows() -> Iterator[Row]:
    """Recording time alone: fewer calls than fill a batch, so the device starts only afterwards."""
    vulkan, x = importlib.import_module("flash_ext.vulkan"), torch.ones(8, 8, device="vulkan")
    runs: dict[str, measure.Run] = {
        "add": lambda: x + x,
        "matmul": lambda: x @ x,
        "sum": x.sum,
        "layer_norm": lambda: F.layer_norm(x, (8,)),
    }
    for name, run in runs.items():

        def clock(run: measure.Run) -> float:
            vulkan.synchronize()
            return measure.wall_seconds(run, 50)

        yield {
            "operator": name,
            "host_µs": measure.interleaved({name: run}, 0.2, {name: clock})[name] * 1e6,
        }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--small", action="store_true", help="shapes for a software driver")


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    device = importlib.import_module("flash_ext.vulkan").get_device_properties()
    print(f"Vulkan device: {device.name} ({device.limits.kind.name}), {device.driver}")
    print(f"CUDA device: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")
    small = arguments.small or device.limits.kind.name == "software"
    for width in (64, 128):
        for causal in (False, True):
            batch, heads, tokens = (1, 2, 256) if small else (4, 16, 4096)
            yield from _attention_rows(
                Case(batch, heads, tokens, width, dtype="float16", causal=causal), arguments.seconds
            )
    if torch.cuda.is_available():
        yield from _product_rows(arguments.seconds)
        case = layer.Case(8, 2048, 1024, heads=16, dtype="float16")
        ours = layer.step(
            flash_ext.TransformerEncoderLayer, dataclasses.replace(case, device="vulkan")
        )
        theirs = layer.step(nn.TransformerEncoderLayer, dataclasses.replace(case, device="cuda"))
        yield _row(case, "torch's layer on CUDA", ours, theirs, _cuda_seconds, arguments.seconds)
    if importlib.util.find_spec("aule"):
        yield from _aule_rows(arguments.seconds)
    yield from _host_rows()
