"""Generates the C++ structures that read the attention operators' arguments."""

import runpy
from pathlib import Path

from torch import Tensor

SOURCE = Path(__file__).resolve().parent.parent / "flash_ext/_problem.py"

# The method of csrc/torch/frame.h that reads each type.
_READERS = {
    Tensor: "tensor",
    Tensor | None: "optional_tensor",
    float: "real",
    float | None: "optional_real",
    int: "integer",
    bool: "flag",
}


def generate(folder: Path) -> None:
    """Writes arguments.h, unless it is up to date."""
    classes = runpy.run_path(str(SOURCE))
    structures = {"BackwardInputs": classes["BackwardInputs"], "ProblemFields": classes["Problem"]}
    lines = ["// Generated from flash_ext/_problem.py.", "#pragma once", '#include "torch/frame.h"']
    lines.append("namespace flash::binding {")
    for name, fields in structures.items():
        lines += [f"struct {name} {{", "  Frame& frame;"]
        for field, kind in fields.__annotations__.items():
            read = f"frame.{_READERS[kind]}()"
            lines.append(f"  decltype({read}) {field} = {read};")
        lines.append("};")
    names = ", ".join(f'"{field}"' for fields in structures.values() for field in fields._fields)
    lines += [f"constexpr const char* kArgumentNames[] = {{{names}}};", "}", ""]
    header, text = folder / "arguments.h", "\n".join(lines)
    folder.mkdir(parents=True, exist_ok=True)
    if not header.exists() or header.read_text() != text:
        header.write_text(text)
