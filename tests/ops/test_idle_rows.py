"""The backward leaves out the rows whose gradient is exactly zero, and no result changes."""

import functools

import pytest
import torch
from harness import launched_shaders, vulkan
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import evaluate, moved, operands, random
from test_linear import definition, exact_in_every_dtype

from flash_ext import _C, reference
from flash_ext import scaled_dot_product_attention as attention
from flash_ext._ops.linear_function import fused_linear

PATTERNS = {
    "right": lambda i, n: i < 0.3 * n,
    "left": lambda i, n: i > 0.7 * n,
    "middle": lambda i, n: (i < 0.1 * n) | (i > 0.85 * n),
    "scattered": lambda i, n: i * 7 % 11 < 3,
    "one": lambda i, n: i == n // 2,
    "none": lambda i, n: i < 0,
}


def only_on(busy):
    """Gradients of the results that are small whole numbers on these rows, and zero elsewhere."""

    def cotangents(results):
        out = results[0]
        numbers = (torch.arange(out.numel()).view(out.shape) * 5 % 3 - 1.0) * busy[..., None]
        return [c.to(r) for c, r in zip([numbers, numbers[..., 0]], results, strict=False)]

    return cotangents


def both(function, exact, arguments, device, busy):
    wide = lambda t: t.detach().double() if t.is_floating_point() else t  # noqa: E731
    ours = evaluate(function, arguments, functools.partial(moved, device=device), only_on(busy))
    return ours, evaluate(exact, arguments, wide, only_on(busy))


def assert_close(ours, exact, units):
    for label, result in ours.items():
        size = exact[label].nan_to_num(0, 0, 0).abs().max().item()
        allowed = units * torch.finfo(result.dtype).eps * size
        torch.testing.assert_close(
            result.double(), exact[label], rtol=0, atol=allowed, equal_nan=True, msg=label
        )


def linear_arguments(rows, dtype, **options):
    new = functools.partial(exact_in_every_dtype, dtype=dtype)
    arguments = {"x": new(2, rows, 256), "weight": new(272, 256), "bias": new(272)}
    return {**arguments, "residual": None, "dropout_p": 0.0, "activation": 0, **options}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("activation", "dropout_p"), [(0, 0.0), (1, 0.5), (2, 0.5)])
@pytest.mark.parametrize("transposed", [False, True])
def test_linear(device, pattern, dtype, activation, dropout_p, transposed):
    arguments = linear_arguments(301, dtype, activation=activation, dropout_p=dropout_p)
    if transposed:
        arguments["weight"] = arguments["weight"].detach().T.contiguous().T.requires_grad_()
    busy = PATTERNS[pattern](torch.arange(301), 301)
    before = _C.idle_rows_left_out()
    ours, exact = both(fused_linear, definition, arguments, device, busy)
    assert_close(ours, exact, 8 if dtype == torch.float32 else 2)
    assert not ours["gradient of x"][:, ~busy].any()
    if device.type == "cpu":
        assert _C.idle_rows_left_out() - before == 2 * (~busy).sum() - 1
        assert ours["gradient of weight"].stride() == arguments["weight"].stride()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_idle_row_that_is_not_finite_reaches_the_weight_as_in_torch(device, poison):
    arguments = linear_arguments(301, torch.float32)
    arguments["x"].data[1, 250, 7] = poison
    ours, exact = both(fused_linear, definition, arguments, device, torch.arange(301) < 40)
    assert ours["gradient of weight"][:, 7].isnan().all()
    assert_close(ours, exact, 8)


@pytest.mark.vulkan
def test_vulkan_skips_without_waiting():
    """A weight that is not finite shows which blocks of the input's gradient were computed."""
    x, weight = torch.ones(2, 512, 512, device="vulkan")
    grad = (torch.arange(512) < 10)[:, None].expand(512, 512).float().to("vulkan")
    out = fused_linear(x.requires_grad_(), (weight * torch.inf).requires_grad_())
    waits = vulkan.statistics()["waits"]
    with launched_shaders() as ran:
        out.backward(grad)
    assert vulkan.statistics()["waits"] == waits
    assert "idle_runs" in {shader.name for shader in ran}
    assert x.grad[256:].cpu().count_nonzero() == 0


@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_attention(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    torch.set_num_threads(draw(st.sampled_from([1, 3])))
    queries, keys = draw(st.integers(1, 700)), draw(st.integers(20, 90))
    dtype = draw(st.sampled_from([torch.float32, torch.float16]))
    q, (_, k, v) = random(4, queries, 16, dtype=dtype), operands((2,), 0, keys, 16, None, dtype)
    options = {
        "attn_mask": random(queries, keys),
        "sinks": random(4),
        "dropout_p": 0.3,
        "is_causal": True,
        "return_lse": True,
    }
    options = {name: option for name, option in options.items() if draw(st.booleans())}
    patterns = [draw(st.sampled_from(list(PATTERNS.values()))) for _ in range(4)]
    busy = torch.stack([pattern(torch.arange(queries), queries) for pattern in patterns])
    arguments = {"query": q, "key": k, "value": v, "enable_gqa": True, **options}
    ours, exact = both(attention, reference.attention, arguments, backend, busy)
    for label, result in ours.items():
        size = max(exact[label].abs().max().item(), 1)
        allowed = size * (3e-6 if dtype == torch.float32 else 2e-3)
        torch.testing.assert_close(result.double(), exact[label], rtol=0, atol=allowed, msg=label)
    assert not ours["gradient of query"][~busy].any()


@pytest.mark.parametrize(("pattern", "computed"), [("right", 160), ("left", 160), ("middle", 144)])
def test_attention_computes_only_the_cells_that_have_a_busy_query(pattern, computed):
    out = attention(*operands((), 512, 64, 8))
    before = _C.scores_computed()
    out.backward(only_on(PATTERNS[pattern](torch.arange(512), 512))([out])[0])
    assert _C.scores_computed() - before == computed * 64


def test_an_idle_query_that_is_not_finite_reaches_the_keys_as_in_torch(backend):
    q, k, v = operands((), 200, 30, 8)
    q.data[150] = torch.nan
    arguments = {"query": q, "key": k, "value": v}
    ours, _ = both(attention, reference.attention, arguments, backend, torch.arange(200) < 9)
    assert ours["gradient of key"].isnan().all()
