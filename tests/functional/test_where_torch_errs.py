"""Inputs on which torch 2.13's own CPU attention goes wrong."""

import pytest
import torch
from oracle import check, evaluate, operands, random

import flash_ext
from flash_ext import scaled_dot_product_attention as attention


@pytest.mark.parametrize("bias", [torch.finfo(torch.float32).min, -1e9])
@pytest.mark.parametrize("keys", [6, 300])
def test_a_row_under_a_huge_bias_is_the_mean_of_the_values(backend, bias, keys):
    q, k, v = operands((), 6, keys, 8)
    mask = torch.zeros(6, keys)
    mask[0] = bias
    arguments = {"query": q, "key": k, "value": v, "attn_mask": mask}
    ours = evaluate(attention, arguments, lambda t: t.detach().to(backend))
    torch.testing.assert_close(ours["out"][0], v.mean(0))
    torch.testing.assert_close(
        ours, evaluate(flash_ext.reference.attention, arguments, torch.Tensor.detach)
    )


@pytest.mark.parametrize("scale", [0, -0.5])
def test_causal_with_a_scale_that_is_not_positive(backend, scale):
    check(backend, *operands((2,), 40, 40, 8), is_causal=True, scale=scale)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_float32_mask_with_other_inputs(backend, dtype):
    check(backend, *operands((2,), 20, 20, 8, dtype=dtype), attn_mask=random(20, 20))


@pytest.mark.parametrize("keys", [3, 100])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_poisoned_query_spoils_its_own_row_alone(backend, keys, poison):
    q, k, v = (t.detach() for t in operands((2,), 20, keys, 8))
    clean = attention(*(t.to(backend) for t in (q, k, v))).cpu()
    q[0, 4] = poison
    clean[0, 4] = torch.nan
    out = attention(*(t.to(backend) for t in (q, k, v))).cpu()
    torch.testing.assert_close(out, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("as_float", [False, True])
def test_a_hidden_key_may_be_nan(backend, as_float):
    q, k, v = (t.detach() for t in operands((), 20, 30, 8))
    keep = torch.arange(30) < 25
    mask = torch.zeros(30).masked_fill(~keep, -torch.inf) if as_float else keep
    k[25:] = torch.nan
    out = attention(*(t.to(backend) for t in (q, k, v, mask))).cpu()
    torch.testing.assert_close(out, flash_ext.reference.attention(q, k[:25], v[:25]))


def test_key_and_value_of_different_lengths():
    with pytest.raises(ValueError, match=r"key \(7, 8\) and value \(4, 8\)"):
        attention(random(5, 8), random(7, 8), random(4, 8))
