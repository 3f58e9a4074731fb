"""Packed sequences, and the keywords that are meant for a model's text alone."""

import copy

import pytest
import torch
import transformers
from harness import peak_mib, runs_kernel
from paired_models import (
    CONFIGS,
    SIZES,
    VISION,
    assert_same,
    compare,
    tiny,
)
from transformers.models.mllama.configuration_mllama import MllamaTextConfig

# Keywords that are meant for the text

IMAGE = 49


def flattened(*samples):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": sample} for sample in samples])
    del inputs["labels"]
    return {**inputs, "use_cache": False}


def offsets(*values):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(values).int())


def llava():
    config = transformers.LlavaConfig(
        text_config=CONFIGS["llama"],
        vision_config=transformers.CLIPVisionConfig(**VISION),
        image_token_id=IMAGE,
        vision_feature_layer=-1,
    )
    return tiny(config, transformers.AutoModelForImageTextToText)


@pytest.mark.parametrize("words", [1, 6])  # with 1, there are as many tokens as patches
@pytest.mark.parametrize("chosen", ["when built", "later", "before a copy"])
def test_the_offsets_of_the_text_do_not_cut_up_images(words, chosen):
    ours, eager = llava()
    if chosen == "later":
        ours = copy.deepcopy(eager)
        ours.set_attn_implementation("tiled")
    elif chosen == "before a copy":
        ours = copy.deepcopy(ours)
    inputs = flattened([3, 4] + [IMAGE] * 4, [IMAGE] * 8 + [5] * words)
    compare((ours, eager), **inputs, pixel_values=torch.randn(3, 3, 8, 8))


@pytest.mark.parametrize("keyword", [{"is_causal": True}, {"sliding_window": 2}], ids=str)
def test_nor_do_its_other_keywords_reach_them(keyword):
    ids = torch.tensor([[3, *[IMAGE] * 4, 4]])
    compare(llava(), input_ids=ids, pixel_values=torch.randn(1, 3, 8, 8), **keyword)


@pytest.mark.parametrize("passes_them_on", [False, True])
def test_a_tower_keeps_its_own_offsets(passes_them_on, monkeypatch):
    monkeypatch.setattr(  # otherwise the tower calls the attention once for each image
        "transformers.models.qwen2_vl.modeling_qwen2_vl.is_flash_attention_requested",
        lambda config: passes_them_on and config._attn_implementation == "tiled",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config={**SIZES, "rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 4},
        image_token_id=IMAGE,
    )
    inputs = flattened([3, IMAGE, 4, 5, 6], [IMAGE, IMAGE, 5, 6, 7, 8, 9])
    inputs["position_ids"] = inputs["position_ids"].expand(4, 1, -1)
    compare(
        tiny(config, transformers.AutoModelForImageTextToText),
        **inputs,
        pixel_values=torch.randn(12, 1176),
        image_grid_thw=torch.tensor([[1, 2, 2], [1, 2, 4]]),
    )


def seq2seq(kind, **sizes):
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    return tiny(
        kind(vocab_size=50, d_model=32, init_std=0.3, **tokens, **sizes), transformers.AutoModel
    )


def test_offsets_reach_neither_an_audio_encoder_nor_cross_attention():
    ours, eager = seq2seq(transformers.WhisperConfig, num_mel_bins=4, max_source_positions=12)
    sound, ids = torch.randn(1, 4, 24), torch.randint(2, 50, (1, 12))
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None]
    with runs_kernel():
        out = ours(
            sound, decoder_input_ids=ids, decoder_position_ids=positions, **offsets(0, 5, 12)
        )
    alone = [eager(sound, decoder_input_ids=part)[0] for part in ids.split([5, 7], 1)]
    assert_same([out[0]], [torch.cat(alone, 1)])


def test_offsets_do_not_reach_the_cross_attention_of_a_decoder_alone():
    config = transformers.BertConfig(**SIZES, is_decoder=True, add_cross_attention=True)
    (ours, eager), context = tiny(config), {"encoder_hidden_states": torch.randn(1, 7, 32)}
    samples = [3, 4, 5], [6, 7, 8, 9]
    alone = [eager(torch.tensor([sample]), **context)[0] for sample in samples]
    with runs_kernel():
        assert_same([ours(**flattened(*samples), **context)[0]], [torch.cat(alone, 1)])


def test_layers_of_cross_attention_that_get_no_mask_see_the_whole_image():
    config = MllamaTextConfig(**SIZES, cross_attention_layers=[1])
    ours = transformers.MllamaTextModel(config)
    ours.layers[1].cross_attn_attn_gate.data.fill_(1)
    eager = copy.deepcopy(ours)
    ours.set_attn_implementation("tiled")
    eager.set_attn_implementation("eager")
    inputs = flattened([3, 4, 5], [6, 7, 8, 9])
    compare((ours, eager), **inputs, cross_attention_states=torch.randn(1, 7, 32))


