"""Elementary functions and integer arithmetic, over the whole range of their types."""

import contextlib

import pytest
import torch
from harness import counted, unchained

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")
SPECIAL = [0.0, 1e-30, 0.5, 1.0, 1.5, 2.5, 3.0, 88.9, 100.0, 2**23 + 1, 1e30, torch.inf, torch.nan]
SPECIAL += [-x for x in SPECIAL]

# Units in the last place. A driver's own exponential may err by 3 + 2|x| of them.
UNITS = {
    **dict.fromkeys(["floor", "ceil", "trunc", "round", "signbit"], 0),
    **dict.fromkeys(["sin", "cos", "exp2"], 3),
    **dict.fromkeys(["tan", "asin", "acos", "atan", "log2", "log10", "log1p", "erf"], 6),
    **dict.fromkeys(["asinh", "acosh", "atanh", "erfinv"], 8),
    **dict.fromkeys(["expm1", "sinh", "cosh", "erfc"], 200),
}


def numbers(dtype, count):
    """Of every size, near 1, and near multiples of pi / 2."""
    most = 125 if dtype == torch.float32 else 1020
    uniform = 2 * torch.rand(5, count, dtype=torch.float64) - 1
    sizes = [2 ** (most * uniform[0]), 10 * uniform[1], uniform[2], 1 + uniform[3] ** 9]
    x = torch.cat([*sizes, (1000 * uniform[4]).round() * torch.pi / 2])
    x = x[(x.abs() - 710).abs() > 1]  # where the CPU's sinh and cosh overflow too early
    return torch.cat([x * torch.randn(len(x)).sign(), torch.tensor(SPECIAL).double()]).to(dtype)


def check(function, inputs, units):
    with counted() as counts:
        ours = function(*(x.to(GPU) for x in inputs)).cpu()
    assert counts["fallbacks"] == []
    if not ours.is_floating_point():
        return torch.testing.assert_close(ours, function(*inputs))
    exact = function(*(x.double() if units else x for x in inputs)).to(ours.dtype)
    limits = torch.finfo(ours.dtype)
    tolerance = {"rtol": units * limits.eps, "atol": 4 * limits.tiny}  # subnormals may be flushed
    torch.testing.assert_close(ours, exact, equal_nan=True, **tolerance)
    zero = (exact == 0) & (inputs[0] == 0)
    assert torch.equal(ours[zero].signbit(), exact[zero].signbit())


@pytest.mark.parametrize("count", [300, 3000], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNITS)
def test_functions_of_one_number(name, dtype, count):
    check(getattr(torch, name), [numbers(dtype, count)], UNITS[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("atan2", 6),
        ("hypot", 3),
        ("copysign", 0),
        ("fmod", 0),
        ("remainder", 0),
        ("floor_divide", 0),
    ],
)
def test_functions_of_two_numbers(name, units, dtype):
    special = torch.tensor([x for x in SPECIAL if abs(x) not in (1e-30, 1e30)], dtype=dtype)
    pairs = torch.cat(
        [torch.cartesian_prod(special, special), 30 * torch.randn(3000, 2, dtype=dtype)]
    )
    check(getattr(torch, name), pairs.unbind(1), units)


INTEGER_OPERATORS = [
    *(torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, torch.fmod, torch.remainder),
    *(torch.floor_divide, torch.bitwise_left_shift, torch.bitwise_right_shift, torch.pow),
    lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    lambda a, b: ~a >> 2,
    lambda a, b: a.sign(),
]


@pytest.mark.parametrize("chained", [True, False])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_integers(dtype, chained):
    most = torch.iinfo(dtype).max
    values = torch.tensor([1, 2, 7, 31, 32, 63, 64, 100, most - 1, most])
    values = torch.cat([values, -values]).to(dtype)
    with contextlib.nullcontext() if chained else unchained():
        for function in INTEGER_OPERATORS:
            check(function, torch.cartesian_prod(values, values).unbind(1), 0)
