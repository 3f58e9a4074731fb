"""`torch.nn.attention.varlen` on the CPU."""

import inspect

import pytest
import torch
from oracle import random, varlen_definition
from torch.nn.attention import varlen

import flash_ext

KEYWORDS = inspect.signature(varlen.varlen_attn).parameters  # torch 2.11 has fewer
OF_Q, OF_K = (torch.tensor(cuts, dtype=torch.int32) for cuts in ([0, 3, 3, 40], [0, 9, 12, 60]))


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 2)])
def test_results_and_gradients(window):
    options = {"scale": 0.3} | ({"enable_gqa": True} if "enable_gqa" in KEYWORDS else {})
    q, k, v = random(40, 4 if "enable_gqa" in options else 2, 8), random(60, 2, 8), random(60, 2, 8)
    with flash_ext.override_sdpa(), torch.autocast("cpu"):  # which it does not follow
        out = varlen.varlen_attn(q, k, v, OF_Q, OF_K, 37, 48, window_size=window, **options)
    window = [None if side < 0 else side for side in window]
    exact = varlen_definition(q, k, v, OF_Q, OF_K, window=window, align="bottom_right", **options)
    torch.testing.assert_close(
        *[(o, *torch.autograd.grad(o.square().sum(), (q, k, v))) for o in (out, exact)]
    )


@pytest.mark.skipif("block_table" not in KEYWORDS, reason="this torch has no caches")
@pytest.mark.parametrize("has_pages", [False, True])
def test_caches(has_pages):
    q, (k, v), used = torch.randn(40, 2, 8), torch.randn(2, 60, 2, 8), torch.tensor([4, 0, 41])
    rows = torch.cat([torch.arange(4), torch.arange(12, 53)])
    exact = varlen_definition(q, k[rows], v[rows], OF_Q, torch.tensor([0, 4, 4, 45]))
    table = torch.arange(12) + torch.tensor([[0], [0], [3]]) if has_pages else None
    k, v = (t.view(15, 4, 2, 8) if has_pages else t for t in (k, v))
    arguments, out = (q, k, v, OF_Q, None if has_pages else OF_K, 37, 48), torch.empty_like(q)
    with flash_ext.override_sdpa():
        result = varlen.varlen_attn(*arguments, seqused_k=used, block_table=table)
        varlen.varlen_attn_out(out, *arguments, seqused_k=used, block_table=table)
    torch.testing.assert_close((result, out), (exact, exact))


def test_it_needs_the_override():
    x = torch.randn(40, 2, 8)
    with flash_ext.override_sdpa():
        pass
    with pytest.raises(NotImplementedError, match="override_sdpa"):
        varlen.varlen_attn(x, x, x, OF_Q, OF_Q, 37, 37)
