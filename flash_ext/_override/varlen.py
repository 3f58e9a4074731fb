"""CPU kernels for the operators of `torch.nn.attention.varlen`, which torch has only for CUDA."""

from typing import Any

import torch
from torch import Tensor

from flash_ext._arguments import calls, checks, options, pages
from flash_ext._ops.attention_function import gradients
from flash_ext._ops.attention_operators import attention
from flash_ext._override import switch
from flash_ext._problem import DIFFERENTIABLE, OPERANDS
from flash_ext.errors import ArgumentError

_library = torch.library.Library("aten", "IMPL")


def _fields(
    cu_seq_q: Tensor | None, dropout_p: float, is_causal: bool, given: dict[str, Any]
) -> calls.Fields:
    if cu_seq_q is None or dropout_p > 0:
        raise ArgumentError("on the CPU, this operator needs packed sequences and no dropout")
    sides = (given.get(f"window_size_{side}") for side in ("left", "right"))
    return options.problem_fields(
        is_causal=is_causal,
        scale=given.get("scale"),
        align="bottom_right",
        window=[None if side is None or side < 0 else side for side in sides],
        alibi_slopes=given.get("alibi_slopes"),
        return_lse=True,
    )


@torch.autocast("cpu", enabled=False)  # which does not apply to these operators
def _attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **given: Any) -> tuple[Any, Any]:
    if not switch.is_on():
        raise NotImplementedError(
            "torch has no varlen attention for the CPU: call it under flash_ext.override_sdpa()"
        )
    cu_seq_q, cu_seq_k, _, _, dropout_p, is_causal, _ = rest
    fields = _fields(cu_seq_q, dropout_p, is_causal, given)
    table, used = given.get("block_table"), given.get("seqused_k")
    if table is None and used is None:
        operands = [tensor.transpose(0, 1) for tensor in (query, key, value)]
        out, lse = calls.packed(operands, (cu_seq_q, cu_seq_k), True, fields)
        return out.transpose(0, 1).contiguous(), lse.squeeze(-1).float()
    count = len(cu_seq_q) - 1
    if used is None:
        lengths = checks.offsets("cu_seq_k", cu_seq_k).diff()
    else:
        lengths = pages.integers("seqused_k", used, count)
    if table is None:  # all sequences lie in one page
        starts = pages.integers("cu_seq_k", cu_seq_k, count + 1)[:-1]
        bounds = (starts + lengths).tolist(), starts.tolist()
        cache = pages.Cache(key[None], value[None], starts.new_zeros(count, 1), *bounds)
    else:
        table = pages.integers("block_table", table, count, None)
        cache = pages.Cache(key, value, table, lengths.tolist())
    out, logsumexp = cache.attend(query, cu_seq_q, fields)
    assert logsumexp is not None
    return out, logsumexp.float().contiguous()


def _forward(query: Tensor, *args: Any, **given: Any) -> tuple[Tensor, ...]:
    return *_attend(query, *args, **given), *(query.new_empty(0) for _ in range(3))


def _forward_into(out: Tensor, *args: Any, **given: Any) -> Tensor:
    result, lse = _attend(*args, **given)
    out.copy_(result)
    return lse


@torch.autocast("cpu", enabled=False)
def _backward(*args: Any, **given: Any) -> tuple[Tensor, ...]:
    """It needs no switch: the forward has run, and its block may have ended since."""
    out_grad, query, key, value = (tensor.transpose(0, 1) for tensor in args[:4])
    cu_seq_q, cu_seq_k, _, _, dropout_p, is_causal = args[6:12]
    fields = _fields(cu_seq_q, dropout_p, is_causal, given)
    problem, _ = calls.describe_packed((query, key, value), (cu_seq_q, cu_seq_k), True, fields)
    # Torch has kept only the logsumexp, in float32, which is too little for our backward.
    problem = problem._replace(for_backward=True)
    out, _, state = attention.run(problem)
    needed = [name in OPERANDS for name in DIFFERENTIABLE]
    grads: Any = gradients(problem, (out, state, out_grad, None), needed)
    return tuple(grad.transpose(0, 1).contiguous() for grad in grads[:3])


def install() -> None:
    for name, kernel in (
        ("_flash_attention_forward", _forward),
        ("_flash_attention_forward_no_dropout_inplace", _forward_into),
        ("_flash_attention_backward", _backward),
    ):
        if hasattr(torch.ops.aten, name):
            _library.impl(name, kernel, "CPU")
