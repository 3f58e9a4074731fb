"""The package's layers, its use of torch's private names, and its types."""

import ast
import re
import subprocess
import sys

import pytest
from harness import ROOT, _vulkan, run_python

from flash_ext import _C
from flash_ext._problem import Problem

PACKAGE = ROOT / "flash_ext"
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")
}
LAYERS = [
    ["_torch", "errors", "_problem", "_C"],
    ["_symbolic", "_patch"],
    ["_backends"],
    ["_ops"],
    ["_arguments"],
    ["functional", "flex", "reference", "huggingface"],
    ["_override", "flash_attn"],
    ["modules", "vulkan"],
    ["distributed"],
    ["__init__", "__main__"],
]


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    level = {name: index for index, names in enumerate(LAYERS) for name in names}
    for path, tree in TREES.items():
        own = path.parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported(tree) if name.startswith("flash_ext.")}
        assert all(level[name] < level[own] for name in used - {own}), path


@pytest.mark.parametrize(
    ("sources", "prefix"),
    [("csrc/torch/*.cpp", r"given\."), ("flash_ext/_backends/portable/*.py", r"problem\.")],
)
def test_no_back_end_overlooks_a_field(sources, prefix):
    text = "".join(path.read_text("utf-8") for path in ROOT.glob(sources))
    unread = {name for name in Problem._fields if not re.search(rf"{prefix}{name}\b", text)}
    # The portable tiles read `masks`, and leave the state's width to their operator.
    assert unread <= ({"mask", "second_mask", "for_backward"} if "portable" in sources else set())


def is_private(name):
    return re.fullmatch(r"_[^_]\w*", name) is not None


def test_one_module_knows_torchs_private_names():
    nodes = [n for path, tree in TREES.items() if path.name != "_torch.py" for n in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    of_named_tuples = {"_fields", "_field_defaults", "_replace", "_asdict", "_make"}
    # The methods that subclasses of torch's layers override. TorchScript needs them spelled out.
    blocks = {"_sa_block", "_mha_block", "_ff_block"}
    used = {node.attr for node in attributes if is_private(node.attr)}
    assert used - ours - of_named_tuples - blocks == {"_C", "_attn_implementation"}  # not torch's
    for path, tree in TREES.items():
        torchs = [name for name in imported(tree) if name.startswith("torch.")]
        assert not any(is_private(part) for name in torchs for part in name.split(".")), path
        assert path.name == "_torch.py" or not re.search(r"\btorch\._[^_]", ast.unparse(tree)), path


def test_this_torch_has_every_private_name():
    from flash_ext import _torch

    assert [n for n, v in vars(_torch).items() if getattr(v, "__name__", "") == "Missing"] == []


def test_a_missing_name_is_explained_and_a_failed_probe_is_ignored():
    run_python("""
        import pytest, torch
        del torch._lazy_clone, torch.cpu._is_avx512_bf16_supported
        torch.ops.mkldnn._is_mkldnn_bf16_supported = lambda: 1 / 0
        import flash_ext
        x = torch.ones(3, 4, dtype=torch.bfloat16)
        assert flash_ext.scaled_dot_product_attention(x, x, x).equal(x)
        with pytest.raises(RuntimeError, match=r"needs torch._lazy_clone, which torch 2"):
            flash_ext._torch.lazy_clone(x)
    """)


@pytest.mark.parametrize(
    ("extension", "stub"),
    [(_C, "_C.pyi"), pytest.param(_vulkan, "vulkan/_vulkan.pyi", marks=pytest.mark.vulkan)],
)
def test_the_stubs_name_all_that_an_extension_has(extension, stub):
    body = ast.parse((PACKAGE / stub).read_text("utf-8")).body
    stated = {node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    assert stated == {name for name in dir(extension) if not name.startswith("_")}


@pytest.mark.long
def test_a_type_checker_knows_the_results(tmp_path):
    pytest.importorskip("mypy")
    program = """
from torch import Tensor
from typing_extensions import assert_type
import flash_ext
from flash_ext.flash_attn import flash_attn_func

def use(x: Tensor) -> None:
    assert_type(flash_ext.scaled_dot_product_attention(x, x, x, window=(1, 0)), Tensor)
    assert_type(flash_ext.varlen_attention(x, x, x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(flash_ext.reference.attention(x, x, x, is_causal=True), Tensor)
    assert_type(flash_attn_func(x, x, x, causal=True), Tensor)
    assert_type(flash_attn_func(x, x, x, return_attn_probs=True), tuple[Tensor, Tensor, None])
"""
    (tmp_path / "use.py").write_text(program)
    subprocess.run([sys.executable, "-m", "mypy", tmp_path / "use.py"], cwd=ROOT, check=True)
