"""The function against the definition, on every back end."""

import pytest
import torch
from harness import use_backend
from oracle import check, operands, random
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_ext
from flash_ext import scaled_dot_product_attention as attention

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float64])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_definition_is_torchs(mask_dtype, is_causal):
    q, k, v = (
        random(2, 4, 9, 8).double(),
        random(2, 2, 13, 8).double(),
        random(2, 2, 13, 5).double(),
    )
    mask = {
        None: None,
        torch.bool: torch.rand(9, 13) > 0.3,
        torch.float64: torch.randn(9, 13).double(),
    }
    ours = flash_ext.reference.attention(q, k, v, mask[mask_dtype], 0, is_causal, enable_gqa=True)
    bias = torch.zeros(9, 13).double() if mask_dtype != torch.float64 else mask[mask_dtype]
    keep = mask[torch.bool] if mask_dtype == torch.bool else torch.ones(9, 13, dtype=torch.bool)
    bias = bias.masked_fill(~(keep.tril() if is_causal else keep), -torch.inf)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-14)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 70), (3, 5), (70, 1), (65, 197), (300, 257)]
)
def test_ragged_lengths(backend, dtype, is_causal, queries, keys):
    check(backend, *operands((2,), queries, keys, 24, 40, dtype), is_causal=is_causal)


@pytest.mark.parametrize("width", [1, 3, 8, 16, 33, 64, 80, 128, 200, 256, 520])
def test_head_sizes(backend, width):
    check(backend, *operands((1, 2), 37, 45, width))


@pytest.mark.parametrize(
    "block_size", [(1, 1), (7, 5), (16, 48), (48, 16), (80, 33), (10**12, 10**12)]
)
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_blocks_that_straddle_the_diagonal(backend, block_size, align):
    queries, keys = (19, 23) if block_size == (1, 1) else (101, 131)
    for lengths in ((queries, keys), (keys, queries)):
        check(
            backend,
            *operands((2,), *lengths, 8),
            is_causal=True,
            align=align,
            block_size=block_size,
        )


MASK_SHAPES = [
    (),
    (50,),
    (37, 1),
    (37, 50),
    (3, 1, 50),
    (2, 1, 1, 50),
    (2, 1, 37, 50),
    (2, 3, 37, 50),
]


@pytest.mark.parametrize("shape", MASK_SHAPES)
def test_boolean_masks(backend, shape):
    check(backend, *operands((2, 3), 37, 50, 8), attn_mask=torch.rand(shape) > 0.4)


