"""The usual ways to load and train a model of transformers."""

import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import small_models
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from harness import child_environment, counted, run_python

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer_for(name, folder, batch=4, **options):
    tokens = torch.randint(3, 30, (12, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, per_device_train_batch_size=batch, **options
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return transformers.Trainer(small_models.model(name), arguments, None, data, data)


def weights_of(trainer):
    return {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}


@pytest.mark.long
def test_the_trainers_defaults_train_on_vulkan_as_on_the_cpu(tmp_path):
    results = []
    for use_cpu in (False, True):
        trainer = trainer_for("llama", tmp_path / str(use_cpu), use_cpu=use_cpu)
        with counted() as counts:
            losses = trainer.train().training_loss, trainer.evaluate()["eval_loss"]
        assert trainer.model.device == torch.device("cpu" if use_cpu else GPU)
        assert (counts["dispatches"] == 0, counts["fallbacks"]) == (use_cpu, [])
        results.append((losses, weights_of(trainer)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("precision", [{}, {"fp16": True}, {"bf16": True}], ids=str)
def test_a_resumed_run_ends_where_the_whole_one_does(precision, tmp_path):
    """GPT-2 has dropout, so the generator's state has to come back too."""
    whole = trainer_for("gpt2", tmp_path, **precision)
    whole.train()
    resumed = trainer_for("gpt2", tmp_path, **precision)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.model.device == GPU
    assert resumed.accelerator.native_amp == bool(precision)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert not torch.equal(
        resumed.model.lm_head.weight.cpu(), small_models.model("gpt2").lm_head.weight
    )


@pytest.mark.long
def test_transformers_may_be_imported_first(tmp_path):
    run_python(f"""
        from transformers import TrainingArguments
        import flash_ext.vulkan
        assert TrainingArguments({str(tmp_path)!r}).device.type == "vulkan"
    """)


def test_no_model_leaves_the_device_or_trains_alone_in_silence(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="each process would train by itself"):
        transformers.TrainingArguments(tmp_path)
    monkeypatch.setattr(PartialState, "default_device", torch.device("cpu"))
    with pytest.warns(UserWarning, match="Trainer will move the model to cpu"):
        transformers.TrainingArguments(tmp_path)


@pytest.mark.long
def test_two_processes_share_the_trainers_work(tmp_path):
    environment = child_environment(ACCELERATE_TORCH_DEVICE="vulkan", GLOO_SOCKET_IFNAME="lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, __file__, tmp_path], env=environment, check=True, timeout=300)
    alone = trainer_for("llama", tmp_path / "alone", use_cpu=True)
    alone.train()
    for rank in range(2):
        weights = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(weights, weights_of(alone), rtol=1e-5, atol=1e-6)


def run_rank(folder):
    trainer = trainer_for("llama", folder, batch=2, use_cpu=True)
    trainer.train()
    assert (trainer.model.device, trainer.args.world_size) == (GPU, 2)
    torch.save(weights_of(trainer), folder / f"{trainer.args.process_index}.pt")


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_accelerate_trains_and_resumes(precision, tmp_path):
    accelerator, model = Accelerator(mixed_precision=precision), torch.nn.Linear(4, 1)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(torch.eye(4), 2)
    )

    def epoch():
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(torch.dropout(batch, 0.3, True)).mean() / 8)
            optimizer.step()
        return model.weight.detach().clone()

    first = epoch()
    accelerator.save_state(tmp_path)
    second = epoch()
    accelerator.load_state(tmp_path)
    assert first.device == GPU
    assert not torch.equal(first, second)
    assert torch.equal(epoch(), second)


@pytest.mark.parametrize("device_map", ["vulkan", "auto", {"": 0}], ids=str)
def test_a_saved_model_loads_onto_the_device(device_map, tmp_path):
    model = small_models.model("llama")
    expected = model(**small_models.inputs("llama", "cpu")).logits
    model.to(GPU).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map)
    assert {tensor.device for tensor in (*loaded.parameters(), *loaded.buffers())} == {GPU}
    torch.testing.assert_close(loaded(**small_models.inputs("llama", GPU)).logits.cpu(), expected)


def test_safetensors_takes_the_devices_number(tmp_path):
    tensors = {"a": torch.randn(3, 2, device=GPU).bfloat16(), "b": torch.arange(3, device=GPU)}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    loaded = safetensors.torch.load_file(tmp_path / "file", device=0)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
