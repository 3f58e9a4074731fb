"""What differs between real GPUs: their shapes, run on whatever device is here, and our rules."""

import contextlib

import pytest
import torch
from harness import device_limits, launched_shaders, run_python, use_limits
from oracle import check, check_product, operands, random

from flash_ext import vulkan
from flash_ext.vulkan.extension import _vulkan

GPU = torch.device("vulkan:0")
AMD, NVIDIA, INTEL, APPLE = 0x1002, 0x10DE, 0x8086, 0x106B
IN_PLACE, SWAP_HALVES, THROUGH_SHARED = range(3)
CHUNKED, DIRECT = 1, 2
Chip = _vulkan.Chip

CHIPS = {
    "NVIDIA Turing": Chip(NVIDIA, warps_per_multiprocessor=32),
    "NVIDIA Ampere": Chip(NVIDIA, warps_per_multiprocessor=48),
    "AMD RDNA 2": Chip(AMD, most_subgroup=64),
    "AMD RDNA 3": Chip(AMD, most_subgroup=64, has_mixed_sign_dot=True),
    "AMD RDNA 4": Chip(AMD, is_mesa=True, most_subgroup=64, has_float8=True),
    "Intel Alchemist": Chip(INTEL, least_subgroup=8),
    "Intel Xe2": Chip(INTEL, least_subgroup=16),
    "Apple": Chip(APPLE),
}


def limits_of(name, kind=_vulkan.DeviceKind.discrete, multiprocessors=0):
    """Those of a chip whose driver offers matrix units."""
    reported = _vulkan.Limits()
    reported.kind, reported.multiprocessors = kind, multiprocessors
    reported.float16_matrix = _vulkan.MatrixShape(8 if "Intel" in name else 16, 16, 16)
    return _vulkan.with_vendor_rules(reported, CHIPS[name])


@contextlib.contextmanager
def impersonating(name, multiprocessors=16):
    """This device, with the budgets from which that chip's shapes and splits follow."""
    limits, theirs = device_limits(), limits_of(name)
    limits.few_shapes, limits.multiprocessors = False, multiprocessors
    for field in ("budget", "backward_budget", "turns_tiles"):
        setattr(limits, field, getattr(theirs, field))
    with use_limits(limits):
        yield


def exercise(dtype, width):
    q, (_, k, v) = random(4, 150, width, dtype=dtype), operands((2,), 0, 600, width, dtype=dtype)
    options = {"attn_mask": random(150, 600), "window": (90, 500), "dropout_p": 0.1, "softcap": 9.0}
    check(GPU, q, k, v, enable_gqa=True, return_lse=True, **options)
    check(GPU, q[:, :1].detach(), k.detach(), v.detach(), enable_gqa=True)
    check_product(270, 140, 1100, dtype)


@pytest.mark.parametrize(
    ("name", "registers", "subgroup", "multiplies", "layout"),
    [
        ("NVIDIA Turing", 255, 32, True, None),
        ("NVIDIA Ampere", 255, 32, True, (False, IN_PLACE)),
        ("AMD RDNA 2", 192, 32, False, None),
        ("AMD RDNA 3", 192, 32, True, (True, SWAP_HALVES)),
        ("AMD RDNA 4", 192, 32, True, (True, IN_PLACE)),
        ("Intel Alchemist", 64, 16, False, None),
        ("Intel Xe2", 128, 16, True, (False, IN_PLACE)),
    ],
)
def test_vendor_rules(name, registers, subgroup, multiplies, layout):
    limits = limits_of(name)
    assert (limits.budget.registers, limits.subgroup) == (registers, subgroup)
    assert (limits.float16_matrix is not None) == multiplies
    assert (limits.layout and (limits.layout.transposed, limits.layout.handover)) == layout


def test_small_gpus_get_short_submissions():
    vega = limits_of("AMD RDNA 2", _vulkan.DeviceKind.integrated, 8).work_per_submission
    assert vega <= 2e9 < limits_of("AMD RDNA 3", multiprocessors=96).work_per_submission <= 2e11


