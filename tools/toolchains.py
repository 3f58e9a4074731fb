"""How each operating system's extensions are compiled and linked."""

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path


class ToolMissingError(Exception):
    """Something that the build needs is not installed."""


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ToolMissingError(f"the package {name} was not installed when flash_ext was built")
    return Path(spec.origin).parent


def zig(target: str) -> list[str]:
    """Clang with its own libraries and linker, from PyPI. It needs no SDK for any target."""
    return [str(package_folder("ziglang") / "zig"), "c++", "-target", target]


@dataclass(frozen=True)
class Toolchain:
    system: str  # as `sys.platform`
    compiler: list[str]
    torch: Path  # the package, whose headers and libraries are used
    python_headers: Path = Path(sysconfig.get_path("include"))
    own_link_flags: tuple[str, ...] = ("-ldl",)

    @staticmethod
    def for_windows(torch: Path, python: Path) -> "Toolchain":
        # Zig would otherwise forbid AVX-512's full width, even in the files that ask for it.
        compiler = [*zig("x86_64-windows-gnu"), "-mevex512"]
        library = python / "libs/python{}{}.lib".format(*sys.version_info)
        # Zig builds its own libraries at its first link. These flags leave out debugging's.
        return Toolchain("win32", compiler, torch, python / "include", ("-O2", "-s", str(library)))

    @staticmethod
    def for_macos(torch: Path, python: Path) -> "Toolchain":
        """From another system, to check the code. A Mac uses its own compiler."""
        name = "python{}.{}".format(*sys.version_info)
        # The environment has a Mac's C++ library, which Zig would take minutes to build.
        flags = ("-nostdlib++", *(f"{python}/lib/lib{each}.dylib" for each in (name, "c++.1")))
        compiler = zig("aarch64-macos.14.0")
        return Toolchain("darwin", compiler, torch, python / "include" / name, flags)

    @staticmethod
    def chosen() -> "Toolchain":
        """For this machine, unless tools/windows.py names a Python for Windows that has torch."""
        if python := os.environ.get("FLASH_EXT_WINDOWS_PYTHON"):
            return Toolchain.for_windows(Path(python, "Lib/site-packages/torch"), Path(python))
        torch = package_folder("torch")
        if sys.platform == "win32":
            return Toolchain.for_windows(torch, Path(sys.base_prefix))
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        if shutil.which(compiler[0]) is None:
            raise ToolMissingError(
                f"{compiler[0]} was not found. Install a C++20 compiler (on Debian, `apt install "
                "g++`, and on macOS, `xcode-select --install`), or name one in CXX"
            )
        if sys.platform == "darwin":  # where the process supplies Python's functions only if asked
            flags = ("-undefined", "dynamic_lookup")
            return Toolchain("darwin", compiler, torch, own_link_flags=flags)
        return Toolchain(sys.platform, compiler, torch)

    def environment(self) -> dict[str, str]:
        """Zig's own C++ library draws thousands of warnings, and no flag reaches its build."""
        quiet = {"CCC_OVERRIDE_OPTIONS": "#+-Wno-nullability-completeness"}
        return {**os.environ, **(quiet if self.system == "win32" else {})}

    def compile_flags(self) -> list[str]:
        torch = self.torch / "include"
        includes = [torch, torch / "torch/csrc/api/include", self.python_headers]
        return [
            *["-fPIC"] * (self.system != "win32"),
            *(f"-isystem{folder}" for folder in includes),
            *shlex.split(os.environ.get("CXXFLAGS", "")),
        ]

    def link_flags(self, torch_libraries: list[str]) -> list[str]:
        """Torch has loaded its libraries by the time that ours is, so they need no search path."""
        folder = self.torch / "lib"
        if self.system == "win32":
            libraries = [str(folder / f"{name}.lib") for name in torch_libraries]
        else:
            libraries = [f"-L{folder}", *(f"-l{name}" for name in torch_libraries)]
        users = shlex.split(os.environ.get("LDFLAGS", ""))
        return ["-shared", *libraries, *self.own_link_flags, *users]
