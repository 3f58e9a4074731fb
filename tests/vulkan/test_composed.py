"""What torch's samples miss in the operators that are made of others, and in torch's modules."""

import copy

import pytest
import torch
from harness import counted
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

pytestmark = [pytest.mark.vulkan, pytest.mark.filterwarnings("ignore:.*has no Vulkan shader")]
GPU = torch.device("vulkan:0")


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


# Functions of x (2, 4, 4, 8), which is compared afterwards too.
CALLS = {
    "nearest, by a fraction": lambda x: [F.interpolate(x, scale_factor=s) for s in (1.2, 2.1, 2)],
    "linear, by a fraction": lambda x: F.interpolate(x, scale_factor=1.2, mode="bilinear"),
    "a shuffle that moves nothing": lambda x: F.channel_shuffle(x, 1).add_(1),
    "a transposed batch norm": lambda x: F.batch_norm(x[0].mT, None, None, training=True),
    "a transposed logsigmoid": lambda x: F.logsigmoid(x.mT),
    "channels last": lambda x: [
        function(channels_last(x))
        for function in (
            lambda x: F.adaptive_avg_pool2d(x, 2),
            lambda x: F.max_pool2d(x, 2),
            lambda x: F.batch_norm(x, None, None, training=True),
            lambda x: F.conv2d(x, x[:, :, :2, :2]),
        )
    ],
    "a fill from the tensor itself": lambda x: (
        x[0].fill_(x[0, 0, 0, 1]),
        x.masked_fill_(x > 0, x[1, 0, 0, 0]),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_and_effects(name):
    start = torch.randn(2, 4, 4, 8)
    seen = [(CALLS[name](x), x) for x in (start.to(GPU), start)]
    torch.testing.assert_close(*seen, check_device=False, check_stride=True)


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.cross_entropy(x, x[:, 0, :2, :2].long()),
        lambda x: F.nll_loss(x, x[:, 0].long(), x[0, 0, 0, :1]),
        lambda x: F.binary_cross_entropy(x / 2, x * 255),
        lambda x: F.binary_cross_entropy(x * 2, x),
        lambda x: F.conv_transpose2d(x, x, stride=2, output_padding=3),
        lambda x: F.batch_norm(x.double(), x[0, 0, 0], x[0, 0, 0]),
        lambda x: torch.linalg.cross(x, x.long()),
    ],
)
def test_what_the_cpu_refuses_is_refused(call, place):
    with pytest.raises(RuntimeError):
        call(torch.ones(3, 3, 3, 3, device=place)).cpu()


def test_autocast_does_not_reach_inside_an_operator():
    weight = torch.ones(1, 1, 1, 1, device=GPU, requires_grad=True)
    loss = F.conv2d(torch.ones(1, 1, 2, 2, device=GPU), weight).sum() * 1e5
    with torch.autocast("vulkan"):
        loss.backward()
        assert weight.half().nansum().dtype == torch.float16
    assert weight.grad.item() == 4e5


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind, bias):
    start, x, seen = kind(4, 5, 2, bias=bias, bidirectional=True), torch.randn(3, 2, 4), []
    for device in (GPU, "cpu"):
        layer = copy.deepcopy(start).to(device)
        with counted() as counts:
            results = tree_leaves(layer(x.to(device)))
            sum(result.square().sum() for result in results).backward()
            with torch.inference_mode():
                results.append(layer(x.to(device))[0])
        assert counts["fallbacks"] == []
        seen.append(results + [parameter.grad for parameter in layer.parameters()])
    torch.testing.assert_close(*seen, check_device=False)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padded", [None, torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()])
@torch.no_grad()
def test_torchs_encoder_in_inference_stays_on_the_device(padded):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    x = torch.randn(2, 3, 8)
    expected = encoder(x, src_key_padding_mask=padded)
    with counted() as counts:
        mask = None if padded is None else padded.to(GPU)
        ours = encoder.to(GPU)(x.to(GPU), src_key_padding_mask=mask)
    assert counts["fallbacks"] == []
    torch.testing.assert_close(ours[:, :2].cpu(), expected[:, :2])


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would spread the module over CUDA")
@pytest.mark.parametrize("place", ["cpu", GPU])
def test_data_parallel_leaves_its_module_where_it_is(place):
    model = nn.DataParallel(nn.Linear(2, 2).to(place))
    assert model(torch.ones(1, 2, device=place)).device == torch.device(place)
