"""Compares flash_ext with its peers, interleaved in one run."""

import argparse
import dataclasses
import importlib
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from bench import (
    attention,
    caches,
    features,
    gpu,
    layer,
    llama,
    measure,
    models,
    peers,
    plots,
    ring,
    sparse,
    sweep,
)
from bench.report import Row, print_table


def _shape(sizes: int) -> Any:
    def shape(text: str) -> list[int]:
        parts = text.replace("×", "x").split("x")
        if len(parts) != sizes or not all(part.isdigit() and int(part) > 0 for part in parts):
            raise argparse.ArgumentTypeError(f"{text!r} is not {sizes} positive sizes joined by x")
        return [int(part) for part in parts]

    return shape


def _cases(suite: list[Any], arguments: argparse.Namespace) -> list[Any]:
    """The shapes asked for, or else the suite, with the options that were given."""
    kind = type(suite[0])
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(kind)}
    options = {name: value for name, value in given.items() if value is not None}
    cases = [kind(*shape) for shape in arguments.shapes] or suite
    return [dataclasses.replace(case, **options) for case in cases]


def _attention(arguments: argparse.Namespace) -> Iterable[Row]:
    return (attention.compare(c, arguments.seconds) for c in _cases(attention.SUITE, arguments))


def _layer(arguments: argparse.Namespace) -> Iterable[Row]:
    return (layer.compare(case, arguments.seconds) for case in _cases(layer.SUITE, arguments))


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--threads", type=int, default=torch.get_num_threads())
    common.add_argument("--seconds", type=float, default=2.0, help="time to spend on each case")
    common.add_argument("--json", type=Path, default=Path("build/bench.json"), help="results file")

    shaped = argparse.ArgumentParser(add_help=False, parents=[common])
    shaped.add_argument("--dtype", choices=["float64", "float32", "bfloat16", "float16"])
    shaped.add_argument("--device", choices=["cpu", "vulkan"])
    shaped.add_argument("--causal", action="store_true", default=None)
    shaped.add_argument("--dropout", type=float)
    shaped.add_argument("--forward-only", action="store_true", default=None)

    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("attention", parents=[shaped], help=attention.__doc__)
    command.set_defaults(rows=_attention)
    command.add_argument("shapes", nargs="*", type=_shape(4), metavar="BxHxNxD")
    for name in ("--keys", "--key-heads", "--value-width"):
        command.add_argument(name, type=int)
    command.add_argument("--mask", choices=attention.MASKS)
    command.add_argument("--peaked", action="store_true", default=None)
    command.add_argument("--layout", choices=attention.LAYOUTS)

    command = commands.add_parser("layer", parents=[shaped], help=layer.__doc__)
    command.set_defaults(rows=_layer)
    command.add_argument("shapes", nargs="*", type=_shape(3), metavar="BxNxWIDTH")
    command.add_argument("--heads", type=int)
    command.add_argument("--activation", choices=["relu", "gelu"])
    for name in ("--compiled", "--ours-only"):
        command.add_argument(name, action="store_true", default=None)

    for module in (features, sparse, caches, models, peers, sweep, plots, ring, gpu, llama):
        command = commands.add_parser(
            module.__name__.removeprefix("bench."), parents=[common], help=module.__doc__
        )
        command.set_defaults(rows=lambda arguments, module=module: module.rows(arguments))
        module.add_arguments(command)
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    if getattr(arguments, "device", None) == "vulkan":
        importlib.import_module("flash_ext.vulkan")
    torch.set_num_threads(arguments.threads)
    machine = measure.machine()
    print(", ".join(f"{name.replace('_', ' ')}: {value}" for name, value in machine.items()))
    rows = print_table(arguments.rows(arguments))
    if ratios := [float(row["ratio"]) for row in rows if "ratio" in row]:
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}×")
    if len(ratios) > 30:
        print("\nThe worst ratios:")
        print_table(sorted(rows, key=lambda row: row["ratio"])[:15])
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps({"machine": machine, "results": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
