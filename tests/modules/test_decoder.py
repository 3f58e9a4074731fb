"""The decoder layer against torch's."""

import pickle

import pytest
import torch
from harness import runs_kernel, torchscript
from layers import HEADS, WIDTH, assert_same, decoders, tokens
from torch import nn

import flash_ext
from flash_ext.errors import ArgumentError

CAUSAL = torch.ones(7, 7, dtype=torch.bool).triu(1)
CALLS = {
    "plain": {},
    "causal": {"tgt_mask": CAUSAL, "tgt_is_causal": True},
    "wrong hint": {"tgt_mask": CAUSAL.T, "tgt_is_causal": True},
    "padded": {
        "tgt_mask": CAUSAL,
        "tgt_key_padding_mask": torch.arange(7) >= torch.tensor([[7], [2], [5]]),
        "memory_key_padding_mask": torch.arange(9) % torch.tensor([[2], [3], [20]]) == 1,
    },
    "learned": {
        "tgt_mask": torch.linspace(-1, 1, 49, dtype=torch.float64).view(7, 7).requires_grad_(),
        "memory_mask": torch.linspace(-2, 1, 63, dtype=torch.float64).view(7, 9).requires_grad_(),
    },
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(("activation", "bias"), [("relu", True), ("gelu", False)])
def test_against_torch(device, call, norm_first, batch_first, activation, bias):
    pair = decoders(
        norm_first=norm_first, batch_first=batch_first, activation=activation, bias=bias
    )
    inputs = [tokens(3, n) if batch_first else tokens(n, 3) for n in (7, 9)]
    with runs_kernel():
        assert_same(*pair, *inputs, device=device, **CALLS[call])


@pytest.mark.parametrize("call", ["plain", "causal", "wrong hint", "padded"])
def test_in_eval_against_torchs_fast_path(call):
    with torch.no_grad():
        assert_same(*(layer.eval() for layer in decoders()), tokens(), tokens(3, 9), **CALLS[call])


def test_unbatched_and_causal_without_a_mask():
    (ours, theirs), x, memory = decoders(), tokens(7), tokens(9)
    torch.testing.assert_close(ours(x, memory, tgt_is_causal=True), theirs(x, memory, CAUSAL))


def test_the_same_seed_gives_the_same_state_dict():
    states = []
    for home in (flash_ext, nn):
        torch.manual_seed(0)
        states.append(home.TransformerDecoderLayer(WIDTH, HEADS).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["self_attn", "multihead_attn", "linear2", "dropout2", "dropout3", "norm3"]
)
def test_a_hook_is_called(name):
    pair = decoders()
    for layer in pair:
        getattr(layer, name).register_forward_hook(
            lambda _, __, out: (2 * out[0], None) if isinstance(out, tuple) else 2 * out
        )
    assert_same(*pair, tokens(), tokens(3, 9), **CALLS["padded"])


def test_nested_inputs():
    ours, theirs = decoders()
    x, memory = [tokens(n).detach() for n in (3, 6)], [tokens(n).detach() for n in (8, 2)]
    jagged = [torch.nested.nested_tensor(parts, layout=torch.jagged) for parts in (x, memory)]
    torch.testing.assert_close(list(ours(*jagged).unbind()), list(map(theirs, x, memory)))


def test_convert_reaches_it_and_it_pickles():
    ours, theirs = (
        nn.Transformer(WIDTH, HEADS, 1, 2, 24, 0.0, batch_first=True).double() for _ in "ab"
    )
    ours.load_state_dict(theirs.state_dict())
    ours = pickle.loads(pickle.dumps(flash_ext.convert(ours)))
    assert {type(layer) for layer in ours.decoder.layers} == {flash_ext.TransformerDecoderLayer}
    assert_same(ours, theirs, tokens(3, 9), tokens(), tgt_mask=CAUSAL)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "tool", [torchscript, lambda m: torch.compile(m, backend="aot_eager", fullgraph=True)]
)
def test_it_scripts_and_compiles(norm_first, tool):
    (ours, theirs), inputs = decoders(norm_first=norm_first), (tokens(), tokens(3, 9))
    padded = CALLS["padded"]
    torch.testing.assert_close(tool(ours)(*inputs, **padded), theirs(*inputs, **padded))


@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_memory_of_another_batch_is_named(skip_padding):
    layer = flash_ext.TransformerDecoderLayer(
        WIDTH, HEADS, batch_first=True, skip_padding=skip_padding
    )
    with pytest.raises(ArgumentError, match="batch sizes or lengths differ"):
        layer.double()(tokens(), tokens(2, 9), tgt_key_padding_mask=CAUSAL[:3])
