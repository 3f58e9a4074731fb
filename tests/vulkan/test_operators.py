"""Torch's operators on Vulkan against the CPU, with no fallback unless one is the subject."""

import contextlib

import pytest
import torch
from harness import unchained
from hypothesis import given
from hypothesis import strategies as st
from oracle import evaluate, moved
from torch.nn import functional as F

from flash_ext import vulkan

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


@pytest.fixture
def _no_fallback():
    before = vulkan.fallback_counts()
    yield
    assert vulkan.fallback_counts() == before


def labels(x, classes):
    return (torch.arange(len(x)) * 7 % classes).to(x.device)


# Functions of x (5, 3, 8) and y (3, 8).
PRIMITIVES = {
    "arithmetic": lambda x, y: torch.add(x, y, alpha=2) * 3 - x / (y.abs() + 1) + (1 - y),
    "composite": lambda x, y: (
        x.addcmul(y, x, value=0.5).addcdiv(y, x * x + 1, value=2).lerp(y, 0.7)
    ),
    "powers": lambda x, y: x**2 + y**3 + (x.abs() + 1) ** -1.7,
    "roots": lambda x, y: (x * x + 1).sqrt() + (y * y + 1).rsqrt() + (x * x + 2).reciprocal(),
    "exp and log": lambda x, y: (-x).exp() + (y * y + 0.1).log(),
    "relu": lambda x, y: F.relu(x),
    "gelu": lambda x, y: F.gelu(3 * x),
    "tanh gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "silu, sigmoid and tanh": lambda x, y: F.silu(x) + y.sigmoid() + x.tanh(),
    "clamp": lambda x, y: x.clamp(-0.5, 0.5) + y.clamp(min=0) + x.clamp(max=0.25),
    "where": lambda x, y: torch.where((x > y) & ~(x <= 0), x, y).masked_fill(y < 0, 2),
    "extremes": lambda x, y: torch.maximum(x, y).amax((0, 2)) + x.amin(-1).sum(0),
    "sums": lambda x, y: x.sum((0, 2), keepdim=True) + x.mean(1, keepdim=True) + y.sum(),
    "norms": lambda x, y: torch.linalg.vector_norm(x, dim=-1) + torch.linalg.vector_norm(y, 1),
    "views": lambda x, y: x.transpose(0, 2)[1:, :, ::2].reshape(-1, 3)[:, 1] * y[0, 0],
    "cat": lambda x, y: (
        torch.cat([x, y[None]]) + torch.cat([y[:, :3], y[:, 3:]], 1) + torch.stack([y] * 6)
    ),
    "matmul": lambda x, y: x @ y.T,
    "batched matmul": lambda x, y: torch.baddbmm(y[:, :3], x, x.mT, beta=0.5, alpha=2),
    "linear": lambda x, y: F.linear(x, y, y[:, 0]),
    "softmax": lambda x, y: x.softmax(-1) + x.softmax(0),
    "log softmax": lambda x, y: x.log_softmax(1),
    "layer norm": lambda x, y: F.layer_norm(x, (8,), y[0], y[1]),
    "bare layer norm": lambda x, y: F.layer_norm(x, (3, 8)),
    "rms norm": lambda x, y: F.rms_norm(x, (8,), y[0], 1e-3) + F.rms_norm(x, (3, 8), eps=1e-6),
    "variance": lambda x, y: x.var(1) + y.std(),
    "rotation": lambda x, y: x * y.cos() + x.flip(-1) * y.sin(),
    "convolution": lambda x, y: F.conv1d(x, y.view(2, 3, 4), y[0, :2], stride=2, padding=3),
    "grouped convolution": lambda x, y: F.conv2d(
        x.view(1, 4, 5, 6), y.view(2, 2, 3, 2), groups=2, dilation=(1, 2), padding=1
    ),
    "transposed convolution": lambda x, y: F.conv_transpose1d(x, y.view(3, 2, 4), None, 3, 1, 2),
    "pools": lambda x, y: F.avg_pool2d(x, 2, 1, 1) + F.max_pool2d(x, 2, 1, 1),
    "embedding": lambda x, y: F.embedding(labels(x.flatten(), 3).view(4, -1), y, padding_idx=None),
    "cross-entropy": lambda x, y: F.cross_entropy(
        x.flatten(0, 1), labels(x.flatten(0, 1), 8), ignore_index=7
    ),
    "weighted cross-entropy": lambda x, y: F.cross_entropy(
        x[:, 0], labels(x, 8), torch.linspace(1, 2, 8).to(x), reduction="none"
    ),
    "mean squared error": lambda x, y: F.mse_loss(x[0], y) + F.mse_loss(x[1], y, reduction="none"),
}


