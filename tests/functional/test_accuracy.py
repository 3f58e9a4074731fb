"""Inputs on which rounding is magnified, and that the oracle would notice a loss."""

import pytest
import torch
from oracle import check, operands, random

import flash_ext

HALVES = [torch.bfloat16, torch.float16]
CPU = torch.device("cpu")


def shifted(tensor, by):
    return (tensor.detach() + by).requires_grad_()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "return_lse": True},
        {"attn_mask": torch.arange(256) % 5 > 0, "dropout_p": 0.1},
        {"softcap": 200.0, "sinks": torch.tensor([-90.0])},
    ],
    ids=["plain", "causal", "mask and dropout", "cap and sink"],
)
def test_keys_with_a_large_offset(backend, dtype, options):
    """It drops out of dQ only if each row of dS sums to zero."""
    q, k, v = operands((1,), 256, 256, 64, dtype=dtype)
    check(backend, q, shifted(k, 30), v, **options)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("group", [torch.arange(600) % 2, torch.arange(600) // 300])
@pytest.mark.long
def test_groups_of_keys_with_offsets_of_their_own(backend, dtype, group):
    q, k, v = operands((), 80, 600, 32, dtype=dtype)
    offsets = (60 * group[:, None] - 30).to(dtype)
    check(backend, q, shifted(k, offsets), v, attn_mask=group == torch.arange(80)[:, None] % 2)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("offsets", [(3, 0, 0), (0, 2, 30), (0, 200, 30)])
def test_other_offsets(backend, dtype, offsets):
    """With that of the values, dP - delta cancels, and a rounded result would spoil delta."""
    check(backend, *map(shifted, operands((2,), 64, 200, 32, dtype=dtype), offsets))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("worsened", ["out", "query", "key", "value"])
def test_the_oracle_refuses_a_tenfold_loss(dtype, worsened):
    class Worse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return tenfold(
                lambda *t: [flash_ext.scaled_dot_product_attention(*t)], inputs, ["out"]
            )[0]

        @staticmethod
        def backward(ctx, out_grad):
            return tuple(
                tenfold(gradients, [*ctx.saved_tensors, out_grad], ["query", "key", "value"])
            )

    def gradients(*tensors):
        return torch.func.vjp(flash_ext.scaled_dot_product_attention, *tensors[:3])[1](tensors[3])

    def tenfold(compute, tensors, names):
        results = zip(
            names, compute(*tensors), compute(*(t.double() for t in tensors)), strict=True
        )
        return [
            exact.lerp(ours.double(), 10).to(dtype) if name == worsened else ours
            for name, ours, exact in results
        ]

    inputs = [random(1024, 64, dtype=dtype) for _ in range(3)]
    check(CPU, *inputs)
    with pytest.raises(AssertionError, match=f"{worsened}: error"):
        check(CPU, *inputs, function=lambda query, key, value, **_: Worse.apply(query, key, value))
