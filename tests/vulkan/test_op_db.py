"""Torch's database of operators on Vulkan against the CPU: results, gradients and effects.

A seeded choice of operators runs by default. FLASH_EXT_FULL=1 runs them all, on every sample in
float32 and on a few in each other dtype.
"""

import os
import random

import pytest
import torch
from harness import counted
from test_operators import TOLERANCES
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

pytestmark = [pytest.mark.vulkan, pytest.mark.filterwarnings("ignore")]
FULL = os.environ.get("FLASH_EXT_FULL") == "1"
DTYPES = [
    torch.float32,
    torch.float64,
    torch.float16,
    torch.bfloat16,
    torch.complex64,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]

# Each entry is an operator's name, which a variant or a dtype may follow.
SKIPS = {
    "the result is uninitialised": [
        "empty",
        "empty_like",
        "empty_permuted",
        "empty_strided",
        "new_empty",
        "new_empty_strided",
    ],
    "the shaders draw other random numbers": [
        "nn.functional.dropout",
        "nn.functional.dropout2d",
        "nn.functional.dropout3d",
        "nn.functional.alpha_dropout",
        "nn.functional.feature_alpha_dropout.with_train",
        "nn.functional.multi_head_attention_forward",
    ],
    "Vulkan has no sparse tensors": ["to_sparse", "sparse.sampled_addmm", "sparse.mm.reduce"],
    "torch wants the indices on the CPU": ["tensor_split"],
    "the statistics stay in float32, as on CUDA": [
        "native_layer_norm float16",
        "native_layer_norm bfloat16",
    ],
    "a sample's gradient is zero only by cancellation of terms in the hundreds": ["cov float32"],
    "the CPU leaves a strided `out` unwritten": ["nn.functional.gelu strided_out"],
    "the CPU writes a strided `out` as contiguous": ["nn.functional.avg_pool3d strided_out"],
    "the CPU reads a strided input as contiguous when given `out`": [
        f"{name} {variant}"
        for name in ("native_batch_norm", "_native_batch_norm_legit")
        for variant in ("empty_out", "strided_out")
    ],
}
REASONS = {entry: reason for reason, entries in SKIPS.items() for entry in entries}


def is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def widened(value):
    if not isinstance(value, torch.Tensor) or not is_inexact(value.dtype):
        return value
    wide = torch.promote_types(value.dtype, torch.float64)
    return value.detach().to(wide).requires_grad_(value.requires_grad)


def copied(arguments, device):
    """Copies of whole storages, so that strides, offsets and shared memory carry over."""
    storages = {}

    def copy(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if storage not in storages:
            data = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage] = data.to(device, copy=True).untyped_storage()
        tensor = torch.empty(0, dtype=value.dtype, device=device)
        tensor.set_(storages[storage], value.storage_offset(), value.shape, value.stride())
        tensor = tensor.conj() if value.is_conj() else tensor
        return tensor.requires_grad_(value.requires_grad)

    return tree_map(copy, arguments)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_gradients(op, args, kwargs):
    result = op(*args, **kwargs)
    inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if not inputs or not outputs:
        return result
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(t.shape, generator=generator).to(t) for t in outputs]
    return result, torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


@torch.no_grad()
def in_place(op, args, kwargs):
    return op.inplace_variant(*args, **kwargs)


@torch.no_grad()
def with_out(op, args, kwargs, make):
    result = op(*args, **kwargs)
    out = make(result) if torch.is_tensor(result) else tree_map(make, tuple(result))
    return op(*args, **kwargs, out=out), out


def empty_out(op, args, kwargs):
    return with_out(op, args, kwargs, lambda result: result.new_empty(0))


def strided_out(op, args, kwargs):
    return with_out(op, args, kwargs, lambda result: result.new_zeros(*result.shape, 2)[..., 1])


