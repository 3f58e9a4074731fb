"""Models of transformers train and generate on the device alone, with the CPU's results."""

import contextlib
import copy
import pickle

import pytest
import small_models
import torch
from harness import counted, launched_shaders
from torch.overrides import TorchFunctionMode

import flash_ext

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")
SAMPLING = {
    "do_sample": True,
    "top_k": 20,
    "top_p": 0.9,
    "temperature": 0.8,
    "repetition_penalty": 1.2,
}


class OwnReads(TorchFunctionMode):
    """Counts how often Python itself asks for a tensor's values."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "__bool__", "__int__", "__index__", "__contains__"):
            self.count += args[0].is_vulkan
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def costs():
    with counted() as counts, OwnReads() as reads:
        yield counts
    counts["our_waits"] = counts["waits"] - reads.count


@pytest.mark.parametrize("name", small_models.NAMES)
def test_gradients(name):
    model, results = small_models.model(name).eval(), []
    for device in (GPU, "cpu"):
        moved = copy.deepcopy(model).to(device)
        loss = moved(**small_models.labelled(name, device)).loss
        loss.backward()
        results.append(
            [loss.cpu(), *(p.grad.cpu() for p in moved.parameters() if p.grad is not None)]
        )
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=1e-8 + 1e-5 * theirs.abs().max().item()
        )


@pytest.mark.parametrize("mixed", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", small_models.NAMES)
def test_a_training_step_never_waits(name, mixed):
    model, batch = small_models.model(name).to(GPU), small_models.labelled(name, GPU)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=mixed)
    scaler, losses = torch.amp.GradScaler("vulkan", 256, enabled=mixed), []
    with costs() as counts:
        for _ in range(3):
            with torch.autocast("vulkan", enabled=mixed):
                losses.append(model(**batch).loss)
            optimizer.zero_grad()
            scaler.scale(losses[-1]).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert (counts["fallbacks"], counts["our_waits"]) == ([], 0)
    assert losses[-1] < losses[0]


def generate(model, name, device, tokens, **options):
    torch.manual_seed(3)
    prompt = small_models.inputs(name, device)
    return model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)


def cost_of_a_token(model, name, **options):
    totals = []
    for tokens in (3, 7):
        with costs() as counts:
            generate(model, name, GPU, tokens, **options)
        assert counts["fallbacks"] == []
        totals.append(counts)
    return {key: (totals[1][key] - totals[0][key]) / 4 for key in ("our_waits", "dispatches")}


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", small_models.GENERATING)
def test_generation(name, options):
    model = small_models.model(name).eval()
    expected = generate(model, name, "cpu", 8, **options)
    assert generate(model.to(GPU), name, GPU, 8, **options).tolist() == expected.tolist()
    assert cost_of_a_token(model, name, **options)["our_waits"] == 0


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static"}, {"no_repeat_ngram_size": 2}],
    ids=str,
)
def test_other_ways_to_generate(options):
    model = small_models.model("llama").eval()
    expected = generate(copy.deepcopy(model), "llama", "cpu", 8, **options)  # it may keep its cache
    with counted() as counts:
        assert generate(model.to(GPU), "llama", GPU, 8, **options).tolist() == expected.tolist()
    assert counts["fallbacks"] == []


@pytest.mark.parametrize(("prepare", "most"), [(lambda model: model, 70), (flash_ext.convert, 60)])
def test_the_dispatches_of_a_token(prepare, most):
    model = prepare(small_models.model("llama").eval().to(GPU))
    assert cost_of_a_token(model, "llama")["dispatches"] <= most


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3", "mixtral"])
def test_convert_fuses_the_norms(name, dtype):
    model = small_models.model(name).to(dtype)
    norm, x = model.model.norm, torch.randn(3, 5, 32).to(dtype)
    torch.nn.init.normal_(norm.weight)
    expected = norm(x)
    flash_ext.convert(model)
    assert torch.equal(norm(x), expected)
    norm, x = pickle.loads(pickle.dumps(norm)).to(GPU), x.to(GPU)
    with launched_shaders() as ran, torch.autocast("vulkan"):
        ours = norm(x)
    assert "rows" in {shader.name for shader in ran}
    torch.testing.assert_close(ours.cpu(), expected)
