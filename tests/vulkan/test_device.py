"""The Vulkan device behaves as a torch device does, and fails clearly."""

import copy
import gc
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import ROOT, device_limits, peak_mib, run_python, runs_kernel
from torch import nn
from torch.nn import functional as F

import flash_ext
from flash_ext import vulkan

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11)
        self.layer = flash_ext.TransformerEncoderLayer(
            width, 2, width, batch_first=True, norm_first=True
        )
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return F.cross_entropy(
            self.head(self.layer(self.embedding(tokens), is_causal=True)).flatten(0, 1),
            tokens.flatten(),
        )


def training(device, tokens=12):
    """Yields each step's loss, on the device."""
    torch.manual_seed(0)
    model, batch = Model().to(device), torch.randint(11, (2, tokens)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    while True:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.detach()


def take(steps, count):
    return torch.stack([next(steps) for _ in range(count)]).cpu()


@pytest.mark.long
def test_the_loss_curve_tracks_the_cpus_even_with_dropout():
    ours, theirs = take(training(GPU), 40), take(training("cpu"), 40)
    assert ours[-1] < ours[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-3)


def test_a_step_never_touches_the_host():
    steps = training(GPU)
    next(steps)
    before, fallbacks = vulkan.statistics(), vulkan.fallback_counts()
    next(steps)
    change = {name: count - before[name] for name, count in vulkan.statistics().items()}
    assert vulkan.fallback_counts() == fallbacks
    assert change["uploads"] == change["downloads"] == change["waits"] == 0
    assert change["submissions"] <= 2 < change["barriers"] < change["dispatches"]


@pytest.mark.long
def test_memory_is_flat_over_a_thousand_steps():
    steps = training(GPU, tokens=2)
    take(steps, 5)
    gc.collect()  # what earlier tests left
    before = vulkan.memory_allocated(), vulkan.memory_reserved()
    assert peak_mib(lambda: [next(steps).item() for _ in range(1000)]) < 8
    assert (vulkan.memory_allocated(), vulkan.memory_reserved()) == before


def test_barriers_stand_only_at_dependencies():
    tensors = [torch.ones(device_limits().chained_elements + 1, device=GPU) for _ in range(6)]
    tensors[-1].neg_()
    before = vulkan.statistics()["barriers"]
    for tensor in tensors[:-1]:
        tensor.neg_()
    assert vulkan.statistics()["barriers"] == before
    tensors[0].add_(tensors[1])
    assert vulkan.statistics()["barriers"] == before + 1


def test_printing_and_reading():
    x, fallbacks = torch.tensor([[1.5, -2.0]], device="vulkan"), vulkan.fallback_counts()
    assert repr(x) == "tensor([[ 1.5000, -2.0000]], device='vulkan:0')"
    assert (x[0, 1].item(), x.tolist(), f"{x.sum():.1f}", bool(x[0, 0] > 1)) == (
        -2.0,
        [[1.5, -2.0]],
        "-0.5",
        True,
    )
    assert vulkan.fallback_counts() == fallbacks


def test_moving_a_model_keeps_parameters_and_ties():
    model = Model()
    parameters = list(model.parameters())
    model(torch.ones(1, 3).long()).backward()
    for device in (GPU, torch.device("cpu")):
        model.to(device)
        assert model.head.weight is model.embedding.weight
        assert all(
            a is b and a.device == a.grad.device == device
            for a, b in zip(parameters, model.parameters(), strict=True)
        )


@pytest.mark.parametrize(
    ("source", "location", "target"),
    [("vulkan", None, GPU), ("vulkan", "cpu", "cpu"), ("cpu", "vulkan", GPU)],
)
def test_save_and_load(source, location, target):
    model, file = Model(), io.BytesIO()
    expected = copy.deepcopy(model.state_dict())
    torch.save(model.to(source).state_dict(), file)
    file.seek(0)
    loaded = torch.load(file, map_location=location)
    assert {tensor.device for tensor in loaded.values()} == {torch.device(target)}
    assert loaded["head.weight"].is_set_to(loaded["embedding.weight"])
    other = Model().to(GPU)
    other.load_state_dict(loaded)
    torch.testing.assert_close(other.cpu().state_dict(), expected, rtol=0, atol=0)


def test_deepcopy():
    x = torch.arange(6.0, device=GPU)
    whole, view, model = copy.deepcopy((x, x[2:], Model().to(GPU)))
    view.zero_()
    assert (whole.tolist(), x[5].item()) == ([0, 1, 0, 0, 0, 0], 5)
    assert model.head.weight.device == GPU


def test_resizing_keeps_the_data():
    assert torch.arange(3.0, device=GPU).resize_(1000)[:3].tolist() == [0, 1, 2]


@pytest.mark.long
def test_torchs_own_attention_reaches_our_shaders():
    x, results = torch.randn(2, 9, 16), []
    for device in (GPU, "cpu"):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0).to(device)
        with runs_kernel(device == GPU):
            layer(x.to(device))[..., 0].sum().backward()
        results.append(layer.self_attn.in_proj_weight.grad.cpu())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_tensor_larger_than_the_storage_range():
    x = torch.arange(1000, dtype=torch.float64).to(GPU).expand(18_000, -1).contiguous()  # 137 MiB
    assert x[-1].add_(1).sum().item() == 500_500
    assert x.cpu()[-2:, -1].tolist() == [999, 1000]
    cache = x[::1000, :8]
    torch.testing.assert_close(
        flash_ext.scaled_dot_product_attention(cache, cache, cache).cpu(),
        flash_ext.reference.attention(*[cache.cpu()] * 3),
    )


