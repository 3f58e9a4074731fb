"""Serves several prompts at once from one paged cache, with a small model of random weights.

A request takes pages as it grows and gives them back when it ends, so that the next can start.
"""

import argparse
import importlib
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from flash_ext.flash_attn import flash_attn_func, flash_attn_with_kvcache
from flash_ext.flash_attn.layers.rotary import apply_rotary_emb

LAYERS, HEADS, WIDTH, VOCABULARY = 2, 4, 16, 100
PAGES, PAGE_SIZE, MOST_RUNNING = 24, 8, 3


@dataclass
class Request:
    tokens: list[int]
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Model(nn.Module):
    cos: Tensor
    sin: Tensor
    cache: Tensor

    def __init__(self) -> None:
        super().__init__()
        size = HEADS * WIDTH
        self.embed, self.head = nn.Embedding(VOCABULARY, size), nn.Linear(size, VOCABULARY)
        self.layers = nn.ModuleList(nn.Linear(size, 3 * size) for _ in range(LAYERS))
        angles = torch.arange(PAGES * PAGE_SIZE)[:, None] * torch.logspace(0, -4, WIDTH // 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("cache", torch.empty(LAYERS, 2, PAGES, PAGE_SIZE, HEADS, WIDTH))

    def forward(self, tokens: list[list[int]], requests: list[Request] | None = None) -> Tensor:
        """The likeliest token after each one. With `requests`, these continue their caches."""
        x = self.embed(torch.tensor(tokens, device=self.cache.device))
        for layer, (keys, values) in zip(self.layers, self.cache, strict=True):
            q, k, v = layer(3 * x).unflatten(-1, (3, HEADS, WIDTH)).unbind(2)
            if requests is None:
                q, k = (apply_rotary_emb(t, self.cos, self.sin, interleaved=True) for t in (q, k))
                out = flash_attn_func(q, k, v, causal=True)
            else:
                table = torch.tensor([r.pages + [0] * (PAGES - len(r.pages)) for r in requests])
                lengths = torch.tensor([r.cached for r in requests])
                out = flash_attn_with_kvcache(
                    q,
                    keys,
                    values,
                    k,
                    v,
                    self.cos,
                    self.sin,
                    lengths,
                    block_table=table,
                    causal=True,
                )
            x = x + out.flatten(2)
        return self.head(x).argmax(-1)


def advance(model: Model, requests: list[Request], free: list[int]) -> None:
    """Gives each request one more token."""
    for request in requests:
        while len(request.pages) * PAGE_SIZE < len(request.tokens):
            request.pages.append(free.pop())
    chosen = model([request.tokens[request.cached :] for request in requests], requests)
    for request, token in zip(requests, chosen[:, -1].tolist(), strict=True):
        request.cached = len(request.tokens)
        request.tokens.append(token)


@torch.inference_mode()
def serve(model: Model, waiting: deque[Request]) -> None:
    free, running = list(range(PAGES)), list[Request]()
    while waiting or running:
        while waiting and len(running) < MOST_RUNNING:
            running.append(waiting.popleft())
            advance(model, running[-1:], free)  # the whole prompt
        advance(model, running, free)
        for request in [r for r in running if len(r.tokens) >= r.final_length]:
            running.remove(request)
            free += request.pages
            agrees = model([request.tokens[:-1]])[0, -8:].tolist() == request.tokens[-8:]
            verdict = "the same as" if agrees else "DIFFERENT from those"
            print(f"Pages {request.pages} gave {request.tokens[-8:]}, {verdict} without a cache")
    print(f"{len(free)} of {PAGES} pages are free")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "vulkan"], default="cpu")
    if (device := parser.parse_args().device) == "vulkan":
        importlib.import_module("flash_ext.vulkan")
    torch.manual_seed(0)
    prompts = [torch.randint(VOCABULARY, (n,)).tolist() for n in (5, 30, 12, 1, 21)]
    requests = deque(Request(prompt, 2 * len(prompt) + 8) for prompt in prompts)
    serve(Model().to(device), requests)