@pytest.mark.usefixtures("_no_fallback")
@pytest.mark.parametrize("name", PRIMITIVES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("chaining", [contextlib.nullcontext, unchained])
def test_values_and_gradients(name, dtype, chaining):
    arguments = {
        "x": torch.randn(5, 3, 8).to(dtype).requires_grad_(),
        "y": torch.randn(3, 8).to(dtype).requires_grad_(),
    }
    with chaining():
        ours = evaluate(PRIMITIVES[name], arguments, lambda t: moved(t, GPU))
    for label, exact in evaluate(
        PRIMITIVES[name], arguments, lambda t: t.detach().double()
    ).items():
        assert ours[label].dtype == dtype
        torch.testing.assert_close(
            ours[label].double(),
            exact,
            rtol=0,
            atol=TOLERANCES[dtype] * max(1, exact.abs().max().item()),
        )


@pytest.mark.parametrize("name", PRIMITIVES)
def test_gradcheck(name):
    inputs = [
        torch.randn(shape, dtype=torch.float64).to(GPU).requires_grad_()
        for shape in ((5, 3, 8), (3, 8))
    ]
    assert torch.autograd.gradcheck(PRIMITIVES[name], inputs, fast_mode=True)


def agree(function, *inputs, **tolerance):
    ours = function(*(moved(tensor, GPU) for tensor in inputs))
    assert ours.device == GPU
    torch.testing.assert_close(ours.cpu(), function(*inputs), equal_nan=True, **tolerance)


SPECIAL = [
    0.0,
    -0.0,
    1e-30,
    -1.0,
    0.5,
    3.0,
    100.0,
    -100.0,
    1e30,
    -1e30,
    torch.inf,
    -torch.inf,
    torch.nan,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "log", "sqrt", "tanh", "sigmoid", "relu", "abs", "sign", "isnan", "reciprocal"]
)
def test_special_values(name, dtype):
    agree(getattr(torch, name), torch.tensor(SPECIAL, dtype=dtype))


@pytest.mark.parametrize(
    "name", ["maximum", "minimum", "eq", "ne", "lt", "ge", "logical_and", "mul", "pow"]
)
def test_pairs_of_special_values(name):
    agree(getattr(torch, name), torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL))


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5])
def test_special_values_to_a_power(exponent):
    agree(lambda x: x**exponent, torch.tensor(SPECIAL))


@pytest.mark.parametrize("name", ["abs", "tanh", "neg"])
def test_the_sign_of_zero(name):
    agree(lambda x: 1 / getattr(torch, name)(x), torch.tensor([0.0, -0.0]))


