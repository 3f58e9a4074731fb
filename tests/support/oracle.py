"""Compares results and gradients with the definition in float64.

Our error may be twice that of the same definition computed as torch's math back end computes it
(in float32 for half types, then rounded), plus a few units of rounding. A unit is relative to the
result's largest element, unless the result is smaller than its terms: see `_sizes`.
"""

import functools

import torch
from harness import uses_matrix_units
from torch import Tensor

import flash_ext

ROUNDING_UNITS = 8
HALF_ROUNDING_UNITS = 1
FLOAT64_TOLERANCE = 1e-13
FEW_ELEMENTS = 64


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


def _cotangents(results, seed=2):
    """Exact in every dtype, so that all sides get the same ones."""
    generator = torch.Generator().manual_seed(seed)
    drawn = [torch.randn(r.shape, generator=generator).mul(16).round().div(16) for r in results]
    return [c.to(r.dtype).to(r.device) for c, r in zip(drawn, results, strict=True)]


def evaluate(function, arguments, convert, cotangents_of=_cotangents):
    """The results of `function`, then the gradients of the arguments that require one."""
    names = [n for n, a in arguments.items() if isinstance(a, Tensor) and a.requires_grad]
    arguments = {n: convert(a) if isinstance(a, Tensor) else a for n, a in arguments.items()}
    leaves = [arguments[name].requires_grad_() for name in names]
    torch.manual_seed(1)
    results = function(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    cotangents = cotangents_of(results)
    grads = (
        torch.autograd.grad(results, leaves, cotangents, materialize_grads=True) if leaves else []
    )
    labels = [*["out", "lse"][: len(results)], *(f"gradient of {name}" for name in names)]
    return {label: t.detach().cpu() for label, t in zip(labels, (*results, *grads), strict=True)}


def _widened(dtype, tensor):
    return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor


_in_float64 = functools.partial(_widened, torch.float64)


def _largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def assert_accurate(label, ours, exact, math, size=0.0, cancelled=0.0, factors=None):
    """`size` is the least to which rounding is relative, and `cancelled` that for float32's alone.

    `factors` is the half type to which matrix units round the weights, as CUDA's do.
    """
    assert ours.shape == exact.shape, label
    finite = exact.isfinite()
    torch.testing.assert_close(ours[~finite].double(), exact[~finite], equal_nan=True, msg=label)
    assert ours[finite].isfinite().all(), label
    error, size = _largest(ours.double() - exact), max(size, _largest(exact))
    if math is None:
        allowed = FLOAT64_TOLERANCE * max(size, cancelled)
    else:
        allowed = 2 * _largest(math.to(ours.dtype).double() - exact)
        allowed += ROUNDING_UNITS * torch.finfo(torch.float32).eps * max(size, cancelled)
        if factors is not None:
            allowed += HALF_ROUNDING_UNITS * torch.finfo(factors).eps * size
        elif ours.dtype.itemsize == 2:
            allowed += HALF_ROUNDING_UNITS * torch.finfo(ours.dtype).eps * _largest(exact)
    assert error <= allowed, f"{label}: error {error:.3g}, allowed {allowed:.3g}"


def _sizes(definition, arguments, exact):
    """A result of few elements can be small by chance, so its size is taken from several draws."""
    sizes = {label: 0.0 for label, result in exact.items() if 0 < result.numel() < FEW_ELEMENTS}
    value = arguments["value"].detach()
    for seed in range(6 if sizes else 0):
        signs = torch.randn(value.shape, generator=torch.Generator().manual_seed(seed)).sign()
        varied = {
            **arguments,
            "value": (value * signs).requires_grad_("gradient of value" in exact),
        }
        drawn = evaluate(definition, varied, _in_float64, functools.partial(_cotangents, seed=seed))
        sizes = {label: max(size, _largest(drawn[label])) for label, size in sizes.items()}
    return {**sizes, "lse": 1.0}  # a logarithm's error is absolute


def _cancelled(definition, arguments):
    """Each gradient's share of the term dO . O, which dS = P * (dO . V - dO . O) subtracts.

    It is small where the weight is spread over many keys. Where it is not, its rounding stays.
    """

    def as_large_as_that_term(results):
        out, lse = results
        terms = (out.detach() * _cotangents([out])[0]).nan_to_num(0, 0, 0).norm(dim=-1)
        terms = terms.T if "cu_seq_q" in arguments else terms
        return [torch.zeros_like(out), terms * torch.randn_like(lse).sign()]

    with_lse = {**arguments, "return_lse": True}
    shares = evaluate(definition, with_lse, _in_float64, as_large_as_that_term)
    return {label: _largest(share) for label, share in shares.items() if "gradient" in label}


def check(device, query, key, value, function=None, definition=None, block_size=None, **options):
    """Returns our results and gradients by name, once they have passed."""
    arguments = {"query": query, "key": key, "value": value, **options}
    function = functools.partial(
        function or flash_ext.scaled_dot_product_attention, block_size=block_size
    )
    definition = definition or flash_ext.reference.attention
    ours = evaluate(function, arguments, lambda tensor: moved(tensor, device))
    exact = evaluate(definition, arguments, _in_float64)
    math = {}
    if query.dtype != torch.float64:
        math = evaluate(definition, arguments, functools.partial(_widened, torch.float32))
    assert ours["out"].dtype == query.dtype
    sizes, cancelled = _sizes(definition, arguments, exact), _cancelled(definition, arguments)
    factors = query.dtype if uses_matrix_units(device, query.dtype) else None
    for label, result in ours.items():
        if query.dtype == torch.float64 and result.dtype != torch.float64:
            math[label] = exact[label]  # the gradient of a float32 mask
        floors = sizes.get(label, 0.0), cancelled.get(label, 0.0)
        assert_accurate(label, result, exact[label], math.get(label), *floors, factors)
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
