"""Installs the package in each way that users do, and trains a step outside the checkout.

Each environment has its torch beforehand, and must keep it. The quick check installs one wheel
beside this environment's torch. The full one downloads several torches, which takes gigabytes.
"""

import argparse
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCHES = ["torch==2.11.*", "torch==2.13.0", "torch"]

STEP = """
import pathlib, sys, torch, flash_ext, flash_ext.vulkan
from train_characters import train
assert pathlib.Path(flash_ext.__file__).is_relative_to(sys.prefix), flash_ext.__file__
assert pathlib.Path(flash_ext.__file__).with_name("py.typed").exists()
assert flash_ext.vulkan.is_available(), flash_ext.vulkan.why_unavailable()
text = "to be or not to be" * 9
x = torch.ones(2, 3)
product = flash_ext._C.call("linear", (x, x, None, None, None, 0.0, 0))
assert product is not None, "calls cannot skip the dispatcher"
loss = lambda x: flash_ext.scaled_dot_product_attention(x, x, x).sum()
assert torch.equal(torch.func.grad(loss)(x), x), "torch.func cannot follow the operator"
cpu, gpu = (next(train(flash_ext.TransformerEncoderLayer, text, 8, d)) for d in ("cpu", "vulkan"))
assert flash_ext._C.scores_computed() > 0 and abs(cpu - gpu) < 1e-3, (cpu, gpu)
"""


def run(*command: object, cwd: Path = ROOT) -> str:
    arguments = [str(part) for part in command]
    return subprocess.run(arguments, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def environment(folder: Path, torch: str | None) -> Path:
    """A new environment's Python. With no `torch` to install, it borrows our packages."""
    venv.create(folder, with_pip=True)
    python = folder / "bin/python"
    if torch is None:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    else:
        run(python, "-m", "pip", "install", torch, "numpy", "tqdm")
    return python


def check(python: Path, package: object, outside: Path) -> None:
    version = (python, "-c", "import torch; print(torch.__version__, torch.__file__)")
    before = run(*version)
    run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "flash_ext", cwd=outside)
    run(python, "-m", "pip", "install", "--no-cache-dir", package, cwd=outside)
    assert run(*version) == before, "the installation replaced torch"
    run(python, "-c", STEP, cwd=outside)
    print(f"{package} trains under torch {before.split()[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--python", type=Path, nargs="+", help="environments to use, not new ones")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        outside = Path(name)
        shutil.copy(ROOT / "examples/train_characters.py", outside)
        run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", outside)
        (wheel,) = outside.glob("*.whl")
        if arguments.quick:
            return check(environment(outside / "quick", None), wheel, outside)
        run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", outside)
        pythons = arguments.python or [
            environment(outside / str(i), t) for i, t in enumerate(TORCHES)
        ]
        for python in pythons:
            check(python, wheel, outside)
        # These two build in isolation, against the newest torch.
        check(pythons[0], f"git+{ROOT.as_uri()}", outside)
        check(pythons[-1], next(outside.glob("*.tar.gz")), outside)


if __name__ == "__main__":
    main()
