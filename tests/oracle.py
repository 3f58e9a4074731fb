"""Compares results and gradients with the definition in float64.

Our error may be twice that of the same definition computed as torch's math back end computes it
(in float32 for half types, then rounded), plus a few units of rounding.
"""

import functools

import torch
from backends import uses_matrix_units
from torch import Tensor

import flash_ext

ROUNDING_UNITS = 8
HALF_ROUNDING_UNITS = 1
FLOAT64_TOLERANCE = 1e-13


def random(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_(grad)


def operands(leading, queries, keys, width, value_width=None, dtype=torch.float32):
    sizes = ((queries, width), (keys, width), (keys, width if value_width is None else value_width))
    return [random(*leading, *size, dtype=dtype) for size in sizes]


def moved(tensor, device):
    """A copy on `device` with the same strides, gaps and broadcasts."""
    if tensor.device == device:
        return tensor.detach()
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    storage = tensor.detach().as_strided((size,), (1,), 0).to(device)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def evaluate(function, arguments, convert):
    """The results of `function`, then the gradients of the arguments that require one."""
    names = [n for n, a in arguments.items() if isinstance(a, Tensor) and a.requires_grad]
    arguments = {n: convert(a) if isinstance(a, Tensor) else a for n, a in arguments.items()}
    leaves = [arguments[name].requires_grad_() for name in names]
    torch.manual_seed(1)
    results = function(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(2)
    # Exact in every dtype, so that all sides get the same cotangents.
    cotangents = [
        torch.randn(r.shape, generator=generator).mul(16).round().div(16) for r in results
    ]
    cotangents = [c.to(r.dtype).to(r.device) for c, r in zip(cotangents, results, strict=True)]
    grads = (
        torch.autograd.grad(results, leaves, cotangents, materialize_grads=True) if leaves else []
    )
    labels = [*["out", "lse"][: len(results)], *(f"gradient of {name}" for name in names)]
    return {label: t.detach().cpu() for label, t in zip(labels, (*results, *grads), strict=True)}


def _widened(dtype, tensor):
    return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def assert_accurate(label, ours, exact, math, size=1.0, factors=None):
    """`size` is that of the terms that were summed, where they are larger than the result.

    `factors` is the half type to which matrix units round the weights, as CUDA's do. Rounding is
    then that type's, and relative to terms of size 1 where the result is smaller.
    """
    assert ours.shape == exact.shape, label
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite].double(), exact[~finite], equal_nan=True, msg=label)
    assert ours[finite].isfinite().all(), label
    error, size = _largest(ours.double() - exact), max(size, _largest(exact))
    if math is None:
        allowed = FLOAT64_TOLERANCE * size
    else:
        allowed = 2 * _largest(math.to(ours.dtype).double() - exact)
        allowed += ROUNDING_UNITS * torch.finfo(torch.float32).eps * size
        if factors is not None:
            allowed += HALF_ROUNDING_UNITS * torch.finfo(factors).eps * max(1, _largest(exact))
        elif ours.dtype.itemsize == 2:
            allowed += HALF_ROUNDING_UNITS * torch.finfo(ours.dtype).eps * _largest(exact)
    assert error <= allowed, f"{label}: error {error:.3g}, allowed {allowed:.3g}"


def check(device, query, key, value, function=None, definition=None, block_size=None, **options):
    """Returns our results and gradients by name, once they have passed."""
    arguments = {"query": query, "key": key, "value": value, **options}
    function = functools.partial(
        function or flash_ext.scaled_dot_product_attention, block_size=block_size
    )
    definition = definition or flash_ext.reference.attention
    ours = evaluate(function, arguments, lambda tensor: moved(tensor, device))
    exact = evaluate(definition, arguments, functools.partial(_widened, torch.float64))
    math = {}
    if query.dtype != torch.float64:
        math = evaluate(definition, arguments, functools.partial(_widened, torch.float32))
    assert ours["out"].dtype == query.dtype
    # Where gradients cancel, they keep the rounding of dO . V, which is about this large.
    size = max(1, value.shape[-1]) ** 0.5 * max(1, _largest(value.detach()))
    factors = query.dtype if uses_matrix_units(device, query.dtype) else None
    for label, result in ours.items():
        if query.dtype == torch.float64 and result.dtype != torch.float64:
            math[label] = exact[label]  # the gradient of a float32 mask
        cancels = label not in ("out", "lse", "gradient of value")
        assert_accurate(
            label, result, exact[label], math.get(label), size if cancels else 1.0, factors
        )
    return ours


def varlen_definition(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    is_causal=False,
    window=None,
    align="top_left",
    alibi_slopes=None,
    **options,
):
    """The dense definition over all tokens, under a bias that keeps the sequences apart."""
    bias = query.new_full((query.shape[1], len(query), len(key)), -torch.inf)
    left, right = window or (None, None)
    for b in range(len(cu_seq_q) - 1):
        rows, columns = slice(*cu_seq_q[b : b + 2].tolist()), slice(*cu_seq_k[b : b + 2].tolist())
        block = bias[:, rows, columns].zero_()
        _, queries, keys = block.shape
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        ahead -= keys - queries if align == "bottom_right" else 0
        if alibi_slopes is not None:
            block -= alibi_slopes.expand(len(cu_seq_q) - 1, -1)[b, :, None, None] * ahead.abs()
        for distance, limit in ((-ahead, left), (ahead, 0 if is_causal else right)):
            if limit is not None:
                block.masked_fill_(distance > limit, -torch.inf)
    operands = (tensor.transpose(0, 1) for tensor in (query, key, value))
    result = flash_ext.reference.attention(*operands, bias, **options)
    return (
        (result[0].transpose(0, 1), result[1])
        if isinstance(result, tuple)
        else result.transpose(0, 1)
    )


check_varlen = functools.partial(
    check, function=flash_ext.varlen_attention, definition=varlen_definition
)


def check_product(rows, cols, depth, dtype):
    """Small whole numbers make a product on Vulkan exact, with its factors lying either way."""
    device = torch.device("vulkan:0")
    left, right = (torch.randint(-2, 3, s).to(dtype) for s in ((rows, depth), (depth, cols)))
    exact = (left.double() @ right.double()).to(dtype)
    for a, b in ((left, right.T.contiguous().T), (left.T.contiguous().T, right)):
        assert torch.equal((moved(a, device) @ moved(b, device)).cpu(), exact)
