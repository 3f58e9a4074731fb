"""Loads the Vulkan extension, and first rebuilds it if it was built for another torch.

A device's allocator, guard and fallback lie outside torch's stable ABI, and `pip install` builds
against whichever torch is newest. So the package carries this extension's sources.
"""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

GENERATED = Path(__file__).with_name("generated")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flash_ext")


def _rebuild(build: dict[str, Any]) -> Any:
    import fcntl

    import ninja
    from torch.utils import cpp_extension

    python = sys.implementation.cache_tag
    folder = cache_folder() / f"vulkan-{build['digest']}-torch{torch.__version__}-{python}"
    library = folder / "_vulkan.so"
    folder.mkdir(parents=True, exist_ok=True)
    # Torch's own lock file outlives a killed build, and would then block every later one.
    with (folder / "guard").open("w") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        (folder / "lock").unlink(missing_ok=True)
        if not library.exists():
            if shutil.which(cpp_extension.get_cxx_compiler()) is None:
                raise ImportError(
                    f"flash_ext.vulkan must be rebuilt for torch {torch.__version__}, which needs "
                    "a C++ compiler: install g++ (on Debian, `apt install g++`)"
                )
            print(f"flash_ext: building for torch {torch.__version__}, once", file=sys.stderr)
        os.environ["PATH"] = f"{os.environ.get('PATH', '')}{os.pathsep}{ninja.BIN_DIR}"
        source = GENERATED / "source"
        return cpp_extension.load(
            "_vulkan",
            sorted(map(str, source.glob("*.cpp"))),
            extra_cflags=build["flags"],
            extra_ldflags=["-ldl"],
            extra_include_paths=[str(source)],
            build_directory=str(folder),
        )


def _load() -> Any:
    if not (GENERATED / "build.json").exists():
        raise ImportError(
            "flash_ext.vulkan has not been built: install the package, or run `make build`"
        )
    build = json.loads((GENERATED / "build.json").read_text())
    if "missing" in build:
        raise ImportError(f"flash_ext.vulkan cannot work, because {build['missing']}")
    if build["torch"] != torch.__version__:
        return _rebuild(build)
    return importlib.import_module("flash_ext.vulkan._vulkan")


if TYPE_CHECKING:
    from flash_ext.vulkan import _vulkan as _vulkan
else:
    _vulkan = _load()
