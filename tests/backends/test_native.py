"""How the native CPU kernel works: what it skips, its threads, and its instruction sets."""

import platform
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import run_python, uses_matrix_units
from oracle import check, evaluate, operands, random

from flash_ext import _C
from flash_ext import scaled_dot_product_attention as attention

CPU = torch.device("cpu")
N = 1024
BEHIND = torch.arange(N)[:, None] - torch.arange(N)


def counted(counter, function):
    before = counter()
    function()
    return counter() - before


@pytest.mark.parametrize(
    ("options", "scores"),
    [
        ({}, N * N),
        ({"is_causal": True}, N * (N + 16) // 2),
        ({"attn_mask": BEHIND >= 0}, N * (N + 16) // 2),
        ({"attn_mask": torch.full((N, N), -torch.inf).triu(1)}, N * (N + 16) // 2),
        ({"attn_mask": torch.full((N, N), -torch.inf).triu(1).T}, N * (N + 16) // 2),
        ({"attn_mask": torch.arange(N) < 96}, N * 96),
        ({"attn_mask": (torch.arange(N) < 96)[:, None]}, N * 96),
        ({"attn_mask": (BEHIND >= 0) & (BEHIND <= 32)}, (N - 16) * 48),
        ({"window": (32, 0)}, (N - 16) * 48),
    ],
)
def test_hidden_cells_are_never_computed(options, scores):
    q, k, v = operands((), N, N, 8)
    assert (
        counted(_C.scores_computed, lambda: attention(q, k, v, **options).sum().backward())
        == 2 * scores
    )


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_one_head_uses_the_threads_that_torch_is_given(threads):
    torch.set_num_threads(threads)
    q, k, v = operands((), 256, 256, 32)
    assert counted(_C.workers_started, lambda: attention(q, k, v).sum().backward()) == 2 * threads
    query, cache = torch.randn(1, 32), torch.randn(8192, 32)
    assert counted(_C.workers_started, lambda: attention(query, cache, cache)) == threads


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_repeat_bit_for_bit(threads, dtype):
    torch.set_num_threads(threads)
    q, k, v = random(2, 4, 300, 16, dtype=dtype), *operands((1, 1), 0, 500, 16, dtype=dtype)[1:]
    arguments = {
        "attn_mask": random(1, 500),
        "sinks": random(4),
        "dropout_p": 0.1,
        "enable_gqa": True,
    }
    first = check(CPU, q, k, v, **arguments)
    for _ in range(5):
        again = evaluate(
            attention, {"query": q, "key": k, "value": v, **arguments}, torch.Tensor.detach
        )
        torch.testing.assert_close(again, first, rtol=0, atol=0)


def test_a_gradient_that_rows_share_is_summed_in_one_order_on_any_threads():
    """Every other block sees no key, so it is done long before the one ahead of it."""
    q, k, v = operands((), 2048, 2048, 32)
    arguments = {"query": q, "key": k, "value": v, "sinks": random(), "return_lse": True}
    arguments |= {"attn_mask": (torch.arange(2048) % 128 < 64)[:, None], "block_size": (64, 64)}
    results = []
    for threads in (1, 2, 3, 4, 8):
        torch.set_num_threads(threads)
        results.append(evaluate(attention, arguments, torch.Tensor.detach)["gradient of sinks"])
    assert len({result.item() for result in results}) == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("others_hidden", [False, True])
def test_one_odd_element_is_seen_anywhere_in_a_cell(dtype, others_hidden):
    keep = torch.eye(256, dtype=torch.bool).view(256, 16, 16) == others_hidden
    mask = keep if dtype == torch.bool else keep.to(dtype).log()
    values = torch.eye(16, dtype=torch.float32 if dtype == torch.bool else dtype).expand(
        256, -1, -1
    )
    assert torch.equal(attention(0 * values, values, values, mask) > 0, keep)


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="only x86 is slow on denormals"
)
def test_denormals_are_flushed():
    one, bias = torch.ones(1, 1), torch.tensor([0.0, -95.0])
    assert bias[1].exp() > 0
    assert attention(one, torch.zeros(2, 1), torch.tensor([[0.0], [1e30]]), bias) == 0


def test_python_runs_while_the_kernel_does():
    torch.set_num_threads(1)
    x, waiting, finished = torch.randn(8192, 64), threading.Event(), _C.scores_computed()
    worker = threading.Thread(target=lambda: (waiting.wait(), attention(x, x, x)))
    worker.start()
    waiting.set()
    turns_during_the_call = 0
    while worker.is_alive():
        worker.join(0.001)
        turns_during_the_call += _C.scores_computed() == finished
    assert turns_during_the_call > 10


def test_concurrent_calls_agree_with_a_lone_one():
    arguments = dict(zip(("query", "key", "value"), operands((2,), 200, 200, 16), strict=True))

    def run(_):
        return torch.autograd.grad(
            attention(**arguments, is_causal=True).square().sum(), list(arguments.values())
        )

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(run, range(24)):
            torch.testing.assert_close(result, run(0), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bfloat16_is_multiplied_in_pairs_where_the_processor_can(dtype):
    calls = counted(_C.paired_calls, lambda: check(CPU, *operands((), 33, 35, 17, dtype=dtype)))
    assert calls == 2 * uses_matrix_units(CPU, dtype)


def test_the_callers_floating_point_mode_is_restored():
    attention(*operands((), 8, 8, 8))
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


@pytest.mark.long
def test_the_environment_forces_an_instruction_set():
    code = "import flash_ext; print(flash_ext._C.selected_isa())"
    assert run_python(code, {"FLASH_EXT_ISA": "baseline"}).stdout.strip() == "baseline"
    refused = run_python(code, {"FLASH_EXT_ISA": "mmx"}, check=False)
    assert (
        "FLASH_EXT_ISA: instruction set 'mmx' is not one that this processor runs" in refused.stderr
    )


def test_without_the_extension_one_warning_names_the_cause():
    run_python("""
        import sys, warnings, torch
        sys.modules["flash_ext._C"] = None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import flash_ext
            x = torch.randn(2, 300, 16, requires_grad=True)
            ours = flash_ext.scaled_dot_product_attention(x, x, x)
            exact = flash_ext.reference.attention(x, x, x)
            torch.testing.assert_close(*(torch.autograd.grad(o.sum(), x) for o in (ours, exact)))
            flash_ext.TransformerEncoderLayer(16, 2, 32)(x).sum().backward()
        (warning,) = caught
        assert "flash_ext._C" in str(warning.message)
    """)
