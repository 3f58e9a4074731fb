"""Trains on sequences that are split between ranks: `torchrun --nproc-per-node 2 <this file>`.

The first step's gradients are checked against those of one process on the whole sequence.
"""

import argparse
import copy

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

import flash_ext
from flash_ext.distributed import sequence_parallel, shard


def loss_of(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(model(inputs, is_causal=True), targets, reduction="sum")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")

    torch.manual_seed(0)
    layer = flash_ext.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True, norm_first=True)
    alone = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    inputs = torch.randn(1, arguments.tokens, 64)
    targets = inputs.cumsum(1) / torch.arange(1, arguments.tokens + 1)[:, None]  # a running mean

    model = nn.parallel.DistributedDataParallel(
        sequence_parallel(copy.deepcopy(alone), layout="balanced")
    )
    shards = shard(inputs, layout="balanced"), shard(targets, layout="balanced")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(arguments.steps):
        optimizer.zero_grad()
        loss = loss_of(model, *shards) / targets.numel()
        (loss * dist.get_world_size()).backward()  # DDP averages what has to be summed
        if step == 0:
            (loss_of(alone, inputs, targets) / targets.numel()).backward()
            torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, alone)))
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(
                f"step {step}: loss {total:.4f}"
                + ", gradients equal to one process's" * (step == 0)
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