def test_offsets_do_reach_an_encoder_of_text():
    ours, eager = tiny(transformers.BertConfig(**SIZES), transformers.AutoModel)
    samples = [3, 4, 5], [6, 7, 8, 9]
    alone = [eager(torch.tensor([sample]))[0] for sample in samples]
    with runs_kernel():
        assert_same([ours(**flattened(*samples))[0]], [torch.cat(alone, 1)])


@pytest.mark.parametrize("values", [(0, 5, 13), (1, 5, 12), (0, 7, 5, 12)])
def test_offsets_that_do_not_fit_the_text_are_an_error(values):
    with pytest.raises(ValueError, match="cu_seq_lens_q must rise from 0 to 12"):
        tiny(CONFIGS["llama"])[0](torch.randint(2, 50, (1, 12)), **offsets(*values))


def test_so_are_the_offsets_of_an_encoder_that_has_a_decoder():
    ids = torch.randint(2, 50, (1, 12))
    with pytest.raises(ValueError, match="the decoder's"):
        seq2seq(transformers.BartConfig)[0](ids[:, :9], decoder_input_ids=ids, **offsets(0, 4, 9))


# Packing

PACKABLE = {
    **CONFIGS,
    "llama4": transformers.Llama4TextConfig(
        **SIZES, intermediate_size_mlp=32, num_local_experts=1, attention_chunk_size=4
    ),
}


def positions_of(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4"])
@pytest.mark.parametrize("rows", [[(9, 1, 14)], [(9, 1, 14), (24,), (2, 22)]], ids=str)
@pytest.mark.parametrize("is_causal", [True, False])
def test_rows_that_are_packed_by_their_positions(name, rows, is_causal):
    compare(
        tiny(PACKABLE[name]),
        input_ids=torch.randint(2, 50, (3, 24)),
        position_ids=positions_of(*rows),
        use_cache=False,
        is_causal=is_causal,
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_packed_rows_with_padding(name):
    ours, eager = tiny(CONFIGS[name])
    ids, mask = torch.randint(2, 50, (2, 12)), torch.ones(2, 12).long()
    mask[0, 3] = mask[1, 10:] = 0
    parts = zip(*(t.view(1, -1).split([8, 4, 3, 9], 1) for t in (ids, mask)), strict=True)
    alone = torch.cat([eager(*part).logits for part in parts], 1).view(2, 12, -1)
    with runs_kernel():
        out = ours(ids, mask, positions_of((8, 4), (3, 9)), **offsets(0, 8, 12, 15, 24)).logits
    assert_same([out], [alone])
    assert_same(
        *(
            torch.autograd.grad(logits.square().mean(), model.get_input_embeddings().weight)
            for logits, model in ((out, ours), (alone, eager))
        )
    )


@pytest.mark.parametrize(
    ("name", "rows", "marked_by"),
    [
        ("llama", 1, "offsets"),
        ("llama", 1, "positions"),
        ("gemma2", 2, "offsets"),
        ("gemma2", 2, "positions"),
        ("gemma2", 2, "offsets and padding"),
        ("llama4", 1, "positions"),
    ],
)
def test_packing_builds_no_mask(name, rows, marked_by):
    model, tokens = tiny(PACKABLE[name])[0].model, 32768
    ids, positions = torch.randint(2, 50, (rows, tokens // rows)), torch.arange(tokens) % 256
    inputs = {"position_ids": positions.view(rows, -1), "use_cache": False}
    if "offsets" in marked_by:
        inputs |= offsets(*range(0, tokens + 1, 256))
    if "padding" in marked_by:
        inputs["attention_mask"] = inputs["position_ids"] < 250
    with torch.no_grad(), runs_kernel():
        model(ids[:, :8])
        assert peak_mib(lambda: model(ids, **inputs)) < 96  # a boolean mask takes 512 or more


def test_nor_does_a_model_for_images_that_is_given_none():
    config = transformers.Gemma3Config(
        text_config=transformers.Gemma3TextConfig(**SIZES, sliding_window=5),
        vision_config=transformers.SiglipVisionConfig(**VISION),
        mm_tokens_per_image=4,
    )
    models = tiny(config, transformers.AutoModel)
    short, long = (flattened(*[[*range(2, 34)]] * samples) for samples in (2, 512))
    for inputs in (short, long):
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    compare(models, **short)
    if not hasattr(transformers.masking_utils, "blockwise_overlay"):
        pytest.skip("in this release of transformers, the model has a mask function of its own")
    with torch.no_grad():
        assert peak_mib(lambda: models[0](**long)) < 96  # a boolean mask takes 256
