"""Our modules against torch's, over their arguments and the forms of their inputs."""

import copy
import inspect
import re

import pytest
import torch
from harness import runs_kernel
from layers import HEADS, WIDTH, assert_same, layers, outcome, tokens, twins
from torch import nn
from torch.nn import functional as F

import flash_ext

pytestmark = [
    pytest.mark.usefixtures("_no_fast_path"),
    pytest.mark.filterwarnings(
        "ignore:Support for mismatched", "ignore:enable_nested_tensor is True"
    ),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


def named(value):
    return re.sub(r" at 0x\w+", "", str(value))


def blocked(*shape):
    mask = torch.rand(shape) > 0.6
    mask[..., 0] = False
    return mask


def bias(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    "name", ["TransformerEncoderLayer", "TransformerDecoderLayer", "MultiheadAttention"]
)
def test_signatures_weights_and_checkpoints_are_torchs(name):
    def parameters(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    kinds = getattr(flash_ext, name), getattr(nn, name)
    added = [("skip_padding", False, inspect.Parameter.KEYWORD_ONLY)] * name.endswith("Layer")
    assert parameters(kinds[0]) == parameters(kinds[1]) + added
    assert parameters(kinds[0].forward) == parameters(kinds[1].forward)
    ours, theirs = twins(name, WIDTH, HEADS)
    assert isinstance(ours, kinds[1])
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "activation",
    [
        "relu",
        "gelu",
        nn.GELU(),
        nn.GELU("tanh"),
        nn.ReLU(True),
        F.silu,
        nn.PReLU(dtype=torch.float64),
    ],
    ids=named,
)
@pytest.mark.parametrize("with_bias", [False, True])
def test_layer_constructor(device, norm_first, activation, with_bias):
    ours, theirs = (
        copy.deepcopy(m)
        for m in layers(
            norm_first=norm_first, activation=activation, bias=with_bias, layer_norm_eps=1e-2
        )
    )
    with runs_kernel():
        assert_same(ours, theirs, tokens(), device=device)


@pytest.mark.parametrize("form", ["batch first", "tokens first", "unbatched"])
@pytest.mark.parametrize("make_mask", [None, blocked, bias])
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("make_padding", [None, blocked, bias])
@pytest.mark.parametrize("training", [False, True])
def test_layer_inputs_and_masks(device, form, make_mask, per_head, make_padding, training):
    ours, theirs = (
        m.train(training)
        for m in layers(batch_first=form == "batch first", dropout=0.0 if training else 0.5)
    )
    batch = () if form == "unbatched" else (3,)
    x = tokens(7, 3) if form == "tokens first" else tokens(*batch, 7)
    mask = make_mask and make_mask(*([HEADS * (3 if batch else 1)] if per_head else []), 7, 7)
    with runs_kernel(), torch.set_grad_enabled(training):
        assert_same(ours, theirs, x, mask, make_padding and make_padding(*batch, 7), device=device)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kdim": 5, "vdim": 6},
        {"add_bias_kv": True},
        {"add_zero_attn": True, "add_bias_kv": True},
        {"bias": False},
    ],
    ids=named,
)
@pytest.mark.parametrize(
    "weights", [{"need_weights": False}, {}, {"average_attn_weights": False}], ids=str
)
@pytest.mark.parametrize("form", ["batch first", "tokens first", "unbatched"])
@pytest.mark.parametrize("masks", ["none", "both", "causal", "causal and padding"])
def test_cross_attention(device, options, weights, form, masks):
    ours, theirs = twins(
        "MultiheadAttention",
        WIDTH,
        HEADS,
        batch_first=form == "batch first",
        dtype=torch.float64,
        **options,
    )
    batch = () if form == "unbatched" else (2,)
    inputs = [
        bias(*((n, 2) if form == "tokens first" else (*batch, n)), width)
        for n, width in ((5, WIDTH), (9, ours.kdim), (9, ours.vdim))
    ]
    causal = {"attn_mask": torch.ones(5, 9, dtype=torch.bool).triu(1), "is_causal": True}
    padding = {"key_padding_mask": blocked(*batch, 9)}
    given = {
        "none": {},
        "both": {"attn_mask": bias(5, 9), **padding},
        "causal": causal,
        "causal and padding": causal | padding,
    }
    with runs_kernel():
        assert_same(ours, theirs, *inputs, **given[masks], **weights, device=device)


@pytest.mark.parametrize("training", [False, True])
def test_is_causal_needs_no_mask(device, training):
    ours, theirs = (m.train(training) for m in layers())
    x, mask = tokens(), torch.ones(7, 7, dtype=torch.bool).triu(1)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(
            outcome(ours.to(device), x, is_causal=True, device=device), outcome(theirs, x, mask)
        )
    x = x.to(device)
    assert torch.equal(ours.self_attn(x, x, x, is_causal=True)[1][0].cpu() == 0, mask)


