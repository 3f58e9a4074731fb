"""The weights that `MultiheadAttention` returns come from our kernels."""

import pytest
import torch
from harness import BACKENDS, peak_mib, runs_kernel
from layers import HEADS, WIDTH, assert_same, tokens, twins

import flash_ext

pytestmark = pytest.mark.usefixtures("_no_fast_path")
on_native_kernels = pytest.mark.parametrize(
    "backend", [name for name in BACKENDS if name != "portable"], indirect=True
)


def modules(dtype=torch.float64, **options):
    return twins("MultiheadAttention", WIDTH, HEADS, batch_first=True, dtype=dtype, **options)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (3, 250), (70, 1), (130, 217)])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@on_native_kernels
def test_against_torch(backend, queries, keys, average, masked, dtype):
    x, memory, masks = tokens(2, queries, dtype=dtype), tokens(2, keys, dtype=dtype), {}
    if masked:
        bias = torch.randn(queries, keys, dtype=dtype)
        bias = bias.masked_fill(torch.ones(queries, keys).triu(40).bool(), -torch.inf)
        padding = torch.where(torch.arange(keys) > torch.tensor([[30], [999]]), -torch.inf, 0.5)
        masks = {"attn_mask": bias.requires_grad_(), "key_padding_mask": padding.to(dtype)}
    pair = modules(dtype)
    assert_same(*pair, x, memory, memory, device=backend, average_attn_weights=average, **masks)


def test_they_come_from_our_operator(device):
    module, x = modules()[0].to(device), tokens().to(device)
    with runs_kernel(), torch.profiler.profile() as profile:
        module(x, x, x)
    names = {event.name for event in profile.events()}
    assert "flash_ext::attention_with_weights" in names
    assert not any("softmax" in name for name in names)


def test_the_operator_is_well_formed():
    x = torch.randn(2, 3, 5, 4)
    for average in (False, True):
        torch.library.opcheck(torch.ops.flash_ext.attention_with_weights, (x, average, x, x, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_native_kernels
def test_half_types(backend, dtype):
    ours, theirs = twins("MultiheadAttention", 64, 2, dtype=dtype)
    x = torch.randn(70, 2, 64, dtype=dtype)
    weights = ours.to(backend)(*[x.to(backend)] * 3)[1].cpu()
    exact = theirs.double()(*[x.double()] * 3)[1]
    assert weights.dtype == dtype
    assert (weights - exact).abs().max() < 2 * torch.finfo(dtype).eps * exact.max()


def test_with_dropout_they_are_the_weights_that_gave_the_result(device):
    module = modules(dropout=0.4)[0].to(device)
    x = tokens(2, 40).detach().to(device)
    results = []
    for average in (True, False):
        torch.manual_seed(0)
        results.append(module(x, x, x, average_attn_weights=average))
    (_, mean), (out, weights) = results
    values = torch.nn.functional.linear(x, module.in_proj_weight, module.in_proj_bias).chunk(3, -1)[
        2
    ]
    heads = weights @ values.unflatten(-1, (HEADS, -1)).transpose(1, 2)
    torch.testing.assert_close(module.out_proj(heads.transpose(1, 2).flatten(2)).cpu(), out.cpu())
    torch.testing.assert_close(weights.mean(1).cpu(), mean.cpu())
    assert 0.37 < (weights == 0).cpu().double().mean() < 0.43


def test_first_and_second_derivatives_with_dropout():
    module, x = modules(dropout=0.3)[0], tokens(1, 3)

    def weights(x):
        torch.manual_seed(0)
        return module(x, x, x)[1]

    assert torch.autograd.gradcheck(weights, x)
    assert torch.autograd.gradgradcheck(weights, x)


def test_the_mean_is_taken_without_storing_each_head():
    module, x = flash_ext.MultiheadAttention(128, 16), torch.randn(1024, 128)
    module(x, x, x)
    assert peak_mib(lambda: module(x, x, x)) < 12  # the mean has 4 MiB, and the heads 64