def test_threads_share_a_device():
    def work(seed):
        x = torch.full((50, 50), float(seed), device=GPU, requires_grad=True)
        (x @ x).sum().backward()
        return x.grad.mean().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [100 * seed for seed in range(40)]


@pytest.mark.parametrize(
    "call",
    [
        torch.add,
        torch.mm,
        torch.atan2,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: F.layer_norm(a, (2,), b[0]),
        lambda a, b: F.embedding(b.long(), a),
    ],
)
def test_mixed_devices(call):
    with pytest.raises(RuntimeError, match=r"(?s)(?=.*vulkan:0)(?=.*cpu)"):
        call(torch.ones(2, 2, device=GPU), torch.ones(2, 2))


@pytest.mark.parametrize(
    "call", [lambda x, i: F.embedding(i, x), lambda x, i: F.cross_entropy(x, i)]
)
@pytest.mark.parametrize("bad", [2, -1])
def test_an_index_out_of_range(call, bad):
    x = torch.ones(2, 2, device=GPU)
    with pytest.raises(IndexError, match=f"index {bad} is out of range for a dimension of size 2"):
        call(x, torch.tensor([0, bad], device=GPU)).cpu()
    assert x.sum().item() == 4


def test_a_device_that_does_not_exist():
    with pytest.raises(RuntimeError, match="no device vulkan:63"):
        torch.ones(1, device="vulkan:63")


def test_out_of_memory_leaves_the_device_usable():
    vulkan.empty_cache()
    total, kept = vulkan.get_device_properties().total_memory, torch.ones(4, device=GPU)
    with pytest.raises(torch.OutOfMemoryError, match="MiB more were asked of"):
        torch.empty(2**50, device=GPU)
    vulkan.set_per_process_memory_fraction((vulkan.memory_reserved() + 2**27) / total)
    try:
        vulkan.reset_peak_memory_stats()
        for mebibytes in (50, 70, 90, 110):  # each fits only if the cache lets go of the last
            torch.empty(mebibytes << 20, dtype=torch.uint8, device=GPU)
        assert vulkan.max_memory_allocated() - vulkan.memory_allocated() == 110 << 20
        query = kept.expand(2**26, 4)
        with pytest.raises(torch.OutOfMemoryError):
            flash_ext.scaled_dot_product_attention(query, query[:1], query[:1])
    finally:
        vulkan.set_per_process_memory_fraction(1.0)
    assert kept.sum().item() == 4


def test_without_a_driver_the_slot_stays_free():
    code = f"""
        import pytest, torch, flash_ext.vulkan as vulkan
        assert not vulkan.is_available() and "driver" in vulkan.why_unavailable()
        with pytest.raises(RuntimeError, match="no Vulkan device: .*driver"):
            torch.ones(1).to("vulkan")
        with pytest.raises(RuntimeError, match="no Vulkan device: .*driver"):
            torch.ones(1, device="vulkan:0")
        with pytest.raises(RuntimeError, match="map_location='cpu'"):
            torch.load("{ROOT}/tests/project/stored/vulkan_state.pt")
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm.out", "PrivateUse1")
        assert str(torch.accelerator.current_accelerator()) != "vulkan"
        torch.ones(1, requires_grad=True).sum().backward()
    """
    run_python(code, dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), "/nonexistent.json"))


def test_a_cpu_user_loads_nothing_and_a_late_import_says_so():
    run_python("""
        import pytest, torch, flash_ext
        flash_ext.TransformerEncoderLayer(8, 2, 8)(torch.ones(3, 8)).sum().backward()
        assert "vulkan" not in open("/proc/self/maps").read()
        with pytest.raises(RuntimeError, match="before the process's first backward"):
            import flash_ext.vulkan
    """)


def test_a_forked_child_and_a_lost_device():
    run_python("""
        import os, pytest, torch, flash_ext.vulkan as vulkan
        x = torch.ones(3, device="vulkan")
        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="forked"):
                x + 1
            del x
            os._exit(0)
        assert os.wait()[1] == 0
        vulkan.synchronize()
        vulkan.runtime._vulkan.simulate_device_loss()
        for use in (x.cpu, x.neg):
            with pytest.raises(RuntimeError, match="device was lost"):
                use()
    """)


@pytest.mark.long
@pytest.mark.parametrize("attempt", range(3))  # each loses the race about half the time
def test_a_program_may_end_with_a_backward_whose_thread_lags(attempt):
    run_python("""
        import os, pathlib, torch, flash_ext.vulkan
        x = torch.ones(1, 2, 5, 8, device="vulkan", requires_grad=True)
        def step():
            torch.autograd.grad(flash_ext.scaled_dot_product_attention(x, x, x), x, x.detach())
        step()
        core = [min(os.sched_getaffinity(0))]
        for thread in pathlib.Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), core)
            if "autograd" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        step()
    """)


@pytest.mark.long
def test_the_pipeline_cache_survives_damage_and_work_may_be_pending_at_exit(tmp_path):
    code = """
        import torch, flash_ext.vulkan
        x = torch.ones(200, 200, device="vulkan", requires_grad=True)
        assert x.sum().item() == 40000
        for _ in range(30):
            (x @ x).sum().backward()
    """
    environment = {"XDG_CACHE_HOME": str(tmp_path)}
    assert run_python(code, environment).stderr == ""
    (file,) = (tmp_path / "flash_ext").glob("*.pipelines")
    saved = file.read_bytes()
    for damaged in (saved[:-5] + b"\xff" * 5, b""):
        file.write_bytes(damaged)
        run_python(code, environment)
        assert file.read_bytes() != damaged
