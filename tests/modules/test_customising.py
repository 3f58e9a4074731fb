"""What users do to layers keeps working, and `convert` upgrades a model in place."""

import copy
import io
import pickle

import pytest
import torch
from harness import runs_kernel
from layers import HEADS, WIDTH, assert_same, layers, outcome, tokens
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flash_ext

pytestmark = [
    pytest.mark.usefixtures("_no_fast_path"),
    pytest.mark.filterwarnings("ignore:enable_nested_tensor is True"),
]
SUBMODULES = [
    "self_attn",
    "linear1",
    "activation",
    "dropout",
    "linear2",
    "norm1",
    "norm2",
    "dropout1",
    "dropout2",
]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view:
            self.names.append(func.name())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_stock_layer_runs_fused_and_copies_no_activation(batch_first):
    layer, x, padding = (
        layers(dropout=0.1, batch_first=batch_first)[0],
        tokens(5, 5),
        torch.rand(5, 5) > 0.5,
    )
    with Operators() as operators:
        layer(x, padding, padding)
    norm, linear = "aten::native_layer_norm", "flash_ext::linear"
    ran = [name for name in operators.names if not name.startswith("aten::randint")]
    masks = ["aten::clone"] * 2
    assert ran == [norm, linear, "flash_ext::attention", *masks, linear, norm, linear, linear]


def _doubled(value):
    return (2 * value[0], *value[1:]) if isinstance(value, tuple) else 2 * value


HOOKS = {
    "forward": lambda m: m.register_forward_hook(lambda _, __, out: _doubled(out)),
    "pre": lambda m: m.register_forward_pre_hook(lambda _, inputs: _doubled(inputs)),
    "backward": lambda m: m.register_full_backward_hook(lambda _, grads, __: _doubled(grads)),
    "patched": lambda m: setattr(m, "forward", lambda *a, f=m.forward, **k: _doubled(f(*a, **k))),
}


@pytest.mark.parametrize("name", SUBMODULES)
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("training", [False, True])
def test_hooks(name, hook, training):
    pair = [copy.deepcopy(m).train(training) for m in layers(activation=nn.ReLU())]
    for layer in pair:
        HOOKS[hook](getattr(layer, name))
    assert_same(*pair, tokens(), None, torch.arange(7).expand(3, 7) > 4)


def test_global_hooks_see_every_submodule():
    seen = []
    with nn.modules.module.register_module_forward_hook(
        lambda module, *_: seen.append(type(module).__name__)
    ):
        for layer in layers():
            layer(tokens())
    seen.remove("NonDynamicallyQuantizableLinear")  # out_proj, which torch never calls
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def _dense_or_nested(x, form):
    return x if form == "dense" else torch.nested.as_nested_tensor(list(x), layout=form)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("form", ["dense", torch.jagged, torch.strided], ids=str)
@pytest.mark.parametrize("call", ["layer", "attention", "attention with weights"])
@pytest.mark.parametrize("change", ["forward", "patched", "wrapped"])
def test_the_output_projection_is_called(form, call, change):
    (ours, theirs), x = layers(), tokens()
    if change == "wrapped":
        ours.self_attn.out_proj = nn.Sequential(ours.self_attn.out_proj)
    HOOKS.get(change, HOOKS["forward"])(ours.self_attn.out_proj)
    for parameter in theirs.self_attn.out_proj.parameters():
        parameter.data *= 2

    def run(layer, x):
        if call == "layer":
            return layer(x)
        return layer.self_attn(x, x, x, need_weights=call != "attention")[0]

    out = run(ours, _dense_or_nested(x, form))
    torch.testing.assert_close(torch.stack(out.unbind()), run(theirs, x))


