"""The mask that is never built, whatever a model does to it."""

import copy
import io
import pickle

import numpy
import pytest
import torch
import transformers
from harness import kernel_work, peak_mib, runs_kernel
from paired_models import (
    CONFIGS,
    ONE_LAYER,
    assert_same,
    outcome,
    tiny,
)
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

PADDING = torch.arange(6) < torch.tensor([[6], [4]])


def masked(models=None):
    """For each of ours and eager: a function from a mask to logits, and a mask for it."""
    ids = torch.randint(2, 50, (2, 6))
    for model in models or tiny(CONFIGS["llama"]):
        mask = create_causal_mask(
            model.config, torch.empty(2, 6, 32), PADDING, past_key_values=None
        )
        yield lambda mask, model=model: model(ids, mask, use_cache=False).logits, mask


def set_item(mask):
    mask[..., :2, :2] = 0


def set_data(mask):
    mask.data = torch.zeros(2, 1, 6, 6)


def write_after_use(mask):
    view = mask[0]
    tiny(CONFIGS["llama"])[0](torch.ones(2, 6).long(), mask)
    view.zero_()


WRITES = {
    "setitem": set_item,
    "view": lambda mask: mask.view(2, 36).T[1].zero_(),
    "an earlier view": write_after_use,
    "unbind": lambda mask: mask.unbind()[1].zero_(),
    "detach": lambda mask: mask.detach().zero_(),
    "multiply": lambda mask: mask.mul_(0),
    "hide a row": lambda mask: mask[..., 0].fill_(torch.finfo().min),
    "copy_": lambda mask: mask.copy_(torch.eye(6)),
    "out": lambda mask: torch.clamp(mask, min=-1, out=mask),
    "foreach": lambda mask: torch._foreach_zero_([torch.ones(1), mask]),
    "transpose_": lambda mask: mask.transpose_(2, 3),
    "data": lambda mask: mask.data.zero_(),
    "set data": set_data,
    "set_": lambda mask: mask.set_(torch.zeros(2, 1, 6, 6)),
    "numpy": lambda mask: mask.numpy().fill(0),
    "dlpack": lambda mask: torch.from_dlpack(mask).zero_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_the_mask_is_honoured(write, mode):
    results = []
    with mode(), runs_kernel():
        for run, mask in masked():
            before = run(mask)
            WRITES[write](mask)
            results.append([run(mask)])
            assert not torch.allclose(before, *results[-1], atol=0.01)
    assert_same(*results)


def saved_and_loaded(mask):
    torch.save(mask, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        saved_and_loaded,
        pytest.param(lambda mask: pickle.loads(pickle.dumps(mask)), id="pickle"),
        pytest.param(lambda mask: torch.tensor(mask.tolist()), id="tolist"),
        pytest.param(lambda mask: torch.from_numpy(numpy.asarray(mask).copy()), id="numpy"),
        torch.clone,
    ],
)
def test_a_copy_of_the_mask_has_its_values_and_is_independent(duplicate):
    (_, ours), (_, eager) = masked()
    twin = duplicate(ours)
    assert torch.equal(twin, eager)
    twin.zero_()
    assert torch.equal(ours, eager)


def test_a_mask_that_was_only_read_still_skips_what_it_hides():
    model, ids = tiny(CONFIGS["gemma2"])[0], torch.randint(2, 50, (1, 1024))
    mask = create_sliding_window_causal_mask(
        model.config, torch.empty(1, 1024, 32), None, past_key_values=None
    )
    work = [kernel_work()]
    for use in (torch.Tensor.dim, torch.sum, torch.Tensor.zero_):
        use(mask)
        model(ids, mask)
        work.append(kernel_work())
    untouched, read, written = numpy.diff(work)
    assert untouched == read < written / 2


@pytest.mark.parametrize("part", [lambda mask: mask, lambda mask: mask[1]], ids=["whole", "view"])
def test_a_bias_that_is_added_to_the_mask_learns(part):
    bias, grads = torch.zeros(6, 6, requires_grad=True), []
    for run, mask in masked():
        part(mask).add_(bias)
        grads.append(torch.autograd.grad(run(mask).square().sum(), bias))
    assert_same(*grads)


