"""Sizes and circumstances at the edge of what a program meets."""

import pytest
import torch
from harness import run_python
from oracle import operands

import flash_ext
from flash_ext import reference
from flash_ext import scaled_dot_product_attention as attention


@pytest.mark.parametrize("far_dim", [0, 1])
def test_offsets_past_2_to_the_31(far_dim):
    """Only the pages that are touched become real memory."""
    storage, strides = torch.empty(2**31 + 4096, dtype=torch.float16), [64, 64, 1]
    strides[far_dim] = 2**31
    x = storage.as_strided((2, 2, 16), strides).copy_(torch.randn(2, 2, 16)).requires_grad_()
    near = x.detach().clone().requires_grad_()
    results = [attention(t, t, t, t[..., :2]) for t in (x, near)]
    grads = [torch.autograd.grad(out.sum(), t) for out, t in zip(results, (x, near), strict=True)]
    torch.testing.assert_close((results[0], grads[0]), (results[1], grads[1]), rtol=0, atol=0)


def test_131072_tokens(device):
    q, k, v = operands((), 131072, 131072, 4)
    on_device = [t.to(device) for t in (q, k, v)]
    # The last rows of a window, and one query against every key, can be checked in little memory.
    ours = attention(*on_device, window=(7, 0))[-50:], attention(on_device[0][:1], *on_device[1:])
    tail = reference.attention(q[-57:], k[-57:], v[-57:], window=(7, 0))[7:]
    exact = tail, reference.attention(q[:1].double(), k.double(), v.double()).float()
    torch.testing.assert_close([out.cpu() for out in ours], list(exact))
    losses = (sum(out.square().sum() for out in outs) for outs in (ours, exact))
    torch.testing.assert_close(*(torch.autograd.grad(loss, (q, k, v)) for loss in losses))


@pytest.mark.linux
def test_data_loader_workers():
    x = torch.randn(4, 200, 16)
    expected = attention(x, x, x)  # which starts the parent's threads before it forks
    loader = torch.utils.data.DataLoader(
        x,
        num_workers=2,
        collate_fn=lambda b: attention(b[0], b[0], b[0]),
        multiprocessing_context="fork",
        timeout=60,
    )
    torch.testing.assert_close(torch.stack(list(loader)), expected)


@pytest.mark.linux
def test_scratch_that_cannot_be_allocated_is_an_error():
    """The result fits, and the threads' scratch does not."""
    run_python("""
        import resource, pytest, torch, flash_ext
        torch.set_num_threads(2)
        attention, x = flash_ext.scaled_dot_product_attention, torch.ones(2, 300, 8)
        attention(x, x, x)
        wide = torch.ones(()).expand(2, 300, 2**24)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
        with pytest.raises((MemoryError, RuntimeError), match="memory"):
            attention(wide, wide, x)
        assert attention(x, x, x).mean() == 1
    """)


def test_many_tiny_heads():
    x = torch.randn(100_000, 2, 2)
    torch.testing.assert_close(
        flash_ext.scaled_dot_product_attention(x, x, x), reference.attention(x, x, x)
    )
