"""What users stored with an earlier release still opens. Never rewrite the files in stored/."""

import shutil

import pytest
import torch
from harness import ROOT, run_python, runs_kernel

import flash_ext

STORED = ROOT / "tests/project/stored"  # written by flash_ext 0.1.0 under torch 2.13
EXPECTED = torch.load(STORED / "expected.pt")


def test_a_pickled_layer():
    layer = torch.load(STORED / "layer_pickle.pt", weights_only=False)
    assert type(layer) is flash_ext.TransformerEncoderLayer
    with runs_kernel():
        torch.testing.assert_close(layer(EXPECTED["input"]), EXPECTED["layer"])


@pytest.mark.parametrize("name", ["layer", "window"])
def test_an_exported_program(name):
    program = torch.export.load(STORED / f"{name}.pt2")
    x = EXPECTED["input"].clone().requires_grad_()
    with runs_kernel():
        out = program.module()(x)
    torch.testing.assert_close(out, EXPECTED[name])
    with runs_kernel():
        out.sum().backward()


@pytest.mark.parametrize("place", ["cpu", pytest.param(None, marks=pytest.mark.vulkan)])
def test_a_checkpoint_of_vulkan_tensors(place):
    state = torch.load(STORED / "vulkan_state.pt", map_location=place)
    expected = torch.load(STORED / "layer_pickle.pt", weights_only=False).state_dict()
    assert {tensor.device.type for tensor in state.values()} == {place or "vulkan"}
    torch.testing.assert_close(state, expected, check_device=False, rtol=0, atol=0)


@pytest.mark.long
def test_a_new_field_is_one_line_and_leaves_programs_loading(tmp_path):
    """Without the extension, whose build reads the same line."""
    skipped = shutil.ignore_patterns("vulkan", "*.so", "__pycache__")
    source = shutil.copytree(ROOT / "flash_ext", tmp_path / "flash_ext", ignore=skipped)
    text, end = (source / "_problem.py").read_text("utf-8"), "\n    @property\n    def masks"
    added = "    new_number: float = 1.0\n    new_tensor: Tensor | None = None\n"
    (source / "_problem.py").write_text(text.replace(end, added + end), "utf-8")
    run_python(f"""
        import sys
        from unittest import mock
        sys.path.insert(0, {str(tmp_path)!r})
        import torch, flash_ext
        from flash_ext._backends import cuda
        from flash_ext._backends.portable import attention as portable
        from flash_ext._problem import Problem

        expected = torch.load({str(STORED / "expected.pt")!r})
        program = torch.export.load({str(STORED / "window.pt2")!r})
        torch.testing.assert_close(program.module()(expected["input"]), expected["window"])

        x = torch.ones(1, 1, 3, 8, requires_grad=True)
        problem = Problem(x, x, x, new_number=2.0, new_tensor=torch.tensor(3))
        with mock.patch.object(portable, "backward", wraps=portable.backward) as backward:
            flash_ext.FlashAttention.apply(*problem)[0].sum().backward()
        assert backward.call_args.args[0][-2:] == (2.0, 3)
        with mock.patch("torch.backends.cuda.can_use_flash_attention", return_value=True):
            assert cuda.fused_attention(problem) is None
    """)
