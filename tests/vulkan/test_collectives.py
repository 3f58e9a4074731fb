"""torch.distributed over gloo does to Vulkan tensors what it does to the CPU's.

Each of two processes runs this file: `python test_collectives.py RANK STORE BACKEND`.
"""

import datetime
import subprocess
import sys
import warnings

import pytest
import torch
from harness import child_environment
from torch import distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.utils._pytree import tree_map_only

from flash_ext import vulkan


def collectives(x, rank, async_op):
    """Yields the tensors of each call, once it is complete."""
    for call in (
        lambda a, b, **how: dist.all_reduce(a, **how),
        lambda a, b, **how: dist.all_reduce(a[1], dist.ReduceOp.MAX, **how),
        lambda a, b, **how: dist.all_reduce(a.T, **how),
        lambda a, b, **how: dist.all_reduce_coalesced([a, b], **how),
        lambda a, b, **how: dist.broadcast(a, 1, **how),
        lambda a, b, **how: dist.reduce(a, 0, **how),
        lambda a, b, **how: dist.all_gather(list(b), a[0], **how),
        lambda a, b, **how: dist.all_gather(list(b), b[rank], **how),
        lambda a, b, **how: dist.all_gather(list(b), a[0, 0].expand(3), **how),
        lambda a, b, **how: dist.all_gather_into_tensor(b, a[:1], **how),
        lambda a, b, **how: dist.gather(a[0], list(b) if rank == 0 else None, 0, **how),
        lambda a, b, **how: dist.scatter(b[0], list(a) if rank == 0 else None, 0, **how),
        lambda a, b, **how: dist.reduce_scatter(b[0], list(a), **how),
        lambda a, b, **how: dist.reduce_scatter_tensor(b[:1], a, **how),
        lambda a, b, **how: dist.all_to_all_single(b, a, **how),
    ):
        a, b = x.clone(), -x
        work = call(a, b, async_op=async_op)
        if async_op:
            work.wait()
        assert rank == 1 or not (a.equal(x) and b.equal(-x))
        yield a, b


def blocking(x, rank):
    return list(collectives(x, rank, async_op=False))


def asynchronous(x, rank):
    return list(collectives(x, rank, async_op=True))


def other_ways_to_wait(x, rank):
    a, b, c, d = (x.clone() for _ in range(4))
    [promised] = dist.all_reduce(a, async_op=True).get_future().wait()
    polled = dist.all_reduce(b, async_op=True)
    while not polled.is_completed():
        pass
    seen = [a.clone(), b.clone()]
    dist.all_reduce(c, async_op=True)
    dist.barrier()
    seen.append(c.clone())
    work = dist.all_reduce(d, async_op=True)
    work.wait()
    d += 1
    work.wait()  # must not write again
    return seen, promised, work.result(), d


def point_to_point(x, rank):
    a, b, c = (torch.zeros_like(x) for _ in range(3))
    if rank == 0:
        dist.send(x, 1)
        assert dist.recv(a) == 1
    else:
        dist.recv(a, 0)
        dist.send(x, 0)
    # Both ranks receive first, so these calls must not block. The rows share a storage.
    works = [dist.irecv(b[row], 1 - rank, tag=row) for row in (0, 1)]
    works += [dist.isend(x[row], 1 - rank, tag=row) for row in (0, 1)]
    for work in works:
        work.wait()
    batch = [dist.P2POp(dist.irecv, c, 1 - rank), dist.P2POp(dist.isend, x, 1 - rank)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    return a, b, c


def functional_collectives(x, rank):
    group = dist.group.WORLD
    results = [
        functional.all_reduce(x, "sum", group),
        functional.broadcast(x, 1, group),
        functional.all_gather_tensor(x, 1, group),
        functional.reduce_scatter_tensor(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        *functional.all_reduce_coalesced([x, 2 * x], "max", group),
    ]
    return [result + 0 for result in results]


def data_parallel(x, rank):
    grads = []
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        torch.manual_seed(rank)
        layers = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2).eval())
        ids = [x.device.index] if x.is_vulkan and options else None
        model = torch.nn.parallel.DistributedDataParallel(layers.to(x.device), ids, **options)
        for _ in range(3):
            model(x.cpu() if ids else x).square().sum().backward()
        grads += [parameter.grad for parameter in model.parameters()]
    return grads


def objects(x, rank):
    gathered = [None, None]
    dist.all_gather_object(gathered, x)
    return gathered


def check_gaps(x):
    """On the CPU, gloo reduces the elements between a column's own, so the CPU is no oracle."""
    ours = x.to("vulkan")
    dist.all_reduce(ours[:, 1])
    expected, column = x.clone(), x[:, 1].clone()
    dist.all_reduce(column)
    expected[:, 1] = column
    assert torch.equal(ours.cpu(), expected)


def run_rank(rank, store, backend):
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        backend or None, store=dist.FileStore(store), rank=rank, world_size=2, timeout=timeout
    )
    x = torch.arange(6.0).view(2, 3) + 10 * rank + 1
    for check in (
        blocking,
        asynchronous,
        other_ways_to_wait,
        point_to_point,
        functional_collectives,
        data_parallel,
        objects,
    ):
        ours, theirs = check(x.to("vulkan"), rank), check(x.clone(), rank)
        torch.testing.assert_close(
            ours, tree_map_only(torch.Tensor, lambda t: t.to("vulkan"), theirs)
        )
    check_gaps(x)
    assert vulkan.fallback_counts() == {}
    dist.destroy_process_group()


@pytest.mark.vulkan
@pytest.mark.long
@pytest.mark.parametrize("backend", ["gloo", ""])
def test_two_ranks(backend, tmp_path):
    environment = child_environment(GLOO_SOCKET_IFNAME="lo")
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), tmp_path / "store", backend], env=environment
        )
        for rank in range(2)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), *sys.argv[2:])