@pytest.mark.parametrize("shape", MASK_SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_float_masks_and_their_gradients(backend, shape, dtype):
    mask = torch.randn(shape).masked_fill(torch.rand(shape) > 0.8, -torch.inf).to(dtype)
    inputs = operands((2, 3), 37, 50, 8, dtype=dtype)
    check(backend, *inputs, attn_mask=mask.requires_grad_(), is_causal=True, block_size=(16, 16))


@pytest.mark.parametrize(
    ("query", "key", "value", "gqa"),
    [
        ((), (), (), False),
        ((3,), (), (), False),
        ((), (3,), (3,), False),
        ((2, 1), (1, 3), (2, 3), False),
        ((2, 3), (2, 1), (1, 1), False),
        ((1, 1), (1, 1), (2, 3), False),
        ((2, 1, 3, 2), (2, 1, 2), (2, 2, 3, 1), False),
        ((2, 6), (2, 2), (2, 2), True),
        ((2, 6), (1, 1), (2, 3), True),
        ((2, 12), (2, 2), (2, 3), True),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_broadcast_and_grouped_heads(backend, query, key, value, gqa, dtype):
    q, k, v = (
        random(*query, 35, 8, dtype=dtype),
        random(*key, 20, 8, dtype=dtype),
        random(*value, 20, 5, dtype=dtype),
    )
    check(backend, q, k, v, enable_gqa=gqa, dropout_p=0.25, block_size=(16, 16))


LAYOUTS = {
    "interleaved heads": lambda b, h, n, d: torch.randn(b, n, 3, h, d)[:, :, 1].transpose(1, 2),
    "tokens first": lambda b, h, n, d: torch.randn(n, b, h, d).permute(1, 2, 0, 3),
    "transposed": lambda b, h, n, d: torch.randn(b, h, d, n).mT,
    "every other": lambda b, h, n, d: torch.randn(b, h, 2 * n, 2 * d)[..., 1::2, 1::2],
    "misaligned": lambda b, h, n, d: torch.randn(b * h * n * d + 1)[1:].view(b, h, n, d),
    "expanded": lambda b, h, n, d: torch.randn(b, 1, n, d).expand(b, h, n, d),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("queries", [1, 41])
def test_strides(backend, layout, queries):
    make = LAYOUTS[layout]
    q, k, v, mask = (
        make(2, 3, n, d).requires_grad_()
        for n, d in ((queries, 32), (50, 32), (50, 16), (queries, 50))
    )
    check(backend, q, k, v, attn_mask=mask)


@pytest.mark.parametrize(
    ("layout", "order"), [("interleaved heads", (0, 2, 1, 3)), ("tokens first", (2, 0, 1, 3))]
)
def test_results_lie_as_their_inputs_do(backend, layout, order):
    q = LAYOUTS[layout](2, 3, 20, 8).to(backend).permute(order).contiguous()
    q = q.permute(torch.tensor(order).argsort().tolist()).requires_grad_()
    out = attention(q, q, q)
    assert out.permute(order).is_contiguous()
    assert torch.autograd.grad(out.sum(), q)[0].permute(order).is_contiguous()


@pytest.mark.parametrize(
    ("leading", "queries", "keys", "width", "value_width"),
    [
        ((0, 2), 3, 4, 5, 6),
        ((2,), 0, 4, 5, 6),
        ((2,), 3, 0, 5, 6),
        ((2,), 3, 4, 0, 6),
        ((2,), 3, 4, 5, 0),
    ],
)
def test_empty_tensors(backend, leading, queries, keys, width, value_width):
    inputs = operands(leading, queries, keys, width, value_width)
    check(backend, *inputs, attn_mask=random(queries, keys), sinks=random(2), return_lse=True)


def test_a_row_with_no_key_gives_zeros(backend):
    mask = torch.ones(40, 40, dtype=torch.bool)
    mask[3] = mask[16:32] = False
    ours = check(backend, *operands((2,), 40, 40, 8), attn_mask=mask, return_lse=True)
    empty = ~mask.any(-1)
    assert not ours["out"][:, empty].any()
    assert not ours["gradient of query"][:, empty].any()
    assert (ours["lse"][:, empty] == -torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_passes_through(backend, dtype):
    value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1024, 1, 64)
    if dtype == torch.bfloat16:  # whose subnormals are float32's, and count as zero
        value = value.masked_fill(value.abs() < torch.finfo(dtype).tiny, 0)
    one = torch.ones(1024, 1, 1, dtype=dtype, device=backend)
    torch.testing.assert_close(
        attention(one, one, value.to(backend)).cpu(), value, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_results_round_to_nearest_even(backend, dtype):
    low = torch.arange(256 if dtype == torch.bfloat16 else 0, 0x7B00, dtype=torch.int16)
    value = torch.stack([low, low + 1]).view(dtype).view(2, -1, 64).transpose(0, 1)
    zero = torch.zeros(len(value), 2, 1, dtype=dtype, device=backend)
    out = attention(zero[:, :1], zero, value.to(backend)).cpu()
    assert torch.equal(out[:, 0], value.double().mean(1).to(dtype))


@pytest.mark.parametrize("size", [30, 1e4, 1e15])
def test_huge_scores(backend, size):
    q, k, v = operands((2,), 40, 70, 16)
    out = attention(*(t.to(backend) for t in (q * size, k, v)))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (q, k, v)))
    exact = flash_ext.reference.attention((q * size).double(), k.double(), v.double())
    torch.testing.assert_close(out.cpu(), exact.float(), rtol=0, atol=1e-4)


def test_gradcheck_with_dropout_and_a_learned_bias(backend):
    def function(q, k, v, bias):
        torch.manual_seed(3)
        return attention(q, k, v, bias, 0.3, True, enable_gqa=True, block_size=(16, 16))

    shapes = ((2, 18, 2), (1, 19, 2), (1, 19, 3), (2, 1, 19))
    inputs = [
        random(*s, dtype=torch.float64, grad=False).to(backend).requires_grad_() for s in shapes
    ]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=backend.type != "cpu")


def test_the_function_object_can_be_applied_directly():
    q, k, v = operands((2,), 9, 11, 4)
    out = flash_ext.FlashAttention.apply(q, k, v)[0]
    assert type(attention(q, k, v).grad_fn) is type(out.grad_fn)
    ours, exact = (
        torch.autograd.grad(o.square().sum(), (q, k, v))
        for o in (out, flash_ext.reference.attention(q, k, v))
    )
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3}, {"softcap": 5.0}])
def test_a_sole_key_gives_exactly_no_gradient_to_the_scores(backend, dtype, options):
    q, k, v = operands((2,), 514, 30, 40, dtype=dtype)
    ours = check(backend, q, k, v, attn_mask=torch.arange(30) == 17, **options)
    assert not ours["gradient of query"].any()
    assert not ours["gradient of key"].any()


