"""Fetches another operating system's Python and torch, to compile and link against."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

PYTHON_VERSION = "{}.{}".format(*sys.version_info)
# This environment's release, without the name of its build.
TORCH = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"


def create_python(platform: str, folder: Path, *packages: str) -> None:
    if shutil.which("micromamba") is None:
        sys.exit(f"micromamba is not installed, and is needed to fetch Python for {platform}")
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
    where = ["--platform", platform, "--prefix", str(folder)]
    subprocess.run([*create, *where, f"python={PYTHON_VERSION}", *packages], check=True)


def unpack_torch(platform: str, folder: Path) -> None:
    """PyPI's torch for that platform, without the packages that it needs to run."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*install, f"--platform={platform}", f"--target={folder}", TORCH], check=True)
