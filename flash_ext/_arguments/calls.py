"""Checks a call's tensors, makes its `Problem`, and runs that.

`fields` are the problem's other fields, as `options.problem_fields` gives them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_ext._arguments import accepted, block_masks, checks, nested, options
from flash_ext._arguments.autocast import autocast_dtype, cast
from flash_ext._arguments.broadcasting import align_leading
from flash_ext._arguments.recorded import eagerly
from flash_ext._ops.attention_function import attend
from flash_ext._problem import Problem
from flash_ext._symbolic import match
from flash_ext.errors import ArgumentError

Fields = dict[str, Any]


def _checked(given: Sequence[Any], enable_gqa: Any) -> tuple[Sequence[Any], torch.dtype]:
    """Query, key, value and any masks for a `Problem`, and the type of the user's result."""
    if type(enable_gqa) is not bool:
        enable_gqa = checks.flag("enable_gqa", enable_gqa)
    if accepted.before(given, enable_gqa):
        return given, given[0].dtype
    query, key, value, *masks = given
    checks.dense_tensor("query", query)
    checks.dense_tensor("key", key)
    checks.dense_tensor("value", value)
    if dtype := autocast_dtype(query):
        query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
    dtype = checks.operand_type(query, key, value)
    query, key, value = align_leading(query, key, value, enable_gqa)
    tensors = [query, key, value, *(checks.mask(mask, query, key, dtype) for mask in masks)]
    if all(new is old for new, old in zip(tensors, given, strict=True)):
        accepted.remember(given, enable_gqa)
    return tensors, dtype


def _with_per_head(fields: Fields, query: Tensor, slopes_shape: Sequence[int]) -> Fields:
    shapes = {"sinks": query.shape[:-2], "alibi_slopes": slopes_shape}
    given = [name for name in shapes if name in fields]
    return {**fields, **{n: options.per_head(n, fields[n], query, shapes[n]) for n in given}}


def run(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The result, and the `(..., L, 1)` logsumexp if it is wanted."""
    out, lse = attend(problem)
    return out if out.dtype is dtype else out.to(dtype), lse


def describe(
    tensors: Sequence[Any], enable_gqa: Any, fields: Fields
) -> tuple[Problem, torch.dtype]:
    """The problem, and the type of the user's result.

    `tensors` are query, key, value and up to two masks.
    """
    tensors, dtype = _checked(tensors, enable_gqa)
    if "sinks" in fields or "alibi_slopes" in fields:
        fields = _with_per_head(fields, tensors[0], tensors[0].shape[:-2])
    return Problem(*tensors, **fields), dtype


def dense(tensors: Sequence[Any], enable_gqa: Any, fields: Fields) -> tuple[Tensor, Tensor]:
    return run(*describe(tensors, enable_gqa, fields))


def sparse(
    operands: Sequence[Any], block_mask: Any, enable_gqa: Any, fields: Fields
) -> tuple[Tensor, Tensor]:
    """The same under a `BlockMask`."""
    problem, dtype = describe(operands, enable_gqa, fields)
    blocks = eagerly(block_masks.blocks_of)(block_mask, problem)
    return run(problem._replace(block_map=blocks.map, block_pool=blocks.pool), dtype)


def describe_packed(
    operands: Sequence[Any], offsets: Sequence[Any], enable_gqa: Any, fields: Fields
) -> tuple[Problem, torch.dtype]:
    """For sequences that lie end to end along dimension -2 of the queries and of the keys."""
    (query, key, value), dtype = _checked(operands, enable_gqa)
    of_q, of_k = checks.offsets("cu_seq_q", offsets[0]), checks.offsets("cu_seq_k", offsets[1])
    if not match(of_q.shape, of_k.shape):
        raise ArgumentError(f"cu_seq_q has {len(of_q)} offsets, but cu_seq_k has {len(of_k)}")
    fields = _with_per_head(fields, query, (of_q.shape[0] - 1, *query.shape[:-2]))
    slopes = fields.get("alibi_slopes")
    if slopes is not None and slopes.dim() > query.dim():  # each token takes its sequence's slope
        tokens = torch.arange(query.shape[-2], device=of_q.device)
        sequence = torch.bucketize(tokens, of_q[1:], right=True).clamp(max=slopes.shape[0] - 1)
        by_token = slopes.index_select(0, sequence.to(slopes.device))
        fields["alibi_slopes"] = by_token.transpose(0, -2)[0]
    return Problem(query, key, value, cu_seq_q=of_q, cu_seq_k=of_k, **fields), dtype


def packed(
    operands: Sequence[Any], offsets: Sequence[Any], enable_gqa: Any, fields: Fields
) -> tuple[Tensor, Tensor]:
    return run(*describe_packed(operands, offsets, enable_gqa, fields))


def of_nested(
    query: Any, key: Any, value: Any, enable_gqa: Any, fields: Fields
) -> Tensor | tuple[Tensor, Tensor]:
    """What `scaled_dot_product_attention` returns for nested tensors."""
    q, k, v = nested.pack("query", query), nested.pack("key", key), nested.pack("value", value)
    nested.check_same_lengths(k, v)
    out, lse = packed((q.values, k.values, v.values), (q.offsets, k.offsets), enable_gqa, fields)
    return (q.nest(out), q.nest(lse.squeeze(-1))) if "lse_wanted" in fields else q.nest(out)
