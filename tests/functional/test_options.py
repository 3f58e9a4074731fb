"""Windows, ALiBi, soft-capping, sinks, the logsumexp, and decoding."""

import pytest
import torch
from oracle import check, evaluate, operands, random

import flash_ext
from flash_ext import scaled_dot_product_attention as attention


def test_the_definition_on_a_case_worked_by_hand():
    q, k, v = torch.tensor([[2.0]]), torch.tensor([[9.0], [1.0], [-1.0]]), torch.eye(3)
    out, lse = flash_ext.reference.attention(
        q,
        k,
        v,
        align="bottom_right",
        window=(1, None),
        softcap=4.0,
        alibi_slopes=torch.tensor(0.5),
        sinks=torch.tensor(1.0),
        return_lse=True,
    )
    capped = 4 * torch.tensor(0.5).tanh()
    terms = torch.tensor([-torch.inf, capped - 0.5, -capped, 1.0]).exp()
    torch.testing.assert_close(out[0], terms[:3] / terms.sum())
    torch.testing.assert_close(lse[0], terms.sum().log())


@pytest.mark.parametrize(
    "window", [(0, 0), (5, 0), (17, 40), (None, 3), (70, None), (2**70, 2**70)]
)
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 150), (150, 90), (130, 300)])
def test_windows(backend, window, align, queries, keys):
    def definition(window, **rest):
        return flash_ext.reference.attention(window=[w and min(w, 2**40) for w in window], **rest)

    check(
        backend,
        *operands((2,), queries, keys, 8),
        definition=definition,
        window=window,
        align=align,
        block_size=(48, 32),
    )


OPTIONS = {
    "alibi per head": lambda: {"alibi_slopes": torch.rand(4)},
    "alibi per sample": lambda: {"alibi_slopes": torch.rand(2, 4), "align": "bottom_right"},
    "tight cap": lambda: {"softcap": 0.7, "attn_mask": random(4, 1, 90)},
    "loose cap": lambda: {"softcap": 5000.0},
    "sinks": lambda: {"sinks": random(4), "is_causal": True},
    "extreme sinks": lambda: {
        "sinks": torch.tensor([-torch.inf, -200, 0, 200], requires_grad=True)
    },
    "lse": lambda: {"return_lse": True, "dropout_p": 0.2},
    "a row's bias": lambda: {
        "return_lse": True,
        "sinks": random(4),
        "attn_mask": random(2, 1, 1, 1),
    },
    "all": lambda: {
        "attn_mask": random(4, 1, 90),
        "is_causal": True,
        "align": "bottom_right",
        "window": (40, 9),
        "alibi_slopes": torch.rand(4),
        "softcap": 3.0,
        "sinks": random(4),
        "return_lse": True,
    },
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 3, 100])
def test_score_options(backend, name, dtype, queries):
    q, (_, k, v) = random(2, 4, queries, 16, dtype=dtype), operands((2, 2), 0, 90, 16, dtype=dtype)
    check(backend, q, k, v, enable_gqa=True, **OPTIONS[name]())


def test_the_logsumexp_alone_is_differentiable(backend):
    q, k, v = operands((2,), 20, 30, 8)
    ours = attention(*(t.to(backend) for t in (q, k, v)), return_lse=True)[1].cpu()
    exact = (q @ k.mT / 8**0.5).logsumexp(-1)
    torch.testing.assert_close(
        *(torch.autograd.grad(lse.square().sum(), (q, k)) for lse in (ours, exact))
    )


@pytest.mark.parametrize(("heads", "key_heads"), [(1, 1), (3, 3), (6, 2), (8, 1), (40, 1)])
@pytest.mark.parametrize("queries", [1, 2, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_decoding_against_a_slice_of_a_cache(backend, heads, key_heads, queries, dtype):
    torch.set_num_threads(4)
    k, v = torch.randn(2, 1, key_heads, 1500, 64).to(dtype)[..., :1100, :]
    q, padding = random(1, heads, queries, 64, dtype=dtype), torch.arange(1100) >= 300
    check(
        backend,
        q,
        k.requires_grad_(),
        v.requires_grad_(),
        attn_mask=padding,
        is_causal=True,
        align="bottom_right",
        enable_gqa=True,
        sinks=random(heads),
        alibi_slopes=torch.rand(heads) / 100,
        return_lse=True,
    )


def test_rounded_weights_do_not_reach_the_gradient_of_the_sinks(backend):
    """That gradient is in float32, and a sum over all rows in which terms cancel."""
    dtype = torch.float16 if backend.type == "vulkan" else torch.bfloat16
    q, k, v = operands((2,), 200, 15, 40, dtype=dtype)
    arguments = {"query": q, "key": k, "value": v, "sinks": random(2), "dropout_p": 0.5}
    ours = evaluate(attention, arguments, lambda t: t.detach().to(backend))
    exact = evaluate(flash_ext.reference.attention, arguments, lambda t: t.detach().double())
    label = "gradient of sinks"
    torch.testing.assert_close(ours[label].double(), exact[label], rtol=0, atol=5e-5)
