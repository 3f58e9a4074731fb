"""The encoder layer beside torch's, eager and compiled."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import flash_ext
from bench import measure
from bench.report import Row


@dataclass(frozen=True)
class Case:
    batch: int
    tokens: int
    width: int
    heads: int = 4
    dtype: str = "float32"
    activation: str = "relu"
    dropout: float = 0.1
    causal: bool = False  # as a mask, which torch's layer needs
    forward_only: bool = False  # in eval, where torch takes its fast path
    compiled: bool = False
    ours_only: bool = False  # for lengths at which torch runs out of memory
    device: str = "cpu"

    def __str__(self) -> str:
        notes = {
            f"{self.heads} heads": True,
            self.dtype: self.dtype != "float32",
            self.activation: self.activation != "relu",
            f"dropout {self.dropout}": self.dropout != 0.1,
            "causal mask": self.causal,
            "compiled": self.compiled,
        }
        mode = "eval" if self.forward_only else "training"
        shape = f"{mode} {self.batch}×{self.tokens}×{self.width}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])


SUITE = [
    Case(16, 64, 64),
    Case(8, 128, 256),
    Case(2, 512, 512, heads=8),
    Case(1, 4096, 256),
    Case(1, 8192, 256),
    Case(2, 128, 256, dtype="bfloat16"),
    Case(2, 128, 256, dtype="float16"),
    Case(8, 128, 256, forward_only=True),
    Case(1, 4096, 256, forward_only=True, causal=True),
]


def step(kind: type[nn.TransformerEncoderLayer], case: Case) -> measure.Run:
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)
    sizes = (case.width, case.heads, 4 * case.width)
    layer = kind(
        *sizes, case.dropout, case.activation, batch_first=True, norm_first=True, dtype=dtype
    )
    layer.to(case.device).train(not case.forward_only)
    x, out_grad = torch.randn(2, case.batch, case.tokens, case.width, dtype=dtype).to(case.device)
    mask = None
    if case.causal:
        mask = nn.Transformer.generate_square_subsequent_mask(case.tokens, dtype=dtype).to(
            case.device
        )
    call: Callable[..., Tensor] = torch.compile(layer, dynamic=False) if case.compiled else layer
    if case.forward_only:
        return torch.no_grad()(lambda: call(x, mask))
    leaves = [x.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(call(x, mask), leaves, out_grad)


def compare(case: Case, seconds: float) -> Row:
    if case.compiled:
        torch.compiler.reset()
    runs = {"ours": step(flash_ext.TransformerEncoderLayer, case)}
    if not case.ours_only:
        runs["torch"] = step(nn.TransformerEncoderLayer, case)
    if case.device != "cpu":
        return {"case": str(case), **measure.on_vulkan(runs, seconds)}
    times = measure.interleaved(runs, seconds)
    return {
        "case": str(case),
        **{f"{name}_ms": time * 1e3 for name, time in times.items()},
        **({} if case.ours_only else {"ratio": times["torch"] / times["ours"]}),
        **{f"{name}_MiB": measure.peak_mib(run) for name, run in runs.items()},
    }
