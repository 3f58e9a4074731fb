"""The rules for the shapes of query, key and value, and the views that a `Problem` has of them."""

import math

from torch import Tensor

from flash_ext._arguments import checks
from flash_ext._ops.dispatch import needs_grad
from flash_ext._symbolic import same_size, surely, surely_equal
from flash_ext.errors import ArgumentError


def align_leading(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Views in which the query has the result's leading shape, and key and value share theirs.

    Autograd sums a view's gradient over its repeats. Half types would round each term first, so
    they are widened in that case.
    """
    # Slicing a tuple is several times quicker than slicing a torch.Size.
    q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if len(q) < 2 or len(k) < 2 or len(v) < 2:
        raise ArgumentError(
            f"two or more dimensions are needed, but {checks.shapes(query, key, value)}"
        )
    if not same_size(q[-1], k[-1]):
        raise ArgumentError(f"query and key differ in width: {checks.shapes(query, key, value)}")
    if not same_size(k[-2], v[-2]):
        raise ArgumentError(f"key and value differ in length: {checks.shapes(query, key, value)}")
    q, k, v = q[:-2], k[:-2], v[:-2]
    if surely_equal(k, v) and (surely_equal(q, k) or (enable_gqa and _differ_by_groups(q, k))):
        return query, key, value
    given = query, key, value
    rank = max(tensor.dim() for tensor in given)
    query, key, value = (t if t.dim() == rank else t[(None,) * (rank - t.dim())] for t in given)
    result, shared = [], []
    for dim in range(rank - 2):
        heads, key_heads, value_heads = sizes = query.shape[dim], key.shape[dim], value.shape[dim]
        common = key_heads if surely(value_heads == 1) else value_heads
        if enable_gqa and dim == rank - 3:
            if not all(_divides(size, heads) for size in sizes):
                raise ArgumentError(
                    "with enable_gqa, the heads of key and value must divide the query's, but "
                    + checks.shapes(*given)
                )
            # Groups of two sizes are the one case that copies.
            if surely(key_heads != 1) and surely(key_heads != common):
                common = math.lcm(key_heads, value_heads)
                key = key.repeat_interleave(common // key_heads, dim)
                value = value.repeat_interleave(common // value_heads, dim)
        else:
            heads = common if surely(heads == 1) else heads
            if not checks.broadcasts(sizes, [heads] * 3):
                hint = "; grouped heads need enable_gqa=True" if dim == rank - 3 else ""
                raise ArgumentError(
                    f"the leading dimensions do not broadcast: {checks.shapes(*given)}{hint}"
                )
        result.append(heads)
        shared.append(common)
    aligned = _expand(query, result), _expand(key, shared), _expand(value, shared)
    pairs = zip(given, aligned, strict=True)
    repeated = [old for old, new in pairs if not surely(new.numel() <= old.numel())]
    if query.dtype.itemsize == 2 and needs_grad(repeated):
        return align_leading(given[0].float(), given[1].float(), given[2].float(), enable_gqa)
    return aligned


def _divides(size: int, heads: int) -> bool:
    return same_size(heads % size, 0) if surely(size > 0) else same_size(size, heads)


def _differ_by_groups(query: tuple[int, ...], key: tuple[int, ...]) -> bool:
    return (
        len(query) == len(key)
        and surely_equal(query[:-1], key[:-1])
        and surely(key[-1] > 0)
        and surely(query[-1] % key[-1] == 0)
    )


def _expand(tensor: Tensor, leading: list[int]) -> Tensor:
    return tensor if surely_equal(tensor.shape[:-2], leading) else tensor.expand(*leading, -1, -1)
