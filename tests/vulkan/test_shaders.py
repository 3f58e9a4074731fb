"""The tiled shaders: which path runs, odd operands, and long work."""

import os
import shutil
import subprocess

import pytest
import torch
from harness import device_limits, launched_shaders, shader_runs, use_limits, uses_matrix_units
from oracle import check, check_product, check_varlen, evaluate, moved, operands, random

import flash_ext
from flash_ext import vulkan
from flash_ext._ops.linear_function import fused_linear
from flash_ext.vulkan.extension import GENERATED

GPU = torch.device("vulkan:0")
on_vulkan = pytest.mark.vulkan
DIRECT = 2  # the shaders' flow for a few queries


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
    name = f"{str(dtype).removeprefix('torch.')}_matrix"
    flavour = name if matrices else "float32"
    product = name if getattr(device_limits(), name, None) else "float32"
    tiled = {
        name
        for name in shader_runs() - before
        if name.startswith(("matmul", "attention_f", "attention_b"))
    }
    assert tiled == {
        f"attention_forward.{flavour}",
        f"attention_backward.{flavour}",
        f"matmul.{product}",
    }


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.long
def test_long_sums_take_several_dispatches(dtype):
    def check_rounds(shader, run):
        before = shader_runs()
        run()
        assert sum(n for name, n in (shader_runs() - before).items() if shader in name) > 3

    limits = device_limits()
    limits.multiprocessors, limits.work_per_submission = 2, 2e6
    lengths = dict.fromkeys(["cu_seq_q", "cu_seq_k"], torch.tensor([0, 700, 703]))
    long_keys = operands((8,), 20, 9000, 16, dtype=dtype)
    long_queries = random(3, 3000, 16, dtype=dtype), *operands((1,), 0, 20, 16, dtype=dtype)[1:]
    packed = [random(703, 1, 16, dtype=dtype) for _ in range(3)]
    with use_limits(limits):
        check_rounds("forward", lambda: check(GPU, *long_keys, sinks=random(8), return_lse=True))
        check_rounds("forward", lambda: check_varlen(GPU, *packed, **lengths, is_causal=True))
        check_rounds("matmul", lambda: check_product(40, 50, 3000, dtype))
        check_rounds("matvec", lambda: check_product(2, 50, 9000, dtype))
    limits.work_per_submission = 1e8
    with use_limits(limits):
        check_rounds("backward", lambda: check(GPU, *long_queries, attn_mask=random(20)))


@on_vulkan
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long
def test_a_key_s_bias_sums_many_queries_accurately(seed):
    torch.manual_seed(seed)
    check(GPU, random(3, 3000, 16), *operands((1,), 0, 20, 16)[1:], attn_mask=random(20))


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(1, 300, 2001), (7, 33, 64), (300, 1, 520), (90, 8, 3)], ids=str)
def test_few_rows_or_columns_take_the_matrix_vector_shader(shape, dtype):
    with launched_shaders() as ran:
        check_product(*shape, dtype)
    assert {shader.name for shader in ran} & {"matvec", "matmul"} == {"matvec"}


@on_vulkan
def test_a_product_with_few_tiles_splits_its_depth():
    with launched_shaders() as ran:
        check_product(40, 40, 4096, torch.float32)
    assert {shader.name for shader in ran} == {"matmul", "epilogue"}


@on_vulkan
def test_rows_too_far_apart_for_short_offsets():
    storage = torch.zeros(9 << 21, device=GPU)
    x = torch.randint(-2, 3, (9, 16)).float()
    far = storage.view(9, -1)[:, :16].copy_(x)
    assert torch.equal((far @ far.T).cpu(), x @ x.T)
    attention = flash_ext.scaled_dot_product_attention
    torch.testing.assert_close(attention(far, far, far).cpu(), attention(x, x, x))


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.long
def test_decoding_loads_directly_and_splits_the_keys(dtype, masked):
    q, (_, k, v) = random(8, 1, 64, dtype=dtype), operands((2,), 0, 1001, 64, dtype=dtype)
    mask = torch.arange(1001) % 500 < 170 if masked else None
    with launched_shaders() as ran:
        check(GPU, q.detach(), k.detach(), v.detach(), enable_gqa=True, attn_mask=mask)
    (forward,) = (shader for shader in ran if shader.name == "attention_forward")
    assert forward.tiling["flow"] == DIRECT
    assert "attention_rows" in {shader.name for shader in ran}


@on_vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.long
def test_both_passes_agree_on_huge_scores(dtype, queries):
    """One unit in the last place of such a score would be a factor of e^64 in its weight."""
    q, k, v = (t.detach() for t in operands((2,), queries, 70, 24, dtype=dtype))
    ours = evaluate(
        flash_ext.scaled_dot_product_attention,
        {"query": q * 1e4, "key": k * 1e4, "value": v.requires_grad_(), "scale": 3.1},
        lambda t: moved(t, GPU),
    )
    chosen = torch.nn.functional.one_hot((q.double() @ k.double().mT).argmax(-1), 70)
    exact = evaluate(lambda value: chosen.to(dtype) @ value, {"value": v}, torch.Tensor.detach)
    torch.testing.assert_close(ours, exact, rtol=0, atol=0)


@on_vulkan
@pytest.mark.long
def test_rounded_weights_still_sum_to_one():
    """Otherwise the values' mean would enter the result, and through delta the gradients."""
    q, k, _ = operands((), 40, 50, 32, dtype=torch.float16)
    same = {"query": q, "key": k, "value": torch.full((50, 32), 64.0).half()}
    ours = evaluate(flash_ext.scaled_dot_product_attention, same, lambda t: moved(t, GPU))
    assert ours["gradient of query"].abs().max() < 2e-4  # rounding alone would leave 0.02


@on_vulkan
@pytest.mark.long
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
@pytest.mark.long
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
