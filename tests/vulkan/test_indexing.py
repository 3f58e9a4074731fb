"""Indexing, sorting and running sums, on inputs that take their shaders more than one round."""

import pytest
import torch
from harness import counted
from hypothesis import given
from hypothesis import strategies as st
from oracle import moved
from torch.utils._pytree import tree_map_only

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.float64, torch.int64, torch.int16])
LENGTHS = st.integers(1, 140) | st.sampled_from([512, 513, 4096, 4097, 9000])


def same(function, *inputs, waits=0):
    """Exactly the CPU's results, with no fallback."""
    on_device = [moved(tensor, GPU) for tensor in inputs]
    with counted() as counts:
        ours = function(*on_device)
    assert (counts["fallbacks"], counts["waits"]) == ([], waits)
    ours = tree_map_only(torch.Tensor, torch.Tensor.cpu, ours)
    torch.testing.assert_close(ours, function(*inputs), rtol=0, atol=0, equal_nan=True)


def with_ties(shape, dtype):
    x = torch.randint(-20, 20, shape).to(dtype)
    if dtype.is_floating_point:
        for special in (torch.nan, torch.inf, -torch.inf, -0.0):
            x[torch.rand(shape) < 0.01] = special
    return x


@given(
    length=LENGTHS, dtype=DTYPES, dim=st.integers(0, 1), descending=st.booleans(), data=st.data()
)
def test_sorting_is_stable(length, dtype, dim, descending, data):
    x, k = with_ties((3, length), dtype).movedim(1, dim), data.draw(st.integers(0, length))
    same(lambda x: tuple(x.sort(dim=dim, descending=descending, stable=True)), x)
    expected = x.sort(dim=dim, descending=descending, stable=True).indices.narrow(dim, 0, k)
    assert torch.equal(x.to(GPU).topk(k, dim, descending).indices.cpu(), expected)


@given(length=LENGTHS | st.just(40_000), dtype=DTYPES, dim=st.integers(0, 1))
def test_an_extreme_is_found_where_it_first_occurs(length, dtype, dim):
    for x in (with_ties((3, length), dtype), torch.randint(999, (3, length)).to(dtype)):
        same(lambda x: (*x.max(dim), x.argmin(dim), x.argmax()), x.movedim(1, dim))


@given(length=LENGTHS | st.just(300_000), dtype=DTYPES, dim=st.integers(0, 1))
def test_running_sums_and_products(length, dtype, dim):
    signs = (2 * torch.randint(2, (2, length)) - 1).to(dtype).movedim(1, dim)
    same(lambda x: (x.cumsum(dim), x.cumprod(dim), x.prod(dim), (x > 0).cumsum(dim)), signs)


@given(length=LENGTHS, places=st.sampled_from([1, 3, 500]), dtype=DTYPES)
def test_what_goes_to_one_place_is_combined(length, places, dtype):
    x, values = torch.ones(places, 3, dtype=dtype), torch.randint(-1, 2, (length, 3)).to(dtype)
    index = torch.randint(places, (length, 3))
    same(lambda x, i, v: x.scatter_add(0, i, v), x, index, values)
    same(lambda x, i, v: x.T.index_add(1, i[:, 0], v.T), x, index, values)
    same(lambda x, i, v: x.index_put((i - places, i % 3), v, accumulate=True), x, index, values)
    same(lambda x, i, v: x.scatter_reduce(0, i, v, "amin", include_self=False), x, index, values)


def test_sums_by_index_repeat_exactly():
    index, values = torch.randint(5, (30_000,), device=GPU), torch.randn(30_000, 4, device=GPU)
    first, second = (values.new_zeros(5, 4).index_add_(0, index, values) for _ in range(2))
    assert torch.equal(first, second)


@given(data=st.data())
def test_any_subscript(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    x = torch.randint(99, shape).float().permute(data.draw(st.permutations(range(len(shape)))))
    subscript = []
    for size in x.shape:
        index = st.sampled_from([(), (3,), (2, 1), (2, 3)]).map(
            lambda shape, size=size: torch.randint(-size, size, shape, dtype=torch.int32)
        )
        subscript.append(data.draw(st.just(slice(None)) | index))

    def read_and_write(x):
        where = tuple(i.to(x.device) if torch.is_tensor(i) and i.dim() else i for i in subscript)
        x = x.clone().requires_grad_()
        written = x.detach().clone()
        written[where] = -x.detach()[where]
        return x[where], written, torch.autograd.grad(x[where].square().sum(), x)

    same(read_and_write, x)


def test_masks_wait_only_where_they_decide_a_size():
    x = torch.randn(5, 300)

    def filled(x):
        x = x.clone()
        x[x > 0] = 2
        x[:, x[0] < 0] = 3
        return x, x.masked_scatter(x == 2, torch.arange(1500.0, device=x.device))

    same(filled, x)
    same(lambda x: x[x > 0], x, waits=1)
    same(lambda x: (x > 1).nonzero(), x, waits=1)
    same(lambda x: x.round().unique(return_inverse=True, return_counts=True), x, waits=1)


@pytest.mark.parametrize("tests", [1, 5, 300])
def test_membership(tests):
    same(torch.isin, torch.randint(400, (7, 50)), torch.randint(400, (tests,)))


def test_a_histogram_of_integers():
    x = torch.randint(-1, 9, (5000,), dtype=torch.int32)
    assert x.to(GPU).histc(8, 0, 7).tolist() == x.float().histc(8, 0, 7).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("ends", [[0, 1, 1, 2], [3, 3, 70, 152], [0, 0, 0, 3000], [5, 9, 17, 20]])
@pytest.mark.parametrize("depth", [16, 2400])
def test_grouped_products(dtype, ends, depth):
    def products(x, weight, ends):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        out = torch.nn.functional.grouped_mm(x, weight.mT, offs=ends)
        return out, torch.autograd.grad(out, (x, weight), out.detach().sign())

    x, weight = (torch.randint(-1, 2, s).to(dtype) for s in ((ends[-1], depth), (4, 24, depth)))
    same(products, x, weight, torch.tensor(ends, dtype=torch.int32))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x[i],
        lambda x, i: x[i, i * 0],
        lambda x, i: x.gather(1, i[None]),
        lambda x, i: x.scatter_(1, i[None], 1.0),
        lambda x, i: x.index_add_(0, i, x.clone()),
        lambda x, i: x.index_put_((i, i * 0), x[0].clone()),
    ],
)
def test_an_index_out_of_range_is_reported_and_touches_nothing_else(call):
    whole = torch.zeros(5, 2, device=GPU)
    whole[:2] = 1
    with pytest.raises(IndexError, match="index 3 is out of range for a dimension of size 2"):
        call(whole[:2], torch.tensor([0, 3], device=GPU)).cpu()
    assert not whole[2:].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.long() // 0, "ZeroDivisionError"),
        (lambda x: 5 % (x.int() - 1), "ZeroDivisionError"),
        (lambda x: (x - 2).multinomial(1), "negative number"),
        (lambda x: (x * 0).multinomial(1), "all zero"),
        (lambda x: (x * torch.nan).multinomial(1), "NaN"),
    ],
)
def test_bad_values_are_reported_at_the_next_read(call, message):
    x = torch.ones(3, device=GPU)
    with pytest.raises(RuntimeError, match=message):
        call(x).cpu()
    assert x.sum().item() == 3
