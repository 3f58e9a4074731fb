"""opcheck, torch.compile, export, TorchScript, FX and ONNX."""

import contextlib
import io

import pytest
import torch
import torch._inductor.config
from harness import runs_kernel, torchscript
from layers import WIDTH, assert_same, layers, outcome, tokens
from oracle import random
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention.bias import causal_lower_right

import flash_ext
from flash_ext._problem import Problem

ops = torch.ops.flash_ext
pytestmark = [
    pytest.mark.usefixtures("_no_fast_path"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Cached graphs would outlive a change to our fake kernels or derivatives."""
    torch.compiler.reset()
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._dynamo.config.patch(error_on_recompile=True),
    ):
        yield


def padding(batch, length):
    return torch.arange(length).repeat(batch, 1) >= length - 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("packed", [False, True])
def test_opcheck_attention(dtype, packed):
    q, k = random(2, 5, 4, 8, dtype=dtype).transpose(1, 2), random(2, 2, 6, 8, dtype=dtype)
    extra = (
        {"cu_seq_q": torch.tensor([0, 2, 5]), "cu_seq_k": torch.tensor([0, 3, 6])}
        if packed
        else {"mask": random(5, 6)}
    )
    problem = Problem(
        q.detach().requires_grad_(),
        k,
        k,
        sinks=random(4, 1, 1),
        seed=torch.tensor(7),
        dropout_p=0.2,
        right=0,
        lse_wanted=packed,
        for_backward=True,
        **extra,
    )
    torch.library.opcheck(ops.attention.default, problem)
    with torch.no_grad():
        out, lse, state = ops.attention.default(*problem._replace(lse_wanted=True))
    detached = [t.detach() if isinstance(t, torch.Tensor) else t for t in problem]
    torch.library.opcheck(
        ops.attention_backward.default, (out, state, out, lse, not packed, False, True, *detached)
    )


@pytest.mark.parametrize("activation", range(3))
def test_opcheck_linear(activation):
    x, weight, seed = random(2, 3, 4), random(5, 4), torch.tensor(7)
    torch.library.opcheck(ops.linear.default, (x, weight, random(5), None, seed, 0.2, activation))
    grad = torch.randn(2, 3, 5)
    torch.library.opcheck(
        ops.linear_backward.default,
        (grad, x.detach(), weight.detach(), grad, seed, 0.2, activation, True, True, False),
    )


@pytest.mark.long
def test_the_layer_compiles_once_for_all_lengths():
    ours, theirs = layers(dtype=torch.float32, activation="gelu")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for length in (7, 33, 300):
        mask = torch.ones(length, length, dtype=torch.bool).triu(1)
        with runs_kernel():
            x = tokens(3, length, dtype=torch.float32)
            results = [outcome(m, x, mask, padding(3, length), True) for m in (compiled, theirs)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=2e-4)


def test_the_function_compiles_once_with_every_option():
    def function(q, k, v, mask, sinks):
        options = {
            "window": (9, None),
            "softcap": 5.0,
            "align": "bottom_right",
            "return_lse": True,
            "enable_gqa": True,
        }
        out, lse = flash_ext.scaled_dot_product_attention(
            q, k, v, mask, 0.2, True, sinks=sinks, scale=0.3, **options
        )
        return out.sum(-1) + lse

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries, keys in ((5, 7), (40, 33), (100, 300)):
        inputs, results = (
            [
                random(3, 4, queries, 8),
                random(3, 2, keys, 8),
                random(3, 2, keys, 8),
                random(keys),
                random(4),
            ],
            [],
        )
        for call in (compiled, function):
            torch.manual_seed(0)
            out = call(*inputs)
            results.append([out, *torch.autograd.grad(out.sum(), inputs)])
        torch.testing.assert_close(*results)


@pytest.mark.long
def test_compiled_dropout_draws_anew_and_its_backward_agrees():
    compiled = torch.compile(
        lambda x, v: flash_ext.scaled_dot_product_attention(x, x, v, dropout_p=0.5), fullgraph=True
    )
    x, v = torch.zeros(20, 4), torch.eye(20, requires_grad=True)
    first, second = compiled(x, v), compiled(x, v)
    assert not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first, v, torch.eye(20))[0], first.T)


def _varlen(x):
    cu = torch.tensor([0, 1, 2], dtype=torch.int32)
    return flash_ext.varlen_attention(x, x, x, cu, cu)


def _overridden(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)


def _autocast(x):
    with torch.autocast("cpu"):
        return flash_ext.scaled_dot_product_attention(x, x, x)


BIAS = causal_lower_right(3, 5)
FUNCTIONS = {
    "packed": _varlen,
    "forward mode": lambda x: torch.func.jvp(
        lambda x: flash_ext.scaled_dot_product_attention(x, x, x), (x,), (x,)
    )[1],
    "overridden": _overridden,
    "autocast": _autocast,
    "CausalBias": lambda x: flash_ext.scaled_dot_product_attention(x[:, :3], x, x, BIAS),
    "per-sample gradients": torch.vmap(
        torch.func.grad(lambda x: flash_ext.scaled_dot_product_attention(x, x, x).sum())
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_calls_compile(name):
    x, function = torch.randn(2, 5, 4), FUNCTIONS[name]
    with flash_ext.override_sdpa():
        with runs_kernel(name != "forward mode"):
            out = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
        torch.testing.assert_close(out, function(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    ours, theirs = layers()
    length, file = torch.export.Dim("length", min=2), io.BytesIO()
    shapes = ({1: length}, None, {1: length})
    torch.export.save(
        torch.export.export(
            ours, (tokens(), None, padding(3, 7)), dynamic_shapes=shapes, strict=strict
        ),
        file,
    )
    file.seek(0)
    module, x = torch.export.load(file).module(), tokens(3, 50)
    with runs_kernel():
        results = [outcome(m, x, None, padding(3, 50))[:2] for m in (module, theirs)]
    torch.testing.assert_close(*results)


class Kept(torch.nn.Module):
    """Calls `function` on the rows that `keep` picks, whose number only the data tells."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, torch.nn.ModuleList(modules)

    def forward(self, x, keep):
        return self.function(x[keep], x, keep, *self.parts)


def _heads(x):
    return x.unflatten(-1, (2, -1)).transpose(-2, -3)


_attend = flash_ext.scaled_dot_product_attention
UNBACKED = {
    "batch": lambda kept, x, keep, layer: layer(kept, None, kept[..., 0] > 1),
    "tokens": lambda kept, x, keep, layer: layer(kept[:, 0], is_causal=True),
    "tokens with masks": lambda kept, x, keep, layer: layer(
        kept.transpose(0, 1), kept[:, 0] @ kept[:, 1].T, kept[..., 0].T
    ),
    "keys": lambda kept, x, keep, layer: layer.self_attn(
        x[0], kept[:, 0], x[keep][:, 1], x[keep][:, 0, 0], False
    )[0],
    "weights": lambda kept, x, keep, layer: layer.self_attn(
        x[0], kept[:, 0], kept[:, 1], kept[:, 0, 0]
    )[0],
    "function, batch": lambda kept, x, keep, _: _attend(*[_heads(kept)] * 3),
    "function, inner batch": lambda kept, x, keep, _: _attend(
        *[_heads(kept.transpose(0, 1).contiguous().transpose(0, 1))] * 3
    ),
    "function, tokens": lambda kept, x, keep, _: _attend(
        *[_heads(kept.transpose(0, 1))] * 3, kept[:, 0, 0], is_causal=True
    ),
    "function, shared keys": lambda kept, x, keep, _: _attend(kept, x[:1], x[0]),
    "function, two selections": lambda kept, x, keep, _: _attend(kept, x[keep.clone()], kept),
    "function, grouped": lambda kept, x, keep, _: _attend(
        kept, x[keep.clone()], kept, enable_gqa=True
    ),
    "packed": lambda kept, x, keep, _: flash_ext.varlen_attention(
        kept, kept, kept, *[torch.stack([keep.sum() * 0, keep.sum()])] * 2
    ),
}


@pytest.mark.parametrize(
    ("name", "how"),
    [(name, how) for name in UNBACKED for how in ("export", "aot_eager")] + [("batch", "inductor")],
)
@pytest.mark.long
def test_sizes_that_depend_on_data(name, how):
    model, x = Kept(UNBACKED[name], layers(activation="gelu")[0]), tokens(5, 3)
    selections = [torch.arange(5) < count for count in (4, 2, 1, 0)]
    if how == "export":
        traced = torch.export.export(model, (x, selections[0])).module()
    else:
        traced = torch.compile(model, backend=how, fullgraph=True)
    for keep in selections:
        with runs_kernel(name != "weights" and bool(keep.any())):
            results = outcome(traced, x, keep)
        torch.testing.assert_close(results[:2], outcome(model, x, keep)[:2])


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)])
@pytest.mark.parametrize("unbacked", range(3))
def test_fake_strides_are_the_kernels_where_a_size_depends_on_data(order, unbacked):
    def strides(size):
        shape = [size if dim == unbacked else 3 for dim in range(3)]
        x = torch.empty([*(shape[dim] for dim in order), 4])
        x = x.permute(*(order.index(dim) for dim in range(3)), 3)
        return ops.attention.default(x, x, x)[0].stride()

    with FakeTensorMode(shape_env=(sizes := ShapeEnv())):
        size = sizes.create_unbacked_symint()
        torch._check(size >= 0)
        fake = strides(size)
    values = [s if type(s) is int else s.node.expr.subs(size.node.expr, 5) for s in fake]
    assert tuple(values) == strides(5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.long
def test_the_override_leaves_no_trace_in_exports_and_caches(mode):
    model, x = Kept(lambda kept, *_: _overridden(kept)), torch.randn(2, 5, 4)
    with flash_ext.override_sdpa():
        program = torch.export.export(model, (x, torch.tensor([True, True])))
        graphs = [program.run_decompositions().graph]
    for graph in map(str, [*graphs, program.run_decompositions().graph]):
        assert "flash_ext" not in graph
        assert "scaled_dot_product_attention" not in graph
    for overridden in (True, False, True):
        torch.compiler.reset()
        with (
            torch._functorch.config.patch(enable_autograd_cache=True),
            torch._inductor.config.patch(fx_graph_cache=True),
            flash_ext.override_sdpa() if overridden else contextlib.nullcontext(),
            runs_kernel(overridden),
            mode(),
        ):
            torch.compile(_overridden)(x[None])


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_runs_without_our_operators(how):
    ours, theirs = layers()
    inputs = tokens(), torch.randn(7, 7).double(), padding(3, 7).double() * -1e9
    loaded = torchscript(ours, *inputs) if how == "trace" else torchscript(ours)
    with runs_kernel(False):
        assert_same(
            loaded,
            theirs,
            tokens(2, 9),
            torch.randn(9, 9).double(),
            padding(2, 9).double() * -1e9,
        )


@pytest.mark.parametrize("options", [{}, {"kdim": 5, "vdim": 5, "add_bias_kv": True}])
def test_scripted_attention(options):
    module = flash_ext.MultiheadAttention(WIDTH, 2, **options)
    query, key = torch.randn(4, 2, WIDTH), torch.randn(6, 2, module.kdim)
    torch.testing.assert_close(torchscript(module)(query, key, key), module(query, key, key))


def test_symbolic_tracing_treats_the_layer_as_a_leaf():
    ours, theirs = layers()
    with runs_kernel():
        assert_same(torch.fx.symbolic_trace(torch.nn.Sequential(ours)), theirs, tokens())


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.long
def test_onnx(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    ours, theirs = (m.eval() for m in layers(dtype=torch.float32))
    x, mask = tokens(dtype=torch.float32).detach(), torch.ones(7, 7, dtype=torch.bool).triu(1)
    torch.onnx.export(
        ours, (x, mask), tmp_path / "layer.onnx", input_names=["x", "mask"], dynamo=dynamo
    )
    (out,) = onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(
        None, {"x": x.numpy(), "mask": mask.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(out), theirs(x, mask))
