"""Torch's own SDPA on our kernels."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import run_python, runs_kernel
from layers import layers, tokens
from oracle import operands, random
from torch import nn
from torch.nn import attention
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext import reference

Q, K, V = operands((2, 2), 9, 20, 8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3, "is_causal": True, "scale": -1.0}])
def test_calls_reach_our_kernel(mode, options):
    exact = reference.attention(Q, K, V, **options)
    torch.manual_seed(0)
    with flash_ext.override_sdpa(), mode(), runs_kernel():
        out = F.scaled_dot_product_attention(Q, K, V, **options)
    torch.testing.assert_close(out, exact)
    if mode is torch.enable_grad:
        torch.testing.assert_close(*(torch.autograd.grad(o.sum(), (Q, K, V)) for o in (out, exact)))


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (2, 0, 1, 3), (0, 1, 3, 2)]
)
@pytest.mark.parametrize("case", ["fused", "dropout", "mask of 3", "3-D", "shared keys", "grouped"])
@pytest.mark.parametrize("grad", [False, True])
def test_results_have_torchs_strides(order, case, grad):
    q = torch.empty_permuted((2, 4, 5, 8), order).normal_().requires_grad_(grad)
    inputs, options = {
        "fused": ((q, q, q), {}),
        "dropout": ((q, q, q), {"dropout_p": 0.1}),
        "mask of 3": ((q, q, q, torch.randn(4, 5, 5)), {}),
        "3-D": ((q[0], q[0], q[0]), {}),
        "shared keys": ((q, q[:, :1], q[:, :1]), {}),
        "grouped": ((q, q[:, :2], q[:, :2]), {"enable_gqa": True}),
    }[case]
    with flash_ext.override_sdpa(), runs_kernel():
        out = sdpa(*inputs, **options)
    assert out.stride() == sdpa(*inputs, **options).stride()


@pytest.mark.parametrize("changed", ["query", "key", "mask", "result"])
def test_what_torchs_math_back_end_lets_callers_change(changed):
    def gradients():
        q, k, v = (t[0].clone() for t in (Q, K, V[..., :4]))  # which its flash back end refuses
        mask = torch.arange(180.0).view(9, 20).sin()
        out = sdpa(q, k, v, mask)
        {"query": q, "key": k, "mask": mask, "result": out}[changed].mul_(2)
        return torch.autograd.grad(out.sum(), (Q, K, V))

    with flash_ext.override_sdpa(), runs_kernel():
        ours = gradients()
    torch.testing.assert_close(ours, gradients())


@pytest.mark.filterwarnings("ignore:.*nested.tensor", "ignore:Support for mismatched")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "causal", "both"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_encoder_in_eval(norm_first, masks, mode):
    model, x = nn.TransformerEncoder(layers(norm_first=norm_first)[1], 2).eval(), tokens()
    padding = torch.arange(7) >= torch.tensor([[7], [3], [1]])
    causal = torch.ones(7, 7, dtype=torch.bool).triu(1)
    given = {"none": (), "padding": (None, padding), "causal": (causal,), "both": (causal, padding)}
    skips_padding = masks == "padding" and not norm_first  # on nested tensors, which stay torch's
    with mode():
        with flash_ext.override_sdpa(), runs_kernel(not skips_padding):
            out = model(x, *given[masks])
        with runs_kernel(False):
            torch.testing.assert_close(out, model(x, *given[masks]))


def test_what_we_refuse_is_left_to_torch():
    x = torch.randn(3, 4)
    with flash_ext.override_sdpa():
        assert sdpa(x, x, x, scale=torch.nan).isnan().all()
        with pytest.raises(RuntimeError, match="Expected query, key, and value to have the same"):
            sdpa(x, x.double(), x)


def test_a_subclass_that_wraps_tensors_stays_on_torchs_operators():
    with flash_ext.override_sdpa(), runs_kernel(False):
        out = sdpa(*(TwoTensor(t.detach(), t.detach()) for t in (Q, K, V)))
    torch.testing.assert_close(out.a, sdpa(Q, K, V))


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(is_causal):
    parts = [random(length, 2, 8, dtype=torch.float64) for length in (3, 20)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    with flash_ext.override_sdpa(), runs_kernel():
        out = sdpa(x, x, x, is_causal=is_causal).transpose(1, 2)
    assert out.is_contiguous()
    exact = [sdpa(*[p.transpose(0, 1)] * 3, is_causal=is_causal).transpose(0, 1) for p in parts]
    results = out.values(), torch.cat(exact)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), parts) for r in results))
    with runs_kernel(False):
        sdpa(x, x, x)
    with flash_ext.override_sdpa(), runs_kernel(), torch.no_grad():
        compiled = torch.compile(lambda x: sdpa(x, x, x, is_causal=is_causal), backend="aot_eager")
        torch.testing.assert_close(compiled(x.detach()).transpose(1, 2).values(), results[1])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("overridden", ["forward", "backward", "both", "one call"])
@pytest.mark.parametrize("in_thread", [False, True])
def test_a_checkpoint_repeats_the_kernel_that_ran(reentrant, overridden, in_thread):
    def during(*parts):
        return flash_ext.override_sdpa() if overridden in parts else contextlib.nullcontext()

    def function(x):
        x = sdpa(x, x, x, dropout_p=0.5)
        with during("one call"):
            x = sdpa(x, x, x, dropout_p=0.5)
        return x.sin()

    def gradient(call):
        torch.manual_seed(0)
        x = torch.randn(2, 2, 9, 8, requires_grad=True)
        with during("forward", "both"), runs_kernel(overridden != "backward"):
            out = run(call, x)
        run(function, x * 2)
        with during("backward", "both"):
            run(out.sum().backward)
        return x.grad

    with ThreadPoolExecutor(1) as worker:

        def run(call, *inputs):
            return worker.submit(call, *inputs).result() if in_thread else call(*inputs)

        repeated = gradient(lambda x: checkpoint(function, x, use_reentrant=reentrant))
        torch.testing.assert_close(repeated, gradient(function))


def test_a_repeat_leaves_the_next_checkpoint_to_torch():
    def function(x):
        x = checkpoint(torch.sin, x, use_reentrant=True)  # a node between the two that matter
        return sdpa(x, x, x, dropout_p=0.5)

    x = torch.randn(2, 9, 8, requires_grad=True)
    with flash_ext.override_sdpa():
        out = checkpoint(function, x, use_reentrant=True)
    with runs_kernel():
        out.sum().backward()
    with runs_kernel(False):
        checkpoint(function, x, use_reentrant=True).sum().backward()


def test_other_threads_survive_entering_and_leaving():
    run_python("""
        import sys, threading, torch, flash_ext
        from concurrent.futures import ThreadPoolExecutor

        sys.setswitchinterval(1e-5)
        x, done = torch.randn(1, 2, 32, 8), threading.Event()
        exact = flash_ext.reference.attention(x, x, x)

        def attend():
            while not done.is_set():
                out = torch.nn.functional.scaled_dot_product_attention(x, x, x)
                assert torch.allclose(out, exact, atol=1e-5)

        with ThreadPoolExecutor(2) as pool:
            workers = [pool.submit(attend) for _ in range(2)]
            for _ in range(3000):
                with flash_ext.override_sdpa():
                    x.sum()
            done.set()
        [worker.result() for worker in workers]
        assert flash_ext._C.scores_computed() > 0
    """)


def test_everything_is_restored_even_after_an_error():
    with pytest.raises(KeyError), flash_ext.override_sdpa():  # noqa: PT012
        with flash_ext.override_sdpa():
            pass
        with runs_kernel():
            F.scaled_dot_product_attention(Q, K, V)
        raise KeyError
    with runs_kernel(False):
        F.scaled_dot_product_attention(Q, K, V).sum().backward()


def test_the_math_back_end_is_honoured():
    with (
        flash_ext.override_sdpa(),
        attention.sdpa_kernel(attention.SDPBackend.MATH),
        runs_kernel(False),
    ):
        out = F.scaled_dot_product_attention(Q, K, V)
    torch.testing.assert_close(
        *(torch.autograd.grad(o.sum(), Q) for o in (out, reference.attention(Q, K, V)))
    )


def test_under_autocast_and_function_transforms():
    def gradient(function):
        return torch.func.grad(lambda q: function(q, K, V).square().sum())(Q)

    with flash_ext.override_sdpa():
        with runs_kernel():
            torch.testing.assert_close(
                gradient(F.scaled_dot_product_attention), gradient(reference.attention)
            )
        with runs_kernel(), torch.autocast("cpu"):
            assert F.scaled_dot_product_attention(Q, K, V).dtype == torch.bfloat16


def test_torchs_registry():
    attention.activate_flash_attention_impl("flash_ext")
    with runs_kernel():
        F.scaled_dot_product_attention(Q, K, V)
    attention.restore_flash_attention_impl()
    with runs_kernel(False):
        F.scaled_dot_product_attention(Q, K, V)


@pytest.mark.parametrize(
    ("make", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_causal_bias(make, align):
    exact = reference.attention(Q, K, V, is_causal=True, align=align)
    torch.testing.assert_close(flash_ext.scaled_dot_product_attention(Q, K, V, make(9, 20)), exact)
    with flash_ext.override_sdpa(), runs_kernel():
        torch.testing.assert_close(F.scaled_dot_product_attention(Q, K, V, make(9, 20)), exact)
    with pytest.raises(ValueError, match=r"CausalBias for lengths \(9, 9\), not \(9, 20\)"):
        flash_ext.scaled_dot_product_attention(Q, K, V, make(9, 9))
