"""What each process of test_distributed.py runs: `python ranks.py CHECK RANK SIZE STORE`."""

import copy
import datetime
import functools
import os
import sys

import harness  # noqa: F401  (which imports the Vulkan device, where there is one)
import pytest
import torch
from layers import layers, tokens
from oracle import check, random
from torch import distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import flash_ext
from flash_ext import _C
from flash_ext.distributed import ring_attention, sequence_parallel, shard, unshard
from flash_ext.distributed import sharding as layouts

CPU = torch.device("cpu")


class Whole(torch.autograd.Function):
    """Takes this rank's rows of a tensor that all hold, or puts them back among the others'."""

    @staticmethod
    def forward(ctx, tensor, rows, total, take):
        ctx.arguments = rows, total, not take
        if take:
            return tensor[..., rows, :]
        whole = tensor.new_zeros(*tensor.shape[:-2], total, tensor.shape[-1], dtype=torch.float64)
        whole[..., rows, :] = tensor.double()
        dist.all_reduce(whole)
        return whole.to(tensor.dtype)

    @staticmethod
    def backward(ctx, grad):
        return Whole.apply(grad, *ctx.arguments), None, None, None


def against_the_definition(lengths, layout, dtype=torch.float64, device=CPU, **options):
    own = layouts.runs(lengths, layout)[dist.get_rank()]
    rows, total = torch.cat([torch.arange(r.first, r.first + r.length) for r in own]), sum(lengths)

    def ring(query, key, value, block_size, attn_mask=None, **options):
        shards = [Whole.apply(t, rows, total, True).to(device) for t in (query, key, value)]
        mask = None if attn_mask is None else attn_mask[..., rows].to(device)
        if dist.get_rank() > 0:
            torch.manual_seed(99)  # only the first rank's seed counts
        out = ring_attention(*shards, attn_mask=mask, layout=layout, enable_gqa=True, **options)
        return Whole.apply(out.cpu(), rows, total, False)

    def definition(**arguments):
        return flash_ext.reference.attention(**arguments, enable_gqa=True)

    torch.manual_seed(0)
    q, k, v = (
        random(2, heads, total, width, dtype=dtype) for heads, width in ((4, 8), (2, 8), (2, 5))
    )
    if options.pop("padded", False):
        options["attn_mask"] = torch.arange(total) < torch.tensor([total // 2, 0]).view(2, 1, 1, 1)
    check(CPU, q, k, v, ring, definition, **options)


def results():
    size = dist.get_world_size()
    for lengths in (
        [24] * size,
        [37, 1, 0, 18][:size],
        [0, 5, 30, 2][:size][::-1] if size > 1 else [1],
    ):
        for layout in ("contiguous", "balanced"):
            against_the_definition(lengths, layout)
            against_the_definition(lengths, layout, is_causal=True, dropout_p=0.3, padded=True)
            against_the_definition(lengths, layout, window=(6, 2), softcap=3.0)
            against_the_definition(lengths, layout, torch.bfloat16, is_causal=True)
    whole = torch.arange(23.0).view(1, 23)
    for layout in ("contiguous", "balanced"):
        assert torch.equal(unshard(shard(whole, 1, layout=layout), 1, layout=layout), whole)


def on_vulkan():
    options = {"is_causal": True, "dropout_p": 0.3, "padded": True}
    against_the_definition([20, 33], "balanced", torch.float32, torch.device("vulkan"), **options)


def work():
    """Hidden blocks are neither computed nor sent, and balanced causal work is equal."""

    def cost(**options):
        x, sent, send = torch.randn(128, 4), [], dist.isend
        dist.isend = lambda tensor, **where: sent.append(tensor.numel()) or send(tensor, **where)
        before, costs = _C.scores_computed(), [None] * dist.get_world_size()
        ring_attention(x, x, x, **options)
        dist.isend = send
        dist.all_gather_object(costs, (_C.scores_computed() - before, sum(sent)))
        return zip(*costs, strict=True)

    scores, _ = cost(is_causal=True, layout="balanced")
    assert set(scores) == {512 * (512 + 16) // 2 // 4}
    scores, sent = cost(window=(16, 0))
    assert max(scores) == 128 * 32
    assert sent == (2 * 32 * 4,) * 3 + (0,)


def subgroups():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    torch.manual_seed(dist.get_rank() % 2)
    x = torch.randn(2, 15, 4)
    out = unshard(ring_attention(*[shard(x, group=group)] * 3, group=group), group=group)
    torch.testing.assert_close(out, flash_ext.reference.attention(x, x, x))


def disagreements():
    x, odd = torch.ones(2, 3, 4), dist.get_rank() == 1
    for change, message in [
        (
            dict.fromkeys(("query", "key", "value"), x.double()),
            "disagree on dtype: torch.float32 on rank 0, torch.float64 on rank 1",
        ),
        ({"value": x[..., :2]}, "disagree on the shape of value"),
        ({"is_causal": True}, "disagree on is_causal"),
        ({"layout": "balanced"}, "disagree on layout"),
        ({"query": x.clone().requires_grad_()}, "disagree on whether a gradient is needed"),
        ({"dropout_p": 2}, "on rank 1, dropout_p must lie in"),
        ({"attn_mask": torch.ones(3, 3)}, "on rank 1, .* only be key padding"),
    ]:
        with pytest.raises(ValueError, match=message):
            ring_attention(**{"query": x, "key": x, "value": x, **(change if odd else {})})
    assert torch.equal(ring_attention(x, x, x), x)


def a_rank_dies():
    x = torch.ones(8, 4, requires_grad=True)
    out = ring_attention(x, x, x)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        out.sum().backward()
    os._exit(0)


def _same_gradients(model, alone, loss, whole_loss):
    (loss(model) * dist.get_world_size()).backward()
    whole_loss(alone).backward()
    grads = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
    torch.testing.assert_close(grads, [p.grad for p in alone.parameters()])


def models():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(1)
    x, padding = tokens(4, 11), torch.rand(4, 11) > 0.7
    padding[:, 0] = False
    causal = torch.ones(11, 11, dtype=torch.bool).triu(1)

    def whole(model):
        return model(x, causal, padding).square().sum()

    def by_sample(model):
        return model(shard(x, 0), causal, shard(padding, 0)).square().sum()

    def by_token(model):
        return (
            model(shard(x, 1, layout="balanced"), None, shard(padding, 1, layout="balanced"), True)
            .square()
            .sum()
        )

    on_cpus = dist.init_device_mesh("cpu", (dist.get_world_size(),))  # the default is Vulkan here
    for wrap in (nn.parallel.DistributedDataParallel, functools.partial(fully_shard, mesh=on_cpus)):
        ours, theirs = layers()
        _same_gradients(wrap(ours), theirs, by_sample, whole)
        ours, theirs = layers()
        _same_gradients(
            wrap(copy.deepcopy(sequence_parallel(ours, layout="balanced"))), theirs, by_token, whole
        )
    with pytest.raises(ValueError, match="no attn_mask"):
        whole(ours)
    with pytest.raises(ValueError, match="no attn_mask"):
        ours(x, causal | causal.T, None, True)
    with pytest.raises(ValueError, match=r"call flash_ext\.convert first"):
        sequence_parallel(theirs)


def _differs_between_ranks(tensor):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, tensor.detach())
    return not torch.equal(*gathered)


def dropouts():
    """All ranks have the same seed and the same tokens, so that only dropout tells them apart."""
    for name in ("dropout", "dropout1", "dropout2", "before", "after"):
        for hooked in (False, True):
            layer = layers()[0]
            model = nn.Sequential(nn.Dropout(0.0), layer, nn.AlphaDropout(0.0))
            model = copy.deepcopy(sequence_parallel(model))
            dropout = {"before": model[0], "after": model[2]}.get(name) or getattr(model[1], name)
            x = tokens(2, 6)
            dropout.p = 0.5
            if hooked:
                dropout.register_forward_hook(lambda *_: None)
            outputs = []
            model[1].register_forward_pre_hook(lambda _, inputs, to=outputs: to.append(inputs[0]))
            out = model(x)
            # Attention would blur the difference, and the order of its sums makes one of its own.
            assert _differs_between_ranks(
                (outputs[0] if name == "before" else out).round(decimals=6)
            )
            assert not _differs_between_ranks(model.eval()(x).round(decimals=6))

    model = sequence_parallel(nn.Sequential(nn.Dropout(0.3), layers(dropout=0.3)[0]))
    x, results = shard(tokens(2, 7), 1).detach().requires_grad_(), []
    for reentrant in (None, False, True):
        torch.manual_seed(0)
        out = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        out.square().sum().backward()
        results.append(x.grad)
        x.grad = None
        assert not _differs_between_ranks(torch.get_rng_state())
    torch.testing.assert_close(results[1:], results[:1] * 2)

    with torch.inference_mode():
        padding = torch.zeros(x.shape[:2], dtype=torch.bool)
    model[1](x, None, padding).sum().backward()


if __name__ == "__main__":
    name, rank, size, store = sys.argv[1:]
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=30 if "a_rank_dies" in name else 200)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store), rank=int(rank), world_size=int(size), timeout=timeout
    )
    for check_name in name.split("+"):
        globals()[check_name]()
    dist.barrier()
    dist.destroy_process_group()
