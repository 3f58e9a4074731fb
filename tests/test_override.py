"""Torch's own SDPA on our kernels, and ours on torch's CUDA kernels."""

from unittest import mock

import pytest
import torch
from backends import runs_kernel
from layers import layers, tokens
from oracle import operands
from torch.nn import attention
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import flash_ext
from flash_ext import cuda, reference
from flash_ext.problem import Problem

Q, K, V = operands((2, 2), 9, 20, 8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3, "is_causal": True, "scale": -1.0}])
def test_calls_reach_our_kernel(mode, options):
    exact = reference.attention(Q, K, V, **options)
    torch.manual_seed(0)
    with flash_ext.override_sdpa(), mode(), runs_kernel():
        out = F.scaled_dot_product_attention(Q, K, V, **options)
    torch.testing.assert_close(out, exact)
    if mode is torch.enable_grad:
        torch.testing.assert_close(*(torch.autograd.grad(o.sum(), (Q, K, V)) for o in (out, exact)))


def test_an_unfused_result_can_still_be_viewed_and_changed():
    x = Q.transpose(1, 2)
    with flash_ext.override_sdpa(), runs_kernel():
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).view(-1).mul_(2).sum().backward()


def test_torchs_layer_in_eval():
    layer, x = layers()[1].eval(), tokens()
    with torch.no_grad():
        with flash_ext.override_sdpa(), runs_kernel():
            out = layer(x)
        torch.testing.assert_close(out, layer(x))


def test_everything_is_restored_even_after_an_error():
    with pytest.raises(KeyError), flash_ext.override_sdpa():  # noqa: PT012
        with flash_ext.override_sdpa():
            pass
        with runs_kernel():
            F.scaled_dot_product_attention(Q, K, V)
        raise KeyError
    assert torch.backends.mha.get_fastpath_enabled()
    with runs_kernel(False):
        F.scaled_dot_product_attention(Q, K, V).sum().backward()


def test_the_math_back_end_is_honoured():
    with (
        flash_ext.override_sdpa(),
        attention.sdpa_kernel(attention.SDPBackend.MATH),
        runs_kernel(False),
    ):
        out = F.scaled_dot_product_attention(Q, K, V)
    torch.testing.assert_close(
        *(torch.autograd.grad(o.sum(), Q) for o in (out, reference.attention(Q, K, V)))
    )


def test_under_autocast_and_function_transforms():
    def gradient(function):
        return torch.func.grad(lambda q: function(q, K, V).square().sum())(Q)

    with flash_ext.override_sdpa():
        with runs_kernel():
            torch.testing.assert_close(
                gradient(F.scaled_dot_product_attention), gradient(reference.attention)
            )
        with runs_kernel(), torch.autocast("cpu"):
            assert F.scaled_dot_product_attention(Q, K, V).dtype == torch.bfloat16


def test_torchs_registry():
    attention.activate_flash_attention_impl("flash_ext")
    with runs_kernel():
        F.scaled_dot_product_attention(Q, K, V)
    attention.restore_flash_attention_impl()
    with runs_kernel(False):
        F.scaled_dot_product_attention(Q, K, V)


@pytest.mark.parametrize(
    ("make", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_causal_bias(make, align):
    exact = reference.attention(Q, K, V, is_causal=True, align=align)
    torch.testing.assert_close(flash_ext.scaled_dot_product_attention(Q, K, V, make(9, 20)), exact)
    with flash_ext.override_sdpa(), runs_kernel():
        torch.testing.assert_close(F.scaled_dot_product_attention(Q, K, V, make(9, 20)), exact)
    with pytest.raises(ValueError, match=r"CausalBias for lengths \(9, 9\), not \(9, 20\)"):
        flash_ext.scaled_dot_product_attention(Q, K, V, make(9, 9))


@pytest.mark.parametrize(
    ("fields", "covered"),
    [
        ({}, True),
        ({"right": 0}, True),
        ({"mask": torch.arange(20) > 12, "true_blocks": True}, True),
        ({"right": 0, "bottom_right": True}, False),
        ({"right": 0, "scale": -1.0}, False),
        ({"left": 3}, False),
        ({"softcap": 1.0}, False),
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
        torch.testing.assert_close(out, flash_ext.functional.solve(problem)[0])
