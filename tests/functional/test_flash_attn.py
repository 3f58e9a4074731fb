"""The functions of flash-attn."""

import inspect

import pytest
import torch
from harness import run_python
from test_varlen import offsets

from flash_ext import flash_attn, reference
from flash_ext.flash_attn import bert_padding
from flash_ext.flash_attn.layers.rotary import apply_rotary_emb


def test_flash_attn_conventions(device):
    q, k, v, slopes = (
        torch.randn(2, 5, 4, 8),
        torch.randn(2, 9, 2, 8),
        torch.randn(2, 9, 2, 8),
        torch.rand(4),
    )
    exact, exact_lse = reference.attention(
        *(t.transpose(1, 2) for t in (q, k, v)),
        is_causal=True,
        scale=0.3,
        enable_gqa=True,
        align="bottom_right",
        window=(3, None),
        softcap=2.0,
        alibi_slopes=slopes,
        return_lse=True,
    )
    exact = exact.transpose(1, 2)
    q, k, v, slopes = (t.to(device) for t in (q, k, v, slopes))
    options = (0.0, 0.3, True, (3, -1), 2.0, slopes)
    kv, cu = torch.stack([k, v], 2), (offsets([5, 5]).to(device), offsets([9, 9]).to(device), 5, 9)

    out, lse, _ = flash_attn.flash_attn_func(q, k, v, *options, return_attn_probs=True)
    torch.testing.assert_close((out.cpu(), lse.cpu()), (exact, exact_lse))
    assert out.is_contiguous()
    torch.testing.assert_close(flash_attn.flash_attn_kvpacked_func(q, kv, *options).cpu(), exact)
    q, k, v, kv = (t.flatten(0, 1) for t in (q, k, v, kv))
    out, lse, _ = flash_attn.flash_attn_varlen_func(q, k, v, *cu, *options, False, True)
    torch.testing.assert_close(
        (out.cpu(), lse.cpu()), (exact.flatten(0, 1), exact_lse.transpose(0, 1).flatten(1))
    )
    out = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *cu, *options)
    torch.testing.assert_close(out.cpu(), exact.flatten(0, 1))


def test_flash_attn_qkv_packed():
    qkv = torch.randn(2, 6, 3, 4, 8)
    exact = reference.attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2)
    torch.testing.assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, causal=True), exact)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1), offsets([6, 6]), 6, causal=True
    )
    torch.testing.assert_close(out, exact.flatten(0, 1))


@pytest.mark.parametrize("name", [name for name in flash_attn.__all__ if name.endswith("func")])
def test_the_signature_shows_each_option(name):
    """Model code looks there before it passes `window_size`."""
    parameters = list(inspect.signature(getattr(flash_attn, name)).parameters)
    assert parameters[parameters.index("dropout_p") :][:8] == [
        *("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes"),
        *("deterministic", "return_attn_probs"),
    ]


def test_padding_goes_and_comes_back(device):
    x = torch.randn(3, 4, 2, device=device, requires_grad=True)
    mask = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]], device=device)
    tokens, places, cuts, longest, used = bert_padding.unpad_input(x, mask)
    assert (places.tolist(), cuts.tolist(), longest) == ([0, 1, 9, 10, 11], [0, 2, 2, 5], 3)
    assert (used.tolist(), cuts.dtype) == ([2, 0, 3], torch.int32)
    back = bert_padding.pad_input(tokens, places, 3, 4)
    assert torch.equal(back, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(back.sum(), x)[0], mask[..., None].expand_as(x).float())
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0], [1, 0, 0, 0]], device=device)
    _, places, cuts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (places.tolist(), cuts.tolist(), longest) == (
        [0, 1, 2, 4, 5, 6, 7, 8],
        [0, 1, 3, 7, 8],
        4,
    )


def test_rotary_embedding_is_that_of_transformers(device):
    pytest.importorskip("transformers")
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    x, angles, starts = torch.randn(2, 5, 3, 8), torch.rand(9, 4) * 6, torch.tensor([4, 1])
    twice = angles[starts[:, None] + torch.arange(5)].repeat(1, 1, 2)
    exact = apply_rotary_pos_emb(x, x, twice.cos(), twice.sin(), 2)[0]
    x, cos, sin, starts = (t.to(device) for t in (x, angles.cos(), angles.sin(), starts))
    torch.testing.assert_close(apply_rotary_emb(x, cos, sin, seqlen_offsets=starts).cpu(), exact)
    packed = x.flatten(0, 1)[:8].clone()
    apply_rotary_emb(packed, cos, sin, False, True, starts, offsets([5, 3]), 5)
    torch.testing.assert_close(packed.cpu(), exact.flatten(0, 1)[:8])


def test_install_gives_the_name_to_this_package():
    pytest.importorskip("transformers")
    run_python("""
        import importlib.util, flash_ext
        assert flash_ext.flash_attn.install() and flash_ext.flash_attn.install()
        import flash_attn.layers.rotary
        from flash_attn.bert_padding import pad_input
        from flash_attn.flash_attn_interface import flash_attn_func
        assert flash_attn_func is flash_ext.flash_attn.flash_attn_func
        assert importlib.util.find_spec("flash_attn") and flash_attn.__version__.startswith("2.")

        import torch, transformers as hf
        config = hf.LlamaConfig(
            vocab_size=9, hidden_size=8, num_attention_heads=2, num_hidden_layers=1
        )
        hf.LlamaForCausalLM(config)(torch.tensor([[1, 2]]))
        assert not hf.utils.is_flash_attn_2_available()  # which also asks for CUDA
    """)


def test_install_never_shadows_the_real_package(tmp_path):
    (tmp_path / "flash_attn.py").write_text("real = True")
    run_python(f"""
        import sys, flash_ext
        sys.path.append({str(tmp_path)!r})
        assert not flash_ext.flash_attn.install()
        import flash_attn
        assert flash_attn.real and not flash_ext.flash_attn.install()
    """)
