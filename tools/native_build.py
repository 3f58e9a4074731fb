"""Builds both extensions and the shaders side by side, as one graph for ninja."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import cast

import ninja
import pybind11
import torch

from tools import argument_header, vulkan_build
from tools.toolchains import Toolchain, ToolMissingError

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "csrc"

FLAGS = ["-std=c++20", "-g0", "-DNDEBUG", "-fvisibility=hidden"]
# Clang finds deprecated calls inside GCC 12's own `stable_sort`.
WARNINGS = ["-Wall", "-Wextra", "-Wno-psabi", "-Wno-deprecated-declarations"]
WARNINGS += ["-Werror"] * ("FLASH_EXT_WERROR" in os.environ)
# No -march: each file of csrc/cpu/simd names its own target. The kernels spell out their vectors,
# and those that the compiler adds only stall loads after stores.
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-tree-vectorize"]
# One build of the CPU extension, on the stable ABI, serves every torch from this release on. The
# pybind11 inside torch 2.11 refuses that ABI.
STABLE_FLAGS = ["-O2", "-DTORCH_TARGET_VERSION=0x020A000000000000"]
STABLE_FLAGS.append(f"-isystem{pybind11.get_include()}")
VULKAN_FLAGS = ["-O1"]

# A file takes less time to compile than the headers of torch or of C++ do. So the files that match
# these patterns are compiled as one unit, and their private names must differ.
CPU_UNITS = {
    "cpu_binding": ["torch/*.cpp", "torch/cpu/*.cpp"],
    "cpu_runtime": ["core/*.cpp", "cpu/*.cpp"],
}
VULKAN_UNITS = {
    "vulkan_binding": ["torch/vulkan/*.cpp"],
    "vulkan_operators": ["torch/*.cpp"],
    "vulkan_runtime": ["core/*.cpp", "vulkan/**/*.cpp"],
}


def _command(*parts: object) -> str:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return ninja.escape(join([str(part) for part in parts]))


def _write_if_changed(path: Path, text: str) -> Path:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


class Graph:
    """What to build in one folder."""

    def __init__(self, toolchain: Toolchain, folder: Path) -> None:
        self.toolchain, self.folder = toolchain, folder.resolve()
        self.headers = self.folder / "include"
        self.headers.mkdir(parents=True, exist_ok=True)
        self._file = (self.folder / "build.ninja").open("w", encoding="utf-8")
        self._writer = ninja.Writer(cast(str, self._file))  # its annotation is wrong
        self._writer.rule("compile", "$run", "$what", depfile="$out.d", deps="gcc")
        self._writer.rule("make", "$run", "$what")

    def make(self, target: Path, inputs: list[Path], *command: object) -> Path:
        variables = {"run": _command(*command), "what": target.name}
        self._writer.build([str(target)], "make", list(map(str, inputs)), variables=variables)
        return target

    def unit(self, name: str, patterns: list[str]) -> Path:
        files = sorted(path.relative_to(SOURCE) for p in patterns for path in SOURCE.glob(p))
        # Last, because the system's headers define short names as macros.
        files.sort(key=lambda path: path.name == "system.cpp")
        text = "".join(f'#include "{path.as_posix()}"\n' for path in files)
        return _write_if_changed(self.folder / f"{name}.cpp", text)

    def compile(self, source: Path, flags: list[str]) -> Path:
        name = f"{source.stem}.o"
        flags = [*FLAGS, *WARNINGS, f"-I{SOURCE}", f"-I{self.headers}", *flags]
        command = [*self.toolchain.compiler, *flags, *self.toolchain.compile_flags()]
        run = _command(*command, "-MD", "-MF", f"{name}.d", "-c", source, "-o", name)
        self._writer.build(
            [name], "compile", [str(source)], variables={"run": run, "what": source.name}
        )
        return Path(name)

    def link(self, name: str, objects: list[Path], torch_libraries: list[str]) -> Path:
        flags = self.toolchain.link_flags(torch_libraries)
        self.make(Path(name), objects, *self.toolchain.compiler, *objects, *flags, "-o", name)
        return self.folder / name

    def run(self) -> None:
        self._file.close()
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count())
        command = [str(Path(ninja.BIN_DIR, "ninja")), "-j", jobs]
        subprocess.run(command, cwd=self.folder, env=self.toolchain.environment(), check=True)


def add_cpu(graph: Graph) -> Path:
    argument_header.generate(graph.headers)
    objects = [graph.compile(path, KERNEL_FLAGS) for path in sorted(SOURCE.glob("cpu/simd/*.cpp"))]
    objects += [graph.compile(graph.unit(*unit), STABLE_FLAGS) for unit in CPU_UNITS.items()]
    return graph.link("_C.library", objects, ["torch_cpu"])


def add_vulkan(graph: Graph) -> Path:
    vulkan_build.generate_header(graph.headers)
    objects = [graph.compile(graph.unit(*unit), VULKAN_FLAGS) for unit in VULKAN_UNITS.items()]
    return graph.link("_vulkan.library", objects, ["c10", "torch_cpu", "torch_python"])


def _add_shaders(graph: Graph) -> list[Path]:
    compiler, folder = vulkan_build.find_compiler(), graph.folder / "shaders"
    sources = [*sorted(vulkan_build.SHADERS.rglob("*.*")), *vulkan_build.TOOLS]
    # Run from the top folder's package, whatever folder ninja works in.
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tools import vulkan_build as v; "
    command = (sys.executable, "-c", start + "v.compile_shader(*sys.argv[1:])", compiler)
    return [
        graph.make(
            target := folder / f"{module}.{flavour}.spv", sources, *command, module, flavour, target
        )
        for module, flavours in vulkan_build.MODULES.items()
        for flavour in flavours
    ]


def _copy_sources(graph: Graph, folder: Path) -> str:
    """For flash_ext/vulkan/extension.py to rebuild from. Returns their digest."""
    skipped = shutil.ignore_patterns("cpu", "*.slang")
    shutil.copytree(SOURCE, folder, ignore=skipped)
    shutil.copytree(graph.headers, folder, dirs_exist_ok=True)
    for name in VULKAN_UNITS:
        shutil.copy(graph.folder / f"{name}.cpp", folder)
    files = sorted(folder.rglob("*.*"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def _check_vulkan_is_wanted(toolchain: Toolchain) -> None:
    if toolchain.system == "win32":
        raise ToolMissingError(
            "on Windows a device for torch needs Microsoft's compiler, which flash_ext does not use"
        )
    if os.environ.get("FLASH_EXT_VULKAN") == "0":
        raise ToolMissingError("FLASH_EXT_VULKAN was 0 when flash_ext was built")


def build(folder: Path, generated: Path) -> dict[str, Path]:
    """Returns each extension's library, and fills `generated` with what Vulkan's needs besides."""
    graph, libraries = Graph(Toolchain.chosen(), folder), {}
    record: dict[str, object] = {}
    try:
        _check_vulkan_is_wanted(graph.toolchain)
        vulkan_build.find_compiler()
        libraries["flash_ext.vulkan._vulkan"] = add_vulkan(graph)  # first, as it takes longest
    except ToolMissingError as error:
        print(f"flash_ext: building without Vulkan, because {error}", file=sys.stderr)
        record["missing"] = str(error)
    libraries["flash_ext._C"] = add_cpu(graph)
    shaders = [] if record else _add_shaders(graph)
    graph.run()

    shutil.rmtree(generated, ignore_errors=True)
    (generated / "shaders").mkdir(parents=True)
    for shader in shaders:
        shutil.copy(shader, generated / "shaders")
    if not record:
        record["torch"] = torch.__version__
        record["flags"] = [*FLAGS, *VULKAN_FLAGS]
        record["digest"] = _copy_sources(graph, generated / "source")
    (generated / "build.json").write_text(json.dumps(record))
    return libraries