DTYPES = [*TOLERANCES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


@pytest.mark.usefixtures("_no_fallback")
@pytest.mark.parametrize("dtype", DTYPES)
def test_conversions_and_promotion(dtype):
    x = (torch.rand(4, 6) * 100).to(dtype)
    for other in DTYPES:
        agree(lambda x, other=other: x.T.to(other), x, rtol=0, atol=0)
    for function in (
        lambda x: x + x,
        lambda x: x * 2.5,
        lambda x: x / 4,
        lambda x: x > 50.5,
        lambda x: x.sum(0),
        lambda x: x.clone().fill_(3),
    ):
        agree(function, x)


@pytest.mark.parametrize("source", ["cpu", GPU])
@pytest.mark.parametrize("view", [lambda z: z.conj()[::2], lambda z: z.conj().imag])
def test_copies_into_a_conjugate_with_gaps(view, source):
    theirs = torch.randn(4, dtype=torch.complex64)
    ours, values = theirs.to(GPU), torch.randn_like(view(theirs).clone())
    view(ours).copy_(values.to(source))
    view(theirs).copy_(values)
    assert torch.equal(ours.cpu(), theirs)


def test_cat_gives_an_empty_out_its_inputs_memory_format():
    x = torch.ones(1, 2, 3, 4, device=GPU).to(memory_format=torch.channels_last)
    assert torch.cat([x, x], out=x.new_empty(0)).is_contiguous(memory_format=torch.channels_last)


def test_an_unreduced_loss_has_no_total_weight():
    forward = torch.ops.aten.nll_loss_forward
    agree(lambda x: forward(x, labels(x, 3), None, 0, -100)[1], torch.randn(4, 3))


def test_large_integers_stay_exact():
    agree(lambda x: (x + 1).masked_fill(x < 0, 2.0), torch.tensor([2**62 + 1, -5]))


@pytest.mark.usefixtures("_no_fallback")
@given(data=st.data())
def test_strided_copies_sums_and_products(data):
    draw = data.draw
    shape = draw(st.lists(st.integers(0, 3) | st.integers(1, 3), max_size=8))
    x = torch.randint(-9, 9, shape).float().permute(draw(st.permutations(range(len(shape)))))
    dims, keep = draw(st.sets(st.sampled_from(range(max(len(shape), 1))))), draw(st.booleans())
    agree(lambda x: x.contiguous() + x, x)
    agree(lambda x: x.sum(list(dims), keep), x)
    rows, depth, cols = (draw(st.integers(0, 70)) for _ in range(3))
    left, right = (
        torch.randint(-3, 3, (2, a, b)).float()
        if draw(st.booleans())
        else torch.randint(-3, 3, (2, b, a)).float().mT
        for a, b in ((rows, depth), (depth, cols))
    )
    agree(torch.bmm, left, right)
    agree(lambda a, b: a[0].half() @ b[1].half(), left, right)


@pytest.mark.usefixtures("_no_fallback")
def test_long_loops():
    """Lavapipe silently cuts a thread's long loops short, so these take several rounds."""
    x = torch.randint(-2, 3, (3, 300_000)).float()
    agree(lambda x: x @ x.T, x)
    agree(lambda x: x.sum(1) + x.view(-1, 3).sum(0) + x.amax(), x)
    agree(lambda x: x.softmax(1), x, rtol=1e-3, atol=0)
    index = torch.randint(0, 3, (9000,))
    agree(
        lambda g, i: torch.ops.aten.embedding_dense_backward(g, i, 4, 1, False),
        x[:, :9000].T,
        index,
    )


@pytest.mark.usefixtures("_no_fallback")
def test_dropout():
    x = torch.ones(400, 500, device=GPU, requires_grad=True)
    out = F.dropout(x, 0.2)
    torch.manual_seed(0)
    assert torch.equal(F.dropout(x, 0.2).cpu(), out.cpu())
    assert not torch.equal(F.dropout(x, 0.2).cpu(), out.cpu())
    assert abs((out == 0).float().mean().item() - 0.2) < 0.004
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0].cpu(), out.cpu())


@pytest.mark.usefixtures("_no_fallback")
@pytest.mark.parametrize(
    "factory",
    [
        lambda d: torch.zeros(2, 3, device=d),
        lambda d: torch.full((5,), 7, device=d),
        lambda d: torch.arange(2, 30, 3, device=d),
        lambda d: torch.eye(3, device=d),
        lambda d: torch.randn(40, device=d),
        lambda d: torch.randint(9, (40,), device=d),
        lambda d: torch.tensor([1 + 2j, 3], device=d).conj().resolve_conj(),
    ],
)
def test_factories_give_the_cpus_numbers(factory):
    ours = factory("vulkan")
    torch.manual_seed(0)
    assert ours.device == GPU
    assert torch.equal(ours.cpu(), factory("cpu"))


