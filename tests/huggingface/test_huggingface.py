"""attn_implementation="tiled" against eager attention."""

import copy
import io
import pickle

import numpy
import pytest
import torch
import transformers
from harness import kernel_work, runs_kernel
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

import flash_ext
from bench.measure import peak_mib

flash_ext.huggingface.register()

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.3,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES),
    "gemma2": transformers.Gemma2Config(
        **SIZES, sliding_window=5, attn_logit_softcapping=1.5, query_pre_attn_scalar=4
    ),
    "gpt_oss": transformers.GptOssConfig(
        **SIZES, sliding_window=5, num_local_experts=2, num_experts_per_tok=1
    ),
}
ONE_LAYER = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1})


def tiny(config, kind=transformers.AutoModelForCausalLM):
    models = []
    for name in ("tiled", "eager"):
        torch.manual_seed(0)
        models.append(kind.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return models


def batch(side, vocabulary=50):
    mask = torch.arange(20) < torch.tensor(
        [[20], [20 if side == "none" else 11], [20 if side == "none" else 3]]
    )
    mask = mask.flip(1) if side == "left" else mask
    return {
        "input_ids": torch.randint(2, vocabulary, (3, 20)) * mask,
        "attention_mask": mask.long(),
    }


def outcome(model, kept, **inputs):
    out = model(**inputs)[0][kept]
    loss = (out * torch.arange(out.numel()).view(out.shape).sin()).mean()
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return out, torch.cat([grad.flatten() for grad in grads])


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * b.abs().max().item())


def compare(models, kept=..., **inputs):
    with runs_kernel():
        assert_same(*(outcome(model, kept, **inputs) for model in models))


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
    experts = {"moe_intermediate_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config, inputs = transformers.CONFIG_MAPPING[name](**SIZES | experts | more), batch("right")
    compare(tiny(config, transformers.AutoModel), inputs["attention_mask"].bool(), **inputs)


def test_a_learned_position_bias_and_cross_attention():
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


# Keywords that are meant for the text

VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 8,
    "patch_size": 4,
    "initializer_range": 0.3,
}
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
    config = transformers.MllamaTextConfig(**SIZES, cross_attention_layers=[1])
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
    with torch.no_grad():
        assert peak_mib(lambda: models[0](**long)) < 96  # a boolean mask takes 256


# What is done to the mask

PADDING = torch.arange(6) < torch.tensor([[6], [4]])


def masked(models=None):
    """For each of ours and eager: a function from a mask to logits, and a mask for it."""
    ids = torch.randint(2, 50, (2, 6))
    for model in models or tiny(CONFIGS["llama"]):
        mask = create_causal_mask(model.config, torch.empty(2, 6, 32), PADDING, None)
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
    mask = create_sliding_window_causal_mask(model.config, torch.empty(1, 1024, 32), None, None)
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
            mask = create_causal_mask(model.config, torch.empty(2, 6, 32), PADDING.clone(), None)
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
            return create_causal_mask(config, torch.empty(2, 6, 32), padding, None)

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
