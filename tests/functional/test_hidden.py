"""What is hidden from a query never affects its result or a gradient, whatever it holds."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import check, evaluate, moved, operands, random

import flash_ext
from flash_ext import reference
from flash_ext import scaled_dot_product_attention as attention

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def spoilt(tensor, where):
    """With NaN, both infinities and the largest number in the rows named."""
    kinds = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.finfo(tensor.dtype).max])
    garbage = kinds[torch.randint(4, tensor.shape)].to(tensor.dtype)
    return torch.where(where[..., None], garbage, tensor.detach()).requires_grad_()


def assert_unchanged(ours, before):
    torch.testing.assert_close(ours, before, rtol=0, atol=0)


def run(device, function=attention, **arguments):
    return evaluate(function, arguments, lambda tensor: moved(tensor, device))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("queries", "slots", "kept"), [(1, 8, 3), (70, 250, 201)])
def test_the_unused_slots_of_a_cache(backend, dtype, queries, slots, kept):
    q, k, v = operands((2,), queries, slots, 24, dtype=dtype)
    keep = torch.arange(slots) < kept
    before = run(backend, query=q, key=k, value=v, attn_mask=keep)
    ours = run(backend, query=q, key=spoilt(k, ~keep), value=spoilt(v, ~keep), attn_mask=keep)
    assert_unchanged(ours, before)


@settings(max_examples=settings().max_examples // 4)
@given(data=st.data())
def test_whatever_hides_it(backend, data):
    """Keys that no query sees, queries that see no key, and the mask outside the window."""
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    dtype, width = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([3, 16, 24]))
    queries, keys = draw(st.integers(1, 8) | st.integers(9, 90)), draw(st.integers(1, 220))
    q, (_, k, v) = (
        random(4, queries, width, dtype=dtype),
        operands((2,), 0, keys, width, None, dtype),
    )
    optional = {
        "is_causal": st.just(True),
        "window": st.tuples(st.integers(0, 40), st.integers(0, 40)),
        "align": st.just("bottom_right"),
    }
    band = draw(st.fixed_dictionaries({}, optional=optional))
    in_band = (
        reference.attention(q[0].double(), k[0].double(), torch.eye(keys).double(), **band) > 0
    )
    keep = (torch.rand(queries, 1) < 0.8) & (torch.rand(keys) < 0.7)
    bias = torch.randn(queries, keys).masked_fill(~keep, -torch.inf)
    masks = {
        "none": (None, None),
        "boolean": (keep, keep),
        "float": (bias.requires_grad_(), bias.detach().where(in_band, torch.nan).requires_grad_()),
    }
    mask, spoilt_mask = masks[draw(st.sampled_from(list(masks)))]
    seen = in_band if mask is None else in_band & keep
    optional = {
        "dropout_p": st.just(0.2),
        "softcap": st.just(3.0),
        "sinks": st.just(random(4)),
        "return_lse": st.just(True),
        "block_size": st.tuples(st.integers(16, 80), st.integers(16, 80)),
    }
    options = {**band, **draw(st.fixed_dictionaries({}, optional=optional)), "enable_gqa": True}
    before = run(backend, query=q, key=k, value=v, attn_mask=mask, **options)
    q, k, v = spoilt(q, ~seen.any(1)), spoilt(k, ~seen.any(0)), spoilt(v, ~seen.any(0))
    ours = run(backend, query=q, key=k, value=v, attn_mask=spoilt_mask, **options)
    assert_unchanged(ours, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["query", "key", "value"])
@pytest.mark.parametrize("length", [6, 75])
def test_a_nan_reaches_exactly_those_who_see_it(backend, dtype, name, length):
    inputs = dict(
        zip(("query", "key", "value"), operands((2,), length, length, 16, None, dtype), strict=True)
    )
    inputs[name].data[0, length // 2, 5] = torch.nan
    ours = check(backend, **inputs, is_causal=True, window=(1, 0))
    assert ours["out"].isnan().sum() == {"query": 16, "key": 32, "value": 2}[name]


def test_infinite_values_keep_their_sign_and_their_column(backend):
    q, k, v = (t.detach() for t in operands((), 40, 40, 16, dtype=torch.float16))
    v[20, 0], v[20, 1], v[30, 1] = torch.inf, -torch.inf, torch.inf
    out = check(backend, q, k, v, is_causal=True)["out"]
    assert [str(x) for x in out[[20, 30], :2].flatten().tolist()] == ["inf", "-inf", "inf", "nan"]


def test_a_weight_that_only_underflows_hides_nothing(backend):
    q, k, v = (t.detach() for t in operands((), 20, 40, 16))
    v[7, 3] = torch.nan
    bias = torch.zeros(40).index_fill(0, torch.tensor(7), torch.finfo().min)
    assert check(backend, q, k, v, attn_mask=bias)["out"][:, 3].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_result_s_gradient_reaches_only_the_keys_that_it_saw(backend, dtype):
    q, k, v = (
        t.detach().to(backend).requires_grad_() for t in operands((), 40, 40, 16, None, dtype)
    )
    out_grad = torch.ones(40, 16, dtype=dtype)
    out_grad[20, 3] = torch.nan
    grads = torch.autograd.grad(attention(q, k, v, window=(2, 0)), (k, v), out_grad.to(backend))
    key_grad, value_grad = (grad.cpu().isnan() for grad in grads)
    assert key_grad.any(1).nonzero().flatten().tolist() == [18, 19, 20]
    assert value_grad.nonzero().tolist() == [[18, 3], [19, 3], [20, 3]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_packed_sequences_and_the_tail(backend, dtype):
    q, k, v = (random(70, 2, 16, dtype=dtype) for _ in range(3))
    offsets = torch.tensor([0, 21, 40, 65])
    packed = functools.partial(flash_ext.varlen_attention, cu_seq_q=offsets, cu_seq_k=offsets)
    before = run(backend, packed, query=q, key=k, value=v)
    bad = (torch.arange(70) >= 65) | (torch.arange(70) < 21)
    q, k, v = (spoilt(t, bad[:, None]) for t in (q, k, v))
    ours = run(backend, packed, query=q, key=k, value=v)
    assert_unchanged(*({n: t[21:] for n, t in r.items()} for r in (ours, before)))


def test_one_mask_hides_the_other_s_nan(backend):
    q, k, v = (t.detach().to(backend) for t in operands((), 20, 40, 8))
    keep = torch.arange(40) % 3 > 0
    bias = torch.randn(20, 40)
    expected = attention(q, k, v, bias.masked_fill(~keep, -torch.inf).to(backend))
    masks = keep.to(backend), bias.masked_fill(~keep, torch.nan).to(backend)
    for first, second in (masks, masks[::-1]):
        out = flash_ext.FlashAttention.apply(q, k, v, first, second)[0]
        assert torch.equal(out.cpu(), expected.cpu())


@pytest.mark.parametrize("function", [attention, reference.attention])
def test_higher_derivatives(function):
    keep = torch.arange(12) < 7

    def derivatives(*inputs):
        call = functools.partial(function, attn_mask=keep, softcap=4.0)
        tangent = torch.func.jvp(call, inputs, tuple(map(torch.ones_like, inputs)))[1]
        grads = torch.autograd.grad(call(*inputs).square().sum(), inputs, create_graph=True)
        return tangent, *torch.autograd.grad(sum(g.square().sum() for g in grads), inputs)

    q, k, v = operands((2,), 5, 12, 4, dtype=torch.float64)
    ours = derivatives(q, spoilt(k, ~keep), spoilt(v, ~keep))
    torch.testing.assert_close(ours, derivatives(q, k, v), rtol=0, atol=1e-12)
