"""Block-sparse attention, beside torch's compiled flex_attention, which has no backward here."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

import flash_ext
from bench import measure
from bench.report import Row
from flash_ext import _C

HEADS, WIDTH = 2, 64


def _masks(tokens: int) -> dict[str, Callable[..., torch.Tensor]]:
    starts = torch.rand(tokens, generator=torch.Generator().manual_seed(0)) < 1 / 2000
    document, side = starts.cumsum(0), 256
    return {
        "documents": lambda b, h, q, k: (document[q] == document[k]) & (q >= k),
        "prefix": lambda b, h, q, k: (k < 1000) | (q >= k),
        "sliding": lambda b, h, q, k: (q >= k) & (q - k < 1024),
        "neighbourhood": lambda b, h, q, k: (
            ((q // side - k // side).abs() <= 6) & ((q % side - k % side).abs() <= 6)
        ),
    }


def _compare(name: str, tokens: int, score_mod: Any, seconds: float) -> Row:
    create: Any = torch.compile(flex.create_block_mask, dynamic=False)
    mask = create(_masks(tokens)[name], None, None, tokens, tokens, "cpu")
    *inputs, out_grad = (torch.randn(1, HEADS, tokens, WIDTH) for _ in range(4))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    compiled: Any = torch.compile(flex.flex_attention, dynamic=False)

    def forward(function: Any, operands: list[torch.Tensor] = inputs) -> Any:
        return function(*operands, score_mod, mask)

    def step() -> object:
        return torch.autograd.grad(forward(flash_ext.flex_attention, leaves), leaves, out_grad)

    first = measure.wall_seconds(lambda: forward(flash_ext.flex_attention), 1)
    runs = {"ours": lambda: forward(flash_ext.flex_attention), "torch": lambda: forward(compiled)}
    times = measure.interleaved({**runs, "step": step}, seconds)
    before = _C.scores_computed()
    forward(flash_ext.flex_attention)
    speed = 14 * (_C.scores_computed() - before) * WIDTH / times["step"]
    torch.compiler.reset()
    return {
        "case": f"{name}, {tokens} tokens" + ", score_mod" * (score_mod is not None),
        "first_ms": first * 1e3,
        "ours_ms": times["ours"] * 1e3,
        "torch_ms": times["torch"] * 1e3,
        "ratio": times["torch"] / times["ours"],
        "with_backward_ms": times["step"] * 1e3,
        "share_of_limit": speed / measure.fma_limit(torch.get_num_threads(), False),
        "ours_MiB": measure.peak_mib(step),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, default=32768)


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for name in _masks(1):
        yield _compare(name, arguments.tokens, None, arguments.seconds)
    slopes = torch.rand(HEADS) / 64

    def alibi(score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return score + slopes[h] * (k - q)

    yield _compare("sliding", arguments.tokens, alibi, arguments.seconds)
