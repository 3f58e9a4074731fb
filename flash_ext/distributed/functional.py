"""`ring_attention`: checks each rank's arguments, and that the ranks agree."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch import distributed as dist

from flash_ext._arguments import calls, options
from flash_ext._backends import dropout_bits
from flash_ext._ops.dispatch import needs_grad
from flash_ext._problem import TENSORS, Problem
from flash_ext.distributed.function import RingAttention
from flash_ext.distributed.ring import Ring
from flash_ext.distributed.sharding import Layout, check_layout, runs
from flash_ext.errors import ArgumentError


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: options.Window | None = None,
    softcap: float | None = None,
    layout: Layout = "contiguous",
) -> Tensor:
    """This rank's shard of exact attention over a sequence that the ranks of `group` share.

    Every rank calls it, and later its backward, with its own shard along dimension -2. Shards may
    differ in length. The options are those of `flash_ext.scaled_dot_product_attention`, over
    positions in the whole sequence.

    Args:
        group: A process group; None is the default one.
        attn_mask: Key padding: it broadcasts to `(..., 1, this rank's keys)`, and True keeps.
        dropout_p: Drops what one process would with the first rank's seed.
        layout: "contiguous" shards follow each other in rank order. "balanced" ones, as `shard`
            makes them, give all ranks the same causal work.
    """

    dtype = None

    def describe() -> Problem:
        nonlocal dtype
        fields = options.problem_fields(
            dropout_p=dropout_p, is_causal=is_causal, scale=scale, window=window, softcap=softcap
        )
        masks = () if attn_mask is None else (attn_mask,)
        problem, dtype = calls.describe((query, key, value, *masks), enable_gqa, fields)
        return problem

    return attend_across_ranks(describe, group, layout).to(dtype)


def attend_across_ranks(describe: Callable[[], Problem], group: Any, layout: Layout) -> Tensor:
    """`describe` may raise. Every rank then hears of it, so that none is left waiting."""
    if not (dist.is_available() and dist.is_initialized()):
        raise ArgumentError("ring attention needs torch.distributed.init_process_group first")
    reports: list[Any] = [None] * dist.get_world_size(group)
    report: dict[str, Any]
    try:
        check_layout(layout)
        problem = _with_padding_mask(describe())
        report = {
            "shared": {**_shared_facts(problem), "layout": layout},
            "lengths": (problem.query.shape[-2], problem.key.shape[-2]),
            "seed": dropout_bits.draw_seed() if problem.dropout_p > 0 else None,
        }
    except ArgumentError as error:
        report = {"error": str(error)}
    dist.all_gather_object(reports, report, group)
    _check_agreement(reports)

    queries, keys = (
        runs(side, layout) for side in zip(*(r["lengths"] for r in reports), strict=True)
    )
    tensors = [tensor for tensor in problem[:4] if tensor is not None]
    # Without its tensors, which autograd would otherwise never let go of.
    fields: dict[str, Any] = {**dict.fromkeys(TENSORS), "seed": reports[0]["seed"]}
    settings = problem._replace(**fields)
    return RingAttention.apply(Ring(group, problem, queries, keys), settings, *tensors)


def _with_padding_mask(problem: Problem) -> Problem:
    if (mask := problem.mask) is None:
        return problem
    if (mask.dim() > 1 and mask.shape[-2] != 1) or needs_grad([mask]):
        raise ArgumentError(
            "across ranks a mask can only be key padding, (..., 1, keys) with no gradient, "
            f"not {tuple(mask.shape)} with requires_grad={mask.requires_grad}"
        )
    mask = mask.expand(*mask.shape[:-1], problem.key.shape[-2])
    return problem._replace(mask=mask if mask.dtype.itemsize != 2 else mask.float())


def _shared_facts(problem: Problem) -> dict[str, Any]:
    query, key, value, mask = problem.query, problem.key, problem.value, problem.mask
    named = {"query": query, "key": key, "value": value}
    return {
        **{f"the shape of {name}": (*t.shape[:-2], "*", t.shape[-1]) for name, t in named.items()},
        "dtype": query.dtype,
        "attn_mask": None if mask is None else (*mask.shape[:-1], "*", mask.dtype),
        "whether a gradient is needed": needs_grad(named.values()),
        "is_causal and window, as (left, right)": (problem.left, problem.right),
        **{name: field for name, field in problem._asdict().items() if name not in TENSORS},
    }


def _check_agreement(reports: list[dict[str, Any]]) -> None:
    for rank, report in enumerate(reports):
        if "error" in report:
            raise ArgumentError(f"on rank {rank}, {report['error']}")
    for rank, report in enumerate(reports):
        for name, first in reports[0]["shared"].items():
            if (other := report["shared"][name]) != first:
                raise ArgumentError(
                    f"ranks disagree on {name}: {first} on rank 0, {other} on rank {rank}"
                )
