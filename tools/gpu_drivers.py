"""Runs a program on Mesa's driver for a GPU that is not there.

Mesa's no-op kernel interface lets a driver report a chip's limits and compile shaders for it.
Nothing executes. The drivers come from Debian 13's backports, and are unpacked into a folder of
their own with the C library that they need, so any Debian release can run them.
"""

import json
import os
import platform
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

HOME = Path(__file__).resolve().parent.parent / "build/gpu-drivers"
_LIBRARIES = HOME / f"root/usr/lib/{platform.machine()}-linux-gnu"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


@dataclass(frozen=True)
class Chip:
    product: str
    driver: str
    shim: str
    selection: dict[str, str]


def _amd(name: str, product: str) -> Chip:
    return Chip(product, "radeon", "amdgpu", {"AMDGPU_GPU_ID": name})


CHIPS = {
    "navi31": _amd("navi31", "Radeon RX 7900"),
    "gfx1201": _amd("gfx1201", "Radeon RX 9070"),
    "strix1": _amd("strix1", "Radeon 890M"),
    "navi21": _amd("navi21", "Radeon RX 6800"),
    "renoir": _amd("renoir", "Ryzen 4000's Vega"),
    "ga102": Chip("GeForce RTX 3090", "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "172"}),
    "m1": Chip("Apple M1", "asahi", "asahi", {}),
}
OTHER_CHIPS = {
    "vangogh": _amd("vangogh", "Steam Deck"),
    "polaris10": _amd("polaris10", "Radeon RX 580"),
    "tu102": Chip("GeForce RTX 2080 Ti", "nouveau", "nouveau", {"NOUVEAU_CHIPSET": "162"}),
    "a750": Chip("Adreno 750", "freedreno", "freedreno", {"FD_GPU_ID": "750"}),
}


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def install() -> None:
    """Downloads and unpacks the drivers, once. It changes nothing outside `HOME`."""
    if (HOME / "installed").exists():
        return
    targets = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirror = next((uri for uri in targets.split() if uri.endswith("/debian/")), None)
    if mirror is None:
        raise SystemExit("the GPU drivers are Debian's, and apt here names no mirror of Debian")
    for folder in ("lists/partial", "archives/partial"):
        (HOME / folder).mkdir(parents=True, exist_ok=True)
    suites = ("trixie", "trixie-backports")
    lines = (f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n" for suite in suites)
    (HOME / "sources.list").write_text("".join(lines))
    settings = {
        "Dir::Etc::SourceList": HOME / "sources.list",
        "Dir::Etc::SourceParts": os.devnull,
        "Dir::State::Lists": HOME / "lists",
        "Dir::State::Status": os.devnull,  # as if nothing were installed
        "Dir::Cache": HOME,
        "APT::Sandbox::User": "root",
        "APT::Install-Recommends": "false",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    _output(*apt, "update")
    _output(*apt, "-d", "-t", suites[1], "install", "mesa-vulkan-drivers", "mesa-drm-shim")
    for package in HOME.glob("archives/*.deb"):
        _output("dpkg-deb", "--extract", package, HOME / "root")
    (HOME / "installed").touch()


def run(chip: Chip, command: list[str], settings: dict[str, str]) -> tuple[str, str]:
    """The standard output and error of a command whose first word is an ELF executable."""
    (loader,) = _LIBRARIES.glob("ld-linux-*.so.?")
    shim = _LIBRARIES / f"lib{chip.shim}_noop_drm_shim.so"
    driver = {"library_path": f"{_LIBRARIES}/libvulkan_{chip.driver}.so", "api_version": "1.4.0"}
    # A shader that came from a cache would not be printed.
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "driver.json")
        manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
        environment = {
            **{name: value for name, value in os.environ.items() if "FLASH_EXT_VULKAN" not in name},
            **chip.selection,
            **settings,
            "VK_DRIVER_FILES": str(manifest),
            "XDG_CACHE_HOME": scratch,
            "MESA_SHADER_CACHE_DISABLE": "true",
        }
        done = subprocess.run(
            [loader, "--library-path", _LIBRARIES, "--preload", shim, *command],
            env=environment,
            capture_output=True,
            text=True,
        )
    if done.returncode != 0:
        raise RuntimeError(f"{chip.product}'s driver failed:\n{done.stderr[-3000:]}")
    return done.stdout, done.stderr
