"""Compiles the shaders for real GPUs, and fails if one of them spills.

The figures are the compilers' output. Nothing runs, so none of them is a timing.
"""

import argparse
import collections
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench.report import Row, print_table
from tools import gpu_drivers

Shader = dict[str, Any]

_TILED = ("attention_forward", "attention_backward", "matmul", "matvec")
_ATTENTION_ROLES = {0: "forward", 1: "dQ", 2: "dK", 4: "dV", 6: "dK, dV", 8: "dMask"}
_MATMUL_ROLES = {0: "A B", 1: "Aᵀ B", 2: "A Bᵀ", 3: "Aᵀ Bᵀ"}
_DIRECT = 2
_MOST_GIB = 4  # of the process that compiles, with torch in it
# What the drivers call them.
_REGISTERS = ("VGPRs", "Number of GPRs", "GPRs", "Registers used")
_WAVES = ("Subgroups per SIMD", "Max warps/SM", "Max Waves Per Core")
_MULTIPLY_ADD = re.compile(r"v_(dual_)?(fma|fmac|mac|mad)_(mix_)?f32")


def _loops(code: str) -> list[list[str]]:
    """The instructions of each loop of AMD machine code, without waits and scheduling hints."""
    names: list[str] = []
    blocks: dict[str, int] = {}
    ends: dict[int, int] = {}
    for line in code.split("\n\n")[0].splitlines():
        words = line.partition(";")[0].split()
        if words and words[0].endswith(":"):
            blocks[words[0][:-1]] = len(names)
        elif words and not words[0].startswith(("s_wait", "s_delay", "s_clause", "s_nop", "(then")):
            names += [word for word in words if word.startswith("v_dual_")] or words[:1]
            if "branch" in words[0] and words[-1] in blocks:
                ends[blocks[words[-1]]] = len(names)
    return sorted((names[start:end] for start, end in ends.items()), key=len)


def _is_product(name: str, matrices: bool) -> bool:
    return "wmma" in name if matrices else bool(_MULTIPLY_ADD.match(name))


