"""Decoding from a paged cache, beside a contiguous one and torch's SDPA on a padded one."""

import argparse
from collections.abc import Iterator

import torch
from torch.nn import functional as F

from bench import measure
from bench.report import Row
from flash_ext.flash_attn import flash_attn_with_kvcache

HEADS, KEY_HEADS, WIDTH = 32, 8, 128
LENGTHS = {
    "16 × 100 to 4000 keys": torch.linspace(100, 4000, 16).int(),
    "8 × 4096 keys": torch.full((8,), 4096),
    "1 × 512 keys": torch.tensor([512]),
}


def _second_run(run: measure.Run) -> float:
    """The first would pay for what the previous contender has pushed out of the caches."""
    run()
    return measure.wall_seconds(run, 1)


def _compare(name: str, dtype: torch.dtype, size: int, seconds: float) -> Row:
    lengths = LENGTHS[name]
    batch, room = len(lengths), -(-int(lengths.max()) // size) * size
    query = torch.randn(batch, 1, HEADS, WIDTH, dtype=dtype)
    whole = [torch.randn(batch, room, KEY_HEADS, WIDTH, dtype=dtype) for _ in range(2)]
    table = torch.randperm(batch * room // size)
    pages = [cache.view(-1, size, KEY_HEADS, WIDTH)[table.argsort()] for cache in whole]
    padded = [tensor.transpose(1, 2).contiguous() for tensor in (query, *whole)]
    mask = (torch.arange(room) < lengths[:, None])[:, None, None]
    table, memory = table.view(batch, -1), torch.ones(1 << 27)

    def attend(caches: list[torch.Tensor], table: torch.Tensor | None = None) -> object:
        keys, values = caches
        return flash_attn_with_kvcache(
            query, keys, values, cache_seqlens=lengths, block_table=table
        )

    runs: dict[str, measure.Run] = {
        "paged": lambda: attend(pages, table),
        "contiguous": lambda: attend(whole),
        "torch": lambda: F.scaled_dot_product_attention(
            padded[0], padded[1], padded[2], mask, enable_gqa=True
        ),
        "memory": memory.sum,
    }
    times = measure.interleaved(runs, seconds, dict.fromkeys(runs, _second_run))
    speed = 2 * int(lengths.sum()) * KEY_HEADS * WIDTH * dtype.itemsize / times["paged"]
    return {
        "case": f"{name}, {str(dtype).removeprefix('torch.')}, pages of {size}",
        "ours_ms": times["paged"] * 1e3,
        "ratio": times["torch"] / times["paged"],
        "ratio_to_contiguous": times["contiguous"] / times["paged"],
        "GB/s": speed / 1e9,
        "share_of_bandwidth": speed * times["memory"] / memory.nbytes,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--page-sizes", type=int, nargs="+", default=[16, 256])


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for name in LENGTHS:
        for dtype in (torch.float32, torch.bfloat16):
            for size in arguments.page_sizes:
                yield _compare(name, dtype, size, arguments.seconds)
