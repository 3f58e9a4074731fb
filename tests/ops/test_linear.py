"""The fused linear operator, on our matrix product and on torch's."""

import pytest
import torch
from harness import run_python
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_accurate, evaluate, moved, random
from torch.nn import functional as F

from flash_ext import _C
from flash_ext._backends import dropout_bits, tuning
from flash_ext._backends.portable.linear import Activation
from flash_ext._ops.linear_function import fused_linear

SIZES = st.integers(0, 40) | st.sampled_from([16, 64, 100, 257, 600])


@pytest.fixture(params=[True, False], ids=["our product", "torch's product"])
def own_product(request):
    _C.use_own_product(*[_C.OwnProduct.always if request.param else _C.OwnProduct.never] * 3)
    yield request.param
    tuning.choose_products(_C)


def definition(x, weight, bias, residual, dropout_p, activation):
    out = x if weight is None else F.linear(x, weight, bias)
    out = [torch.clone, F.relu, F.gelu][activation](out)
    if dropout_p:
        bits = dropout_bits.DropoutBits(dropout_bits.draw_seed(), dropout_p, (), out.device)
        keep = bits.keep(torch.arange(out.shape[:-1].numel())[:, None], torch.arange(out.shape[-1]))
        out = out * keep.view(out.shape) * dropout_bits.gain(dropout_p)
    return out if residual is None else out + residual


def exact_in_every_dtype(*shape, dtype):
    """Products of these are exact in float32, so that no rounding flips a ReLU."""
    return (torch.randint(-4, 5, shape) / 8).to(dtype).requires_grad_()


@given(data=st.data())
def test_against_the_definition(backend, own_product, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    torch.set_num_threads(draw(st.sampled_from([1, 2, 5])))
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16]))
    rows = (*draw(st.sampled_from([(), (2,)])), draw(SIZES))
    depth, width, activation = draw(SIZES), draw(SIZES), draw(st.integers(0, 2))
    weight = bias = residual = None
    if draw(st.booleans()) or draw(st.booleans()):
        weight = exact_in_every_dtype(width, depth, dtype=dtype)
        if draw(st.booleans()):
            weight = weight.detach().T.contiguous().T.requires_grad_()
        bias = exact_in_every_dtype(width, dtype=dtype) if draw(st.booleans()) else None
    if activation != Activation.RELU and draw(st.booleans()):
        residual = random(*rows, depth if weight is None else width, dtype=dtype)
    arguments = {
        "x": exact_in_every_dtype(*rows, depth, dtype=dtype),
        "weight": weight,
        "bias": bias,
        "residual": residual,
        "dropout_p": draw(st.sampled_from([0.0, 0.3, 1.0])),
        "activation": activation,
    }
    ours = evaluate(fused_linear, arguments, lambda t: moved(t, backend))
    exact = evaluate(definition, arguments, lambda t: t.detach().double())
    theirs = {} if dtype == torch.float64 else evaluate(definition, arguments, torch.Tensor.detach)
    for label in ours:
        assert_accurate(label, ours[label], exact[label], theirs.get(label))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_chosen_product_runs(own_product, dtype):
    before = _C.products_run()
    fused_linear(random(32, 48, dtype=dtype), random(64, 48, dtype=dtype)).sum().backward()
    assert _C.products_run() - before == (3 if own_product else 0)


@pytest.mark.parametrize("rows", [1, 15])
def test_few_rows_take_the_chosen_product(own_product, rows):
    before = _C.products_run()
    fused_linear(random(rows, 48), random(64, 48))
    assert _C.products_run() - before == own_product


def test_half_types_take_our_product_where_torch_has_no_instructions():
    code = """
        import torch, flash_ext
        for dtype in (torch.bfloat16, torch.float16):
            layer = flash_ext.TransformerEncoderLayer(32, 2, 64, dtype=dtype)
            layer(torch.ones(32, 32, dtype=dtype))
        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            assert flash_ext._C.products_run() == 8
    """
    run_python(code, {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"})


def test_gelu_over_its_whole_range(backend):
    x = torch.cat(
        [torch.linspace(-20, 20, 4001), torch.tensor([1e-20, 3e38, -3e38, torch.nan])]
    ).requires_grad_()
    ours, exact = (
        fused_linear(x.to(backend), None, activation=Activation.GELU).cpu(),
        F.gelu(x.double()).float(),
    )
    torch.testing.assert_close(ours, exact, rtol=5e-7, atol=1e-7, equal_nan=True)
    grads = (torch.autograd.grad(out.sum(), x) for out in (ours, exact))
    torch.testing.assert_close(*grads, rtol=0, atol=4e-7, equal_nan=True)


@pytest.mark.parametrize("activation", range(3))
@pytest.mark.parametrize("weighted", [False, True])
def test_higher_derivatives(activation, weighted):
    def function(x, weight=None, bias=None):
        torch.manual_seed(0)
        return fused_linear(
            x, weight, bias, None if activation == Activation.RELU else x, 0.3, activation
        )

    inputs = [
        random(*shape, dtype=torch.float64)
        for shape in [(2, 3, 4), (4, 4), (4,)][: 1 + 2 * weighted]
    ]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)
