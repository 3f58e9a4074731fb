"""The tiled shaders: which path runs, the shapes chosen for real GPUs, and long work."""

import os
import shutil
import subprocess

import pytest
import torch
from backends import shader_runs, uses_matrix_units
from oracle import check, check_varlen, evaluate, moved, operands, random

import flash_ext
from flash_ext import vulkan
from flash_ext.linear import fused_linear
from flash_ext.vulkan.extension import GENERATED, _vulkan

GPU = torch.device("vulkan:0")
on_vulkan = pytest.mark.vulkan
DTYPE_NUMBERS = {torch.float64: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}

# Shared memory, threads, subgroup size and matrix shape, as their drivers report them.
GPUS = {
    "NVIDIA Pascal": (49152, 1024, 32, None),
    "NVIDIA Hopper": (49152, 1024, 32, (16, 16, 16)),
    "AMD GCN": (65536, 1024, 64, None),
    "AMD RDNA 3": (65536, 1024, 32, (16, 16, 16)),
    "AMD RDNA 3, wave64": (32768, 1024, 64, (16, 16, 16)),
    "Intel Xe": (65536, 1024, 16, None),
    "Intel Xe2": (49152, 1024, 16, (8, 16, 16)),
    "Intel Alchemist": (32768, 1024, 8, (8, 8, 16)),
    "the least that we accept": (16384, 256, 32, None),
}


def limits_of(name):
    limits = _vulkan.Limits()
    limits.shared_bytes, limits.max_threads, limits.subgroup, shape = GPUS[name]
    limits.float16_matrix = shape and _vulkan.MatrixShape(*shape)
    return limits


@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("dtype", DTYPE_NUMBERS)
def test_tiles_fit_typical_devices(name, dtype):
    limits = limits_of(name)
    for rows in (1, 17, 64, 4096):
        for width in (1, 16, 40, 64, 128, 256, 1000):
            for results, resident in (
                (1, None),
                (1, (width, -1)),
                (1, (width, width)),
                (2, (width, width)),
            ):
                tiling = _vulkan.choose_tiling(
                    limits, DTYPE_NUMBERS[dtype], rows, width, results, resident
                )
                assert tiling.shared_bytes <= limits.shared_bytes
                assert tiling.threads <= limits.max_threads
                assert tiling.threads % limits.subgroup == tiling.threads % tiling.rows == 0
                assert tiling.side // 4 % (tiling.threads // tiling.rows) == 0
                assert (tiling.matrix is not None) == (
                    dtype == torch.float16 and GPUS[name][3] is not None
                )
                if shape := tiling.matrix:
                    assert tiling.rows // (tiling.threads // limits.subgroup) % shape.m == 0
                    assert tiling.side % shape.n == tiling.side % shape.k == 0
                else:
                    assert tiling.rows % (tiling.threads // tiling.across) == 0
                # Matrix units fix the threads per row, and with them how wide a row fits registers.
                widest = (
                    256 if not tiling.matrix else 64 * min(limits.subgroup, 32) // tiling.matrix.m
                )
                if resident and width <= widest and dtype != torch.float64:
                    assert tiling.chunks * tiling.side >= width, "no score is computed twice"


def test_the_shaders_are_valid():
    prefix = os.environ.get("FLASH_EXT_VALIDATION_PREFIX")
    validator = shutil.which("spirv-val", path=prefix and f"{prefix}/bin")
    if validator is None and not os.environ.get("FLASH_EXT_REQUIRE_VULKAN"):
        pytest.skip("spirv-val is not installed")
    known = subprocess.run([validator, "--help"], capture_output=True, text=True).stdout
    shaders = sorted(GENERATED.glob("shaders/*.spv"))
    assert len(shaders) > 20
    for shader in shaders:
        if "matrix" not in shader.name or "vulkan1.4" in known:  # older ones know no matrices
            subprocess.run(
                [validator, "--target-env", "vulkan1.3", "--scalar-block-layout", shader],
                check=True,
            )


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_path_that_the_device_reports_is_the_one_that_runs(dtype):
    matrices = uses_matrix_units(GPU, dtype)
    if dtype == torch.float16 and (required := os.environ.get("FLASH_EXT_VULKAN_MATRIX")):
        assert matrices == (required == "1")
    before = shader_runs()
    check(GPU, *operands((2,), 150, 170, 64, dtype=dtype), is_causal=True)
    x = torch.ones(40, 40, dtype=dtype, device=GPU)
    assert (fused_linear(x, x) == 40).all()
    flavour = f"{str(dtype).removeprefix('torch.')}_matrix" if matrices else "float32"
    tiled = {
        name
        for name in shader_runs() - before
        if name.startswith(("matmul", "attention_f", "attention_b"))
    }
    assert tiled == {
        f"{name}.{flavour}" for name in ("attention_forward", "attention_backward", "matmul")
    }


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("queries", "width"), [(5, 16), (150, 64), (70, 128)])
def test_tile_shapes(dtype, queries, width):
    """With FLASH_EXT_VULKAN_GPU_TILES=1, a software driver runs a GPU's shapes here."""
    q, (_, k, v) = (
        random(4, queries, width, dtype=dtype),
        operands((2,), 0, 200, width, dtype=dtype),
    )
    options = {
        "attn_mask": random(queries, 200),
        "window": (90, 40),
        "dropout_p": 0.1,
        "softcap": 9.0,
        "return_lse": True,
    }
    check(GPU, q, k, v, enable_gqa=True, **options)
    left, right = (
        torch.randint(-2, 3, (queries + width, 90)).to(dtype),
        torch.randint(-2, 3, (90, 2 * width)).to(dtype),
    )
    for a, b in ((left, right), (left.T.contiguous().T, right.T.contiguous().T)):
        assert torch.equal((moved(a, GPU) @ moved(b, GPU)).cpu(), (a.float() @ b.float()).to(dtype))


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_long_sums_take_several_dispatches(dtype):
    before = shader_runs()
    check(GPU, *operands((8,), 20, 9000, 16, dtype=dtype), sinks=random(8), return_lse=True)
    check(
        GPU,
        random(3, 3000, 16, dtype=dtype),
        *operands((1,), 0, 20, 16, dtype=dtype)[1:],
        attn_mask=random(20),
    )
    cu = torch.tensor([0, 1500, 1503])
    check_varlen(
        GPU,
        *(random(1503, 1, 16, dtype=dtype) for _ in range(3)),
        cu_seq_q=cu,
        cu_seq_k=cu,
        is_causal=True,
    )
    if vulkan.get_device_properties().limits.kind == _vulkan.DeviceKind.software:
        assert (
            sum(n for name, n in (shader_runs() - before).items() if "attention_forward" in name)
            > 3
        )


