"""The samples with which torch tests its own attention and modules."""

import contextlib
import copy

import pytest
import torch
from harness import runs_kernel
from layers import outcome
from torch import nn
from torch.nn import functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db

import flash_ext

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
FLOAT = torch.float64
MODULES = [
    nn.MultiheadAttention,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.Transformer,
]


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def operator_samples(name, requires_grad):
    (info,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", FLOAT, requires_grad=requires_grad))
    assert samples
    return samples


def context(how):
    return flash_ext.override_sdpa() if how == "overridden" else contextlib.nullcontext()


def agree(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("how", ["ours", "overridden"])
@pytest.mark.parametrize("noncontiguous", [False, True])
def test_the_function(how, noncontiguous):
    torchs = Call(F.scaled_dot_product_attention)
    ours = Call(flash_ext.scaled_dot_product_attention) if how == "ours" else torchs
    for sample in operator_samples("scaled_dot_product_attention", True):
        sample = sample.noncontiguous() if noncontiguous else sample
        inputs, options = (sample.input, *sample.args), sample.kwargs | {"dropout_p": 0.0}
        with context(how), runs_kernel():
            results = outcome(ours, *inputs, **options)
        agree(results, outcome(torchs, *inputs, **options))


def _module_of(key, value, width, heads, packed, bias, bias_k, bias_v, zero, _, *out, **options):
    """The module that stands for the arguments of `multi_head_attention_forward`."""
    module = flash_ext.MultiheadAttention(width, heads, add_zero_attn=zero)
    weights = {name: value for name, value in options.items() if name.endswith("_proj_weight")}
    weights.pop("use_separate_proj_weight")
    weights |= {"in_proj_weight": packed, "in_proj_bias": bias, "bias_k": bias_k, "bias_v": bias_v}
    weights |= dict(zip(("out_proj.weight", "out_proj.bias"), out, strict=True))
    return module, weights


@pytest.mark.parametrize("how", ["ours", "overridden"])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_multi_head_attention_forward(how, need_weights, requires_grad):
    def ours(query, *arguments, **options):
        if how == "overridden":
            with flash_ext.override_sdpa():
                return F.multi_head_attention_forward(query, *arguments, **options)
        module, weights = _module_of(*arguments, **options)
        given = {name: options[name] for name in ("attn_mask", "need_weights")}
        return torch.func.functional_call(module, weights, (query, *arguments[:2]), given)

    for sample in operator_samples("multi_head_attention_forward", requires_grad):
        inputs = (sample.input, *sample.args)
        options = sample.kwargs | {"training": False, "need_weights": need_weights}
        with runs_kernel(how == "ours" or not need_weights):
            results = outcome(Call(ours), *inputs, **options)
        expected = outcome(Call(F.multi_head_attention_forward), *inputs, **options)
        # These samples have scores in the hundreds, which magnify the rounding of the projections.
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "how"),
    [(kind, "ours") for kind in MODULES[:2]]
    + [(kind, how) for kind in MODULES for how in ("converted", "overridden")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_modules(kind, how, training):
    (info,) = (info for info in module_db if info.module_cls is kind)
    samples = info.module_inputs_func(info, "cpu", FLOAT, requires_grad=True, training=training)
    assert samples
    for sample in samples:
        made, given = sample.constructor_input, sample.forward_input
        ours = theirs = kind(*made.args, **made.kwargs).to(FLOAT).train(training)
        if how == "converted":
            ours = flash_ext.convert(copy.deepcopy(theirs))
        elif how == "ours":
            ours = getattr(flash_ext, kind.__name__)(*made.args, **made.kwargs)
            ours.to(FLOAT).train(training).load_state_dict(theirs.state_dict())
        for extra in [{}, {"need_weights": False}] if kind is nn.MultiheadAttention else [{}]:
            with torch.set_grad_enabled(training):
                with (
                    context(how),
                    runs_kernel(
                        kind is not nn.MultiheadAttention
                        or bool(extra)
                        or how in ("ours", "converted")
                    ),
                ):
                    results = outcome(ours, *given.args, **given.kwargs, **extra)
                agree(results, outcome(theirs, *given.args, **given.kwargs, **extra))
