"""`convert` on transformers' models, with and without `skip_padding`."""

import copy

import peft
import pytest
import torch
import transformers
from harness import run_python, runs_kernel
from paired_models import CONFIGS, assert_same, batch, outcome, skip_unless_switchable

import flash_ext
from flash_ext import _C
from flash_ext._backends import tuning
from flash_ext.errors import ArgumentError
from flash_ext.huggingface.padding import LAYERS

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SPECIAL = {
    "distilbert": {"hidden_dim": 32},
    "mobilebert": {
        "embedding_size": 32,
        "intra_bottleneck_size": 16,
        "normalization_type": "layer_norm",
    },
    "modernbert": {"local_attention": 6, "pad_token_id": 0},
    "roc_bert": {"pronunciation_vocab_size": 50, "shape_vocab_size": 50},
}


def pair(config, kind=transformers.AutoModel, **options):
    theirs = kind.from_config(copy.deepcopy(config), attn_implementation="eager").eval()
    return flash_ext.convert(copy.deepcopy(theirs), **options), theirs


def encoder(name):
    model_type = {"data2vec": "data2vec-text", "bert_generation": "bert-generation"}.get(name, name)
    model_type = model_type.replace("xlm_roberta_xl", "xlm-roberta-xl").replace("xlm_", "xlm-")
    model_type = model_type.replace("roberta_pre", "roberta-pre")
    sizes = {**SIZES, "intermediate_size": 32, "initializer_range": 0.3, **SPECIAL.get(name, {})}
    return transformers.AutoConfig.for_model(model_type, **sizes)


def padded_batch(side):
    inputs = batch("right" if side == "between" else side)
    if side == "between":
        inputs["attention_mask"][:, 1::5] = 0
    return inputs, inputs["attention_mask"].bool()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("side", ["right", "left", "between"])
def test_skip_padding(name, side):
    (ours, theirs), (inputs, kept) = pair(encoder(name), skip_padding=True), padded_batch(side)
    skip_unless_switchable(ours)
    layer = [m for m in ours.modules() if type(m).__name__ == LAYERS[name]][-1]
    linear, seen = [m for m in layer.modules() if type(m) is torch.nn.Linear][-1], []
    linear.register_forward_hook(lambda _, x, out: seen.append(out.shape[:2].numel()))
    layer.register_forward_hook(lambda _, x, out: seen.append(out[~kept].count_nonzero().item()))
    assert_same(outcome(ours, kept, **inputs), outcome(theirs, kept, **inputs))
    counts_positions = name == "modernbert" and side == "between"  # in its sliding window
    assert seen[-2:] == [kept.numel() if counts_positions else kept.sum(), 0]


def test_hidden_states_keep_the_batchs_shape_and_checkpointing_works():
    (ours, theirs), (inputs, kept) = pair(encoder("bert"), skip_padding=True), padded_batch("right")
    states = [model(**inputs, output_hidden_states=True).hidden_states for model in (ours, theirs)]
    assert_same(*([state[kept] for state in each] for each in states))
    ours.gradient_checkpointing_enable()
    for module in ours.encoder.layer:
        module.training = True
    assert_same(outcome(ours, kept, **inputs), outcome(theirs, kept, **inputs))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_padding_still_gives_zeros_under_another_attention(implementation):
    (ours, theirs), (inputs, kept) = pair(encoder("bert"), skip_padding=True), padded_batch("right")
    ours.set_attn_implementation(implementation)
    assert_same([ours(**inputs)[0]], [theirs(**inputs)[0] * kept[..., None]])


def test_skip_padding_on_each_device(device):
    (ours, theirs), (inputs, kept) = pair(encoder("bert"), skip_padding=True), padded_batch("right")
    out = ours.to(device)(**{name: tensor.to(device) for name, tensor in inputs.items()})[0]
    assert_same([out.cpu()], [theirs(**inputs)[0] * kept[..., None]])


def test_skip_padding_is_refused_before_anything_changes():
    model = transformers.AutoModel.from_config(copy.deepcopy(CONFIGS["llama"]))
    with pytest.raises(ArgumentError, match="skip_padding cannot apply to LlamaModel"):
        flash_ext.convert(model, skip_padding=True)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "config",
    [CONFIGS["llama"], transformers.GPT2Config(vocab_size=50, n_embd=128, n_layer=1, n_head=4)],
)
def test_a_language_model_gets_our_attention_and_our_product(config, monkeypatch):
    monkeypatch.setitem(tuning._LEAST_WORK, "always", (0, 0, 0))
    monkeypatch.setitem(tuning._own_product, torch.float32, "always")
    config = copy.deepcopy(config)
    config.tie_word_embeddings = True
    (ours, theirs), (inputs, kept) = (
        pair(config, transformers.AutoModelForCausalLM),
        padded_batch("left"),
    )
    _C.use_own_product(*[_C.OwnProduct.always] * 3)
    try:
        products = _C.products_run()
        with runs_kernel():
            assert_same(outcome(ours, kept, **inputs), outcome(theirs, kept, **inputs))
        linear = [m for m in ours.modules() if type(m).__name__ in ("Linear", "Conv1D")]
        assert _C.products_run() - products == 3 * len(linear)
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        assert ours.generate(**inputs, **options).equal(theirs.generate(**inputs, **options))
    finally:
        tuning.choose_products(_C)
    assert ours.get_output_embeddings().weight is ours.get_input_embeddings().weight


