"""attn_implementation="tiled" against eager attention."""

import pytest
import torch
import transformers
from harness import peak_mib, runs_kernel
from paired_models import (
    CONFIGS,
    SIZES,
    VISION,
    assert_same,
    batch,
    compare,
    outcome,
    skip_unless_switchable,
    tiny,
)

import flash_ext


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("side", ["none", "left", "right"])
def test_padded_batches(name, side):
    inputs = batch(side)
    compare(tiny(CONFIGS[name]), inputs["attention_mask"].bool(), **inputs)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("marked_by", ["positions", "offsets", "both"])
def test_packed_batches(name, marked_by):
    ours, eager = tiny(CONFIGS[name])
    parts = [torch.randint(2, 50, (1, length)) for length in (9, 1, 14)]
    inputs = {
        "position_ids": torch.cat([torch.arange(p.shape[1]) for p in parts])[None],
        "use_cache": marked_by == "offsets",
    }
    if marked_by != "positions":
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor(
            [0, 9, 10, 24], dtype=torch.int32
        )
    if name == "gpt_oss" and marked_by == "positions":  # which does not look for packing there
        compare((ours, eager), input_ids=torch.cat(parts, 1), **inputs)
        return
    with runs_kernel():
        logits = (
            [ours(torch.cat(parts, 1), **inputs).logits],
            [torch.cat([eager(p).logits for p in parts], 1)],
        )
    assert_same(*logits)
    assert_same(
        *(
            torch.autograd.grad(out[0].square().mean(), m.get_input_embeddings().weight)
            for out, m in zip(logits, (ours, eager), strict=True)
        )
    )


def generate(models, inputs, cache):
    options = {
        "max_new_tokens": 8,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    with runs_kernel():
        ours, eager = (m.generate(**inputs, cache_implementation=cache, **options) for m in models)
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same(ours.logits, eager.logits)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("side", ["none", "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompt", [2, 20])
def test_generation(name, side, cache, prompt):
    generate(
        tiny(CONFIGS[name]), {key: value[:, -prompt:] for key, value in batch(side).items()}, cache
    )


SPARSE = {"index_topk": 4, "index_n_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}


@pytest.mark.parametrize(
    ("name", "more"), [("deepseek_v32", SPARSE | {"num_key_value_heads": 4}), ("inkling2_text", {})]
)
def test_selected_keys_and_a_sink_for_each_token(name, more):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    experts = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config, inputs = transformers.CONFIG_MAPPING[name](**SIZES | experts | more), batch("right")
    compare(tiny(config, transformers.AutoModel), inputs["attention_mask"].bool(), **inputs)


def test_a_learned_position_bias_and_cross_attention():
    skip_unless_switchable(transformers.T5Model)
    config = transformers.T5Config(
        vocab_size=50,
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    models, inputs = tiny(config, transformers.AutoModelForSeq2SeqLM), batch("right")
    compare(models, **inputs, decoder_input_ids=torch.randint(2, 50, (3, 6)))
    generate(models, inputs, "static")


@pytest.mark.filterwarnings("ignore:attn_implementation")
def test_a_model_with_attention_code_of_its_own_gets_a_real_mask():
    models, inputs = (
        tiny(transformers.BloomConfig(vocab_size=50, hidden_size=32, n_layer=1, n_head=4)),
        batch("left"),
    )
    assert_same(*(outcome(model, inputs["attention_mask"].bool(), **inputs) for model in models))


@pytest.mark.filterwarnings("ignore:attn_implementation")
def test_such_a_model_stays_right_when_compiled_and_with_a_static_cache():
    ours, eager = tiny(
        transformers.BloomConfig(
            vocab_size=50, hidden_size=32, n_layer=1, n_head=4, initializer_range=0.3
        )
    )
    inputs = batch("none")
    assert_same(
        *(
            [m(**inputs, use_cache=False).logits]
            for m in (torch.compile(ours, backend="eager"), eager)
        )
    )
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    assert_same(
        *(
            m.generate(**inputs, cache_implementation="static", **options).logits
            for m in (ours, eager)
        )
    )


@pytest.mark.long
def test_a_compiled_model():
    (ours, eager), inputs = tiny(CONFIGS["gemma2"]), batch("left")
    compare(
        (torch.compile(ours, backend="aot_eager", fullgraph=True), eager),
        inputs["attention_mask"].bool(),
        **inputs,
        use_cache=False,
    )


def test_padding_and_windows_build_no_mask():
    model, ids = tiny(CONFIGS["gemma2"])[0], torch.randint(2, 50, (1, 12288))
    mask = (torch.arange(12288) > 9000).long()[None]
    with torch.no_grad():
        model(ids[:, :8])
        assert peak_mib(lambda: model(ids, mask)) < 72  # half of a boolean mask


def test_an_option_that_cannot_be_honoured_is_an_error():
    with pytest.raises(ValueError, match="output_attentions"):
        tiny(CONFIGS["llama"])[0](**batch("none"), output_attentions=True)


# Models that never call our attention


@pytest.mark.parametrize(
    "name", ["MPNetModel", "DebertaV2ForMaskedLM", "BloomForCausalLM", "MambaForCausalLM"]
)
def test_a_model_that_cannot_use_it_says_so_once(name, recwarn):
    kind = getattr(transformers, name)
    flash_ext.huggingface.register()
    model = kind(kind.config_class(**SIZES, attn_implementation="tiled"))
    model.set_attn_implementation("tiled")
    with runs_kernel(False):
        model(torch.ones(1, 4).long())
    (told,) = (str(warning.message) for warning in recwarn if "tiled" in str(warning.message))
    assert f'"tiled" has no effect on {name}' in told


@pytest.mark.filterwarnings("error:attn_implementation")
def test_other_models_say_nothing():
    mpnet, vit = transformers.MPNetConfig(**SIZES), transformers.ViTConfig(**VISION)
    transformers.AutoModel.from_config(mpnet, attn_implementation="eager")
    config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(vit, mpnet)
    model = transformers.AutoModel.from_config(config, attn_implementation="tiled")
    with runs_kernel():  # in one of its two halves
        model(torch.ones(1, 4).long(), torch.randn(1, 3, 8, 8))


# Pretrained models


def pretrained(name, kind):
    return [kind.from_pretrained(name, attn_implementation=how) for how in ("tiled", "eager")]


@pytest.mark.download
@pytest.mark.parametrize("side", ["left", "right"])
def test_bert(side):
    inputs = batch(side, 30000)
    compare(
        pretrained("google-bert/bert-base-uncased", transformers.AutoModel),
        inputs["attention_mask"].bool(),
        **inputs,
    )


@pytest.mark.download
def test_gpt2():
    models = pretrained("openai-community/gpt2", transformers.AutoModelForCausalLM)
    for side in ("right", "left"):
        inputs = batch(side, 50000)
        compare(models, inputs["attention_mask"].bool(), **inputs)
    for cache in ("dynamic", "static"):
        generate(models, inputs, cache)
    positions = torch.cat([torch.arange(12), torch.arange(8)])[None]
    compare(models, input_ids=inputs["input_ids"][:1], position_ids=positions, use_cache=False)


@pytest.mark.download
def test_vit():
    models = pretrained("google/vit-base-patch16-224", transformers.AutoModelForImageClassification)
    compare(models, pixel_values=torch.randn(1, 3, 224, 224))