def test_so_does_a_tangent_flow_through_it():
    tangent, results = torch.randn(6, 6), []
    for run, mask in masked():
        with forward_ad.dual_level():
            mask.add_(forward_ad.make_dual(torch.zeros(6, 6), tangent))
            results.append([forward_ad.unpack_dual(run(mask)).tangent])
    assert_same(*results)


def test_gradients_per_sample_with_padding_per_sample():
    ids, results = torch.randint(2, 50, (2, 1, 6)), []
    for model in tiny(CONFIGS["gemma2"]):

        def loss(weights, *inputs, model=model):
            return torch.func.functional_call(model, weights, inputs).logits.square().sum()

        per_sample = torch.vmap(torch.func.grad(loss), (None, 0, 0))
        with runs_kernel(not results):
            results.append(per_sample(dict(model.named_parameters()), ids, PADDING[:, None]))
    assert_same(*(grads.values() for grads in results))


def test_a_mask_from_inference_mode_can_be_trained_with():
    ids, results = torch.randint(2, 50, (2, 6)), []
    for model in tiny(ONE_LAYER):
        with torch.inference_mode():
            mask = create_causal_mask(
                model.config, torch.empty(2, 6, 32), PADDING.clone(), past_key_values=None
            )
        results.append(outcome(model, ..., input_ids=ids, attention_mask=mask))
    assert_same(*results)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


# Each takes a function and an example of its argument, and gives a function.
TRANSFORMS = {
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True),
    "export": lambda f, x: torch.export.export(Calling(f), (x,)).module(),
    "make_fx": lambda f, x: make_fx(Calling(f))(x),
    "vmap": lambda f, x: lambda x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: (
        lambda x: torch.func.grad(lambda w: (w * f(x)).sin().sum())(torch.ones(()))
    ),
    "checkpoint": lambda f, x: lambda x: checkpoint(f, x, use_reentrant=False),
    "inference_mode": lambda f, x: torch.inference_mode()(f),
}


def bare_attentions(write):
    """For ours and eager: a function that makes a mask, and one that edits and uses it.

    They trace much faster than a model.
    """
    operands = torch.randn(2, 4, 6, 8), *torch.randn(2, 2, 2, 6, 8)
    attentions = transformers.AttentionInterface()["tiled"], eager_attention_forward
    for model, attention in zip(tiny(ONE_LAYER), attentions, strict=True):
        layer = model.model.layers[0].self_attn

        def make(padding, config=model.config):
            return create_causal_mask(config, torch.empty(2, 6, 32), padding, past_key_values=None)

        def use(mask, layer=layer, attention=attention):
            if write:
                WRITES[write](mask)
            return attention(layer, *operands, mask, scaling=0.5)[0]

        torch.compiler.reset()
        yield make, use


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("write", [None, "setitem", "multiply", "hide a row"])
def test_a_mask_that_is_made_inside_a_transform(transform, write):
    results = []
    for make, use in bare_attentions(write):

        def run(padding, make=make, use=use):
            return use(make(padding))

        with runs_kernel(not results):
            results.append([TRANSFORMS[transform](run, torch.ones_like(PADDING))(PADDING)])
    assert_same(*results)


@pytest.mark.parametrize(
    ("transform", "write"),
    [(name, None) for name in TRANSFORMS]
    + [(name, "setitem") for name in TRANSFORMS if name != "grad"],  # which forbids such a write
)
def test_a_mask_that_is_passed_into_a_transform(transform, write):
    results = []
    for make, use in bare_attentions(write):
        with runs_kernel(not results):
            out = TRANSFORMS[transform](use, make(None))(mask := make(PADDING))
        results.append([out, mask.exp()])
    assert_same(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_builds_no_mask(reentrant):
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, n_positions=8192)
    model, ids = tiny(config)[0].train(), torch.randint(2, 50, (1, 8192))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(ids[:, :8]).logits.sum().backward()
    with runs_kernel():
        assert peak_mib(lambda: model(ids).logits.sum().backward()) < 64  # the mask takes 256


@pytest.mark.parametrize("write", [None, "setitem"])
def test_the_mask_under_autocast(write):
    results = []
    for run, mask in masked(tiny(ONE_LAYER)):
        if write:
            WRITES[write](mask)
        exact = run(mask)
        with torch.autocast("cpu", torch.bfloat16):
            results.append((run(mask) - exact).abs().max())
    assert 0 < results[0] < 2 * results[1]
