"""Autocast, vmap, and derivatives of every kind."""

import functools

import pytest
import torch
from harness import kernel_work, runs_kernel
from layers import layers, tokens
from oracle import operands, random
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import flash_ext
from flash_ext import _C, reference
from flash_ext import scaled_dot_product_attention as attention

pytestmark = [
    pytest.mark.usefixtures("_no_fast_path"),
    pytest.mark.filterwarnings("error:There is a performance drop"),
]


def double(*shape):
    return random(*shape, dtype=torch.float64)


def both(transform):
    torch.testing.assert_close(transform(attention), transform(reference.attention))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    q, k, v = operands((2,), 9, 9, 8)
    mask = torch.randn(9, 9)
    with torch.autocast("cpu", dtype):
        out = attention(q, k.half(), v, mask)
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert torch.equal(out, attention(q.to(dtype), k.half().to(dtype), v.to(dtype), mask))
    ours, theirs = layers(dtype=torch.float32)
    x = tokens(3, 20, dtype=torch.float32)
    exact = theirs(x)
    with torch.autocast("cpu", dtype), runs_kernel():
        results = ours(x), theirs(x)
    assert results[0].dtype == results[1].dtype
    assert (results[0] - exact).abs().max() <= 2 * (results[1] - exact).abs().max()
    results[0].sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in ours.parameters())


def test_inference_mode():
    ours, theirs = layers()
    with torch.inference_mode(), runs_kernel():
        x = tokens()
        torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(
    "dims", [(0, 0, 0, 0), (1, None, None, None), (None, 2, None, None), (None, None, None, 1)]
)
def test_vmap_and_per_sample_gradients(dims):
    shapes = [(4, 6, 3), (2, 7, 3), (2, 7, 5), (7,)]
    inputs = [
        double(*s) if d is None else double(*s[:d], 3, *s[d:])
        for s, d in zip(shapes, dims, strict=True)
    ]
    sinks = double(4)

    def per_sample(function):
        def loss(q, k, v, mask, sinks):
            out, lse = function(
                q, k, v, mask, is_causal=True, enable_gqa=True, sinks=sinks, return_lse=True
            )
            return out.square().sum() + lse.sum()

        return func.vmap(func.grad_and_value(loss, (0, 1, 2, 3, 4)), (*dims, None))(*inputs, sinks)

    before = _C.workers_started()
    both(per_sample)
    assert _C.workers_started() - before == 2, "one forward and one backward serve all samples"
    both(
        lambda f: torch.autograd.grad(
            func.vmap(functools.partial(f, enable_gqa=True), dims)(*inputs).sum(), inputs
        )
    )


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_with_dropout(randomness):
    x = double(2, 9, 4).expand(3, -1, -1, -1)

    def per_sample(function):
        torch.manual_seed(0)
        return func.vmap(
            func.grad(lambda x: function(x, x, x, dropout_p=0.5).sum()), randomness=randomness
        )(x)

    both(per_sample)
    grads = per_sample(attention)
    assert torch.equal(grads[0], grads[1]) == (randomness == "same")
    out = func.vmap(layers(dropout=0.5)[0], randomness=randomness)(tokens(5).expand(2, -1, -1))
    assert torch.allclose(out[0], out[1]) == (randomness == "same")


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_per_sample_gradients_and_ensembles_of_the_layer(activation):
    x, results = tokens(), []
    for layer in layers(activation=activation):
        parameters = dict(layer.named_parameters())
        ensemble = {name: torch.stack([p, 2 * p]) for name, p in parameters.items()}

        def loss(parameters, x, layer=layer):
            return func.functional_call(layer, parameters, x).square().sum()

        with sdpa_kernel(SDPBackend.MATH):
            per_sample = func.vmap(func.grad(loss), (None, 0))(parameters, x)
            results.append((per_sample, func.vmap(func.grad(loss), (0, None))(ensemble, x)))
    torch.testing.assert_close(*results)


def everything(q, k, v, mask, sinks):
    torch.manual_seed(0)
    options = {
        "softcap": 2.0,
        "window": (3, 1),
        "return_lse": True,
        "block_size": (3, 2),
        "enable_gqa": True,
    }
    return attention(
        q, k, v, mask, 0.2, sinks=sinks, alibi_slopes=torch.tensor([0.1, 0.2]), **options
    )


@pytest.mark.parametrize("mask_shape", [(5, 4), (2, 1, 4)])
def test_forward_mode_and_double_backward(mask_shape):
    inputs = [double(2, 5, 2), double(1, 4, 2), double(1, 4, 3), double(*mask_shape), double(2)]
    assert torch.autograd.gradcheck(everything, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(everything, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_higher_derivatives_of_packed_sequences():
    cu = torch.tensor([0, 2, 2, 5])
    function = functools.partial(
        flash_ext.varlen_attention, cu_seq_q=cu, cu_seq_k=cu, is_causal=True
    )
    inputs = [double(5, 1, 2) for _ in range(3)]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_hessians(outer, inner):
    x = double(3, 2)
    both(lambda f: outer(inner(lambda x: f(x, x.sin(), x, is_causal=True).square().sum()))(x))
    x = tokens(1, 2)
    with sdpa_kernel(SDPBackend.MATH):
        hessians = [
            outer(inner(lambda x, m=m: m(x).square().sum()))(x) for m in layers(activation="gelu")
        ]
    torch.testing.assert_close(*hessians)


def test_third_derivatives_and_batched_cotangents():
    x = double(3, 2)

    def third(function):
        value = function(x, x, x).square().sum()
        for _ in range(3):
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        return value

    both(third)
    both(lambda f: torch.autograd.functional.jacobian(lambda x: f(x, x, x), x, vectorize=True))


def test_a_recorded_backward_stays_on_the_kernel():
    q, k, v = operands((), 9, 9, 4)
    out, before = attention(q, k, v), kernel_work()
    assert torch.autograd.grad(out.sum(), q, create_graph=True)[0].requires_grad
    assert kernel_work() > before


def test_flop_counter():
    counts = []
    for layer in layers():
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            layer(tokens()).sum().backward()
        counts.append(counter.get_total_flops())
    recomputed_scores = 2 * 3 * 7 * 7 * 16
    assert counts[0] == counts[1] + recomputed_scores