@pytest.mark.usefixtures("_no_fallback")
@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        (torch.optim.AdamW, {}),
    ],
)
def test_optimizers_and_clipping(kind, options, foreach):
    results = []
    for device in (GPU, "cpu"):
        torch.manual_seed(0)
        parameters = [
            torch.randn(size, device=device, requires_grad=True) for size in [40_000, *range(70)]
        ]
        optimizer = kind(parameters, lr=0.1, foreach=foreach, **options)
        for _ in range(3):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            before = vulkan.statistics()["dispatches"]
            norm = torch.nn.utils.clip_grad_norm_(parameters, 5.0, foreach=foreach)
            optimizer.step()
        assert foreach is False or vulkan.statistics()["dispatches"] - before < 40
        results.append([tensor.detach().cpu() for tensor in (norm, *parameters)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cummax(1).values,
        lambda x: x.clone()[:, 1:3].lgamma_(),
        lambda x: torch.fft.rfft(x) * 2,
        lambda x: x.long() @ x.long(),
        lambda x: (x * 1j).var(),
    ],
)
def test_other_operators_fall_back(function):
    before = sum(vulkan.fallback_counts().values())
    agree(function, torch.randn(4, 4) * 5)
    assert sum(vulkan.fallback_counts().values()) > before


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.ASGD])
def test_lists_that_one_dispatch_cannot_take(kind):
    def step(x):
        parameter = x.clone().T.requires_grad_()
        parameter.grad = torch.ones_like(parameter)
        torch.nn.utils.clip_grad_norm_([parameter], 0.5, norm_type=torch.inf)
        kind([parameter], lr=0.1).step()
        return parameter.detach()

    agree(step, torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")
def test_operands_outside_the_common_type():
    small = torch.tensor([1, 200], dtype=torch.uint8)
    agree(torch.eq, torch.tensor([0.1]).half(), torch.tensor(0.1))
    agree(torch.maximum, small, torch.tensor(300))
    agree(lambda x: x.clamp(min=-1), small)
    x = torch.ones(2, device=GPU)
    with pytest.raises(RuntimeError, match="boolean masks"):
        x.masked_fill(x, 1)
    with pytest.raises(RuntimeError, match="overflow"):
        x.half().masked_fill(x > 0, -1e9)


@pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_float64_beside_a_narrower_type(dtype):
    x, number = torch.tensor([1, 2, 3], dtype=dtype), torch.tensor(2.5, dtype=torch.float64)
    agree(torch.mul, x, number)
    agree(lambda x, number: torch.where(x > 1, x, number), x, number)
    agree(lambda x: torch.add(x, x, out=x.double()), x)
    agree(lambda x: torch.gt(x, 1, out=x.double()), x)
    agree(lambda x, number: torch._foreach_mul_([x * 1.0], number)[0], x, number)


@pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")
def test_coefficients_do_not_promote():
    agree(lambda x: torch.add(x, ~x, alpha=2), torch.tensor([True, False]))
    agree(lambda x: torch.addcmul(x, x, x, value=2.5), torch.tensor([1, 2]))


@pytest.mark.parametrize(
    "update",
    [
        lambda x: torch._foreach_add_([x[0], x[0]], 1),
        lambda x: torch._foreach_add_([x[0], x[1]], [x[1], x[0]]),
        lambda x: torch._foreach_mul_([x[0, 0], x[1, 0]], x[0, 0]),
    ],
)
def test_lists_that_overlap_are_updated_in_order(update):
    def updated(x):
        x = x.clone()
        before = vulkan.statistics()["dispatches"]
        update(x)
        # A software driver hides the race, by running one dispatch in order.
        assert x.is_cpu or vulkan.statistics()["dispatches"] - before > 1
        return x

    with unchained():
        agree(updated, torch.randn(2, 1))


@pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")
@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[0].int().add_(x.long()),
        lambda x: torch.add(x.int(), x.int(), alpha=0.5),
        lambda x: torch.clamp(x, out=x),
        lambda x: x.masked_fill_(x > 0, x[0]),
        lambda x: F.gelu(x, approximate="other"),
        lambda x: torch.cat([x[0, 0]], out=x.new_empty(0)),
        lambda x: torch.cat([x[1:], x[:1]], out=x),
        lambda x: torch.cat([x], out=x.long()),
        lambda x: torch.native_layer_norm(x, (), None, None, 1e-5),
    ],
)
def test_what_the_cpu_refuses_is_refused(call, place):
    with pytest.raises((RuntimeError, TypeError)):
        call(torch.ones(2, 2, device=place))