def observe(variant, op, arguments, device):
    """The results, and then the arguments as the call leaves them, on the CPU."""
    args, kwargs = copied(arguments, device)
    torch.manual_seed(0)
    seen = tree_leaves(variant(op, args, kwargs)) + tensors_in((args, kwargs))
    return [
        torch.as_tensor(x).detach().to("cpu", copy=True)
        if isinstance(x, torch.Tensor | float)
        else x
        for x in seen
    ]


def steps(tensor):
    """The strides that matter."""
    return [tensor.stride(d) for d, size in enumerate(tensor.shape) if size > 1 and tensor.numel()]


def assert_close(ours, theirs, dtype):
    """Within a few roundings of the largest element, as in the other tests of operators."""
    if not is_inexact(ours.dtype):
        return torch.testing.assert_close(ours, theirs)
    size = theirs.abs().nan_to_num(0, 0).max().item() if theirs.numel() else 0
    tolerance = max(TOLERANCES.get(t.to_real(), 0) for t in (dtype, ours.dtype)) * max(1, size)
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=tolerance, equal_nan=True, check_dtype=False
    )


def check(variant, op, sample, dtype):
    """Returns whether there was anything to compare."""
    arguments = (sample.input, *sample.args), sample.kwargs
    try:
        theirs = observe(variant, op, arguments, "cpu")
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False  # such as an in-place call whose first argument would have to grow
    ours = observe(variant, op, arguments, "vulkan")
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if not torch.is_tensor(b):
            assert a == b
            continue
        assert a.dtype == b.dtype
        # Attention's gradients lie as our kernel writes them.
        assert "attention" in op.name or steps(a) == steps(b)
        try:
            assert_close(a, b, dtype)
        except AssertionError:
            # Where the CPU itself loses digits, its result in float64 decides.
            exact = observe(variant, op, tree_map(widened, arguments), "cpu")
            assert_close(a, exact[index], dtype)
    return True


def every_case():
    pairs = [(op, t) for t in DTYPES for op in op_db if t in op.supported_dtypes("cpu")]
    return [(op, t) for op, t in pairs if not op.name.startswith("jiterator")]  # CUDA only


def cases():
    pairs = every_case()
    if not FULL:
        choose = random.Random(0).sample
        pairs = choose([p for p in pairs if p[1] == torch.float32], 150) + choose(
            [p for p in pairs if p[1] != torch.float32], 100
        )
    for op, dtype in pairs:
        name = f"{op.full_name} {str(dtype).removeprefix('torch.')}"
        reason = REASONS.get(op.full_name) or REASONS.get(name)
        yield pytest.param(op, dtype, id=name, marks=[pytest.mark.skip(reason)] if reason else [])


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_operator(op, dtype):
    variants = [with_gradients]
    variants += [in_place] if op.inplace_variant else []
    variants += [empty_out, strided_out] if op.supports_out else []
    variants = [v for v in variants if f"{op.full_name} {v.__name__}" not in REASONS]
    differentiable = (
        is_inexact(dtype) and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    )
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable))
    # Attention's dropout, too, draws other random numbers.
    samples = [sample for sample in samples if not sample.kwargs.get("dropout_p")]
    random.Random(0).shuffle(samples)
    compared = [
        check(variant, op, layout, dtype)
        for sample in (samples if FULL and dtype == torch.float32 else samples[:3])
        for layout in (sample, sample.noncontiguous())
        for variant in variants
    ]
    if not any(compared):
        pytest.skip("there is no sample that the CPU runs")


@pytest.mark.long
@pytest.mark.minutes
def test_most_operators_need_no_fallback():
    def is_native(op):
        with counted() as counts:
            for sample in op.sample_inputs("cpu", torch.float32):
                args, kwargs = copied(((sample.input, *sample.args), sample.kwargs), "vulkan")
                op(*args, **kwargs)
        return not counts["fallbacks"]

    cannot_run = SKIPS["Vulkan has no sparse tensors"] + SKIPS["torch wants the indices on the CPU"]
    ops = [op for op, dtype in every_case() if dtype == torch.float32]
    assert sum(is_native(op) for op in ops if op.full_name not in cannot_run) >= 489
