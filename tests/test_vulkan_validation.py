"""A training step under Khronos's validation layers, with their synchronisation checks."""

import os

import pytest
from backends import run_python

# A conda-forge environment that holds vulkan-validation-layers.
PREFIX = os.environ.get("FLASH_EXT_VALIDATION_PREFIX")


@pytest.mark.vulkan
@pytest.mark.skipif(not PREFIX, reason="FLASH_EXT_VALIDATION_PREFIX names no validation layers")
def test_the_layers_find_nothing():
    environment = {
        # Without its own C++ library, the layer silently fails to load beside torch.
        "LD_PRELOAD": f"{PREFIX}/lib/libstdc++.so.6",
        "LD_LIBRARY_PATH": f"{PREFIX}/lib",
        "VK_ADD_LAYER_PATH": f"{PREFIX}/share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_VALIDATE_SYNC": "1",
        "VK_LOADER_DEBUG": "layer",
    }
    code = """
        import torch, flash_ext
        from test_vulkan_device import take, training, vulkan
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
    result = run_python(code, environment)
    assert 'Insert instance layer "VK_LAYER_KHRONOS_validation"' in result.stderr
    assert "Validation Error" not in result.stdout + result.stderr, result.stdout