def test_lora_on_the_output_projection():
    peft = pytest.importorskip("peft")
    (ours, theirs), x = layers(), tokens()
    config = peft.LoraConfig(r=2, target_modules=["out_proj"], init_lora_weights=False)
    ours = peft.get_peft_model(nn.Sequential(ours), config)
    with runs_kernel():
        out = ours(x)
    out.square().sum().backward()
    assert all(p.grad.any() for p in ours.parameters() if p.requires_grad)
    theirs.load_state_dict(ours.merge_and_unload()[0].state_dict())
    torch.testing.assert_close(out, theirs(x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_offloading(norm_first):
    accelerate = pytest.importorskip("accelerate")
    (ours, theirs), x = layers(norm_first=norm_first), tokens()
    accelerate.cpu_offload(ours, torch.device("cpu"))
    assert ours.self_attn.out_proj.weight.is_meta
    with runs_kernel():
        torch.testing.assert_close(ours(x), theirs(x))


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


CHANGES = {
    "subclassed linear": lambda m: setattr(m.linear2, "__class__", Shifted),
    "wrapped linear": lambda m: setattr(m, "linear2", nn.Sequential(m.linear2, nn.Tanh())),
    "replaced dropout": lambda m: setattr(m, "dropout1", nn.Tanh()),
    "one dropout always on": lambda m: setattr(m, "dropout2", nn.Dropout(1.0)),
    "replaced norm": lambda m: setattr(m, "norm1", nn.RMSNorm(WIDTH, dtype=torch.float64)),
    "replaced activation": lambda m: setattr(m, "activation", torch.sin),
    "torch's attention": lambda m: setattr(m.self_attn, "__class__", nn.MultiheadAttention),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m.self_attn, "in_proj_weight"),
    "pruned": lambda m: prune.l1_unstructured(m.linear1, "weight", 0.5),
    "frozen": lambda m: m.linear1.requires_grad_(False),
    "patched block": lambda m: setattr(m, "_ff_block", torch.cos),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("training", [False, True])
def test_changed_submodules(change, training):
    pair = [m.train(training) for m in layers()]
    for layer in pair:
        CHANGES[change](layer)
    with torch.set_grad_enabled(training):
        assert_same(*pair, tokens())


@pytest.mark.parametrize("targets", [["linear1", "linear2"], ["self_attn"]])
@pytest.mark.parametrize("training", [False, True])
def test_lora(targets, training):
    peft = pytest.importorskip("peft")
    pair = []
    for layer in layers():
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        pair.append(peft.get_peft_model(nn.Sequential(layer), config).train(training))
    with runs_kernel(), torch.set_grad_enabled(training):
        assert_same(*pair, tokens())


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantiz)")
def test_quantized_linears():
    engines = torch.backends.quantized.supported_engines
    torch.backends.quantized.engine = next(e for e in ("x86", "qnnpack", "onednn") if e in engines)
    ours, theirs = (
        torch.ao.quantization.quantize_dynamic(m.eval(), {nn.Linear})
        for m in layers(dtype=torch.float32)
    )
    assert not isinstance(ours.linear1, nn.Linear)
    with torch.no_grad(), runs_kernel():
        assert_same(ours, theirs, tokens(dtype=torch.float32))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(duplicate):
    ours, theirs = layers()
    with runs_kernel():
        assert_same(duplicate(ours), theirs, tokens())


def test_meta_device():
    theirs = layers()[1]
    with torch.device("meta"):
        ours = flash_ext.TransformerEncoderLayer(
            WIDTH, HEADS, 24, batch_first=True, norm_first=True
        )
        assert ours(torch.empty(3, 7, WIDTH)).shape == (3, 7, WIDTH)
    ours.load_state_dict(theirs.state_dict(), assign=True)
    assert_same(ours.eval(), theirs, tokens())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_the_dropout(device, reentrant):
    layer, x, results = layers(dropout=0.3)[0].to(device), tokens(), []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        call(x.to(device)).square().sum().backward()
        results.append([tensor.grad.cpu() for tensor in (x, *layer.parameters())])
        x.grad = None
        layer.zero_grad()
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Gated(nn.TransformerEncoderLayer):
    _blocks = _add_attention = "names of its own"

    def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
        return super()._sa_block(x, attn_mask, key_padding_mask + 1, is_causal).tanh()

    def forward(self, x):
        return super().forward(x, None, torch.arange(7).expand(3, 7) > 4) + 1


def test_convert_keeps_parameters_and_optimizer():
    model = nn.Transformer(WIDTH, HEADS, 1, 1, 24, 0.0, dtype=torch.float64)
    original, parameters, inputs = (
        copy.deepcopy(model),
        list(model.parameters()),
        (tokens(5, 2), tokens(4, 2)),
    )
    optimizer = torch.optim.SGD(parameters, 0.1)
    assert flash_ext.convert(flash_ext.convert(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert type(model.encoder.layers[0]) is flash_ext.TransformerEncoderLayer
    assert type(model.decoder.layers[0].multihead_attn) is flash_ext.MultiheadAttention
    with runs_kernel():
        assert_same(model, original, *inputs)
    model(*inputs)[..., 0].sum().backward()
    optimizer.step()
    assert not torch.equal(parameters[0], next(original.parameters()))


def test_convert_keeps_a_subclass():
    original = Gated(WIDTH, HEADS, 24, 0.0, batch_first=True, dtype=torch.float64)
    converted, file = flash_ext.convert(copy.deepcopy(original)), io.BytesIO()
    torch.save(converted, file)
    file.seek(0)
    for layer in (converted, copy.deepcopy(converted), torch.load(file, weights_only=False)):
        assert isinstance(layer, Gated)
        assert isinstance(layer, flash_ext.TransformerEncoderLayer)
        with runs_kernel():
            assert_same(layer, original, tokens())


def test_convert_keeps_a_parametrization_removable():
    layer = layers()[1]
    nn.utils.parametrizations.weight_norm(layer.self_attn, "in_proj_weight")
    x = tokens()
    expected = outcome(layer, x)
    with runs_kernel():
        torch.testing.assert_close(outcome(flash_ext.convert(layer), x), expected)
    parametrize.remove_parametrizations(layer.self_attn, "in_proj_weight")
    assert type(layer.self_attn) is flash_ext.MultiheadAttention
