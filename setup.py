"""Builds the native extensions. The package's metadata is in pyproject.toml."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))

from tools import argument_header, vulkan_build  # noqa: E402

# One build of the CPU extension, on the stable ABI, serves every torch from this release on.
STABLE_ABI = "0x020A000000000000"
HEADERS = ROOT / "build/include"
GENERATED = Path("flash_ext/vulkan/generated")
# No -march: each file of csrc/cpu/simd names its own target.
FLAGS = ["-std=c++20", "-g0", "-fvisibility=hidden"]
# The kernels spell out their vectors. Those that the compiler adds only stall loads after stores.
KERNEL_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-tree-vectorize"]
VULKAN_FLAGS = [*FLAGS, "-O2"]
WARNINGS = ["-Wall", "-Wextra", "-Wno-psabi", *["-Werror"] * ("FLASH_EXT_WERROR" in os.environ)]


def files(device: str, suffix: str) -> list[str]:
    folders = ["csrc/core", "csrc/torch", f"csrc/{device}/**", f"csrc/torch/{device}"]
    return sorted(str(p.relative_to(ROOT)) for f in folders for p in ROOT.glob(f"{f}/*{suffix}"))


def extension(name: str, device: str, flags: list[str], libraries: list[str]) -> Extension:
    includes = cpp_extension.include_paths()
    if device == "cpu":  # the pybind11 inside torch 2.11 refuses to build on the stable ABI
        includes.insert(0, pybind11.get_include())
    return Extension(
        name,
        sources=files(device, ".cpp"),
        depends=[*files(device, ".h"), "flash_ext/_problem.py", "setup.py"],
        include_dirs=[str(ROOT / "csrc"), str(HEADERS)],
        extra_compile_args=[*flags, *WARNINGS, *(f"-isystem{folder}" for folder in includes)],
        library_dirs=cpp_extension.library_paths(),
        libraries=libraries,
        language="c++",
    )


CPU = extension(
    "flash_ext._C",
    "cpu",
    [*FLAGS, *KERNEL_FLAGS, f"-DTORCH_TARGET_VERSION={STABLE_ABI}"],
    ["torch_cpu", "dl"],
)
VULKAN = extension(
    "flash_ext.vulkan._vulkan", "vulkan", VULKAN_FLAGS, ["c10", "torch_cpu", "torch_python", "dl"]
)


def generate_vulkan() -> dict[str, object]:
    """Makes the shaders, and the sources from which flash_ext/vulkan/extension.py can rebuild."""
    try:
        vulkan_build.generate_header(HEADERS)
        vulkan_build.compile_shaders(ROOT / GENERATED / "shaders")
    except vulkan_build.ToolMissingError as error:
        print(f"flash_ext: building without Vulkan, because {error}", file=sys.stderr)
        return {"missing": str(error)}
    source, digest = ROOT / GENERATED / "source", hashlib.sha256()
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(HEADERS, source)
    digest.update((HEADERS / "arguments.h").read_bytes())
    for name in files("vulkan", ".cpp") + files("vulkan", ".h"):
        target = source / Path(name).relative_to("csrc")
        if target.suffix == ".cpp":  # torch names each object after its file alone
            target = source / name.replace("/", "_")
        target.parent.mkdir(parents=True, exist_ok=True)
        digest.update(Path(shutil.copy(ROOT / name, target)).read_bytes())
    return {"torch": torch.__version__, "flags": VULKAN_FLAGS, "digest": digest.hexdigest()[:12]}


class Build(cpp_extension.BuildExtension):
    def run(self) -> None:
        if shutil.which(compiler := cpp_extension.get_cxx_compiler()) is None:
            sys.exit(
                f"flash_ext needs a C++20 compiler, but {compiler} was not found. "
                "Install g++ 12 or newer (on Debian, `apt install g++`), or name one in CXX."
            )
        argument_header.generate(HEADERS)
        record = generate_vulkan()
        if "missing" in record:
            self.extensions: list[Extension] = [CPU]
        (ROOT / GENERATED).mkdir(exist_ok=True)
        (ROOT / GENERATED / "build.json").write_text(json.dumps(record))
        super().run()
        shutil.rmtree(self.build_lib / GENERATED, ignore_errors=True)
        shutil.copytree(ROOT / GENERATED, self.build_lib / GENERATED)

    def build_extension(self, ext: Extension) -> None:
        shared: str = self.build_temp
        self.build_temp: str = str(Path(shared, ext.name))  # they share sources, under other flags
        super().build_extension(ext)
        self.build_temp = shared


setup(ext_modules=[CPU, VULKAN], cmdclass={"build_ext": Build})
