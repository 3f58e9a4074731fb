"""Builds the native extensions. The package's metadata is in pyproject.toml."""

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

from tools import vulkan_build  # noqa: E402

# One build of the CPU extension, on the stable ABI, serves every torch from this release on.
STABLE_ABI = "0x020A000000000000"
GENERATED = ROOT / "build/vulkan/include"


def files(*patterns: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern))


def extension(name: str, folder: str, flags: list[str], libraries: list[str]) -> Extension:
    """No -march: each file of csrc/cpu/simd names its own target."""
    flags = ["-std=c++20", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wno-psabi", *flags]
    if os.environ.get("FLASH_EXT_WERROR"):
        flags.append("-Werror")
    for include in [*cpp_extension.include_paths(), pybind11.get_include(), str(GENERATED)]:
        flags += ["-isystem", include]
    parts = ["csrc/core/*", "csrc/torch/*", f"csrc/{folder}/**/*", f"csrc/torch/{folder}/*"]
    return Extension(
        name,
        sources=files(*(f"{part}.cpp" for part in parts)),
        depends=[*files(*(f"{part}.h" for part in parts)), "setup.py"],
        include_dirs=[str(ROOT / "csrc")],
        extra_compile_args=flags,
        library_dirs=cpp_extension.library_paths(),
        libraries=libraries,
        language="c++",
    )


CPU = extension("flash_ext._C", "cpu", ["-O3", "-ffp-contract=fast", f"-DTORCH_TARGET_VERSION={STABLE_ABI}"], ["torch_cpu"])
VULKAN = extension("flash_ext.vulkan._vulkan", "vulkan", ["-O1"], ["c10", "torch_cpu", "torch_python", "dl"])


class Build(cpp_extension.BuildExtension):
    def build_extension(self, ext: Extension) -> None:
        if ext is VULKAN:
            vulkan_build.generate_header(GENERATED)
            vulkan_build.compile_shaders(ROOT / "flash_ext/vulkan/spirv")
        shared = self.build_temp
        self.build_temp = str(Path(shared, ext.name))  # they share sources, under other flags
        super().build_extension(ext)
        self.build_temp = shared


setup(ext_modules=[CPU, VULKAN], cmdclass={"build_ext": Build})
