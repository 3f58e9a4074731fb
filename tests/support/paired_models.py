"""Tiny transformers models in pairs, one on our attention and one on eager attention."""

import copy

import pytest
import torch
import transformers
from harness import runs_kernel

import flash_ext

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
VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 8,
    "patch_size": 4,
    "initializer_range": 0.3,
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


def skip_unless_switchable(model):
    if not model._can_set_attn_implementation():
        pytest.skip("in this release of transformers, the model cannot change its attention")
