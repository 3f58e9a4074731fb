"""Ring attention on several local ranks, one thread each, beside one process."""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed as dist
from torch import multiprocessing

import flash_ext
from bench import measure
from bench.report import Row
from flash_ext.distributed import ring_attention

HEADS, WIDTH = 2, 64
CASES: dict[str, dict[str, Any]] = {"dense": {}, "balanced causal": {"is_causal": True}}


def _step(attention: Any, tokens: int, **options: Any) -> measure.Run:
    *inputs, out_grad = (torch.randn(1, HEADS, tokens, WIDTH, requires_grad=True) for _ in range(4))
    return lambda: torch.autograd.grad(attention(*inputs, **options), inputs, out_grad)


def _rank(rank: int, size: int, tokens: int, store: str, results: Any) -> None:
    """The first rank also runs the whole problem alone, in turns with the ring."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    for name, options in CASES.items():
        runs = {
            "one": _step(flash_ext.scaled_dot_product_attention, tokens, **options)
            if rank == 0
            else lambda: None,
            "ring": _step(
                ring_attention,
                tokens // size,
                layout="balanced" if options else "contiguous",
                **options,
            ),
        }
        times: dict[str, list[float]] = {who: [] for who in runs}
        for who, run in [*runs.items()] * 3:
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            times[who].append(time.perf_counter() - start)
        one, ring = (sorted(times[who])[1] for who in runs)
        memory = {f"{who}_MiB": measure.peak_mib(run) for who, run in runs.items()}
        if rank == 0:
            case = f"{name}, 1×{HEADS}×{tokens}×{WIDTH}, {size} ranks"
            results.put(
                {
                    "case": case,
                    "one_ms": one * 1e3,
                    "ring_ms": ring * 1e3,
                    "speed_ratio": one / ring,
                    **memory,
                }
            )
    dist.destroy_process_group()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    results = multiprocessing.get_context("spawn").SimpleQueue()
    for size in arguments.ranks:
        with tempfile.TemporaryDirectory() as folder:
            multiprocessing.spawn(_rank, (size, arguments.tokens, f"{folder}/store", results), size)
        yield from (results.get() for _ in CASES)
