"""Vulkan as torch's accelerator: streams, events, generators, pinned memory, tools."""

import copy
import pickle

import pytest
import torch
from harness import counted, run_python, runs_kernel
from torch import nn
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext import vulkan

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")
accelerator = torch.accelerator


def slow_ones(size=256):
    """Ones, which are still being computed."""
    x = torch.ones(size, size, device=GPU)
    return x @ x / size


def test_torch_names_the_device():
    assert accelerator.is_available()
    assert accelerator.current_accelerator() == torch.device("vulkan")
    assert accelerator.device_count() == vulkan.device_count()
    assert torch.get_device_module() is vulkan
    assert torch.bfloat16 in accelerator.get_device_capability()["supported_dtypes"]
    x = torch.ones(2)
    for moved in (x.to(0), x.vulkan(), nn.Linear(2, 2).vulkan().bias, x.to(GPU).new(3)):
        assert moved.device == GPU
        assert moved.is_vulkan
    assert not x.is_vulkan
    with pytest.raises(RuntimeError, match="no device vulkan:63"):
        accelerator.set_device_index(63)


def test_memory_statistics():
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    torch.empty(1 << 20, dtype=torch.uint8, device=GPU)
    assert accelerator.max_memory_allocated() == vulkan.max_memory_allocated() == before + (1 << 20)
    accelerator.empty_cache()
    free, total = vulkan.mem_get_info()
    assert 0 < free <= total - accelerator.memory_reserved()


def test_a_bare_storage_is_resized_and_cloned():
    x = torch.arange(4.0, device=GPU)
    x.untyped_storage().resize_(64)
    twin = torch.empty(0, device=GPU).set_(x.untyped_storage().clone())
    assert (len(twin), twin[:4].tolist()) == (16, [0, 1, 2, 3])


def test_streams_run_in_order_and_through_a_backward():
    default, side = vulkan.current_stream(), vulkan.Stream()
    x = torch.ones(4, device=GPU, requires_grad=True)
    with counted() as counts:
        side.wait_stream(default)
        with vulkan.stream(side):
            assert accelerator.current_stream() == side != default
            y = x * 3
            y.record_stream(default)
        default.wait_stream(side)
        (y * x).sum().backward()
    assert counts["waits"] == 0
    assert accelerator.current_stream() == default
    side.synchronize()
    assert side.query()
    assert x.grad.tolist() == [6] * 4


def test_events_follow_the_work():
    start, middle, end = (torch.Event(GPU, enable_timing=True) for _ in range(3))
    start.record()
    middle.record()
    with counted() as counts:
        slow_ones()
        end.record()
        while not end.query():
            pass
    assert counts["waits"] == 0
    assert 0 <= start.elapsed_time(middle) < middle.elapsed_time(end)
    assert end.elapsed_time(start) == -start.elapsed_time(end)


def test_more_events_than_a_batch_holds():
    events = [torch.Event(GPU, enable_timing=True) for _ in range(1500)]
    for event in events:
        event.record()
    events[-1].synchronize()
    times = [events[0].elapsed_time(event) for event in events]
    assert times == sorted(times)
    assert times[-1] > 0


