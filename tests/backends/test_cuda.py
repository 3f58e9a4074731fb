"""What is handed to torch's kernels on other devices, which are mocked here."""

import contextlib
from unittest import mock

import pytest
import torch
from harness import runs_kernel
from oracle import operands
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flash_ext
from flash_ext._arguments.autocast import autocast_dtype
from flash_ext._backends import cuda
from flash_ext._ops.attention_function import attend
from flash_ext._problem import Problem

Q, K, V = operands((2, 2), 9, 20, 8)


@pytest.mark.parametrize(
    ("fields", "covered"),
    [
        ({}, True),
        ({"right": 0}, True),
        ({"mask": torch.arange(20) > 12, "true_blocks": True}, True),
        ({"right": 0, "bottom_right": True}, False),
        ({"right": 0, "scale": -1.0}, False),
        ({"left": 3}, False),
        ({"lse_wanted": True}, False),
        ({"softcap": 1.0}, False),
        ({"right": 0, "first_query": 3}, False),
        ({"block_queries": 16, "block_keys": 16}, False),
        ({"mask": torch.zeros(20, requires_grad=True)}, False),
    ],
)
def test_what_is_handed_to_torchs_fused_kernels(fields, covered):
    problem = Problem(Q, K, V, **fields)
    assert cuda.fused_attention(problem) is None  # torch itself declines CPU tensors
    with mock.patch("torch.backends.cuda.can_use_flash_attention", return_value=True):
        out = cuda.fused_attention(problem)
    assert (out is not None) == covered
    if covered:
        torch.testing.assert_close(out, attend(problem)[0])


@contextlib.contextmanager
def as_if_on_cuda():
    """Gives the mock that stands for torch's fused kernels."""
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.backends.cuda.can_use_flash_attention", return_value=True),
        mock.patch.object(F, "scaled_dot_product_attention", wraps=sdpa) as fused,
    ):
        yield fused


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_deterministic_call_avoids_torchs_fused_kernels(deterministic):
    qkv = torch.randn(2, 9, 3, 2, 8)
    with as_if_on_cuda() as fused, runs_kernel(deterministic):
        out = flash_ext.flash_attn.flash_attn_qkvpacked_func(qkv, deterministic=deterministic)
    assert fused.called != deterministic
    torch.testing.assert_close(out, flash_ext.flash_attn.flash_attn_qkvpacked_func(qkv))


def test_torchs_fused_kernels_get_no_tangent_and_no_expanded_mask():
    with as_if_on_cuda() as fused:
        torch.func.jvp(lambda q: flash_ext.scaled_dot_product_attention(q, K, V), (Q,), (Q,))
        assert not fused.called
        flash_ext.scaled_dot_product_attention(Q, K, V, (torch.arange(20) > 3).expand(2, 2, 9, 20))
    assert fused.call_args.args[3].shape == (1, 1, 1, 20)


@pytest.mark.parametrize("device", ["mps", "xpu", "mtia", "maia", "hpu", "cuda"])
def test_autocast_on_other_devices(device):
    x = mock.Mock(is_cpu=False, device=torch.device(device))
    assert autocast_dtype(x) is None
    torch.set_autocast_enabled(device, True)
    try:
        assert autocast_dtype(x) == torch.get_autocast_dtype(device)
        assert autocast_dtype(Q) is None
    finally:
        torch.set_autocast_enabled(device, False)