@on_vulkan
def test_the_widest_head():
    check(GPU, *operands((), 3, 40, 4096, 8))
    with pytest.raises(RuntimeError, match="widths up to 4096"):
        flash_ext.scaled_dot_product_attention(*[torch.ones(1, 4097, device=GPU)] * 3)


@on_vulkan
@pytest.mark.parametrize(
    "options", [{"attn_mask": torch.arange(512) < 128}, {"is_causal": True}, {"window": (3, 3)}]
)
def test_hidden_tiles_are_never_computed(options):
    """A computed tile would multiply these values by zero weights, and give NaN."""
    q, k, v = (t.detach() for t in operands((), 100, 512, 16))
    v[256:] = torch.nan
    ours = evaluate(
        flash_ext.scaled_dot_product_attention,
        {"query": q.requires_grad_(), "key": k, "value": v, **options},
        lambda t: moved(t, GPU),
    )
    assert all(result.isfinite().all() for result in ours.values())


@on_vulkan
def test_results_repeat_and_memory_is_linear():
    q, k, v = operands((2,), 1024, 1024, 16)
    arguments = {
        "query": q,
        "key": k[:1],
        "value": v[:1],
        "attn_mask": random(1024),
        "dropout_p": 0.1,
    }
    vulkan.reset_peak_memory_stats()
    results = [
        evaluate(flash_ext.scaled_dot_product_attention, arguments, lambda t: moved(t, GPU))
        for _ in range(2)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert vulkan.max_memory_allocated() - vulkan.memory_allocated() < 2 << 20  # the scores: 8 MiB


@on_vulkan
def test_each_sample_under_vmap_has_its_own_dropout():
    def per_sample(x):
        torch.manual_seed(0)
        return torch.vmap(
            lambda x: flash_ext.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
            randomness="different",
        )(x)

    x = torch.randn(3, 2, 9, 4)
    torch.testing.assert_close(per_sample(x.to(GPU)).cpu(), per_sample(x))


@on_vulkan
def test_timestamps():
    x = torch.ones(64, 64, device=GPU)
    assert vulkan.device_seconds(lambda: x @ x) > 0