@pytest.mark.parametrize("first", [False, True])
def test_peft_before_or_after(first):
    stock = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS["llama"]))

    def adapted(model):
        torch.manual_seed(0)
        settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, settings).eval()

    ours, theirs = copy.deepcopy(stock), adapted(stock)
    ours = flash_ext.convert(adapted(ours)) if first else adapted(flash_ext.convert(ours))
    tokens = batch("none")["input_ids"]
    with runs_kernel():
        assert_same([ours(tokens).logits], [theirs(tokens).logits])
    assert_same([ours.merge_and_unload()(tokens).logits], [theirs(tokens).logits])


@pytest.mark.parametrize(
    "config",
    [transformers.MPNetConfig(**SIZES), transformers.BertConfig(**SIZES, output_attentions=True)],
)
def test_a_model_that_cannot_take_our_attention_keeps_its_own(config, recwarn):
    ours, _ = pair(config)
    assert ours.config._attn_implementation == "eager"
    assert not recwarn.list


@pytest.mark.long
def test_a_pickle_works_in_a_new_process(tmp_path):
    (ours, _), (inputs, _) = pair(encoder("bert"), skip_padding=True), padded_batch("right")
    torch.save((ours, inputs, ours(**inputs)[0].detach()), tmp_path / "model")
    run_python(f"""
        import torch
        model, inputs, expected = torch.load({str(tmp_path / "model")!r}, weights_only=False)
        torch.testing.assert_close(model(**inputs)[0], expected)
        import flash_ext
        assert flash_ext._C.scores_computed() > 0
    """)


@pytest.mark.long
@pytest.mark.parametrize("skip_padding", [False, True])
def test_it_compiles(skip_padding):
    ours, theirs = pair(encoder("bert"), skip_padding=skip_padding)
    inputs, kept = padded_batch("right")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_same(outcome(compiled, kept, **inputs), outcome(theirs, kept, **inputs))


def test_dropout_runs_on_our_operator_and_a_checkpoint_repeats_it():
    dropout, x = pair(encoder("bert"))[0].train().embeddings.dropout, torch.ones(200, 500)
    out = torch.utils.checkpoint.checkpoint(dropout, x.requires_grad_(), use_reentrant=False)
    assert type(out.grad_fn).__name__ == "LinearBackward"
    assert 0.097 < (out == 0).float().mean() < 0.103
    torch.testing.assert_close(out.unique(), torch.tensor([0, 1 / 0.9]))
    assert torch.autograd.grad(out.sum(), x)[0].equal(out)
    assert dropout.eval()(x) is x


@pytest.mark.parametrize(
    "config", [CONFIGS["llama"], transformers.GPT2Config(n_embd=32, n_layer=1, n_head=4)]
)
def test_a_call_that_asks_for_the_weights_gets_them_or_an_error(config):
    (ours, theirs), tokens = pair(config), batch("none")["input_ids"]
    with pytest.warns(UserWarning, match='goes back to its "eager" attention'):
        weights = ours(tokens, output_attentions=True).attentions
    assert_same(weights, theirs(tokens, output_attentions=True).attentions)
    theirs.set_attn_implementation("tiled")
    with pytest.raises(ArgumentError, match="cannot honour output_attentions"):
        theirs(tokens, output_attentions=True)


@pytest.mark.parametrize("feature", ["prefix", "adapter by row", "no token"])
def test_skip_padding_where_packing_cannot_serve(feature):
    models = pair(
        encoder("bert"), transformers.AutoModelForSequenceClassification, skip_padding=True
    )
    (inputs, _), logits = padded_batch("right"), []
    if feature == "no token":
        assert not models[0].bert(inputs["input_ids"], 0 * inputs["attention_mask"])[0].any()
        return
    settings = peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3)
    if feature == "adapter by row":
        settings = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
        inputs["adapter_names"] = ["default", "__base__", "default"]
    for model in models:
        torch.manual_seed(0)
        logits.append([peft.get_peft_model(model, settings).eval()(**inputs).logits])
    assert_same(*logits)
