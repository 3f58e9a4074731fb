"""`convert` sends linear layers to our product, and everything else about them stays."""

import contextlib
import copy
import gc
import inspect
import logging
import pickle
import weakref
from unittest import mock

import pytest
import torch
from harness import torchscript
from layers import outcome
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext import _C
from flash_ext._backends import tuning


@pytest.fixture(autouse=True)
def _as_without_half_instructions():
    with mock.patch.object(tuning._torch, "multiplies_natively", return_value=False):
        tuning.choose_products(_C)
    yield
    tuning.choose_products(_C)


def network(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 192), nn.ReLU(inplace=True), nn.Linear(192, 64, False)).to(
        dtype
    )


def products_of(function, *inputs):
    before = _C.products_run()
    function(*inputs)
    return _C.products_run() - before


def assert_as_float32(ours, *inputs):
    exact = outcome(network().float(), *(x.detach().float().requires_grad_() for x in inputs))
    for result, expected in zip(outcome(ours, *inputs), exact, strict=True):
        assert result.shape == expected.shape
        assert (result - expected).abs().max() <= 2**-6 * expected.abs().max()


X = torch.randn(2, 20, 64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()


@pytest.mark.parametrize("x", [X, X[0], X.transpose(0, 1), X[0, :, None], X[0, :15]])
def test_the_forward_and_the_backward_run_on_our_product(x):
    model = flash_ext.convert(network())
    assert products_of(assert_as_float32, model, x) == 6
    assert [type(module) for module in model] == [nn.Linear, nn.ReLU, nn.Linear]
    assert products_of(network(), x) == 0


def test_calls_where_torch_is_as_fast_stay_torchs():
    assert products_of(flash_ext.convert(network(torch.float64)), X.double()) == 0
    assert products_of(flash_ext.convert(nn.Linear(8, 8).bfloat16()), X[0, :, :8]) == 0


@pytest.mark.parametrize(("width", "products"), [(512, 2), (256, 0)])
def test_large_weights_train_on_our_product_however_few_the_rows(width, products):
    with (
        mock.patch.object(_C, "is_amd", return_value=True),
        mock.patch.object(_C, "selected_isa", return_value="avx2"),
        mock.patch.object(torch.backends.mkl, "is_available", return_value=True),
    ):
        tuning.choose_products(_C)
    theirs, x = nn.Linear(width, width), torch.randn(3, width, requires_grad=True)
    ours = flash_ext.convert(copy.deepcopy(theirs))
    assert products_of(outcome, ours, x) == products  # the weight's own gradient is too thin
    torch.testing.assert_close(outcome(ours, x), outcome(theirs, x))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_uses_its_own_weights(duplicate):
    original = flash_ext.convert(network())
    model = duplicate(original)
    nn.init.zeros_(original[0].weight)
    del original
    assert products_of(assert_as_float32, model, X) == 6


def test_a_shallow_copy_outlives_the_original_and_may_get_weights_of_its_own():
    layer, x = copy.copy(flash_ext.convert(network()[2])), torch.ones(20, 192).bfloat16()
    assert products_of(layer, x) == 1
    other = copy.copy(layer)
    other._parameters = {"weight": nn.Parameter(torch.zeros_like(layer.weight)), "bias": None}
    assert layer(x).any()
    assert not other(x).any()


def test_a_weight_that_the_backward_does_not_need_may_change():
    layers = flash_ext.convert(network()[0]), network()[0]
    for layer in layers:
        out = layer(X.detach())
        with torch.no_grad():
            layer.weight.mul_(0.5)
        out.sum().backward()
    torch.testing.assert_close(*(layer.weight.grad for layer in layers))


class PassThrough(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "modes", [(PassThrough, contextlib.nullcontext), (contextlib.nullcontext, PassThrough)]
)
@pytest.mark.parametrize(
    "make", [network, lambda: nn.TransformerEncoderLayer(64, 2, 64).bfloat16()]
)
def test_a_checkpoint_repeats_its_forward_whatever_the_mode(modes, make):
    model, grads = flash_ext.convert(make()), []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(0)
        with modes[0]():
            loss = run(X).square().sum()
        with modes[1]():
            grads.append(torch.autograd.grad(loss, X))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_weights_that_only_torch_can_read():
    layer = flash_ext.convert(nn.Linear(512, 512, dtype=torch.cfloat))
    assert layer(torch.ones(600, 512, dtype=torch.cfloat)).is_complex()
    layer = flash_ext.convert(network()[0])
    call_for_per_sample_grads(layer)(X).sum().backward()
    assert len(layer.weight.grad_sample) == len(X)
    layer.__dict__["weight"] = torch.zeros_like(layer.weight)
    assert layer(X).equal(layer.bias.expand(2, 20, -1))


def test_a_replica_uses_its_own_weights():
    layer = flash_ext.convert(network()[2])
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(layer.weight), None
    assert not replica(torch.ones(20, 192).bfloat16()).any()


def test_the_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        weight = weakref.ref(flash_ext.convert(network())[0].weight)
        assert weight() is None
    finally:
        gc.enable()


def test_parameters_hooks_and_the_signature_stay():
    model, seen = network(), []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    flash_ext.convert(model)(X)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (list(model.state_dict()), seen) == (keys, [1])
    assert inspect.signature(model[0].forward) == inspect.signature(network()[0].forward)
    assert model[0](input=X).equal(model[0](X))


@pytest.mark.parametrize(
    "change", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_later_changes_to_the_weight(change):
    ours, theirs = flash_ext.convert(network()), network()
    torch.testing.assert_close(change(ours[0])(X), change(theirs[0])(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("tool", "products"),
    [
        (lambda model: torch.compile(model, backend="aot_eager", fullgraph=True), 6),
        (torchscript, 0),
        (lambda model: torchscript(model, X), 0),
        (lambda model: torch.export.export(model, (X,)).module(), 0),
        (torch.fx.symbolic_trace, 6),
    ],
)
def test_torchs_tools(tool, products):
    assert products_of(assert_as_float32, tool(flash_ext.convert(network())), X) == products


def test_vmap_and_autocast():
    ours, theirs = flash_ext.convert(network(torch.float32)), network(torch.float32)
    with torch.autocast("cpu"):
        assert products_of(ours, X.float()) == 2
        torch.testing.assert_close(ours(X.float()), theirs(X.float()), rtol=0, atol=0.01)
    torch.testing.assert_close(torch.vmap(ours.bfloat16())(X), ours(X), rtol=0, atol=0.01)


@pytest.mark.parametrize("x", [X[..., :63], X.half(), None])
def test_torch_words_the_errors(x):
    errors = []
    for model in (flash_ext.convert(network()), network()):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            model(x)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_it_logs_what_it_changed_and_warns_of_nothing(caplog):
    model = nn.Sequential(nn.TransformerDecoderLayer(8, 2, 8), nn.Linear(8, 8))
    with caplog.at_level(logging.INFO, "flash_ext"):
        flash_ext.convert(model)
    assert "1 TransformerDecoderLayer, 2 MultiheadAttention" in caplog.text
    assert "3 Linear" in caplog.text
    for unchanged in (model, nn.Conv1d(1, 1, 1)):
        with pytest.warns(UserWarning, match="convert changed nothing in"):
            flash_ext.convert(unchanged)
