"""Bad input gets an error that names the cause, through the function and the raw operators."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flash_ext import scaled_dot_product_attention as attention
from flash_ext._arguments import accepted
from flash_ext._problem import Problem
from flash_ext.errors import ArgumentError

X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": [1.0]}, "query must be a tensor, not list"),
        ({"key": X.to_sparse()}, "key must be a dense tensor, not torch.sparse_coo"),
        ({"key": X.double()}, "torch.float32, torch.float64 and torch.float32"),
        (dict.fromkeys(("query", "key", "value"), X.long()), "torch.int64"),
        ({"value": X.to("meta")}, "value is on meta, but query is on cpu"),
        ({"query": X[0, 0, 0]}, r"two or more dimensions .* query is \(8,\)"),
        ({"key": X[..., :7]}, r"differ in width.* key \(2, 4, 5, 7\)"),
        (
            {"key": X[:, :2], "value": X[:, :2]},
            r"do not broadcast.*\(2, 2, 5, 8\).*enable_gqa=True",
        ),
        ({"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}, r"must divide.*\(2, 3, 5, 8\)"),
        ({"attn_mask": torch.zeros(5, 6)}, r"attn_mask of shape \(5, 6\) .* \(2, 4, 5, 5\)"),
        ({"attn_mask": torch.zeros(3, 2, 4, 5, 5)}, r"attn_mask of shape \(3, 2, 4, 5, 5\)"),
        ({"attn_mask": torch.zeros(5, 5).int()}, "attn_mask must be .* not torch.int32"),
        ({"attn_mask": torch.zeros(5, 5, device="meta")}, "attn_mask is on meta"),
        ({"attn_mask": True}, "attn_mask must be a tensor, not bool"),
        ({"dropout_p": 1.5}, r"dropout_p must lie in \[0, 1\], not 1.5"),
        ({"dropout_p": -0.1}, "dropout_p .* not -0.1"),
        ({"dropout_p": torch.nan}, "dropout_p must .* not nan"),
        ({"scale": "1"}, "scale must be a number, not '1'"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale must be a number"),
        ({"is_causal": "no"}, "is_causal must be a bool, not 'no'"),
        ({"block_size": 64}, "block_size .* not 64"),
        ({"block_size": (0, 4)}, r"block_size .* not \(0, 4\)"),
        ({"block_size": (2.5, 4)}, r"block_size .* not \(2.5, 4\)"),
        ({"align": "left"}, "align .* not 'left'"),
        ({"window": (-1, 0)}, r"window .* not \(-1, 0\)"),
        ({"window": 5}, "window .* not 5"),
        ({"softcap": 0.0}, "softcap must be positive.* not 0.0"),
        ({"sinks": torch.zeros(3)}, r"sinks of shape \(3,\) .* \(2, 4\)"),
        ({"alibi_slopes": torch.zeros(4).long()}, "alibi_slopes must be floating-point"),
        ({"alibi_slopes": torch.zeros(4, requires_grad=True)}, "alibi_slopes gets no gradient"),
    ],
)
def test_the_function_names_the_argument(change, message):
    with pytest.raises(ArgumentError, match=message):
        attention(**{"query": X, "key": X, "value": X, **change})


def test_a_tensor_whose_storage_was_freed():
    freed = X.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"key has shape .* but a storage of only 0 bytes"):
        attention(X, freed, X)


@pytest.mark.parametrize(
    ("query", "key", "message"),
    [
        ((1, 1, 1), (1, 2**31, 1), "below 2\\^31"),
        ((2**31, 1, 1), (1, 1, 1), "fewer than 2\\^31 heads"),
        ((2**20, 2**20, 2**10), (1, 1, 2**10), "not enough memory"),
    ],
)
def test_sizes_past_the_limits_are_refused(query, key, message):
    one = torch.ones(())
    with pytest.raises(RuntimeError, match=message):
        attention(one.expand(query), one.expand(key), one.expand(key))


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 8]), max_size=5))
    dtype = draw(
        st.sampled_from(
            [torch.float32] * 4 + [torch.float64, torch.half, torch.bool, torch.long, torch.int8]
        )
    )
    return torch.randint(-1, 6, shape).to(dtype)


def _spoil(draw, operator, arguments):
    """Replaces one or two of a valid call's arguments, with anything that the schema admits."""
    by_type = {
        "Tensor": tensors(),
        "Optional[Tensor]": st.none() | tensors(),
        "float": st.floats(),
        "Optional[float]": st.floats(),
        "int": st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 3),
        "bool": st.booleans(),
    }
    arguments = list(arguments)
    for index in draw(st.lists(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        arguments[index] = draw(by_type[str(operator._schema.arguments[index].type)])
    return arguments


@pytest.mark.parametrize("packed", [False, True])
@given(data=st.data())
def test_the_raw_operators_return_or_raise(device, packed, data):
    ops = torch.ops.flash_ext
    x, cu, seed = X.to(device), torch.tensor([0, 2, 5]), torch.tensor(1)
    extra = {"cu_seq_q": cu, "cu_seq_k": cu} if packed else {"mask": x[0, 0, :, :5]}
    problem = Problem(
        x, x, x, sinks=x[0, :, :1, :1], seed=seed, dropout_p=0.5, lse_wanted=True, **extra
    )
    out, lse, state = ops.attention.default(*problem)
    weight = torch.zeros(8, 8, device=device)
    calls = {
        ops.attention.default: problem,
        ops.attention_backward.default: (out, state, out, lse, True, False, True, *problem),
        ops.linear.default: (x, weight, weight[0], x, seed, 0.5, 2),
        ops.linear_backward.default: (x, x, weight, x, seed, 0.5, 2, True, True, True),
    }
    for operator, valid in calls.items():
        arguments = _spoil(data.draw, operator, valid)
        arguments = [
            a.to(device) if isinstance(a, torch.Tensor) and a.dtype != torch.long else a
            for a in arguments
        ]
        with contextlib.suppress(RuntimeError):
            operator(*arguments)
    torch.testing.assert_close(ops.attention.default(*problem), (out, lse, state))


@pytest.mark.parametrize(
    ("key_shape", "mask_shape"), [((4, 2), (4, 4)), ((2, 4), (4, 4)), ((4, 4), (2, 4))]
)
def test_divisors_are_not_taken_for_groups(key_shape, mask_shape):
    """The operator would read them so."""
    key, mask = torch.ones(*key_shape, 3, 2), torch.ones(*mask_shape, 3, 3)
    with pytest.raises(ArgumentError, match="broadcast"):
        attention(torch.ones(4, 4, 3, 2), key, key, mask, enable_gqa=key_shape[1] == 4)


def _outcome(*arguments, enable_gqa, autocast):
    try:
        with torch.autocast("cpu", enabled=autocast):
            out = attention(*arguments, enable_gqa=enable_gqa)
    except ArgumentError as error:
        return str(error)
    return out.dtype, out.shape


@pytest.mark.parametrize("changed", range(4))
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t[0],
        lambda t: t[..., 1:],
        lambda t: t[:, :1],
        lambda t: t.double(),
        lambda t: t.to("meta"),
        lambda t: t.to_sparse(),
        lambda t: t.numpy(),
    ],
)
def test_a_remembered_call_does_not_vouch_for_another(changed, change):
    valid = [torch.ones(2, 4, 3, 3), *torch.ones(2, 2, 2, 3, 3), torch.ones(2, 4, 3, 3)]
    other = [change(t) if index == changed else t for index, t in enumerate(valid)]
    for tensors, gqa, autocast in [
        (other, True, False),
        (valid, False, False),
        (valid, True, True),
    ]:
        with mock.patch.object(accepted, "_signatures", set()):
            fresh = _outcome(*tensors, enable_gqa=gqa, autocast=autocast)
            attention(*valid, enable_gqa=True)
            assert accepted.before(valid, True)
            assert _outcome(*tensors, enable_gqa=gqa, autocast=autocast) == fresh
