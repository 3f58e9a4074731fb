"""Small elementwise operators share dispatches, and still see each other's results in order."""

import pytest
import torch
from harness import counted, device_limits
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")

# Each makes a (24, 24) view of a (24, 48) tensor. That is three workgroups, whose order a software
# driver would not hide.
VIEWS = [
    lambda x: x[:, :24],
    lambda x: x[:, 24:],
    lambda x: x[:, 1:25],
    lambda x: x[:, ::2],
    lambda x: x[:, 1::2],
    lambda x: x[:, :24].T,
    lambda x: x.view(48, 24)[:24],
    lambda x: x.view(48, 24)[24:],
    lambda x: x.view(48, 24)[1:25],
]
SOURCES = [*VIEWS, lambda x: x[-1, 24:], lambda x: x[:, -1:], lambda x: x[-1, -1]]
STEPS = [
    lambda target, source, order: target.copy_(source),
    lambda target, source, order: target.sub_(source),
    lambda target, source, order: target.copy_(source * 2 - target),
    lambda target, source, order: target.copy_(source.long() ^ 5),
    lambda target, source, order: target.copy_(source.expand(24, 24)[order]),
    lambda target, source, order: target.index_copy_(0, order, source.expand(24, 24)),
    lambda target, source, order: target.copy_(source.amax()),
    lambda target, source, order: target.copy_(torch.arange(24.0)),
]
PROGRAMS = st.lists(
    st.tuples(
        st.sampled_from(STEPS),
        st.permutations(range(3)),
        st.sampled_from(VIEWS),
        st.sampled_from(SOURCES),
    ),
    min_size=4,
    max_size=12,
)


@given(program=PROGRAMS)
def test_any_program_gives_the_cpus_result(program):
    start, results = torch.randint(-9, 9, (3, 24, 48)).float(), []
    for device in (GPU, "cpu"):
        tensors, order = (
            [x.to(device, copy=True) for x in start],
            torch.arange(23, -1, -1).to(device),
        )
        for step, (written, read, _), target, source in program:
            step(target(tensors[written]), source(tensors[read]), order)
        results.append(torch.stack(tensors).cpu())
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("function", "dispatches"),
    [
        (lambda x: (x * x + 1).rsqrt().half().float() * x, 1),
        (lambda x: torch.cat([-x[:, 4:], x[:, :4]], 1), 1),
        (lambda x: (x + 1).T.contiguous(), 2),  # another thread wrote each element
        (lambda x: x * (x[0] + 1), 2),
        (lambda x: x.sigmoid() * (x @ x), 2),  # the product overtakes the sigmoid
        (lambda x: sum([x] * 20), 2),
    ],
)
def test_what_shares_a_dispatch(function, dispatches):
    x = torch.randn(8, 8)
    moved = x.to(GPU)
    with counted() as counts:
        result = function(moved)
    assert counts["dispatches"] == dispatches
    torch.testing.assert_close(result.cpu(), function(x), rtol=1e-3, atol=1e-5)


def test_large_operators_have_a_dispatch_each():
    x = torch.ones(device_limits().chained_elements + 1, device=GPU)
    with counted() as counts:
        x.neg().neg()
    assert counts["dispatches"] == 2


def test_memory_that_a_chain_held_comes_back():
    x = torch.ones(8, device=GPU)
    with counted() as counts:
        for _ in range(50):
            x = x + 1
    assert counts["allocated"] == 0
