"""Builds what cannot be run here: both extensions for macOS, and the Vulkan runtime for Windows.

The extensions are linked against PyPI's torch for Apple silicon, so every symbol must exist there.
"""

import os
from pathlib import Path

from tools import foreign, native_build, vulkan_build
from tools.native_build import Graph
from tools.toolchains import Toolchain, package_folder

FOLDER = native_build.ROOT / "build/cross"


def for_macos() -> Toolchain:
    python, packages = FOLDER / "python", FOLDER / foreign.TORCH
    if not (packages / "torch").exists():
        os.environ["CONDA_OVERRIDE_OSX"] = "14.0"
        foreign.create_python("osx-arm64", python, "libcxx>=21")  # as new as Zig's headers
        foreign.unpack_torch("macosx_14_0_arm64", packages)
    return Toolchain.for_macos(packages / "torch", python)


def main() -> None:
    os.environ["CXXFLAGS"] = "-O0 -fno-sanitize=undefined"  # the quickest, since nothing runs
    macos = Graph(for_macos(), FOLDER / "macos")
    native_build.add_vulkan(macos)
    native_build.add_cpu(macos)
    macos.run()

    # The runtime includes nothing of torch's or Python's.
    windows = Graph(Toolchain.for_windows(package_folder("torch"), Path()), FOLDER / "windows")
    vulkan_build.generate_header(windows.headers)
    unit = windows.unit("vulkan_runtime", native_build.VULKAN_UNITS["vulkan_runtime"])
    windows.compile(unit, [])
    windows.run()
    print("Both extensions link for macOS, and the Vulkan runtime compiles for Windows.")


if __name__ == "__main__":
    main()
