"""Windows, packing and score options, each beside the nearest alternative."""

import argparse
import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional as F

import flash_ext
from bench import measure
from bench.attention import Case, Workload
from bench.peers import flex
from bench.report import Row

ours = flash_ext.scaled_dot_product_attention
Pair = tuple[measure.Run, measure.Run]


def _window(forward_only: bool) -> Pair:
    masked = Workload(Case(1, 8, 8192, 64, mask="window", forward_only=forward_only))
    run = masked.run(lambda q, k, v, *_: ours(q, k, v, window=(255, 0)))
    return run, flex(masked) if forward_only else masked.run(F.scaled_dot_product_attention)


def _packed() -> Pair:
    lengths = torch.linspace(16, 1024, 64).long()[torch.randperm(64)]
    offsets = torch.tensor([0, *accumulate(lengths.tolist())])
    *inputs, out_grad = (torch.randn(int(offsets[-1]), 4, 64, requires_grad=True) for _ in range(4))
    padded = Workload(Case(64, 4, 1024, 64))
    padded.mask = torch.arange(1024) < lengths.view(64, 1, 1, 1)
    attend = functools.partial(flash_ext.varlen_attention, cu_seq_q=offsets, cu_seq_k=offsets)
    return lambda: torch.autograd.grad(attend(*inputs), inputs, out_grad), padded.run(
        F.scaled_dot_product_attention
    )


def _option(**option: Any) -> Pair:
    workload = Workload(Case(1, 8, 2048, 64, causal=True))
    return workload.run(ours, **option), workload.run(ours)


def _overridden() -> Pair:
    run = Workload(Case(2, 12, 512, 64, causal=True)).run(F.scaled_dot_product_attention)
    return flash_ext.override_sdpa()(run), run


def _compiled() -> Pair:
    workload = Workload(Case(2, 12, 512, 64, causal=True))
    return workload.run(torch.compile(ours)), workload.run(
        torch.compile(F.scaled_dot_product_attention)
    )


COMPARISONS: list[tuple[str, str, Callable[[], Pair]]] = [
    ("causal window 256, 1×8×8192×64", "SDPA, same mask", lambda: _window(False)),
    ("causal window 256, 1×8×8192×64, forward", "flex_attention", lambda: _window(True)),
    ("64 packed sequences of 16 to 1,024", "SDPA, padded", _packed),
    ("softcap, causal 1×8×2048×64", "our plain kernel", lambda: _option(softcap=50.0)),
    (
        "ALiBi, causal 1×8×2048×64",
        "our plain kernel",
        lambda: _option(alibi_slopes=0.5 ** torch.arange(1, 9)),
    ),
    ("sinks, causal 1×8×2048×64", "our plain kernel", lambda: _option(sinks=torch.zeros(8))),
    ("override_sdpa, causal 2×12×512×64", "SDPA", _overridden),
    ("compiled, causal 2×12×512×64", "compiled SDPA", _compiled),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="run only the cases whose name holds one of these")


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for name, against, make in COMPARISONS:
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        torch.manual_seed(0)
        times = measure.interleaved(
            dict(zip(("ours", "other"), make(), strict=True)), arguments.seconds
        )
        milliseconds = {f"{who}_ms": time * 1e3 for who, time in times.items()}
        yield {
            "case": name,
            **milliseconds,
            "speed_ratio": times["other"] / times["ours"],
            "against": against,
        }