def test_a_sole_key_passes_on_a_gradient_that_is_not_finite(backend):
    q, k, v = (t.detach().to(backend).requires_grad_() for t in operands((), 3, 1, 4))
    (grad,) = torch.autograd.grad(attention(q, k, v), q, torch.full((3, 4), torch.inf).to(backend))
    assert grad.cpu().isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradient_of_a_broadcast_half_operand_is_rounded_once(backend, dtype):
    """Each head's share rounds in the half type, and they nearly cancel."""
    q, k = torch.zeros(2, 1, 1, dtype=dtype), torch.zeros(2, 3, 1, dtype=dtype)
    v = torch.ones(3, 1, dtype=dtype).to(backend).requires_grad_()
    out = attention(q.to(backend), k.to(backend), v, torch.zeros(3, dtype=dtype).to(backend))
    out_grad = torch.tensor([128, -127], dtype=dtype).view(out.shape).to(backend)
    assert out.dtype == dtype
    assert (
        torch.autograd.grad(out, v, out_grad)[0].cpu() == torch.tensor(1 / 3, dtype=dtype)
    ).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 2, 3, 4, 7])
def test_few_queries_over_plain_and_masked_blocks_in_turn(backend, queries, dtype):
    """On the CPU, plain blocks have their scores packed, and share their sums with the others."""
    q, k, v = operands((2,), queries, 601, 24, dtype=dtype)
    check(backend, q, k, v, attn_mask=torch.arange(601) != 200, sinks=random(2), scale=1.0)


def test_many_small_weights_after_a_large_one_still_count(backend):
    """Each is below half a unit of the sum."""
    bias = torch.full((192,), -17.0).index_fill(0, torch.tensor(0), 0)
    q, k = torch.zeros(32, 1).to(backend), torch.zeros(192, 1).to(backend)
    _, lse = attention(q, k, k, bias.to(backend), return_lse=True)
    assert (lse.cpu() - bias.double().logsumexp(0)).abs().max() < 2e-6


@pytest.mark.parametrize("isa", flash_ext._C.supported_isas())
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_each_way_to_cover_a_product_with_register_tiles(isa, dtype):
    with use_backend(isa) as device:
        for queries, width in [
            (1, 57),
            (1, 200),
            (2, 100),
            (7, 72),
            (13, 32),
            (20, 40),
            (140, 300),
        ]:
            q, k, v = (random(1, 2, n, width, dtype=dtype) for n in (queries, 135, 135))
            check(device, q, k, v)
