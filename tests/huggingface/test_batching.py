"""Continuous batching on "tiled"."""

import pytest
import torch
import transformers as hf
from harness import runs_kernel
from paired_models import CONFIGS, SIZES, tiny

from flash_ext.huggingface import batching

pytest.importorskip("transformers", minversion="5.27")

PROMPTS = [[3 + (n * i) % 40 for i in range(length)] for n, length in enumerate((3, 40, 1, 17), 1)]
MODELS = {
    **CONFIGS,
    "a window in the mask alone": hf.PhimoeConfig(**SIZES, sliding_window=8, num_local_experts=2),
    "a mask of its own": hf.DogeConfig(**SIZES),
    "values that change after the cache": hf.DiffLlamaConfig(**SIZES),
}


@pytest.mark.parametrize("name", MODELS)
def test_generate_batch_gives_what_each_prompt_gives_alone(device, name, monkeypatch):
    ours, eager = tiny(MODELS[name])
    decodes, decode = [], batching.decode
    monkeypatch.setattr(batching, "decode", lambda *a: decodes.append(0) or decode(*a))
    settings = hf.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # The longest prompt then takes two steps, beside others that already decode.
    cache = hf.ContinuousBatchingConfig(block_size=8, num_blocks=64, max_batch_tokens=32)
    with runs_kernel():
        results = ours.to(device).generate_batch(PROMPTS, settings, cache, progress_bar=False)
    assert ours.config._attn_implementation == "tiled"
    assert bool(decodes) == (name == "llama")  # the others cannot use a page table
    assert len(results) == len(PROMPTS)
    for result in results.values():
        prompt = torch.tensor([result.prompt_ids])
        alone = eager.generate(prompt, max_new_tokens=6, do_sample=False)
        assert result.generated_tokens == alone[0, prompt.shape[1] :].tolist()
