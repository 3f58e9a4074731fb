"""Builds the wheel for Windows, and installs and tests it under Wine. It needs micromamba.

The compiler and its flags are those of `pip install .` on Windows, but it runs on Linux, because
Wine lacks a kind of file lock that it takes.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools import foreign

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "build/windows"
PYTHON, TESTS, WHEELS = FOLDER / "python", FOLDER / "tests", ROOT / "dist"

# Microsoft's own, as on Windows. Wine's lack functions that torch calls, and crash on some errors.
RUNTIMES = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait,concrt140"
ENVIRONMENT = {
    "WINEPREFIX": str(FOLDER / "wine"),
    "WINEDEBUG": "-all",
    # Nothing needs .NET or a browser, and a crash would wait for ever in the debugger.
    "WINEDLLOVERRIDES": f"{RUNTIMES}=n,b;mscoree,mshtml,winedbg.exe=",
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP cannot read Wine's list of cores
    "PYTHONUNBUFFERED": "1",
}

SAME_INSTRUCTION_SETS = """
import sys, flash_ext
ours, linux = flash_ext._C.supported_isas(), sys.argv[1:]
assert ours == linux and flash_ext._C.selected_isa() == linux[0], (ours, linux)
"""


def wine(*command: object, **variables: str) -> None:
    """Windows programs get pipes, since they cannot use a Linux file as a standard stream."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    program = shutil.which("wine64", path=f"/usr/lib/wine:{os.environ['PATH']}") or "wine"
    with subprocess.Popen(
        [program, *map(str, command)],
        cwd=TESTS,
        env=inherited | ENVIRONMENT | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            print(line.decode(errors="replace").rstrip(), flush=True)
    if process.returncode != 0:
        sys.exit(f"failed under Wine: {' '.join(map(str, command))}")


def python(*arguments: object, **variables: str) -> None:
    wine(PYTHON / "python.exe", *arguments, **variables)


def pip_install(*arguments: object) -> None:
    python(
        "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-script-location", *arguments
    )


def fetch_python() -> None:
    if (done := FOLDER / f"{foreign.TORCH}.done").exists():
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    foreign.create_python("win-64", PYTHON, "vcomp14")
    foreign.unpack_torch("win_amd64", PYTHON / "Lib/site-packages")
    done.touch()


def start_wine() -> None:
    if shutil.which("wine") is None:
        sys.exit("Wine is not installed. On Debian, run `apt install wine wine64`")
    TESTS.mkdir(exist_ok=True)
    wine("winecfg", "-v", "win10")
    python("-m", "ensurepip")


def build_wheel() -> Path:
    target = {
        "FLASH_EXT_WINDOWS_PYTHON": str(PYTHON),
        "_PYTHON_HOST_PLATFORM": "win-amd64",
        "SETUPTOOLS_EXT_SUFFIX": ".cp{}{}-win_amd64.pyd".format(*sys.version_info),
    }
    command = [sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", str(WHEELS)]
    subprocess.run(command, cwd=ROOT, env=os.environ | target, check=True)
    return max(WHEELS.glob("*-win_amd64.whl"), key=lambda path: path.stat().st_mtime)


def test(wheel: Path, arguments: list[str]) -> None:
    """The tests get a copy of the checkout, in which the package is the one that was installed."""
    from flash_ext import _C

    pip_install("--force-reinstall", "--no-deps", wheel.as_uri().replace("///", "///Z:/"))
    pip_install("flash_ext[examples,test]")  # transformers needs a library that Wine 8 lacks
    listed = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    shutil.rmtree(TESTS)
    shutil.copytree(PYTHON / "Lib/site-packages/flash_ext", TESTS / "flash_ext")
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists() and not name.startswith("flash_ext/"):
            (TESTS / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, TESTS / name)
    # Wine does not ask Linux for AMX's registers.
    python("-c", SAME_INSTRUCTION_SETS, *(name for name in _C.supported_isas() if name != "amx"))
    python("examples/train_characters.py", "--seconds=2", "--context=64")
    python("-m", "pytest", "--part", "quick", *arguments, OMP_WAIT_POLICY="passive")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["wheel", "test", "python"])
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="for pytest, or for Python")
    arguments = parser.parse_args()
    fetch_python()
    if arguments.job == "wheel":
        build_wheel()
        return
    start_wine()
    if arguments.job == "test":
        test(build_wheel(), arguments.rest)
    else:
        python(*arguments.rest)


if __name__ == "__main__":
    main()
