"""The build's tools, and what a user is told when one is missing."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, run_python
from packaging.requirements import Requirement

from tools import vulkan_build
from tools.toolchains import ToolMissingError


@pytest.mark.skipif(sys.platform == "win32", reason="the compiler comes from PyPI")
def test_a_missing_compiler_is_named_with_what_to_install(tmp_path):
    result = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path],
        cwd=ROOT,
        env={**os.environ, "CXX": "no-such-compiler"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "no-such-compiler was not found" in result.stderr
    assert "apt install g++" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_shader_compiler_that_is_missing_or_does_not_run(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "slangtorch", None)
    with pytest.raises(ToolMissingError, match="slangtorch was not installed"):
        vulkan_build.find_compiler()
    monkeypatch.setenv("SLANGC", str(tmp_path / "slangc"))
    with pytest.raises(ToolMissingError, match="shader compiler did not run"):
        vulkan_build.find_compiler()


def test_both_ways_to_install_have_the_same_tools():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text("utf-8"))
    isolated = set(map(Requirement, project["build-system"]["requires"]))
    lines = (ROOT / "requirements-build.txt").read_text("utf-8").splitlines()
    direct = {Requirement(line) for line in lines if not line.startswith("#")}
    assert [each.name for each in isolated ^ direct] == ["torch"]


def test_one_file_calls_the_operating_system():
    signs = re.compile(r"_WIN32|__APPLE__|__linux__|<(sys/.*|unistd|dlfcn|pthread|windows)\.h>")
    sources = [*ROOT.glob("csrc/**/*.cpp"), *ROOT.glob("csrc/**/*.h")]
    assert [path.name for path in sources if signs.search(path.read_text("utf-8"))] == [
        "system.cpp"
    ]


def test_a_build_without_vulkan_runs_on_the_cpu_and_says_why(tmp_path):
    skipped = shutil.ignore_patterns("generated", "_vulkan*.so")
    package = shutil.copytree(ROOT / "flash_ext", tmp_path / "flash_ext", ignore=skipped)
    (package / "vulkan/generated").mkdir()
    (package / "vulkan/generated/build.json").write_text(json.dumps({"missing": "of this"}))
    run_python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import pytest, torch, flash_ext
        flash_ext.TransformerEncoderLayer(8, 2, 8)(torch.ones(3, 8)).sum().backward()
        assert flash_ext._C.scores_computed() > 0
        with pytest.raises(ImportError, match="flash_ext.vulkan cannot work, because of this"):
            import flash_ext.vulkan
    """)