@pytest.mark.parametrize(
    ("statistics", "spills"),
    [
        ({"VGPRs": 256, "Spilled VGPRs": 0, "Scratch size": 0, "LDS size": 9}, False),
        ({"Spilled SGPRs": 2}, True),
        ({"Scratch Memory Size": 64}, True),
        ({"Register Count": 255, "Local Memory Size": 2**36 + 16}, True),
        ({"Register Count": 128, "Local Memory Size": 2**36}, False),
        ({"Spills to reg": 60, "Spills to memory": 0, "SLM size": 0}, False),
        ({"SLM size": 48}, True),
    ],
)
def test_each_driver_s_word_for_a_spill(statistics, spills):
    assert (_vulkan.spills_in(statistics) > 0) == spills


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("name", "dtype", "width"),
    [
        ("NVIDIA Ampere", torch.float32, 64),
        ("AMD RDNA 2", torch.bfloat16, 40),
        ("AMD RDNA 3", torch.float16, 16),
        ("Intel Alchemist", torch.float32, 80),
    ],
)
@pytest.mark.long
def test_a_gpu_s_shapes_and_splits(name, dtype, width):
    with impersonating(name), launched_shaders() as ran:
        exercise(dtype, width)
    assert {"attention_cover", "epilogue"} <= {shader.name for shader in ran}
    tiled = [shader.tiling for shader in ran if shader.name.endswith(("ward", "matmul"))]
    assert all(tiling["options"] >= 0 for tiling in tiled), "options are constants on a GPU"
    assert any(tiling["options"] & 2 for tiling in tiled), "some sum is split"


@pytest.mark.vulkan
@pytest.mark.parametrize(("width", "flow"), [(64, DIRECT), (576, CHUNKED)])
def test_decoding_halves_with_few_registers(width, flow):
    q, k, v = (t.detach() for t in operands((2,), 2, 90, width, dtype=torch.bfloat16))
    with impersonating("Intel Alchemist"), launched_shaders() as ran:
        check(GPU, q, k, v)
    assert [s.tiling["flow"] for s in ran if s.name == "attention_forward"] == [flow]


@pytest.mark.vulkan
@pytest.mark.long
def test_shared_memory_that_is_no_power_of_two():
    """NVIDIA's GPUs have 48 KiB, and half of that limits a team on lavapipe in the same way."""
    limits = device_limits()
    limits.shared_bytes = 24576
    with use_limits(limits):
        check(GPU, *operands((), 40, 50, 128, dtype=torch.float64))


@pytest.mark.vulkan
@pytest.mark.parametrize("bits", [128, 512])
@pytest.mark.long
def test_other_subgroup_sizes(bits):
    if device_limits().kind != _vulkan.DeviceKind.software:
        pytest.skip("only lavapipe has a choice of them")
    code = f"""
        import torch
        from test_gpus import device_limits, exercise, impersonating
        assert device_limits().subgroup == {bits // 32}
        with impersonating("Apple"):
            exercise(torch.float16, 24)
    """
    run_python(code, {"LP_NATIVE_VECTOR_WIDTH": str(bits), "FLASH_EXT_VULKAN_MATRIX": "0"})


@pytest.fixture
def matrix_limits():
    limits = device_limits()
    if limits.layout is None:
        pytest.skip("attention has no matrix units here")
    return limits


@pytest.mark.vulkan
def test_a_wrong_layout_is_found_out(matrix_limits):
    with use_limits(matrix_limits):
        assert _vulkan.checked_limits(0).layout.handover == matrix_limits.layout.handover
    matrix_limits.layout = _vulkan.MatrixLayout(2, 2, 2, False, IN_PLACE)
    with use_limits(matrix_limits):
        assert _vulkan.checked_limits(0).layout is None


@pytest.mark.vulkan
@pytest.mark.long
def test_the_transposed_layout_through_shared_memory(matrix_limits):
    """On lavapipe, this runs the scores as AMD's GPUs do."""
    matrix_limits.layout.transposed, matrix_limits.layout.handover = True, THROUGH_SHARED
    with use_limits(matrix_limits), launched_shaders() as ran:
        assert _vulkan.checked_limits(0).layout.transposed
        q, k, v = operands((2,), 50, 70, 24, dtype=torch.float16)
        check(GPU, q, k, v, is_causal=True, dropout_p=0.2, attn_mask=random(50, 70))
    assert all(shader.tiling["transposed"] for shader in ran if shader.name.endswith("ward"))


