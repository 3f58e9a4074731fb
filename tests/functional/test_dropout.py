"""Dropout's rate and independence, read off attention over uniform weights."""

import pytest
import torch

from flash_ext import scaled_dot_product_attention as attention
from flash_ext._ops.linear_function import fused_linear

N = 256


def kept(device, p, heads=8, **options):
    zero = torch.zeros(heads, N, 1, device=device)
    return attention(zero, zero, torch.eye(N).to(device), dropout_p=p, **options).cpu() * N


def deviations(a, b):
    """The correlation of two samples, in standard deviations of that of independent ones."""
    return (
        abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1])
        * a.numel() ** 0.5
    )


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_rate_and_gain(backend, p):
    weights = kept(backend, p)
    assert abs((weights == 0).double().mean() - p) < 4 * (p * (1 - p) / weights.numel()) ** 0.5
    torch.testing.assert_close(weights[weights != 0].unique(), torch.tensor([1 / (1 - p)]))


def test_probability_one_drops_everything(backend):
    assert not kept(backend, 1.0).any()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_independence(p):
    keep = kept("cpu", p) != 0
    for dim in range(3):
        for lag in (1, 2, 3, 7, 16, 64):
            if lag < keep.shape[dim]:
                assert deviations(keep, keep.roll(lag, dim)) < 4.5
    assert deviations(keep, kept("cpu", p) != 0) < 4.5
    assert deviations(keep.triu(1)[:, : N // 2, N // 2 :], keep.mT[:, : N // 2, N // 2 :]) < 4.5
    # Keys that are only combined by XOR would fix a rectangle's fourth corner.
    assert (
        deviations(keep[:, ::2, ::2] ^ keep[:, 1::2, ::2], keep[:, ::2, 1::2] ^ keep[:, 1::2, 1::2])
        < 4.5
    )
    for dim in (1, 2):
        assert 0.85 < keep.double().sum(dim).var() / (N * p * (1 - p)) < 1.15


def test_bits_depend_on_the_seed_alone(backend):
    patterns = []
    for threads, block_size in ((1, None), (3, (16, 48)), (2, (100, 17))):
        torch.set_num_threads(threads)
        torch.manual_seed(5)
        patterns.append(kept(backend, 0.3, block_size=block_size) != 0)
    assert torch.equal(patterns[0], patterns[1])
    assert torch.equal(patterns[0], patterns[2])


def test_no_dropout_leaves_the_generator_alone():
    state = torch.get_rng_state()
    kept("cpu", 0.0)
    assert torch.equal(state, torch.get_rng_state())


def test_the_layers_dropout(device):
    out = fused_linear(torch.ones(8, 64, 1000, device=device), None, dropout_p=0.2).cpu()
    assert out.unique().tolist() == [0, 1.25]
    assert abs((out == 0).double().mean() - 0.2) < 4 * (0.16 / out.numel()) ** 0.5
    assert all(deviations(out, out.roll(1, dim)) < 4.5 for dim in range(3))
