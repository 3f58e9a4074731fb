"""Calls that skip the dispatcher behave as those that go through it."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from backends import runs_kernel
from hypothesis import given
from hypothesis import strategies as st
from oracle import evaluate, operands, random
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import flash_ext
from flash_ext import direct, functional, ops
from flash_ext import scaled_dot_product_attention as attention
from flash_ext.errors import ArgumentError


def through_the_dispatcher():
    return mock.patch.object(direct, "extensions", [])


@contextlib.contextmanager
def skipping_the_dispatcher():
    with (
        mock.patch.object(torch._C, "_AutoDispatchBelowAutograd", side_effect=AssertionError),
        mock.patch.object(functional, "dense", side_effect=AssertionError),
        runs_kernel(),
    ):
        yield


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "scale": 1}, {"dropout_p": 0.5, "window": (3, 2), "softcap": 2.0}],
)
def test_usual_calls_skip_it_and_give_the_same_bits(device, options, grad):
    shapes = {"query": (4, 9, 8), "key": (2, 20, 8), "value": (2, 20, 5), "attn_mask": (9, 20)}
    arguments = {name: random(*shape, grad=grad) for name, shape in shapes.items()}
    arguments |= {"enable_gqa": True, **options}
    results = []
    for route in (skipping_the_dispatcher, through_the_dispatcher):
        with route():
            results.append(evaluate(attention, arguments, lambda t: t.detach().to(device)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_layer_skips_it(device):
    layer = flash_ext.TransformerEncoderLayer(8, 2, 16, device=device)
    with skipping_the_dispatcher():
        layer(torch.ones(3, 8, device=device)).sum().backward()


@st.composite
def nearly_valid_calls(draw):
    def tensor(shape, dtype):
        fault = draw(st.integers(0, 11))
        if fault == 0:
            shape = shape[1:]
        elif fault == 1:
            shape = [1, *shape]
        elif fault < 4:
            shape[draw(st.integers(0, 3))] = draw(st.sampled_from([0, 1, 2, 3]))
        elif fault == 4:
            dtype = draw(st.sampled_from([torch.float64, torch.half, torch.bool, torch.int32]))
        return torch.arange(torch.Size(shape).numel()).sin().view(shape).to(dtype)

    dtype, heads = draw(st.sampled_from([torch.float32, torch.half])), draw(st.integers(2, 4))
    shapes = [4, 4, 6, 2], [4, heads, 4, 2], [4, heads, 4, 3]
    mask = tensor([4, 4, 6, 4], torch.bool) if draw(st.booleans()) else None
    return (
        [tensor(s, dtype) for s in shapes],
        mask,
        draw(st.sampled_from([True, True, False, None])),
    )


@given(nearly_valid_calls())
def test_the_shortcut_accepts_only_what_the_checks_do(call):
    tensors, mask, enable_gqa = call
    try:
        with through_the_dispatcher():
            expected = attention(*tensors, mask, enable_gqa=enable_gqa)
    except ArgumentError:
        with pytest.raises(ArgumentError):
            attention(*tensors, mask, enable_gqa=enable_gqa)
    else:
        torch.testing.assert_close(attention(*tensors, mask, enable_gqa=enable_gqa), expected)


@pytest.mark.parametrize(
    ("key_shape", "mask_shape"), [((4, 2), (4, 4)), ((2, 4), (4, 4)), ((4, 4), (2, 4))]
)
def test_divisors_are_not_taken_for_groups(key_shape, mask_shape):
    """The operator would read them so."""
    key, mask = torch.ones(*key_shape, 3, 2), torch.ones(*mask_shape, 3, 3)
    with pytest.raises(ArgumentError, match="broadcast"):
        attention(torch.ones(4, 4, 3, 2), key, key, mask, enable_gqa=key_shape[1] == 4)


def test_modes_see_the_operator():
    seen = []

    def watch(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    x = torch.ones(3, 4)
    for base, hook in ((TorchDispatchMode, "dispatch"), (TorchFunctionMode, "function")):
        with type("Mode", (base,), {f"__torch_{hook}__": watch})():
            attention(x, x, x)
    assert seen.count(ops.attention) == 2


def test_the_profiler_sees_the_operators():
    with torch.profiler.profile() as profile:
        attention(*operands((), 3, 4, 5)).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"flash_ext::attention", "flash_ext::attention_backward"} <= names


def test_a_subclass_comes_back_as_itself():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(3, 4)
    assert type(attention(x, x.as_subclass(Marked), x)) is Marked


def test_a_lazily_negated_tensor():
    x = torch.randn(5, 4, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    torch.testing.assert_close(attention(x, x, x), flash_ext.reference.attention(x, x, x))


def test_a_gradient_of_zeros_that_has_no_memory():
    inputs = operands((), 3, 4, 5)
    grads = torch.autograd.grad(attention(*inputs), inputs, torch._efficientzerotensor(3, 5))
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("changed", range(4))
def test_autograd_notices_a_change_in_place(changed):
    tensors = [t.clone() for t in operands((), 3, 4, 5)]
    tensors.append(attention(*tensors))
    tensors[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tensors[-1].sum().backward()


def test_a_result_is_freed_without_the_garbage_collector():
    out = attention(*operands((), 3, 4, 5))
    alive = weakref.ref(out)
    del out
    assert alive() is None


def test_inference_mode():
    q, k, v = operands((), 3, 4, 5)
    with torch.inference_mode(), skipping_the_dispatcher():
        assert attention(q, k.clone(), v).is_inference()


def test_a_tangent_is_followed():
    q, k, v, tangent = torch.randn(4, 3, 5)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, tangent)
        ours, exact = (
            forward_ad.unpack_dual(function(dual, k, v)).tangent
            for function in (attention, flash_ext.reference.attention)
        )
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("learned", range(4))
def test_any_one_tensor_may_be_the_only_one_with_a_gradient(learned):
    tensors = [random(3, 3, grad=index == learned) for index in range(4)]
    ours, exact = (
        torch.autograd.grad(function(*tensors).square().sum(), tensors[learned])
        for function in (attention, flash_ext.reference.attention)
    )
    torch.testing.assert_close(ours, exact)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_records_the_call_and_not_its_result():
    first, second = torch.randn(2, 3, 4)
    traced = torch.jit.trace(lambda x: attention(x, x, x), first, check_trace=False)
    torch.testing.assert_close(traced(second), attention(second, second, second))
