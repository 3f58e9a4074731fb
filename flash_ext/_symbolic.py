"""Questions about sizes that also have an answer when a size depends on data.

While `torch.export` or `torch.compile` traces `x[keep]`, its length is a symbol with no value, and
an `if` on it raises.
"""

from collections.abc import Sequence
from typing import Any

from torch import SymBool
from torch.compiler import is_dynamo_compiling

from flash_ext import _torch

_TYPICAL_SIZE = 1024


def surely(condition: Any) -> bool:
    """`condition`, or False if it depends on data."""
    if type(condition) is not SymBool and not is_dynamo_compiling():  # to which a symbol is a bool
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import

    return guard_or_false(condition)


def typically(condition: Any) -> bool:
    """`condition`, with the sizes that depend on data taken to be large. For fake kernels."""
    if type(condition) is bool:
        return condition
    sizes, expression = condition.node.shape_env, condition.node.expr
    unknown = filter(sizes.is_unbacked_symint, expression.free_symbols)
    return bool(sizes.evaluate_expr(expression.subs(dict.fromkeys(unknown, _TYPICAL_SIZE))))


def surely_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are equal whatever the data."""
    if len(first) != len(second):
        return False
    for a, b in zip(first, second):  # noqa: B905, SIM110  (twice as quick, on every call's path)
        if not surely(a == b):
            return False
    return True


def same_size(first: int, second: int) -> bool:
    """Whether two sizes are equal. Where that depends on data, the graph asserts it as it runs."""
    if surely(first == second):
        return True
    if surely(first != second):
        return False
    _torch.check(first == second)
    return True


def match(first: Sequence[int], second: Sequence[int]) -> bool:
    """The same for two shapes."""
    return len(first) == len(second) and all(map(same_size, first, second))
