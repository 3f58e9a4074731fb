"""`skip_padding` gives torch's results for the real tokens, and zeros for the others."""

import pytest
import torch
from harness import torchscript, vulkan
from layers import WIDTH, decoders, layers, outcome, tokens
from torch import nn
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext import _C
from flash_ext.errors import ArgumentError

pytestmark = [
    pytest.mark.usefixtures("_no_fast_path"),
    pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:enable_nested_tensor"),
]
# At the end, in the middle, and nowhere. Each row starts with a token, since torch needs one.
PADDED = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0, 0], [0] * 7]).bool()
MEMORY_PADDED = torch.arange(9) % torch.tensor([[2], [3], [20]]) == 1
CAUSAL = torch.ones(7, 7, dtype=torch.bool).triu(1)


def additive(mask, others=0.0):
    return torch.where(mask, -torch.inf, others).double()


PADDINGS = {
    "boolean": PADDED,
    "float": additive(PADDED),
    "with a bias": additive(PADDED, torch.linspace(0, 2, 7)),
    "empty": PADDED & False,
}
MASKS = {
    "none": (None, False),
    "causal": (CAUSAL, True),
    "float causal": (additive(CAUSAL), True),
    "window, hinted": (CAUSAL | torch.ones_like(CAUSAL).tril(-3) & (torch.arange(7) > 0), True),
    "bias": (torch.linspace(-2, 2, 49).view(7, 7).double(), False),
}


class Zeroed(nn.Module):
    def __init__(self, layer, padded):
        super().__init__()
        self.layer, self.padded = layer, padded

    def forward(self, *inputs, **options):
        return self.layer(*inputs, **options).masked_fill(self.padded[..., None], 0)


def assert_skips(ours, theirs, padded, *inputs, device="cpu", **options):
    flash_ext.convert(ours, skip_padding=True).to(device)
    torch.testing.assert_close(
        outcome(ours, *inputs, device=device, **options),
        outcome(Zeroed(theirs, padded), *inputs, **options),
        rtol=1e-11,
        atol=1e-11,
    )


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_encoder_layer(device, padding, mask, norm_first, batch_first):
    pair, (mask, hint) = layers(norm_first=norm_first, batch_first=batch_first), MASKS[mask]
    padded = PADDED & (padding != "empty")
    x, padded = (tokens(), padded) if batch_first else (tokens(7, 3), padded.T)
    assert_skips(*pair, padded, x, mask, PADDINGS[padding], hint, device=device)


