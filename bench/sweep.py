"""Seeded random cases beside torch's SDPA, to find cliffs."""

import argparse
import random
from collections.abc import Iterator

import torch

from bench import attention
from bench.report import Row

_MOST_FLOPS = 3e10  # keeps the sweep to a few minutes


def _length(draw: random.Random) -> int:
    return draw.choice(
        [
            round(2 ** draw.uniform(0, 13)),
            round(2 ** draw.uniform(4, 11)),
            draw.choice([1, 128, 197, 257, 1024]),
        ]
    )


def _case(draw: random.Random) -> attention.Case:
    while True:
        queries, heads = _length(draw), draw.choice([1, 2, 4, 8, 12, 16])
        keys = draw.choice([queries, queries, _length(draw)])
        width = draw.choice(
            [8, 16, 24, 32, 40, 48, 64, 64, 64, 72, 80, 96, 128, 128, 160, 256, 512]
        )
        batch, causal = draw.choice([1, 1, 2, 4, 16]), draw.random() < 0.3
        case = attention.Case(
            batch,
            heads,
            queries,
            width,
            keys=None if keys == queries else keys,
            key_heads=heads // 4 if heads % 4 == 0 and draw.random() < 0.2 else None,
            dtype=draw.choice(["float32"] * 4 + ["bfloat16", "float16", "float64"]),
            causal=causal,
            dropout=draw.choice([0, 0, 0, 0, 0.1]),
            mask=None if causal else draw.choice([None] * 4 + list(attention.MASKS)),
            layout=draw.choice(attention.LAYOUTS),
            peaked=draw.random() < 0.1,
            forward_only=draw.random() < 0.4,
        )
        if 14 * batch * heads * max(queries, 8) * keys * max(width, 32) < _MOST_FLOPS:
            return case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(seconds=0.25)


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    draw = random.Random(arguments.seed)
    for _ in range(arguments.cases):
        case, threads = _case(draw), draw.choice([1, arguments.threads])
        torch.set_num_threads(threads)
        yield {**attention.compare(case, arguments.seconds, memory=False), "threads": threads}
