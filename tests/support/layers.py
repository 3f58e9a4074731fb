"""Pairs of our modules and torch's, and their comparison."""

import torch
from torch import nn

import flash_ext

WIDTH, HEADS = 16, 4


def twins(name, *arguments, **options):
    """Ours and torch's with the same weights, none of which is zero."""
    modules = []
    for home in (flash_ext, nn):
        torch.manual_seed(0)
        modules.append(getattr(home, name)(*arguments, **options))
        for parameter in modules[-1].parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return modules


def layers(name="TransformerEncoderLayer", **options):
    options = {
        "dropout": 0.0,
        "batch_first": True,
        "norm_first": True,
        "dtype": torch.float64,
        **options,
    }
    return twins(name, WIDTH, HEADS, 24, **options)


def decoders(**options):
    return layers("TransformerDecoderLayer", **options)


def tokens(*shape, dtype=torch.float64):
    return torch.randn(*(shape or (3, 7)), WIDTH, dtype=dtype, requires_grad=True)


def outcome(module, *inputs, device="cpu", **options):
    """A call's results, and the gradients of its inputs and of the module's parameters."""
    given = [value for value in (*inputs, *options.values()) if isinstance(value, torch.Tensor)]
    copies = {id(tensor): tensor.to(device) for tensor in given}
    results = module(
        *(copies.get(id(v), v) for v in inputs),
        **{k: copies.get(id(v), v) for k, v in options.items()},
    )
    results = [
        r.cpu() for r in (results if isinstance(results, tuple) else [results]) if r is not None
    ]
    if not results[0].requires_grad:
        return results
    leaves = [t for t in (*given, *module.parameters()) if t.requires_grad]
    loss = sum((r * torch.arange(r.numel()).view(r.shape).sin().to(r.dtype)).sum() for r in results)
    return [
        *results,
        *(grad.cpu() for grad in torch.autograd.grad(loss, leaves, materialize_grads=True)),
    ]


def assert_same(ours, theirs, *inputs, device="cpu", **options):
    results = (
        outcome(ours.to(device), *inputs, device=device, **options),
        outcome(theirs, *inputs, **options),
    )
    tolerance = 1e-11 if results[1][0].dtype == torch.float64 else 5e-5
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