@pytest.mark.vulkan
@pytest.mark.long
def test_a_shape_that_spills_gives_way_to_a_smaller_one():
    run_python("""
        import torch
        from flash_ext.vulkan.extension import _vulkan
        from test_gpus import GPU, check, impersonating, operands
        with impersonating("AMD RDNA 2"):
            _vulkan.simulate_spills(1)
            check(GPU, *(t.detach() for t in operands((64,), 130, 70, 32)))
        first, second = (s for s in _vulkan.compiled_shaders(0) if s.name == "attention_forward")
        assert (first.spills, first.launches, second.spills, second.launches) == (1, 0, 0, 1)
    """)


@pytest.mark.vulkan
def test_doubles_are_cut_into_more_submissions():
    def submissions(dtype):
        x = torch.ones(256, 256, dtype=dtype, device=GPU)
        before = vulkan.statistics()["submissions"]
        assert (x @ x).cpu().eq(256).all()
        return vulkan.statistics()["submissions"] - before

    limits = device_limits()
    if not limits.float64:
        pytest.skip("the device has no float64")
    limits.work_per_submission = 1e8
    with use_limits(limits):
        assert submissions(torch.float32) <= 4 < 10 < submissions(torch.float64)


@pytest.mark.vulkan
@pytest.mark.long
def test_the_last_resort_against_spills_has_the_forwards_scores():
    """They are so large here that one bit of difference would ruin the gradients."""
    run_python("""
        from test_gpus import GPU, _vulkan, check, device_limits, launched_shaders, operands
        from test_gpus import use_limits
        q, k, v = operands((), 40, 50, 64)
        limits = device_limits()
        limits.few_shapes, limits.budget.registers, limits.backward_budget.registers = False, 33, 33
        with use_limits(limits), launched_shaders() as ran:
            check(GPU, q.detach(), k.detach(), v.detach(), scale=1e4)
            _vulkan.simulate_spills(1)
            check(GPU, q, k, v, scale=1e4)
        rolled = [shader.name for shader in ran if shader.tiling["options"] & 1024]
        assert rolled == ["attention_backward"], [shader.tiling for shader in ran]
    """)


@pytest.mark.vulkan
def test_the_driver_s_memory_budget_is_a_limit():
    run_python("""
        import pytest, torch
        from flash_ext.vulkan.extension import _vulkan
        _vulkan.statistics(0)  # opens the device, which may not have that extension
        _vulkan.simulate_memory_budget(100 << 20)
        with pytest.raises(torch.OutOfMemoryError, match="100 MiB left in the driver's budget"):
            torch.empty(200 << 20, dtype=torch.uint8, device="vulkan")
        assert torch.ones(50 << 20, dtype=torch.uint8, device="vulkan")[-1].item() == 1
    """)


@pytest.mark.vulkan
def test_subnormal_halves_survive():
    tiny = torch.arange(-640, 640).mul(2.0**-24).half().view(40, 32)
    there = tiny.to(GPU)
    assert torch.equal(there.float().cpu(), tiny.float())
    assert torch.equal((there + there).cpu(), tiny + tiny)
    identity = torch.eye(32).half().to(GPU)
    assert torch.equal((there @ identity).cpu(), tiny)
    assert torch.equal((there[:1] @ identity).cpu(), tiny[:1])


@pytest.mark.vulkan
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_division_is_rounded_correctly(dtype):
    whole = torch.arange(1, 400, dtype=dtype)
    a, b = whole[:, None] * whole, whole.expand(399, 399)
    assert torch.equal((a.to(GPU) / b.to(GPU)).cpu(), a / b)
    assert all(torch.ones(n, dtype=dtype, device=GPU).mean().item() == 1 for n in range(1, 130))
    top, inf = torch.finfo(dtype).max, torch.inf
    edges = [[top, 1, 0, inf, 1, -0.0, 600], [top, 0, 0, 2, inf, 3, top / 2]]
    a, b = torch.tensor(edges, dtype=dtype)
    torch.testing.assert_close((a.to(GPU) / b.to(GPU)).cpu(), a / b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.vulkan
def test_logarithms_near_one_keep_their_digits():
    x = torch.cat([1 + torch.arange(-500, 500) * 2.0**-20, torch.linspace(0.4, 2.2, 999)])
    torch.testing.assert_close(x.to(GPU).log().cpu(), x.log(), rtol=5e-7, atol=0)
    base = torch.tensor([0.999])
    torch.testing.assert_close(base.to(GPU).pow(1000).cpu(), base.pow(1000), rtol=5e-7, atol=0)
