"""Packed sequences, nested tensors, and the flash-attn adapters."""

from itertools import accumulate

import pytest
import torch
from harness import runs_kernel
from oracle import check_varlen, random

import flash_ext
from flash_ext import reference


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


OPTIONS = {
    "plain": lambda: {},
    "causal with dropout": lambda: {"is_causal": True, "dropout_p": 0.2},
    "bottom right": lambda: {"is_causal": True, "align": "bottom_right", "return_lse": True},
    "all": lambda: {
        "window": (20, 3),
        "alibi_slopes": torch.rand(7, 4),
        "softcap": 2.0,
        "sinks": random(4),
        "return_lse": True,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("padding", [0, 5])
def test_uneven_and_empty_sequences(backend, name, dtype, padding):
    cu_q, cu_k = offsets([3, 0, 140, 1, 17, 0, 9]), offsets([3, 20, 150, 70, 0, 0, 4])
    q = random(cu_q[-1] + padding, 4, 8, dtype=dtype)
    k, v = (random(cu_k[-1] + padding, 2, width, dtype=dtype) for width in (8, 12))
    check_varlen(
        backend,
        q,
        k,
        v,
        cu_seq_q=cu_q,
        cu_seq_k=cu_k,
        enable_gqa=True,
        block_size=(32, 48),
        **OPTIONS[name](),
    )


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_sequences(backend, tokens):
    q, k, v = (random(tokens, 2, 4) for _ in range(3))
    check_varlen(backend, q, k, v, cu_seq_q=offsets([]), cu_seq_k=offsets([]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0, 6, 4, 9], "cu_seq_k decreases from 6 to 4 at index 2"),
        ([0, 2, 4, 10], "cu_seq_k ends at 10, but there are only 9 tokens"),
        ([2, 4, 6, 9], "cu_seq_k must start at 0, not 2"),
        ([0, 9], "cu_seq_q has 4 offsets, but cu_seq_k has 2"),
        ([0.0, 3, 6, 9], "cu_seq_k must be a vector .* not torch.float32"),
    ],
)
def test_bad_offsets(backend, bad, message):
    x = torch.randn(9, 2, 4, device=backend)
    with pytest.raises(RuntimeError, match=message):
        flash_ext.varlen_attention(x, x, x, offsets([3, 3, 3]), torch.tensor(bad))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_in_the_function(layout):
    parts = [random(length, 2, 8) for length in (5, 40, 1)]
    x = torch.nested.as_nested_tensor(parts, layout=layout).transpose(1, 2)
    with runs_kernel():
        out = flash_ext.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert out.layout == layout
    exact = [reference.attention(*[part.transpose(0, 1)] * 3, is_causal=True) for part in parts]
    torch.testing.assert_close(
        list((out + x).unbind()), [e + p.transpose(0, 1) for e, p in zip(exact, parts, strict=True)]
    )
    losses = (sum(o.square().sum() for o in outs) for outs in (out.unbind(), exact))
    torch.testing.assert_close(*(torch.autograd.grad(loss, parts) for loss in losses))


def test_the_logsumexp_of_jagged_tensors():
    x = torch.nested.nested_tensor(
        [torch.randn(n, 2, 8) for n in (5, 9)], layout=torch.jagged
    ).transpose(1, 2)
    _, lse = flash_ext.scaled_dot_product_attention(x, x, x, return_lse=True)
    torch.testing.assert_close(
        list(lse.unbind()), [reference.attention(p, p, p, return_lse=True)[1] for p in x.unbind()]
    )
