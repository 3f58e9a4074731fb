"""Calls that skip the dispatcher behave as those that go through it."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from harness import run_python, runs_kernel
from oracle import evaluate, operands, random
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flash_ext
from flash_ext import _torch
from flash_ext import scaled_dot_product_attention as attention
from flash_ext._backends import native


def through_the_dispatcher():
    return mock.patch.object(native, "extensions", [])


@contextlib.contextmanager
def skipping_the_dispatcher():
    with mock.patch.object(_torch, "below_autograd", side_effect=AssertionError), runs_kernel():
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


def test_modes_see_the_operator():
    seen = []

    def watch(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    x = torch.ones(3, 4)
    for base, hook in ((TorchDispatchMode, "dispatch"), (TorchFunctionMode, "function")):
        with type("Mode", (base,), {f"__torch_{hook}__": watch})():
            attention(x, x, x)
    assert seen.count(torch.ops.flash_ext.attention.default) == 2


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
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_records_the_call_and_not_its_result():
    first, second = torch.randn(2, 3, 4)
    traced = torch.jit.trace(lambda x: attention(x, x, x), first, check_trace=False)
    torch.testing.assert_close(traced(second), attention(second, second, second))


ROUTES = [
    contextlib.nullcontext,
    through_the_dispatcher,
    torch.profiler.profile,
    lambda: FlopCounterMode(display=False),
]


@pytest.mark.parametrize("backward_route", ROUTES)
@pytest.mark.parametrize("forward_route", ROUTES)
def test_a_checkpoint_may_repeat_a_call_by_another_route(forward_route, backward_route):
    inputs = [*operands((2,), 9, 20, 8), random(9, 20)]
    torch.manual_seed(1)
    expected = torch.autograd.grad(attention(*inputs, 0.5).square().sum(), inputs)
    torch.manual_seed(1)
    with forward_route():
        out = checkpoint(attention, *inputs, 0.5, use_reentrant=False)
    with backward_route():
        grads = torch.autograd.grad(out.square().sum(), inputs)
    torch.testing.assert_close(grads, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        torch.func.jacrev,
        torch.func.jacfwd,
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).square().sum())),
        lambda f: torch.compile(f, backend="aot_eager"),
        lambda f: lambda x: torch.autograd.grad(torch.compile(f, backend="aot_eager")(x).sum(), x),
    ],
)
def test_the_function_itself_under_transforms(transform):
    x = random(2, 3, 4)
    with runs_kernel(transform is not torch.func.jacfwd):
        ours = transform(lambda x: flash_ext.FlashAttention.apply(x, x, x)[0])(x)
    torch.testing.assert_close(ours, transform(lambda x: flash_ext.reference.attention(x, x, x))(x))


@pytest.mark.parametrize(
    ("version", "skips"),
    [("2.13.0+cpu", True), ("2.13.1", False), ("2.12.0", False), ("2.13.0a0+git12", False)],
)
@pytest.mark.long
def test_only_a_tested_torch_has_its_tensor_objects_read(version, skips):
    if torch.__version__ >= "2.14":
        pytest.skip("this torch converts its tensors itself")
    run_python(f"""
        import torch
        torch.__version__ = type(torch.__version__)({version!r})
        import flash_ext
        x = torch.randn(3, 4)
        results = flash_ext._C.call("linear", (x, x, None, None, None, 0.0, 0))
        assert (results is not None) == {skips}
        ours = flash_ext.scaled_dot_product_attention(x, x, x)
        torch.testing.assert_close(ours, flash_ext.reference.attention(x, x, x))
        assert flash_ext._C.scores_computed() > 0
    """)