@pytest.mark.parametrize("queries", [3, 10])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mode", ["train", "eval", "inference path"])
@pytest.mark.parametrize("make_mask", [blocked, bias])
def test_is_causal_is_only_a_hint(queries, need_weights, padded, mode, make_mask):
    """Torch follows either the hint or the mask, and which depends on all of these."""
    pair = twins("MultiheadAttention", WIDTH, HEADS, batch_first=True, dtype=torch.float64)
    x = tokens(3, 10)
    inputs = (x if queries == 10 else x[:, -queries:].detach().requires_grad_(), x, x)
    options = {"attn_mask": make_mask(queries, 10).detach(), "need_weights": need_weights}
    options["key_padding_mask"] = blocked(3, 10) if padded else None
    torch.backends.mha.set_fastpath_enabled(True)
    with torch.set_grad_enabled(mode != "inference path"):
        assert_same(*(m.train(mode == "train") for m in pair), *inputs, is_causal=True, **options)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"activation": F.silu}], ids=named)
@pytest.mark.parametrize("hooked", [False, True])
def test_the_layer_takes_the_hint_as_torchs_does(padded, training, options, hooked):
    pair = [layer.train(training) for layer in layers(**options)]
    for layer in pair if hooked else []:
        layer.norm1.register_forward_hook(lambda *_: None)
    torch.backends.mha.set_fastpath_enabled(True)
    with torch.no_grad(), runs_kernel():
        assert_same(*pair, tokens(), blocked(7, 7), blocked(3, 7) if padded else None, True)


def test_masks_that_torch_takes_without_checking_them():
    ours, theirs = layers()
    assert_same(ours, theirs, tokens(), blocked(100, 100), None, True)
    torch.backends.mha.set_fastpath_enabled(True)
    with torch.no_grad():
        assert_same(ours.eval(), theirs.eval(), tokens(), blocked(3, 7, 7), blocked(3, 7))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("hider", ["padding", "float padding", "mask", "per head", "is_causal"])
def test_keys_that_nobody_sees_may_hold_anything(poison, need_weights, batch_first, hider):
    module = flash_ext.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first).double()
    hidden = torch.arange(9) >= 5
    options = {
        "padding": {"key_padding_mask": hidden.expand(2, 9)},
        "float padding": {"key_padding_mask": torch.where(hidden, -torch.inf, 0).expand(2, 9)},
        "mask": {"attn_mask": blocked(5, 9) | hidden},
        "per head": {"attn_mask": blocked(2 * HEADS, 5, 9) | hidden},
        "is_causal": {"is_causal": True},
    }[hider]
    query, key, value, results = tokens(2, 5), tokens(2, 9), tokens(2, 9), []
    for contents in (1.0, poison):
        key.data[:, hidden] = value.data[:, hidden] = contents
        inputs = [x if batch_first else x.transpose(0, 1) for x in (query, key, value)]
        results.append(outcome(module, *inputs, need_weights=need_weights, **options))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("poisoned", ["key", "value"])
def test_with_weights_nan_reaches_only_the_queries_that_see_it(poisoned):
    module = flash_ext.MultiheadAttention(WIDTH, HEADS, dtype=torch.float64)
    inputs, results = {name: tokens(6) for name in ("query", "key", "value")}, []
    for contents in (1.0, torch.nan):
        inputs[poisoned].data[4] = contents
        out, weights = module(**inputs, attn_mask=torch.ones(6, 6, dtype=torch.bool).triu(1))
        (grad,) = torch.autograd.grad(out[:4].sum(), inputs["query"])
        results.append([out[:4], weights[:4], grad[:4]])
    torch.testing.assert_close(*results)
    assert out[4:].isnan().all()


def test_eval_is_as_training_where_torchs_fast_path_is_not():
    ours, theirs = layers(dtype=torch.float32)
    x, mask, padding = tokens(dtype=torch.float32), torch.randn(7, 7), torch.zeros(3, 7)
    padding[1] = -torch.inf
    expected = theirs(x, mask, padding)
    with torch.autocast("cpu"):
        autocast_dtype = theirs(x).dtype
    torch.backends.mha.set_fastpath_enabled(True)
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x, mask, padding), expected)
        assert all(t.isfinite().all() for t in ours.self_attn(x, x, x, padding))
        with torch.autocast("cpu"):
            assert ours(x).dtype == autocast_dtype