@pytest.mark.parametrize("padding", [None, PADDED])
@pytest.mark.parametrize("memory_padding", [None, MEMORY_PADDED])
@pytest.mark.parametrize("memory_causal", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_the_decoder_layer(device, padding, memory_padding, memory_causal, batch_first):
    padded = PADDED & (padding is not None)
    inputs = [tokens(3, n) if batch_first else tokens(n, 3) for n in (7, 9)]
    memory_mask = torch.ones(7, 9, dtype=torch.bool).triu(1) if memory_causal else None
    masks = CAUSAL, memory_mask, padding, memory_padding, True, memory_causal
    pair = decoders(batch_first=batch_first)
    assert_skips(*pair, padded if batch_first else padded.T, *inputs, *masks, device=device)


def test_causal_across_sequences_goes_by_the_padded_positions():
    (ours, theirs), inputs = decoders(), (tokens(), tokens(3, 9))
    options = {"tgt_key_padding_mask": PADDED, "memory_is_causal": True}
    mask = torch.ones(7, 9, dtype=torch.bool).triu(1)
    expected = Zeroed(theirs, PADDED)(*inputs, memory_mask=mask, **options)
    out = flash_ext.convert(ours, skip_padding=True)(*inputs, **options)
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched(batch_first):
    assert_skips(*layers(batch_first=batch_first), PADDED[1], tokens(7), None, PADDED[1])


@pytest.mark.parametrize("causal", [False, True])
def test_only_the_real_tokens_are_computed(causal):
    layer = flash_ext.TransformerEncoderLayer(WIDTH, 1, 24, batch_first=True, skip_padding=True)
    stack, rows = nn.TransformerEncoder(layer, 2), []
    stack.layers[1].linear1.register_forward_hook(lambda _, x, out: rows.append(len(out)))
    mask = nn.Transformer.generate_square_subsequent_mask(64) if causal else None
    before = _C.scores_computed()
    stack(torch.randn(2, 64, WIDTH), mask, torch.arange(64).expand(2, 64) % 4 > 0)
    assert rows == [32]
    assert _C.scores_computed() - before == 2 * 2 * 16 * 16


def test_what_the_padding_holds_has_no_effect(device):
    layer = flash_ext.convert(layers()[0], skip_padding=True).to(device)
    padded, x = torch.cat([PADDED[:2], torch.ones(1, 7, dtype=torch.bool)]), tokens()
    spoilt = x.detach().masked_fill(padded[..., None], torch.nan).requires_grad_()
    results = [outcome(layer, each, None, padded, True, device=device) for each in (x, spoilt)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_batch_of_nothing_but_padding(device):
    layer = flash_ext.convert(layers()[0], skip_padding=True).to(device)
    assert not any(t.any() for t in outcome(layer, tokens(), None, PADDED | True, device=device))


class Mixing(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return super()._ff_block(x) + x[:, :1]


def test_a_block_that_looks_across_tokens_keeps_the_batchs_shape():
    ours, theirs = (Mixing(WIDTH, 2, 24, 0.0, batch_first=True).double() for _ in "ab")
    ours.load_state_dict(theirs.state_dict())
    assert_skips(ours, theirs, PADDED, tokens(), None, PADDED)


def test_a_hook_on_the_attention_sees_the_batchs_shape():
    pair = layers()
    for layer in pair:
        layer.self_attn.register_forward_hook(lambda _, x, out: (out[0] + x[0][:, :1], None))
    assert_skips(*pair, PADDED, tokens(), None, PADDED)


def _exported(layer):
    return lambda *inputs: torch.export.export(layer, inputs).module()(*inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "tool",
    [
        torchscript,
        _exported,
        lambda layer: torch.compile(layer, backend="aot_eager"),
        lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
        lambda layer: torch.func.vmap(layer, (0, None, 0)),
        lambda layer: lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False),
    ],
)
def test_under_torchs_tools(tool):
    torch.compiler.reset()
    (ours, theirs), x = layers(), tokens()
    run = tool(flash_ext.convert(ours, skip_padding=True))
    for padded in (PADDED, PADDED.roll(1, 0) | CAUSAL[4]):
        results = run(x, None, padded), Zeroed(theirs, padded)(x, None, padded)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), x) for r in results))


def test_under_autocast():
    layer, x = (
        flash_ext.convert(layers(dtype=torch.float32)[0], skip_padding=True),
        tokens().float(),
    )
    with torch.autocast("cpu"):
        out = layer(x, None, PADDED)
    torch.testing.assert_close(out, layer(x, None, PADDED), rtol=0, atol=0.05)


@pytest.mark.vulkan
@pytest.mark.parametrize("skip_padding", [False, True])
def test_vulkan_waits_only_to_read_the_mask(skip_padding):
    layer = layers(dtype=torch.float32)[0].to("vulkan")
    layer.skip_padding = skip_padding
    x, padded = tokens(dtype=torch.float32).detach().to("vulkan"), PADDED.to("vulkan")
    downloads, fallbacks = vulkan.statistics()["downloads"], vulkan.fallback_counts()
    layer(x.requires_grad_(), None, padded).sum().backward()
    assert vulkan.statistics()["downloads"] - downloads == skip_padding
    assert vulkan.fallback_counts() == fallbacks


def test_bad_arguments():
    layer = flash_ext.convert(layers()[0], skip_padding=True)
    with pytest.raises(ArgumentError, match=r"key_padding_mask must have shape \(3, 7\)"):
        layer(tokens(), None, PADDED.T)
    with pytest.raises(ArgumentError, match="skip_padding cannot apply to Linear"):
        flash_ext.convert(nn.Linear(2, 2), skip_padding=True)
