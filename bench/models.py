"""Whole models after `flash_ext.convert`, beside the same models on stock torch."""

import argparse
import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import flash_ext
from bench import measure
from bench.report import Row

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the printing press begins with paper. "

Call = Callable[[Any], Tensor]


class Case(NamedTuple):
    name: str
    make: Callable[[torch.dtype], tuple[nn.Module, Call]]  # the call gives a result to compare
    trains: bool = False
    skip_padding: bool = False
    stock_in_float32: bool = False


def _load(kind: str, name: str, dtype: torch.dtype, **options: Any) -> Any:
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype, **options)


def _kept(batch: int, length: int) -> Tensor:
    """One full row, and others of evenly spread lengths that leave 60% of the batch as padding."""
    others = torch.linspace(1, 12, batch - 1)
    lengths = torch.cat([others * (0.4 * batch - 1) / others.sum(), torch.ones(1)]) * length
    return torch.arange(length) < lengths[torch.randperm(batch), None]


def _text(kind: str, name: str, batch: int, length: int) -> Callable[..., Any]:
    def make(dtype: torch.dtype) -> tuple[nn.Module, Call]:
        model, kept = _load(kind, name, dtype), _kept(batch, length)
        inputs = {
            "input_ids": torch.randint(1000, 20000, kept.shape) * kept,
            "attention_mask": kept,
        }
        if kind == "AutoModel":
            return model, lambda m: m(**inputs).last_hidden_state[kept]
        return model, lambda m: m(**inputs).logits

    return make


def _language_model(name: str, generates: bool, length: int = 128) -> Callable[..., Any]:
    def make(dtype: torch.dtype) -> tuple[nn.Module, Call]:
        model = _load("AutoModelForCausalLM", name, dtype)
        tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(PROMPT * length, return_tensors="pt").input_ids[:, :length]
        if not generates:
            return model, lambda m: m(tokens, labels=tokens, use_cache=False).loss
        prompt = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        options = {
            "min_new_tokens": 32,
            "max_new_tokens": 32,
            "do_sample": False,
            "pad_token_id": 0,
        }
        wanted = {"return_dict_in_generate": True, "output_logits": True}
        return model, lambda m: m.generate(**prompt, **options, **wanted).logits[0]

    return make


def _whisper(dtype: torch.dtype) -> tuple[nn.Module, Call]:
    model = _load("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", dtype)
    sound, tokens = torch.randn(1, 80, 3000, dtype=dtype), torch.randint(1000, (1, 32))
    return model, lambda m: m(sound, decoder_input_ids=tokens).logits


def _dinov2(dtype: torch.dtype) -> tuple[nn.Module, Call]:
    images = torch.randn(2, 3, 224, 224, dtype=dtype)
    return _load("AutoModel", "facebook/dinov2-small", dtype), lambda m: m(images)[0]


def _encoder(dtype: torch.dtype) -> tuple[nn.Module, Call]:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, norm_first=True, dtype=dtype)
    x, kept = torch.randn(16, 256, 256, dtype=dtype), _kept(16, 256)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return model, lambda m: m(x, src_key_padding_mask=~kept) * kept[..., None]


def _transformer(dtype: torch.dtype) -> tuple[nn.Module, Call]:
    model = nn.Transformer(256, 4, 2, 2, 1024, batch_first=True, dtype=dtype)
    source, target = torch.randn(2, 8, 128, 256, dtype=dtype)
    mask = nn.Transformer.generate_square_subsequent_mask(128, dtype=dtype)
    return model, lambda m: m(source, target, tgt_mask=mask)


def _with_weights(dtype: torch.dtype) -> tuple[nn.Module, Call]:
    x = torch.randn(2, 1024, 256, dtype=dtype)
    return nn.MultiheadAttention(256, 4, batch_first=True, dtype=dtype), lambda m: m(x, x, x)[1]


_BERT = _text("AutoModelForSequenceClassification", "google-bert/bert-base-uncased", 8, 256)
CASES = [
    Case("MiniLM, 32×128 padded", _text("AutoModel", MINILM, 32, 128)),
    Case(
        "MiniLM, 32×128 padded, skip_padding",
        _text("AutoModel", MINILM, 32, 128),
        skip_padding=True,
    ),
    Case("SmolLM2-135M, generating 32 tokens after 8", _language_model(SMOLLM, True, 8)),
    Case("SmolLM2-135M, generating 32 tokens after 256", _language_model(SMOLLM, True, 256)),
    Case(
        "SmolLM2-135M, generating 32 after 8, against float32",
        _language_model(SMOLLM, True, 8),
        stock_in_float32=True,
    ),
    Case("SmolLM2-135M, training on 128 tokens", _language_model(SMOLLM, False), trains=True),
    Case(
        "DistilGPT2, generating 32 tokens after 8",
        _language_model("distilbert/distilgpt2", True, 8),
    ),
    Case("Whisper-tiny, 30 s of sound", _whisper),
    Case("DINOv2-small, 2 images", _dinov2),
    Case("BERT-base, training 8×256 padded", _BERT, trains=True),
    Case("BERT-base, training 8×256 padded, skip_padding", _BERT, trains=True, skip_padding=True),
    Case("pre-norm encoder, training 16×256×256 padded", _encoder, trains=True),
    Case("pre-norm encoder, training, skip_padding", _encoder, trains=True, skip_padding=True),
    Case("pre-norm encoder, eval, skip_padding", _encoder, skip_padding=True),
    Case("nn.Transformer, training 8×128×256", _transformer, trains=True),
    Case("MultiheadAttention with weights, 2×1024×256", _with_weights),
]


def _step(model: nn.Module, call: Call, trains: bool) -> measure.Run:
    """Training is the forward and the backward, with no optimizer."""
    model.train(trains)
    if not trains:
        return torch.no_grad()(lambda: call(model))

    def step() -> None:
        model.zero_grad()
        call(model).float().square().mean().backward()

    return step


def compare(case: Case, dtype: torch.dtype, seconds: float) -> Row:
    torch.manual_seed(0)
    loaded, call = case.make(dtype)
    stock = copy.deepcopy(loaded)  # so that neither reads its weights from a mapped file
    ours = flash_ext.convert(copy.deepcopy(loaded), skip_padding=case.skip_padding)
    if case.stock_in_float32:
        stock.float()
    with torch.no_grad():
        mine, theirs = (call(model.eval()).double() for model in (ours, stock))
    steps = {"ours": _step(ours, call, case.trains), "torch": _step(stock, call, case.trains)}
    times = measure.interleaved(steps, seconds)
    return {
        "case": case.name,
        **{f"{name}_ms": time * 1e3 for name, time in times.items()},
        "ratio": times["torch"] / times["ours"],
        "difference": f"{(mine - theirs).abs().max() / theirs.abs().max():.0e}",
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="run only the cases whose name holds one of these")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    dtype = getattr(torch, arguments.dtype)
    for case in CASES:
        wanted = not arguments.words or any(word in case.name for word in arguments.words)
        if wanted and not (case.stock_in_float32 and dtype == torch.float32):
            yield compare(case, dtype, arguments.seconds)
