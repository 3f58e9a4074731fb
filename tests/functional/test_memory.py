"""Memory is linear in the length."""

import pytest
import torch
from harness import peak_mib
from oracle import operands, random

import flash_ext
from flash_ext import scaled_dot_product_attention as attention

N = 6144  # one head's scores would take 144 MiB, and a boolean mask 36


def step(q, k, v, **options):
    return lambda: attention(q, k, v, **options).sum().backward()


CASES = {
    "dropout": lambda n: step(*operands((1, 1), n, n, 8), dropout_p=0.1),
    "a value width of its own": lambda n: step(*operands((1, 1), n, n, 8, 4)),
    "a mask with a gradient": lambda n: step(*operands((1, 2), n, n, 8), attn_mask=random(2, 1, n)),
    "three dimensions": lambda n: step(
        *operands((2,), n, n, 8), attn_mask=torch.rand(2, 1, n) > 0.5
    ),
    "five dimensions": lambda n: step(
        *operands((2, 1, 2), n, n, 2), attn_mask=random(2, 1, 1, n, 1)
    ),
    "an expanded mask": lambda n: step(
        *operands((), n, n, 8), attn_mask=torch.zeros(n).expand(n, n)
    ),
    "a huge block size": lambda n: step(*operands((), n, n, 8), block_size=(10**9, 10**9)),
    "a window": lambda n: step(
        *operands((), n, n, 8), window=(100, 0), alibi_slopes=torch.ones(())
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(name):
    torch.set_num_threads(2)
    CASES[name](64)()
    assert peak_mib(CASES[name](N)) < 12


@pytest.mark.parametrize("threads", [2, 16])
def test_overhead_beyond_results_at_16384_tokens(threads):
    torch.set_num_threads(threads)
    q, k, v = operands((1, 4), 16384, 16384, 64)
    out_grad, padding = torch.randn(q.shape), torch.arange(16384) < 1000
    peak = peak_mib(
        lambda: torch.autograd.grad(attention(q, k, v, padding, 0.1), (q, k, v), out_grad)
    )
    assert peak - 4 * q.nbytes / 2**20 < 32


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_layer_neither_merges_nor_copies_its_masks(mode):
    torch.set_num_threads(2)
    layer = flash_ext.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    x = torch.randn(2, N, 8)
    with mode():
        mask, padding = torch.ones(N, N, dtype=torch.bool).triu(1), torch.rand(2, N) > 0.5
    layer(x[:, :8]).sum().backward()
    assert peak_mib(lambda: layer(x, mask, padding).sum().backward()) < 16


@pytest.mark.long
def test_memory_is_flat_over_ten_thousand_calls():
    q, k, v = operands((2,), 20, 20, 8)
    run = step(q, k, v, attn_mask=random(20, 20), dropout_p=0.1)
    layer = flash_ext.TransformerEncoderLayer(16, 2, 16, activation="gelu")

    def calls(count):
        for index in range(count):
            run()
            if index % 10 == 0:
                layer(torch.ones(20, 16)).sum().backward()

    calls(100)
    assert peak_mib(lambda: calls(10_000)) < 2
