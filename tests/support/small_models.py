"""Two-layer models of transformers, with a batch for each."""

import torch
import transformers as hf

VOCABULARY = 99
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_DECODER = {**_TOKENS, **_SIZES, "num_key_value_heads": 2, "head_dim": 8}
_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}

_MAKERS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_TOKENS, **_SIZES)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**_SIZES, image_size=16, patch_size=4, num_labels=5)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**_TOKENS, n_embd=32, n_layer=2, n_head=4)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER)),
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**_DECODER)),
    "gemma": lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**_DECODER)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**_DECODER, sliding_window=4)),
    "gemma3": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**_DECODER, sliding_window=4)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**_DECODER, num_local_experts=4, num_experts_per_tok=2)
    ),
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(
            **_DECODER, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
        )
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            **_TOKENS,
            d_model=32,
            d_kv=8,
            d_ff=64,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        )
    ),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            **_TOKENS,
            **_WHISPER,
            d_model=32,
            num_mel_bins=8,
            max_source_positions=10,
            max_target_positions=32,
            decoder_start_token_id=1,
            suppress_tokens=[5, 6],
            begin_suppress_tokens=[7],
        )
    ),
}
NAMES = list(_MAKERS)
GENERATING = NAMES[2:]


def model(name):
    torch.manual_seed(0)
    return _MAKERS[name]()


def inputs(name, device):
    """What the model generates from. The second row of any text is padded."""
    generator = torch.Generator().manual_seed(1)
    if name == "vit":
        batch = {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator)}
    elif name == "whisper":
        batch = {"input_features": torch.randn(2, 8, 20, generator=generator)}
    else:
        mask = (torch.arange(7) >= torch.tensor([[0], [2]])).long()
        tokens = torch.randint(3, VOCABULARY, (2, 7), generator=generator)
        batch = {"input_ids": tokens * mask, "attention_mask": mask}
    return {key: tensor.to(device) for key, tensor in batch.items()}


def labelled(name, device):
    generator = torch.Generator().manual_seed(2)
    labels = torch.randint(3, 5, (2,) if name == "vit" else (2, 7), generator=generator)
    if name != "vit":
        labels[1, :3] = -100
    return {**inputs(name, device), "labels": labels.to(device)}
