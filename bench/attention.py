"""Attention beside torch's SDPA."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import flash_ext
from bench import measure
from bench.report import Row

MASKS = ("padding", "window", "bias", "learned")
LAYOUTS = ("contiguous", "interleaved")


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    queries: int
    width: int
    keys: int | None = None
    key_heads: int | None = None
    value_width: int | None = None
    dtype: str = "float32"
    causal: bool = False
    dropout: float = 0.0
    # padding: half the keys. window: the last 256 keys, as a dense mask. bias: a float per head
    # and score. learned: that bias, with its gradient.
    mask: str | None = None
    # interleaved: the heads share a row, as they leave a projection.
    layout: str = "contiguous"
    peaked: bool = False  # scores so far apart that most weights underflow
    forward_only: bool = False
    device: str = "cpu"

    def __str__(self) -> str:
        notes = {
            f"{self.keys} keys": self.keys,
            f"{self.key_heads} key heads": self.key_heads,
            f"value width {self.value_width}": self.value_width,
            self.dtype: self.dtype != "float32",
            "causal": self.causal,
            f"dropout {self.dropout}": self.dropout,
            f"{self.mask} mask": self.mask,
            self.layout: self.layout != "contiguous",
            "peaked": self.peaked,
            "forward": self.forward_only,
        }
        shape = f"{self.batch}×{self.heads}×{self.queries}×{self.width}"
        return ", ".join([shape, *(note for note, applies in notes.items() if applies)])


SUITE = [
    Case(8, 12, 128, 64),
    Case(2, 12, 512, 64),
    Case(1, 8, 2048, 64),
    Case(1, 4, 2048, 128),
    Case(32, 8, 32, 32),
    Case(1, 1, 4096, 64),
    Case(2, 12, 512, 64, causal=True),
    Case(1, 8, 2048, 64, causal=True),
    Case(2, 12, 512, 64, dropout=0.1),
    Case(1, 8, 2048, 64, causal=True, dropout=0.1),
    Case(8, 12, 512, 64, mask="padding"),
    Case(1, 8, 2048, 64, mask="window"),
    Case(1, 8, 1024, 192, value_width=128, causal=True),
    Case(1, 12, 512, 64, dtype="bfloat16"),
    Case(1, 12, 512, 64, dtype="float16"),
    Case(1, 12, 512, 64, dtype="float64"),
    Case(1, 32, 1, 128, keys=4096, key_heads=8, forward_only=True),
]


def _causal_mask(queries: int, keys: int, device: Any) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril().to(device)


def _with_both_masks(
    sdpa: Callable[..., Tensor], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[..., Tensor]:
    """Where torch refuses a mask beside `is_causal`, its users have to merge the two."""
    with contextlib.suppress(RuntimeError):
        sdpa(*arguments, **options)
        return sdpa
    query, key, value, mask, dropout, _ = arguments
    seen = _causal_mask(query.shape[-2], key.shape[-2], query.device)
    hidden = False if mask.dtype == torch.bool else -torch.inf
    return lambda *_, **__: sdpa(query, key, value, mask.where(seen, hidden), dropout, **options)


class Workload:
    """A case's tensors."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case = case
        self.dtype = getattr(torch, case.dtype)
        self.keys, key_heads = case.keys or case.queries, case.key_heads or case.heads
        value_width = case.value_width or case.width
        self.inputs = [
            self._random(case.heads, case.queries, case.width),
            self._random(key_heads, self.keys, case.width),
            self._random(key_heads, self.keys, value_width),
        ]
        if case.peaked:
            self.inputs[0] *= 40
        self.out_grad = self._random(case.heads, case.queries, value_width)
        mask = self._mask()
        self.inputs, self.out_grad = (
            [t.to(case.device) for t in self.inputs],
            self.out_grad.to(case.device),
        )
        self.mask: Any = mask if mask is None else mask.to(case.device)
        self.leaves: list[Any] = [*self.inputs, *([self.mask] if case.mask == "learned" else [])]
        for leaf in self.leaves:
            leaf.requires_grad_(not case.forward_only)

    def _random(self, heads: int, rows: int, cols: int) -> Tensor:
        if self.case.layout == "interleaved":
            return torch.randn(self.case.batch, rows, heads, cols, dtype=self.dtype).transpose(1, 2)
        return torch.randn(self.case.batch, heads, rows, cols, dtype=self.dtype)

    def _mask(self) -> Any:
        case, column = self.case, torch.arange(self.keys)
        if case.mask == "padding":
            return (column < (self.keys + 1) // 2).repeat(case.batch, 1, 1, 1)
        if case.mask == "window":
            behind = torch.arange(case.queries)[:, None] + (self.keys - case.queries) - column
            return (behind >= 0) & (behind < 256)
        if case.mask is not None:
            return torch.randn(1, case.heads, case.queries, self.keys, dtype=self.dtype)
        return None

    def run(self, attention: Callable[..., Tensor], **options: Any) -> measure.Run:
        case = self.case
        arguments = (*self.inputs, self.mask, case.dropout, case.causal)
        if case.key_heads:
            options["enable_gqa"] = True
        if attention is F.scaled_dot_product_attention and case.causal and case.mask:
            attention = _with_both_masks(attention, arguments, options)
        if case.forward_only:
            return lambda: attention(*arguments, **options)
        return lambda: torch.autograd.grad(
            attention(*arguments, **options), self.leaves, self.out_grad
        )

    def unfused(self) -> measure.Run:
        """Attention as two products and a softmax, in the inputs' dtype."""
        case = self.case
        above = ~_causal_mask(case.queries, self.keys, case.device)

        def attention(
            query: Tensor, key: Tensor, value: Tensor, mask: Any, *_: Any, **__: Any
        ) -> Tensor:
            scores = (query * case.width**-0.5).unflatten(1, (key.shape[1], -1)) @ key[
                :, :, None
            ].mT
            scores = scores.flatten(1, 2)
            if mask is not None:
                scores = (
                    scores.masked_fill(~mask, -torch.inf)
                    if mask.dtype == torch.bool
                    else scores + mask
                )
            weights = (scores.masked_fill(above, -torch.inf) if case.causal else scores).softmax(-1)
            weights = F.dropout(weights, case.dropout)
            return (weights.unflatten(1, (key.shape[1], -1)) @ value[:, :, None]).flatten(1, 2)

        return self.run(attention)

    def useful_flops(self) -> float:
        """Two products forward and five backward, over the scores that are not hidden."""
        case = self.case
        seen = torch.arange(1, case.queries + 1).clamp(max=self.keys)
        if not case.causal:
            seen.fill_(self.keys)
        if self.mask is not None and self.mask.dtype == torch.bool:
            kept = self.mask.view(-1, *self.mask.shape[-2:])[0].cumsum(-1)
            seen = kept.expand(case.queries, -1).gather(1, seen[:, None] - 1)
        width, value_width = case.width, case.value_width or case.width
        widths = width + value_width if case.forward_only else 4 * width + 3 * value_width
        return 2.0 * case.batch * case.heads * int(seen.sum()) * widths


def compare(case: Case, seconds: float, memory: bool = True) -> Row:
    workload = Workload(case)
    runs = {
        "ours": workload.run(flash_ext.scaled_dot_product_attention),
        "torch": workload.run(F.scaled_dot_product_attention),
    }
    if case.device != "cpu":  # where torch's function is ours too
        return {
            "case": str(case),
            **measure.on_vulkan({"ours": runs["ours"], "unfused": workload.unfused()}, seconds),
        }
    times = measure.interleaved(runs, seconds)
    flops = workload.useful_flops()
    limit = measure.fma_limit(torch.get_num_threads(), case.dtype == "float64")
    return {
        "case": str(case),
        **{f"{name}_ms": time * 1e3 for name, time in times.items()},
        "ratio": times["torch"] / times["ours"],
        "GFLOP/s": flops / times["ours"] / 1e9,
        **{f"{name}_share": flops / time / limit for name, time in times.items()},
        **{f"{name}_MiB": measure.peak_mib(run) for name, run in runs.items() if memory},
    }