@pytest.mark.parametrize("shape", [(0, 7), (3, 0), (1, 1)])
def test_empty_and_single_inputs(device, shape):
    ours, x = layers(dropout=0.1)[0].to(device), tokens(*shape)
    out, grad, *_ = outcome(ours, x, None, torch.zeros(shape, dtype=torch.bool), device=device)
    assert out.shape == grad.shape == x.shape


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_inside_torchs_encoder(norm_first, training):
    ours, theirs = (
        nn.TransformerEncoder(m, 2).train(training) for m in layers(norm_first=norm_first)
    )
    x, padding = tokens(), torch.arange(7) >= torch.tensor([[7], [3], [1]])
    causal = nn.Transformer.generate_square_subsequent_mask(7, dtype=torch.float64)
    with torch.set_grad_enabled(training):
        assert_same(ours, theirs, x, causal, padding)
        expected = theirs(x, src_key_padding_mask=padding)
        torch.backends.mha.set_fastpath_enabled(True)  # which hands post-norm layers nested tensors
        with runs_kernel():
            torch.testing.assert_close(
                ours(x, src_key_padding_mask=padding)[~padding], expected[~padding]
            )


def test_inside_torchs_decoder_layer():
    torch.manual_seed(0)
    ours, theirs = twins("MultiheadAttention", WIDTH, HEADS, dtype=torch.float64)
    decoders = []
    for attention in (ours, theirs):
        torch.manual_seed(1)
        decoders.append(nn.TransformerDecoderLayer(WIDTH, HEADS, 8, 0.0, dtype=torch.float64))
        decoders[-1].multihead_attn = attention
    with runs_kernel():
        assert_same(*decoders, tokens(5, 2), tokens(9, 2), memory_key_padding_mask=blocked(2, 9))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("hooked", [False, True])
def test_nested_inputs_cost_only_their_tokens(layout, hooked):
    ours, theirs = layers()
    rows, parts = [], [tokens(n) for n in (3, 20, 1)]
    if hooked:
        ours.self_attn.register_forward_hook(lambda *_: None)
    else:
        ours.linear1.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    with runs_kernel():
        out = ours(torch.nested.as_nested_tensor(parts, layout=layout), is_causal=True).unbind()
    expected = [theirs(p, torch.ones(len(p), len(p), dtype=torch.bool).triu(1)) for p in parts]
    torch.testing.assert_close(list(out), expected)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(sum(o.square().sum() for o in outs), parts)
            for outs in (out, expected)
        )
    )
    assert hooked or rows == [24]


def test_nested_attention_weights():
    ours, theirs = twins("MultiheadAttention", WIDTH, HEADS, batch_first=True, dtype=torch.float64)
    parts = [tokens(n) for n in (3, 5)]
    x = torch.nested.as_nested_tensor(parts, layout=torch.jagged)
    with pytest.raises(ValueError, match="key and value differ in length"):
        ours(x, x, torch.nested.as_nested_tensor(parts[::-1], layout=torch.jagged))
    out, weights = ours(x, x, x)
    expected, expected_weights = theirs(parts[0], parts[0], parts[0])
    torch.testing.assert_close(
        (out.unbind()[0], weights[0]), (expected, F.pad(expected_weights, (0, 2, 0, 2)))
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"attn_mask": torch.zeros(7, 6)},
            r"attn_mask must have shape \(7, 7\) or \(12, 7, 7\), not \(7, 6\)",
        ),
        (
            {"key_padding_mask": torch.zeros(7, 3)},
            r"key_padding_mask must have shape \(3, 7\), not \(7, 3\)",
        ),
        (
            {"key_padding_mask": torch.zeros(3, 7).long()},
            "key_padding_mask must be boolean or floating-point",
        ),
        ({"key": torch.zeros(3, 7, 5)}, r"widths must be \(16, 16, 16\).* key \(3, 7, 5\)"),
        (
            {"key": torch.zeros(1, 7, 16), "value": torch.zeros(1, 7, 16)},
            "batch sizes or lengths differ",
        ),
        ({"query": torch.zeros(7, 16)}, "all need 2 or all 3 dimensions"),
    ],
)
def test_bad_inputs(arguments, message):
    x = torch.zeros(3, 7, WIDTH)
    with pytest.raises(ValueError, match=message):
        flash_ext.MultiheadAttention(WIDTH, HEADS, batch_first=True)(
            **{"query": x, "key": x, "value": x, **arguments}
        )


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_gradcheck_of_the_whole_layer(device, activation):
    layer = flash_ext.TransformerEncoderLayer(
        4, 2, 6, 0.2, activation, batch_first=True, norm_first=True, dtype=torch.float64
    ).to(device)
    names, padding = [name for name, _ in layer.named_parameters()], blocked(2, 3).to(device)

    def function(x, *parameters):
        torch.manual_seed(0)
        return torch.func.functional_call(
            layer, dict(zip(names, parameters, strict=True)), (x, None, padding)
        )

    x = torch.randn(2, 3, 4, dtype=torch.float64).to(device).requires_grad_()
    assert torch.autograd.gradcheck(function, (x, *layer.parameters()))


def test_a_layer_overfits_one_pair(device):
    layer = flash_ext.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True, norm_first=True).to(
        device
    )
    source, target = torch.randn(2, 1, 12, 32).to(device)
    optimizer, losses = torch.optim.Adam(layer.parameters(), 1e-2), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(F.mse_loss(layer(source), target))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1].item() < losses[0].item() / 10