def _step_mix(shader: Shader) -> Row:
    """The mix of one step: its parts, its staging, and the branches that most steps pass over."""
    tiling, matrices = shader["tiling"], shader["flavour"].endswith("matrix")
    loops = [collections.Counter(loop) for loop in _loops(shader["code"])]
    products = [sum(n for name, n in loop.items() if _is_product(name, matrices)) for loop in loops]
    busy = [loop for loop, n in zip(loops, products, strict=True) if n > 0.8 * max(products)]
    staged = [loop for loop in busy if any("s_barrier" in name for name in loop)]
    if not staged or shader["name"] == "matvec":
        return {}
    step = staged[0].copy()
    for _ in range(tiling["side"] // tiling["part"] - 1):
        step += busy[0]
    done = sum(n for name, n in step.items() if _is_product(name, matrices))
    if matrices:
        return {"others_per_product": step.total() / done - 1}
    useful = _step_work(shader) / tiling["threads"]
    return {"multiply_add_share": useful / sum(n for name, n in step.items() if name[:2] == "v_")}


def _step_work(shader: Shader) -> int:
    """A workgroup's multiply-adds in one step."""
    tiling = shader["tiling"]
    width = tiling["cols"]
    if shader["name"].startswith("attention"):
        key, value = tiling["key_width"], tiling["value_width"]
        more = {1: key, 2: key, 6: key + value}
        width = key + value + more.get(tiling["role"], 0)
    return int(tiling["rows"] * tiling["side"] * width)


def _traffic(shader: Shader) -> Row:
    """The bytes that a workgroup's threads load in a step, for each multiply-add."""
    tiling, matrices = shader["tiling"], shader["flavour"].endswith("matrix")
    size, shared_size = 2 if tiling["type"] > 1 else 4, 2 if matrices else 4
    if shader["name"].startswith("attention"):
        loaded = tiling["key_width"] + tiling["value_width"]
        shared = 0.0 if tiling["flow"] == _DIRECT else 1 / tiling["team_rows"]
    else:
        loaded = tiling["rows"] + tiling["cols"]
        shared = 1 / tiling["team_rows"] + 1 / tiling["team_cols"] if tiling["shared"] else 0.0
    return {
        "global_bytes": loaded * tiling["side"] * size / _step_work(shader),
        "shared_bytes": shared * shared_size,
    }


def _row(shader: Shader) -> Row:
    statistics = shader["statistics"]
    row: Row = {
        "workload": shader["workload"],
        "computes": shader["name"] + shader["variant"],
        "block": "",
        "registers": next((statistics[name] for name in _REGISTERS if name in statistics), ""),
        "waves": next((statistics[name] for name in _WAVES if name in statistics), ""),
        "spills": shader["spills"],
        **dict.fromkeys(("others_per_product", "multiply_add_share"), ""),
        **dict.fromkeys(("global_bytes", "shared_bytes"), ""),
    }
    if shader["name"] not in _TILED:
        return row
    tiling = shader["tiling"]
    roles = _ATTENTION_ROLES if shader["name"].startswith("attention") else _MATMUL_ROLES
    sides = (tiling[side] for side in ("rows", "cols", "side"))
    return {
        **row,
        "computes": roles[tiling["role"]],
        "block": "×".join(str(side) for side in sides if side),
        **(_step_mix(shader) if "code" in shader else {}),
        **_traffic(shader),
    }


def compile_for(chip: gpu_drivers.Chip, only: str, quick: bool) -> list[Shader]:
    command = [sys.executable, "-m", "tools.gpu_workloads", only, *["--quick"] * quick]
    listed, log = gpu_drivers.run(chip, command, {"RADV_DEBUG": "cs,asm"})
    shaders: list[Shader] = json.loads(listed.splitlines()[-1])
    if chip.driver == "radeon":
        for shader, code in zip(shaders, log.split("disasm:\n")[1:], strict=True):
            shader["code"] = code
    return [shader for shader in shaders if shader["workload"]]


def faults_of(name: str, shader: Shader, row: Row) -> list[str]:
    """Spills on any chip, and on navi31 the limits that the manual states."""
    faults = ["spills"] * (shader["spills"] > 0)
    faults += ["has no statistics"] * (not shader["statistics"])
    if name != "navi31" or shader["name"] not in _TILED:
        return faults
    if float(row["waves"]) < (6 if shader["name"] == "attention_backward" else 8):
        faults.append("leaves too few waves")
    if re.fullmatch(r"attention, \w+, head (64|128)|linear, \w+", shader["workload"]):
        attention, others = shader["name"] != "matmul", row["others_per_product"]
        most = {"A Bᵀ": 4, "forward": 28 if "128" in shader["workload"] else 33}
        if others and float(others) > most.get(str(row["computes"]), 33 if attention else 10):
            faults.append("has too many other instructions")
        if not others and float(row["multiply_add_share"]) < (0.7 if attention else 0.8):
            faults.append("has too few multiply-adds")
    return faults


def main() -> None:
    known = gpu_drivers.CHIPS | gpu_drivers.OTHER_CHIPS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chips", nargs="*", help=f"of {', '.join(known)}")
    parser.add_argument("--quick", action="store_true", help="fewer shapes and options")
    parser.add_argument("--only", default="", help="the workloads that match this pattern")
    arguments = parser.parse_args()
    names = arguments.chips or list(gpu_drivers.CHIPS)
    if unknown := set(names) - set(known):
        parser.error(f"there is no chip named {unknown.pop()}")
    gpu_drivers.install()
    failures = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = pool.map(
            lambda name: compile_for(known[name], arguments.only, arguments.quick), names
        )
        for name, shaders in zip(names, compiled, strict=True):
            used = [shader for shader in shaders if shader["launches"]]
            passed_over = sum(shader["spills"] > 0 for shader in shaders if not shader["launches"])
            peak = max((shader["peak_gib"] for shader in shaders), default=0)
            print(f"\n{name} ({known[name].product}): {passed_over} shapes passed over for spills")
            print(f"Compiling took up to {peak:.1f} GiB of memory.", flush=True)
            failures += [f"{name}: compiling takes too much memory"] * (peak > _MOST_GIB)
            for shader, row in zip(used, print_table(map(_row, used)), strict=True):
                where = f"{name}: {row['workload']}: {row['computes']}"
                failures += [f"{where} {fault}" for fault in faults_of(name, shader, row)]
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
