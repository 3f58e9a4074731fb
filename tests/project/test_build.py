"""What a user is told when a tool that the build needs is missing."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, run_python

from tools import vulkan_build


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
    with pytest.raises(vulkan_build.ToolMissingError, match="slangtorch was not installed"):
        vulkan_build.compile_shaders(tmp_path)
    monkeypatch.setattr(vulkan_build, "_package_folder", lambda _: tmp_path)
    with pytest.raises(vulkan_build.ToolMissingError, match="shader compiler did not run"):
        vulkan_build.compile_shaders(tmp_path)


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
