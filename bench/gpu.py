"""The Vulkan path beside CUDA on the same GPU, and beside other attention on Vulkan.

Times are the devices' own timestamps. A peer that is not installed is left out.
"""

import argparse
import dataclasses
import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_ext
from bench import layer, measure
from bench.attention import Case, Workload
from bench.peer_process import Maker, PeerProcess
from bench.report import Row


def _row(
    case: object, against: str, ours: measure.Run, other: measure.Run, clock: Any, seconds: float
) -> Row:
    clocks = {"ours": importlib.import_module("flash_ext.vulkan").device_seconds, "other": clock}
    times = measure.interleaved({"ours": ours, "other": other}, seconds, clocks)
    return {
        "case": str(case),
        **{f"{who}_ms": t * 1e3 for who, t in times.items()},
        "speed_ratio": times["other"] / times["ours"],
        "against": against,
    }


def _beside_cuda(case: object, against: str, make: Maker, seconds: float) -> Row:
    with PeerProcess(make, "cuda") as peer:
        return _row(case, against, make("vulkan"), peer.seconds, lambda run: run(), seconds)


def _attention(case: Case, backend: str | None, device: str) -> measure.Run:
    workload = Workload(dataclasses.replace(case, device=device))
    if device == "vulkan":
        return workload.run(flash_ext.scaled_dot_product_attention)
    run = workload.run(F.scaled_dot_product_attention)
    return sdpa_kernel(getattr(SDPBackend, backend))(run) if backend else run


def _linear(shape: tuple[int, int, int], dtype: torch.dtype, device: str) -> measure.Run:
    x, weight = (torch.randn(n, shape[2]).to(device, dtype) for n in shape[:2])
    return lambda: F.linear(x, weight)


def _layer(case: layer.Case, device: str) -> measure.Run:
    kind = flash_ext.TransformerEncoderLayer if device == "vulkan" else nn.TransformerEncoderLayer
    return layer.step(kind, dataclasses.replace(case, device=device))


def _attention_rows(case: Case, seconds: float) -> Iterator[Row]:
    cuda_rows = [
        (dataclasses.replace(case, forward_only=True), "FLASH_ATTENTION"),
        (case, "FLASH_ATTENTION"),
        (dataclasses.replace(case, dtype="float32"), "EFFICIENT_ATTENTION"),
    ]
    for changed, backend in cuda_rows * torch.cuda.is_available():
        make = partial(_attention, changed, backend)
        yield _beside_cuda(changed, f"CUDA {backend.lower()}", make, seconds)
    unfused = Workload(dataclasses.replace(case, device="vulkan")).unfused()
    clock = importlib.import_module("flash_ext.vulkan").device_seconds
    yield _row(
        case, "unfused, on Vulkan", _attention(case, None, "vulkan"), unfused, clock, seconds
    )


def _model_rows(seconds: float) -> Iterator[Row]:
    """A linear layer's products, a decoding step and a whole layer, beside torch's on CUDA."""
    for shape, dtype in (
        ((4096, 4096, 4096), torch.float16),
        ((4096, 4096, 4096), torch.float32),
        ((1, 16384, 4096), torch.float16),
    ):
        name = f"linear, {'×'.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
        yield _beside_cuda(name, "cuBLAS", partial(_linear, shape, dtype), seconds)
    case = Case(16, 32, 1, 128, keys=4096, key_heads=8, dtype="float16", forward_only=True)
    yield _beside_cuda(case, "CUDA's default", partial(_attention, case, None), seconds)
    whole = layer.Case(8, 2048, 1024, heads=16, dtype="float16")
    yield _beside_cuda(whole, "torch's layer on CUDA", partial(_layer, whole), seconds)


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
    heads = torch.ones(1, 4, 32, 64, device="vulkan")
    runs: dict[str, measure.Run] = {
        "attention": lambda: flash_ext.scaled_dot_product_attention(heads, heads, heads),
        "add": lambda: x + x,
        "matmul": lambda: x @ x,
        "sum": x.sum,
        "layer_norm": lambda: F.layer_norm(x, (8,)),
    }
    for name, run in runs.items():

        def clock(run: measure.Run) -> float:
            vulkan.synchronize()
            return measure.wall_seconds(run, 30)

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
        yield from _model_rows(arguments.seconds)
    if importlib.util.find_spec("aule"):
        yield from _aule_rows(arguments.seconds)
    yield from _host_rows()
