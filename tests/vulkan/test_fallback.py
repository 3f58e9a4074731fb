"""An operator that runs on the CPU sees, and does to its arguments, what it would there."""

import pytest
import torch
from harness import run_python
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from flash_ext import vulkan

pytestmark = [pytest.mark.vulkan, pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")]
GPU = torch.device("vulkan:0")
ops = torch.ops.fallback_test

_library = torch.library.Library("fallback_test", "DEF")


def operator(signature):
    """Defines an operator that has only a CPU kernel, and whose schema declares no writes."""

    def define(kernel):
        _library.define(kernel.__name__ + signature)
        _library.impl(kernel.__name__, kernel, "CPU")

    return define


@operator("(Tensor x) -> int[]")
def layout(x):
    return [*x.stride(), x.storage_offset()]


@operator("(Tensor written, Tensor read) -> Tensor")
def write_then_read(written, read):
    written.add_(1)
    return read.clone()


@operator("(Tensor[] plain, Tensor?[] optional, Tensor[][] nested) -> ()")
def negate(plain, optional, nested):
    for tensor in (plain[0], optional[1], nested[0][0]):
        tensor.neg_()


@operator("(Tensor x) -> (Tensor, Tensor, Tensor)")
def views(x):
    new = x * 2
    return x[1], new[:, ::2], new[1:].T


@operator("(Tensor x) -> ()")
def replace(x):
    x.set_(torch.arange(20.0)[3::2])


def determinant(x):
    x.requires_grad_()
    torch.det(x[:2, :2]).backward()
    return x.grad


def batch_norm(x):
    """Its writes must not count as such, or the first call's backward would refuse."""
    norm = torch.nn.BatchNorm1d(4).to(x.device)
    (norm(x) * norm(x + 1) * x).sum().backward()
    return norm.running_mean, norm.running_var, norm.weight.grad


def batch_norm_out(x):
    out = tuple(x.new_empty(0) for _ in range(3))
    return torch.native_batch_norm(x[:2], None, None, x[2], x[3], True, 0.5, 1e-5, out=out)


def shared_results(x):
    of_argument, first, second = ops.views(x)
    of_argument.zero_()
    first.zero_()
    return second


def grown_beside_a_view(x):
    out, view = x[3, 2:2], x[0]
    torch.logcumsumexp(torch.ones(30, device=x.device), 0, out=out)
    return out, view


def versions(x):
    before = x._version
    x.lgamma_().cummax(0)
    return x._version - before


# Functions of x (4, 4), which is compared afterwards too.
CALLS = {
    "determinant": determinant,
    "strides of arguments": lambda x: ops.layout(x[1:, ::2].T) + ops.layout(x[1].expand(2, 4)),
    "strides of results": lambda x: (*torch.linalg.qr(x[:, :2]), x.nonzero(), x.T.lgamma()),
    "running statistics": lambda x: torch.batch_norm_update_stats(x[:2], x[2], x[3], 0.5),
    "one running statistic": lambda x: torch.batch_norm_update_stats(x[:2], x[2], None, 0.5),
    "batch norm": batch_norm,
    "batch norm with out": batch_norm_out,
    "instance norm": lambda x: F.instance_norm(x[None, :2], x[2, :2], x[3, :2]),
    "renormalised embedding": lambda x: F.embedding(x[0].long().abs() % 4, x, max_norm=0.5),
    "overlapping arguments": lambda x: ops.write_then_read(x[0], x[:, 1]),
    "one argument twice": lambda x: ops.write_then_read(x, x),
    "overlapping types": lambda x: ops.write_then_read(x[1], x.view(torch.uint8)),
    "interleaved outputs": lambda x: torch.linalg.slogdet(
        x.expand(4, 4, 4) * 2, out=(x[:, 0], x[:, 1])
    ),
    "lists": lambda x: ops.negate([x[0]], [None, x[1]], [[x[2, ::2]]]),
    "shared results": shared_results,
    "resized out": lambda x: torch.linalg.inv(x, out=x.new_empty(0)),
    "grown storage": grown_beside_a_view,
    "replaced storage": lambda x: ops.replace(x),
    "conjugates": lambda x: torch.view_as_complex(x.view(4, 2, 2))[:2].mH @ (x[:2] * 1j),
    "conjugation in place": lambda x: torch.view_as_complex(x.view(8, 2)).conj_physical_(),
    "mode with out": lambda x: torch.mode(x, out=(x.new_empty(0), x.new_empty(0).long())),
    "factory": lambda x: torch.tril_indices(3, 3, device=x.device),
    "random numbers with gaps": lambda x: x.repeat(4, 4)[:, ::2].normal_() + 0,
    "versions": versions,
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_effects(name):
    seen = []
    for device in (GPU, torch.device("cpu")):
        torch.manual_seed(0)
        x = torch.randn(4, 4).to(device)
        seen.append((CALLS[name](x), x))
        assert all(t.device == device for t in tree_leaves(seen[-1]) if torch.is_tensor(t))
    torch.testing.assert_close(*seen, check_device=False, check_stride=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torch.lgamma(x.view(-1)[:8], out=x.view(-1)[1:9]), "single memory location"),
        (lambda x: x[0].expand(4, 4).lgamma_(), "single memory location"),
        (lambda x: x.to_sparse(), "no sparse"),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    x = torch.ones(4, 4, device=GPU)
    with pytest.raises(RuntimeError, match=message):
        call(x)
    assert x.eq(1).all()


def test_only_what_changed_is_uploaded():
    x = torch.rand(3, device=GPU)
    before = vulkan.statistics()["uploads"]
    ops.layout(x)
    assert vulkan.statistics()["uploads"] == before


def test_a_fallback_warns_once_by_name():
    run_python("""
        import pytest, torch, flash_ext.vulkan
        with pytest.warns(UserWarning, match="aten::digamma has no Vulkan shader") as caught:
            torch.rand(3, device="vulkan").digamma().digamma()
        assert len(caught) == 1
    """)
