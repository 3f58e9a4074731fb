"""Random shapes, strides, broadcasts, dtypes, masks and options against the definition."""

from itertools import accumulate

import torch
from hypothesis import given, note
from hypothesis import strategies as st
from oracle import check, check_varlen

DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
LENGTHS = (
    st.integers(0, 20) | st.integers(1, 150) | st.sampled_from([1, 2, 4, 16, 64, 65, 257, 530])
)
WIDTHS = st.integers(1, 20) | st.sampled_from([16, 32, 40, 64, 72, 128])
SIDES = st.none() | st.integers(0, 100)


def laid_out(draw, values):
    """The same values under other strides."""
    kind = draw(st.sampled_from(["dense", "permuted", "gaps"]))
    if kind == "permuted":
        order = draw(st.permutations(range(values.dim())))
        return (
            values.permute(order)
            .contiguous()
            .permute([order.index(d) for d in range(values.dim())])
        )
    if kind == "gaps" and values.dim():
        dim = draw(st.integers(0, values.dim() - 1))
        return torch.stack([values, values], dim + 1).select(dim + 1, 1)
    return values


def leaf(draw, shape, dtype):
    return laid_out(draw, torch.randn(shape).to(dtype)).requires_grad_()


def broadcastable(draw, shape, least_rank=0):
    rank = draw(st.integers(least_rank, len(shape)))
    return [draw(st.sampled_from([size, size, 1])) for size in shape[len(shape) - rank :]]


def draw_mask(draw, scores, dtype):
    shape = broadcastable(draw, scores)
    keep = torch.rand(shape) < draw(st.sampled_from([0.0, 0.1, 0.9, 1.0]))
    if len(shape) >= 2 and draw(st.booleans()):  # whole cells, which are skipped
        cells = torch.rand(*shape[:-2], 34, 34) < 0.6
        keep = cells.repeat_interleave(16, -1).repeat_interleave(16, -2)[
            ..., : shape[-2], : shape[-1]
        ]
    mask_dtype = draw(st.sampled_from([torch.bool, torch.float32, dtype]))
    if mask_dtype == torch.bool:
        return laid_out(draw, keep)
    bias = (torch.randn(shape) * draw(st.sampled_from([0, 1]))).masked_fill(~keep, -torch.inf)
    return laid_out(draw, bias.to(mask_dtype)).requires_grad_(draw(st.booleans()))


def draw_options(draw, heads):
    torch.set_num_threads(draw(st.sampled_from([1, 2, 5])))
    optional = {
        "is_causal": st.booleans(),
        "dropout_p": st.sampled_from([0.1, 0.5, 1.0]),
        "scale": st.sampled_from([0.0, -0.2, 0.05]),
        "align": st.just("bottom_right"),
        "window": st.tuples(SIDES, SIDES),
        "softcap": st.sampled_from([0.5, 30.0]),
        "return_lse": st.booleans(),
        "block_size": st.tuples(st.integers(12, 130), st.integers(12, 130)),
    }
    options = draw(st.fixed_dictionaries({}, optional=optional))
    if draw(st.booleans()):
        options["sinks"] = torch.randn(heads).requires_grad_()
    if draw(st.booleans()):
        options["alibi_slopes"] = torch.rand(heads) / 16
    return options


@given(data=st.data())
def test_dense(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    dtype, queries, keys, width = draw(DTYPES), draw(LENGTHS), draw(LENGTHS), draw(WIDTHS)
    batch = draw(st.lists(st.integers(1, 2), max_size=2))
    key_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3]))
    heads = key_heads * group
    q = leaf(draw, (*batch, heads, queries, width), dtype)
    k = leaf(draw, (*broadcastable(draw, batch), key_heads, keys, width), dtype)
    v = leaf(draw, (*broadcastable(draw, batch), key_heads, keys, draw(WIDTHS)), dtype)
    options = draw_options(draw, heads)
    if draw(st.booleans()):
        options["attn_mask"] = draw_mask(draw, (*batch, heads, queries, keys), dtype)
    note(f"{q.shape=} {k.shape=} {v.shape=} {list(options)}")
    check(backend, q, k, v, enable_gqa=group > 1, **options)


@given(data=st.data())
def test_packed(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**31)))
    lengths = draw(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=4))
    cu_q, cu_k = (torch.tensor([0, *accumulate(side)]) for side in zip(*lengths, strict=True))
    dtype, width, group, padding = (
        draw(DTYPES),
        draw(WIDTHS),
        draw(st.integers(1, 2)),
        draw(st.integers(0, 2)),
    )
    q = leaf(draw, (cu_q[-1] + padding, 2 * group, width), dtype)
    k, v = (leaf(draw, (cu_k[-1] + padding, 2, width), dtype) for _ in range(2))
    check_varlen(
        backend,
        q,
        k,
        v,
        cu_seq_q=cu_q,
        cu_seq_k=cu_k,
        enable_gqa=True,
        **draw_options(draw, 2 * group),
    )
