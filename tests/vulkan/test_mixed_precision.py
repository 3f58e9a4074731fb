"""Autocast, GradScaler and the fused optimizers."""

import copy

import pytest
import torch
from harness import counted, launched_shaders, uses_matrix_units
from torch import nn
from torch.nn import functional as F

import flash_ext

pytestmark = pytest.mark.vulkan
GPU = torch.device("vulkan:0")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_has_torchs_rules(dtype):
    x = torch.rand(4, 4, device=GPU)
    half = x.to(dtype)
    with torch.autocast("vulkan", dtype):
        assert torch.is_autocast_enabled("vulkan")
        narrow = [x @ x, F.linear(x, half, x[0]), F.conv1d(x, x[..., None])]
        for attend in (F.scaled_dot_product_attention, flash_ext.scaled_dot_product_attention):
            narrow.append(attend(x, half, x))
        wide = [half.exp(), half.softmax(0), half.sum(), F.layer_norm(half, (4,)), half.norm()]
        wide += [torch.addcmul(half, half, x), x.relu()]
        assert half.relu().dtype == dtype
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with torch.autocast("vulkan", enabled=False):
            wide.append(x @ x)
        with pytest.raises(RuntimeError, match="binary_cross_entropy_with_logits"):
            F.binary_cross_entropy(x, x)
    assert {t.dtype for t in narrow} == {dtype}
    assert {t.dtype for t in wide} == {torch.float32}


def test_every_operator_that_cuda_casts_is_cast():
    def cast_by(key):
        return {
            n for n in torch._C._dispatch_get_registrations_for_dispatch_key(key) if "aten" in n
        }

    assert cast_by("AutocastPrivateUse1") >= cast_by("AutocastXPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"lr": torch.tensor(0.05), "betas": (0.0, 0.5)}),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ],
)
def test_fused_optimizers(kind, options, dtype):
    results = []
    for device in (GPU, "cpu"):
        torch.manual_seed(0)
        tensors = [torch.randn(size, dtype=dtype) for size in [5000, *range(70)]]
        tensors.append(torch.randn(5, 7, dtype=dtype).T)
        parameters = [tensor.to(device).requires_grad_() for tensor in tensors]
        optimizer = kind(parameters, fused=True, **{"lr": 0.1, **options})
        for _ in range(3):
            for parameter, tensor in zip(parameters, tensors, strict=True):
                parameter.grad = torch.randn_like(tensor).to(device)
            with counted() as counts:
                optimizer.step()
        assert (counts["fallbacks"], counts["waits"]) == ([], 0)
        assert counts["dispatches"] <= 4
        results.append([parameter.detach().cpu() for parameter in parameters])
    tolerance = {torch.float32: 1e-6, torch.float64: 1e-14, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_backs_off_and_grows_as_on_the_cpu(fused):
    results = []
    for device in ("vulkan", "cpu"):
        parameter = torch.ones(3, device=device, requires_grad=True)
        optimizer = torch.optim.AdamW([parameter], 0.1, fused=fused)
        scaler, seen = torch.amp.GradScaler(device, 2.0**10, growth_interval=2), []
        for factor in (0.5, torch.inf, 0.5, torch.nan, 0.5, -0.5, *[1e-3] * 4):
            with counted() as counts:
                optimizer.zero_grad()
                scaler.scale((parameter * factor).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
            assert counts["waits"] <= (not fused)
            assert counts["fallbacks"] == []
            seen.append((scaler.get_scale(), parameter.tolist()))
        results.append(seen)
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_the_scale_stops_growing_while_it_has_an_inverse():
    parameter = torch.ones(1, device=GPU, requires_grad=True)
    optimizer = torch.optim.SGD([parameter], 1.0)
    scaler = torch.amp.GradScaler("vulkan", 2.0**125, growth_interval=1)
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(parameter.sum() / 8).backward()
        scaler.step(optimizer)
        scaler.update()
    assert parameter.item() == 0.5


@pytest.mark.long
def test_training_in_mixed_precision_follows_float32_on_the_cpu():
    layer = flash_ext.TransformerEncoderLayer(32, 2, 32, 0.0, batch_first=True, norm_first=True)
    start, x, target = (
        nn.Sequential(layer, nn.Linear(32, 4)),
        torch.randn(2, 24, 32),
        torch.randn(4),
    )
    curves = []
    for device in ("vulkan", "cpu"):
        mixed, model, losses = device == "vulkan", copy.deepcopy(start).to(device), []
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
        scaler = torch.amp.GradScaler(device, 1024, enabled=mixed)
        with launched_shaders() as ran:
            for _ in range(20):
                with torch.autocast(device, enabled=mixed):
                    loss = (model(x.to(device)) - target.to(device)).square().mean()
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                losses.append(loss.item())
        curves.append(losses)
        on_units = {shader.name for shader in ran if shader.flavour == "float16_matrix"}
        if mixed and uses_matrix_units(GPU, torch.float16):
            assert on_units >= {"matmul", "attention_forward", "attention_backward"}
    assert curves[0][-1] < curves[0][0] / 4
    torch.testing.assert_close(*curves, rtol=5e-3, atol=0)
