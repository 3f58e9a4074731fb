"""The functions of flash-attn."""

import inspect

import pytest
import torch
from test_varlen import offsets

from flash_ext import flash_attn, reference


def test_flash_attn_conventions(device):
    q, k, v, slopes = (
        torch.randn(2, 5, 4, 8),
        torch.randn(2, 9, 2, 8),
        torch.randn(2, 9, 2, 8),
        torch.rand(4),
    )
    exact, exact_lse = reference.attention(
        *(t.transpose(1, 2) for t in (q, k, v)),
        is_causal=True,
        scale=0.3,
        enable_gqa=True,
        align="bottom_right",
        window=(3, None),
        softcap=2.0,
        alibi_slopes=slopes,
        return_lse=True,
    )
    exact = exact.transpose(1, 2)
    q, k, v, slopes = (t.to(device) for t in (q, k, v, slopes))
    options = (0.0, 0.3, True, (3, -1), 2.0, slopes)
    kv, cu = torch.stack([k, v], 2), (offsets([5, 5]).to(device), offsets([9, 9]).to(device), 5, 9)

    out, lse, _ = flash_attn.flash_attn_func(q, k, v, *options, return_attn_probs=True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), (exact, exact_lse))
    assert out.is_contiguous()
    torch.testing.assert_close(flash_attn.flash_attn_kvpacked_func(q, kv, *options).cpu(), exact)
    q, k, v, kv = (t.flatten(0, 1) for t in (q, k, v, kv))
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, *cu, *options, False, True)
    torch.testing.assert_close(
        (out.cpu(), lse.cpu()), (exact.flatten(0, 1), exact_lse.transpose(0, 1).flatten(1))
    )
    out = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *cu, *options)
    torch.testing.assert_close(out.cpu(), exact.flatten(0, 1))


def test_flash_attn_qkv_packed():
    qkv = torch.randn(2, 6, 3, 4, 8)
    exact = reference.attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)
    torch.testing.assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, causal=True), exact)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), offsets([6, 6]), 6, causal=True
    )
    torch.testing.assert_close(out, exact.flatten(0, 1))


def test_flash_attn_refuses_paged_caches():
    x, cu = torch.randn(4, 1, 8), offsets([4])
    with pytest.raises(ValueError, match="block_table"):
        flash_attn.flash_attn_varlen_func(x, x, x, cu, cu, 4, 4, block_table=cu)


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_the_signature_shows_each_option(name):
    """Model code looks there before it passes `window_size`."""
    parameters = list(inspect.signature(getattr(flash_attn, name)).parameters)
    assert parameters[parameters.index("dropout_p") :][:8] == [
        *("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"),
        *("deterministic", "return_attn_probs"),
    ]
