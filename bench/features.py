"""Windows, packing, score options and whole models, each beside the nearest alternative."""

import argparse
import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional as F

import flash_ext
from bench import measure
from bench.attention import Case, Workload
from bench.peers import flex
from bench.report import Row

ours = flash_ext.scaled_dot_product_attention
Pair = tuple[measure.Run, measure.Run]


def _window(forward_only: bool) -> Pair:
    masked = Workload(Case(1, 8, 8192, 64, mask="window", forward_only=forward_only))
    run = masked.run(lambda q, k, v, *_: ours(q, k, v, window=(255, 0)))
    return run, flex(masked) if forward_only else masked.run(F.scaled_dot_product_attention)


def _packed() -> Pair:
    lengths = torch.linspace(16, 1024, 64).long()[torch.randperm(64)]
    offsets = torch.tensor([0, *accumulate(lengths.tolist())])
    *inputs, out_grad = (torch.randn(int(offsets[-1]), 4, 64, requires_grad=True) for _ in range(4))
    padded = Workload(Case(64, 4, 1024, 64))
    padded.mask = torch.arange(1024) < lengths.view(64, 1, 1, 1)
    attend = functools.partial(flash_ext.varlen_attention, cu_seq_q=offsets, cu_seq_k=offsets)
    return lambda: torch.autograd.grad(attend(*inputs), inputs, out_grad), padded.run(
        F.scaled_dot_product_attention
    )


def _option(**option: Any) -> Pair:
    workload = Workload(Case(1, 8, 2048, 64, causal=True))
    return workload.run(ours, **option), workload.run(ours)


def _overridden() -> Pair:
    run = Workload(Case(2, 12, 512, 64, causal=True)).run(F.scaled_dot_product_attention)
    return flash_ext.override_sdpa()(run), run


def _compiled() -> Pair:
    workload = Workload(Case(2, 12, 512, 64, causal=True))
    return workload.run(torch.compile(ours)), workload.run(
        torch.compile(F.scaled_dot_product_attention)
    )


def _with_model(build: Callable[[Any, str], measure.Run]) -> Pair:
    import transformers

    flash_ext.huggingface.register()
    return build(transformers, "tiled"), build(transformers, "sdpa")


def _bert(transformers: Any, implementation: str) -> measure.Run:
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(attn_implementation=implementation)
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    mask = torch.arange(512) < torch.tensor([[512], [384], [256], [128]])
    batch = {
        "input_ids": torch.randint(1, 30000, (4, 512)) * mask,
        "attention_mask": mask,
        "labels": torch.arange(4) % 2,
    }

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _llama(transformers: Any, implementation: str) -> measure.Run:
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    }
    config = transformers.LlamaConfig(
        vocab_size=1000,
        num_hidden_layers=4,
        max_position_embeddings=4096,
        attn_implementation=implementation,
        **sizes,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 1000, (1, 2000))
    return lambda: model.generate(prompt, min_new_tokens=64, max_new_tokens=64, pad_token_id=0)


COMPARISONS: list[tuple[str, str, Callable[[], Pair]]] = [
    ("causal window 256, 1×8×8192×64", "SDPA, same mask", lambda: _window(False)),
    ("causal window 256, 1×8×8192×64, forward", "flex_attention", lambda: _window(True)),
    ("64 packed sequences of 16 to 1,024", "SDPA, padded", _packed),
    ("softcap, causal 1×8×2048×64", "our plain kernel", lambda: _option(softcap=50.0)),
    (
        "ALiBi, causal 1×8×2048×64",
        "our plain kernel",
        lambda: _option(alibi_slopes=0.5 ** torch.arange(1, 9)),
    ),
    ("sinks, causal 1×8×2048×64", "our plain kernel", lambda: _option(sinks=torch.zeros(8))),
    ("override_sdpa, causal 2×12×512×64", "SDPA", _overridden),
    ("compiled, causal 2×12×512×64", "compiled SDPA", _compiled),
    ("BERT-base fine-tuning step, 4×512 padded", '"sdpa"', lambda: _with_model(_bert)),
    ("small Llama, 64 tokens after 2,000", '"sdpa"', lambda: _with_model(_llama)),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="run only the cases whose name holds one of these")


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for name, against, make in COMPARISONS:
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        torch.manual_seed(0)
        times = measure.interleaved(
            dict(zip(("ours", "other"), make(), strict=True)), arguments.seconds
        )
        milliseconds = {f"{who}_ms": time * 1e3 for who, time in times.items()}
        yield {
            "case": name,
            **milliseconds,
            "speed_ratio": times["other"] / times["ours"],
            "against": against,
        }
