"""Programs under Khronos's validation layers."""

import os

import pytest
from harness import run_python

# A conda-forge environment that holds vulkan-validation-layers.
PREFIX = os.environ.get("FLASH_EXT_VALIDATION_PREFIX")
pytestmark = [
    pytest.mark.vulkan,
    pytest.mark.skipif(not PREFIX, reason="FLASH_EXT_VALIDATION_PREFIX names no validation layers"),
]


def validate(code, **settings):
    environment = {
        # Without its own C++ library, the layer silently fails to load beside torch.
        "LD_PRELOAD": f"{PREFIX}/lib/libstdc++.so.6",
        "LD_LIBRARY_PATH": f"{PREFIX}/lib",
        "VK_ADD_LAYER_PATH": f"{PREFIX}/share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LOADER_DEBUG": "layer",
    }
    result = run_python(code, environment | settings)
    assert 'Insert instance layer "VK_LAYER_KHRONOS_validation"' in result.stderr
    return result.stdout + result.stderr


@pytest.mark.long
def test_a_training_step_is_synchronised():
    code = """
        import torch, flash_ext
        from test_device import take, training, vulkan
        take(training("vulkan"), 3)
        for dtype in (torch.float16, torch.float64):
            x = torch.randn(2, 40, 8, dtype=dtype, device="vulkan", requires_grad=True)
            flash_ext.scaled_dot_product_attention(x, x, x, x @ x.mT).sum().backward()
        big = torch.empty(5_000_000, device="vulkan")
        for value in (1.0, 2.0):
            assert big.copy_(torch.full(big.shape, value)).cpu().mean() == value
        vulkan.device_seconds(big.neg)
        vulkan.empty_cache()
    """
    found = validate(code, VK_LAYER_VALIDATE_SYNC="1")
    assert "Validation Error" not in found, found


# These checks run inside the shaders, and so see buffer addresses. Robustness replaces those of the
# uniform buffers, which crash lavapipe.
IN_SHADERS = {
    "VK_LAYER_GPUAV_ENABLE": "1",
    "VK_LAYER_GPUAV_FORCE_ON_ROBUSTNESS": "1",
    "VK_LAYER_VALIDATE_CORE": "0",
}


@pytest.mark.long
@pytest.mark.minutes
def test_a_gpu_s_shapes_stay_in_bounds():
    code = """
        import torch
        from test_gpus import exercise, impersonating
        with impersonating("AMD RDNA 2"):
            exercise(torch.float32, 24)
    """
    found = validate(code, **IN_SHADERS)
    assert "Validation Error" not in found, found


@pytest.mark.long
@pytest.mark.minutes
def test_the_checks_inside_shaders_can_fail():
    code = """
        import torch, flash_ext.vulkan
        x = torch.empty(1 << 23, device="vulkan")  # which fills its buffer
        torch.ops.aten._reshape_alias(x[-4:], (2, 4), (4, 1)).neg().cpu()
    """
    assert "Validation Error" in validate(code, VK_LAYER_GPUAV_SAFE_MODE="1", **IN_SHADERS)
