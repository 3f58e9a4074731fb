"""Builds the native extension. The package's metadata is in pyproject.toml."""

import os
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent

# One build on the stable ABI serves every torch from this release on.
STABLE_ABI = "0x020A000000000000"


def files(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))


def compile_flags() -> list[str]:
    """No -march: each file of csrc/cpu/simd names its own target."""
    flags = ["-std=c++20", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
    flags += ["-Wall", "-Wextra", "-Wno-psabi"]
    if os.environ.get("FLASH_EXT_WERROR"):
        flags.append("-Werror")
    for folder in [*cpp_extension.include_paths(), pybind11.get_include()]:
        flags += ["-isystem", folder]
    return flags


setup(
    ext_modules=[
        Extension(
            "flash_ext._C",
            sources=files("csrc/**/*.cpp"),
            depends=[*files("csrc/**/*.h"), "setup.py"],
            include_dirs=[str(ROOT / "csrc")],
            define_macros=[("TORCH_TARGET_VERSION", STABLE_ABI)],
            extra_compile_args=compile_flags(),
            library_dirs=cpp_extension.library_paths(),
            libraries=["torch_cpu"],
            language="c++",
        )
    ],
    cmdclass={"build_ext": cpp_extension.BuildExtension},
)
