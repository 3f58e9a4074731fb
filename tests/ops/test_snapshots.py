"""What torch's backward reads from a copy, the caller may change or make under inference mode."""

import pytest
import torch
from harness import runs_kernel
from layers import HEADS, WIDTH, layers, tokens, twins
from oracle import operands, random

import flash_ext
from flash_ext import scaled_dot_product_attention as attention

SMALL, LARGE = 7, 200  # a square mask of the second is larger than the operands


def _calls(length, device):
    x = tokens(1, length).detach().to(device).requires_grad_()
    layer = layers()[0].to(device)
    return x, {
        "function": lambda mask: attention(x, x, x, mask),
        "function with options": lambda mask: attention(x, x, x, mask, return_lse=True)[0],
        "layer": lambda mask: layer(x, mask, mask[:1]),
    }


def _mask(length, dtype):
    numbers = torch.arange(length * length, dtype=torch.float64).view(length, length).sin()
    return numbers > 0.5 if dtype == torch.bool else numbers


@pytest.mark.parametrize("name", ["function", "function with options", "layer"])
@pytest.mark.parametrize("length", [SMALL, LARGE])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float64], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_may_change_before_the_backward(device, name, length, dtype, mode):
    if device.type == "vulkan" and length == LARGE and mode is torch.no_grad:
        pytest.skip("Vulkan memory cannot be shared until it is written")
    x, calls = _calls(length, device)
    with mode():
        mask = _mask(length, dtype).to(device)
    with runs_kernel():
        out = calls[name](mask)
    with mode():
        mask.zero_()
    expected = calls[name](_mask(length, dtype).to(device))
    torch.testing.assert_close(
        *(torch.autograd.grad(o.square().sum(), x)[0].cpu() for o in (out, expected))
    )


@pytest.mark.parametrize("length", [SMALL, LARGE])
def test_a_learned_mask_may_change_and_keeps_its_second_derivative(length):
    q, k, v = operands((), length, length, 4, dtype=torch.float64)
    leaf, results = random(length, length, dtype=torch.float64), []
    for function in (attention, flash_ext.reference.attention):
        mask = leaf.clone()
        out = function(q, k, v, mask)
        if function is attention:
            mask.zero_()
        (grad,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), leaf))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@pytest.mark.parametrize("form", ["whole", "expanded", "cut", "from numpy"])
def test_a_compiled_graph_keeps_a_snapshot_too(compiler, form):
    torch.compiler.reset()
    q, k, v = operands((), SMALL, SMALL, 4)
    with torch.inference_mode():
        mask = {
            "whole": _mask(SMALL, torch.bool),
            "expanded": _mask(SMALL, torch.bool)[0].expand(SMALL, SMALL),
            "cut": _mask(SMALL + 2, torch.bool)[1:-1, 2:],
            "from numpy": torch.from_numpy(_mask(SMALL, torch.bool).numpy()),
        }[form]
    expected = attention(q, k, v, mask.clone())
    with torch._functorch.config.patch(enable_autograd_cache=False):
        out = torch.compile(attention, backend=compiler, fullgraph=True)(q, k, v, mask)
    with torch.inference_mode():
        mask[0].zero_()
    torch.testing.assert_close(*(torch.autograd.grad(o.square().sum(), q) for o in (out, expected)))


def test_memory_that_numpy_holds_stays_where_it_is():
    q, k, v = operands((), LARGE, LARGE, 4)
    mask = _mask(LARGE, torch.bool)
    array = mask.numpy()
    out = attention(q, k, v, mask)
    mask.zero_()
    assert not array.any()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_after_the_backward_a_mask_is_as_it_was():
    q, k, v = operands((), LARGE, LARGE, 4)
    mask = torch.zeros(LARGE, LARGE)
    address = mask.data_ptr()
    attention(attention(q, k, v, mask), k, v, mask).sum().backward()
    assert not torch._C._is_cow_tensor(mask)
    assert mask.data_ptr() == address
    assert not mask.resize_(2 * LARGE, LARGE).zero_().any()


def test_a_parameter_can_be_freed_and_refilled_as_fsdp_does():
    q, k, v = operands((), LARGE, LARGE, 4)
    mask = torch.nn.Parameter(torch.zeros(1, LARGE, LARGE))
    outs = [attention(q, k, v, mask[0]), attention(q, k, v)]
    mask.untyped_storage().resize_(0)
    mask.untyped_storage().resize_(mask.nbytes)
    mask.data.zero_()
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out in outs))


def test_an_expanded_mask_is_saved_unexpanded():
    q, k, v = operands((), SMALL, SMALL, 8)
    out = attention(q, k, v, torch.zeros(SMALL).expand(SMALL, SMALL))
    assert out.grad_fn.saved_tensors[3].untyped_storage().nbytes() == SMALL * 4


def test_other_arguments_from_inference_mode():
    x = random(5, 2, 4)
    with torch.inference_mode():
        offsets, heads = torch.tensor([0, 2, 5]), torch.ones(2)
    options = {"alibi_slopes": heads, "sinks": heads}
    outs = [flash_ext.varlen_attention(x, x, x, o, o, **options) for o in (offsets, offsets + 0)]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs))


@pytest.mark.parametrize("name", ["attention", "layer"])
@pytest.mark.parametrize("use", ["residual in place", "inference input"])
def test_inputs_that_torchs_projection_copies(name, use):
    pair = layers(norm_first=False)
    if name == "attention":
        pair = twins("MultiheadAttention", WIDTH, HEADS, batch_first=True, dtype=torch.float64)
    source, results = tokens(), []
    for module in pair:
        with torch.inference_mode(use == "inference input"):
            x = source.clone()
        out = module(x) if name == "layer" else module(x, x, x, need_weights=False)[0]
        out = x.add_(out) if use == "residual in place" else out
        results.append(torch.autograd.grad(out.sin().sum(), list(module.parameters())))
    torch.testing.assert_close(*results)
