"""Draws time and memory against length."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import attention
from bench.report import Row

LENGTHS = [128, 256, 512, 1024, 2048, 4096, 8192]
PANELS = {"ms": "Time (ms)", "MiB": "Peak memory (MiB)"}
CONTENDERS = {"torch": ("torch SDPA", "#888888"), "ours": ("flash_ext", "#0b62c4")}
VARIANTS: dict[str, tuple[dict[str, Any], str]] = {
    "causal + dropout": ({"causal": True, "dropout": 0.1}, "-"),
    "dense": ({}, "--"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("docs/length.png"))


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, len(PANELS)), strict=True))
    for variant, (options, line) in VARIANTS.items():
        results = [
            attention.compare(attention.Case(1, 4, n, 64, **options), arguments.seconds)
            for n in LENGTHS
        ]
        yield from results
        for unit, axes in panels.items():
            for who, (label, colour) in CONTENDERS.items():
                values = [row[f"{who}_{unit}"] for row in results]
                axes.loglog(
                    LENGTHS, values, line, color=colour, marker=".", label=f"{label}, {variant}"
                )
    for unit, axes in panels.items():
        axes.set(xlabel="Tokens", title=PANELS[unit])
        axes.set_xticks(LENGTHS, map(str, LENGTHS))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels["MiB"].legend(frameon=False)
    figure.suptitle(f"Forward + backward, 4 heads of 64, float32, {arguments.threads} threads")
    figure.savefig(arguments.output, dpi=110)