@pytest.mark.parametrize(
    "draw",
    [
        lambda d, g: torch.randn(40, device=d, generator=g),
        lambda d, g: torch.randperm(9, device=d, generator=g),
        lambda d, g: torch.multinomial(torch.rand(3, 50, device=d, generator=g), 2, generator=g),
        lambda d, g: torch.multinomial(torch.arange(9.0, device=d), 99, True, generator=g),
        lambda d, g: nn.init.trunc_normal_(torch.empty(50, device=d), generator=g),
        lambda d, g: torch.poisson(torch.full((9,), 4.0, device=d), g),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")
def test_a_generator_gives_the_cpus_numbers_and_leaves_the_default_alone(draw):
    generator, state = torch.Generator("vulkan").manual_seed(5), torch.get_rng_state()
    twins = generator.clone_state(), pickle.loads(pickle.dumps(generator))
    expected = draw("cpu", torch.Generator().manual_seed(5))
    for each in (generator, *twins):
        assert each.device.type == "vulkan"
        torch.testing.assert_close(draw(GPU, each).cpu(), expected)
    assert torch.equal(state, torch.get_rng_state())


def test_seeds_and_states_repeat_dropout():
    x = torch.ones(500, device=GPU, requires_grad=True)
    drawn = []
    for seed in (torch.manual_seed, vulkan.manual_seed, vulkan.manual_seed_all):
        seed(7)
        with torch.random.fork_rng():
            drawn.append(nn.functional.dropout(x))
        drawn.append(checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False))
        assert torch.equal(torch.autograd.grad(drawn[-1].sum(), x)[0], 2 * drawn[-1])
    assert all(torch.equal(each, drawn[0]) for each in drawn)


def test_pinned_copies_do_not_wait():
    host = torch.arange(256.0).pin_memory()
    assert host.is_pinned()
    assert host[5:].is_pinned()
    assert not torch.ones(1).is_pinned()
    with counted() as counts:
        back = (slow_ones() * host.to(GPU, non_blocking=True)).to("cpu", non_blocking=True)
        again = back.to(GPU, non_blocking=True)
        done = vulkan.current_stream().record_event()
    assert (counts["waits"], counts["uploads"], counts["downloads"]) == (0, 2, 1)
    done.synchronize()
    assert torch.equal(back, host.expand(256, -1))
    assert torch.equal(again.cpu(), back)


def test_a_blocking_copy_sees_an_earlier_download_and_outlives_its_source():
    back = slow_ones().to("cpu", non_blocking=True)
    assert back.to(GPU, torch.float16).eq(1).all()
    slow_ones()
    with counted() as counts:
        moved = back.to(GPU)
    back.zero_()
    assert counts["waits"] == 0
    assert moved.eq(1).all()


def test_pinned_memory_is_not_reused_under_a_copy():
    slow_ones(512)
    moved = [torch.full((999,), i).pin_memory().to(GPU, non_blocking=True) for i in range(9)]
    assert [x.unique().item() for x in moved] == list(range(9))


def test_a_copy_to_memory_that_is_not_pinned_is_complete():
    assert torch.zeros(256, 256).copy_(slow_ones(), non_blocking=True).eq(1).all()


def test_a_data_loader_pins():
    for batch in torch.utils.data.DataLoader(torch.arange(8.0), 8, pin_memory=True):
        assert batch.is_pinned()
        assert batch.to(GPU, non_blocking=True).sum().item() == 28


def test_the_profiler_has_device_times():
    x, kinds = torch.ones(256, 256, device=GPU), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.PrivateUse1]) as profile:
        (x @ x).permute(1, 0)
    times = {event.key: event.device_time_total for event in profile.key_averages()}
    assert times["aten::mm"] > 10 * times["aten::permute"]


@pytest.mark.long
def test_the_default_compiler_runs_our_operators():
    layer = flash_ext.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), layer)
    moved = copy.deepcopy(model).to(GPU)
    compiled = torch.compile(moved, fullgraph=True)
    for length in (5, 6, 7):
        x = torch.randn(2, length, 16)
        with counted() as counts, runs_kernel():
            compiled(x.to(GPU)).square().sum().backward()
        assert counts["fallbacks"] == []
        model(x).square().sum().backward()
    torch.testing.assert_close(
        moved[0].weight.grad.cpu(), model[0].weight.grad, rtol=1e-4, atol=1e-4
    )
    made_inside = torch.compile(lambda x: (x.to("vulkan") + 1).cpu(), fullgraph=True)
    assert made_inside(torch.ones(1)).item() == 2


def test_a_backward_on_another_accelerator_is_explained():
    run_python("""
        import ctypes, pytest, torch, flash_ext.vulkan
        # CUDA gets the guard of meta tensors, which does nothing.
        c10 = ctypes.CDLL(torch.__path__[0] + "/lib/libc10.so")
        guards = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
        guards[1] = guards[14]
        with torch._subclasses.FakeTensorMode():
            x = torch.ones(3, device="cuda", requires_grad=True)
            with pytest.raises(RuntimeError, match="Vulkan torch's one accelerator"):
                (x * x).sum().backward()
    """)


def test_a_slot_that_is_taken_and_a_name_from_before_the_import():
    run_python("""
        import pytest, torch
        torch.utils.rename_privateuse1_backend("other")
        with pytest.raises(RuntimeError, match='which "other" has taken'):
            import flash_ext.vulkan
    """)
    run_python("""
        import pytest, torch
        early = torch.device("vulkan")
        import flash_ext.vulkan
        for use in (torch.ones(1).to, lambda device: torch.ones(1, device=device)):
            with pytest.raises(RuntimeError, match="made before `import flash_ext.vulkan`"):
                use(early)
    """)
