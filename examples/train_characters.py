"""Trains a small causal character model through `flash_ext.TransformerEncoderLayer`.

It then compares a training step's speed and memory with those of torch's own layer.
"""

import argparse
import gc
import importlib
import multiprocessing
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

import flash_ext

WIDTH, HEADS, LAYERS, BATCH = 96, 4, 2, 8
STATUS = Path("/proc/self/status")  # where Linux tells of memory
Layer = type[nn.TransformerEncoderLayer]


class CharacterModel(nn.Module):
    mask: Tensor | None

    def __init__(self, layer: Layer, alphabet: int, context: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet, WIDTH)
        self.previous = nn.Embedding(alphabet, WIDTH)  # a head start on spelling
        self.positions = nn.Parameter(0.1 * torch.randn(context, WIDTH))
        self.layers = nn.ModuleList(
            layer(WIDTH, HEADS, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet))
        needs_mask = layer is nn.TransformerEncoderLayer  # ours takes is_causal alone
        mask = nn.Transformer.generate_square_subsequent_mask(context) if needs_mask else None
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        """Predicts what follows each character but the first."""
        x = self.characters(text[:, 1:]) + self.previous(text[:, :-1]) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x)


def has_matrix_units(device: str) -> bool:
    """Those of a Vulkan GPU, for float16. Mixed precision pays where there are some."""
    if not device.startswith("vulkan"):
        return False
    vulkan = importlib.import_module("flash_ext.vulkan")
    vulkan.synchronize(device)  # opening the device tries them
    return vulkan.get_device_properties(device).limits.float16_matrix is not None


def train(layer: Layer, text: str, context: int, device: str) -> Iterator[float]:
    """Takes steps for ever, and yields each one's loss."""
    mixed, kind = has_matrix_units(device), device.partition(":")[0]
    torch.manual_seed(0)
    alphabet = {character: code for code, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([alphabet[character] for character in text]).unfold(0, context + 2, 1)
    model = CharacterModel(layer, len(alphabet), context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, fused=True)
    scaler = torch.amp.GradScaler(kind, enabled=mixed)
    while True:
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
        with torch.autocast(kind, enabled=mixed):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 2:].flatten())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        yield loss.item()


def resident_mib(field: str) -> float:
    found = STATUS.exists() and re.search(rf"{field}:\s*(\d+)", STATUS.read_text())
    return int(found[1]) / 1024 if found else float("nan")


def measure(layer: Layer, text: str, context: int, device: str) -> tuple[float, float]:
    """Tokens per second, and the MiB that training adds to the process."""
    next(train(layer, text[: 2 * context], 2, device))  # loads what torch loads lazily
    gc.collect()
    before, steps = resident_mib("VmRSS"), train(layer, text, context, device)
    next(steps)
    start, count = time.perf_counter(), 0
    while count < 2 or time.perf_counter() < start + 3:
        next(steps)
        count += 1
    return count * BATCH * context / (time.perf_counter() - start), resident_mib("VmHWM") - before


def read_text(path: Path | None, context: int) -> str:
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(topics.topics.values())
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not UTF-8 text ({error.reason} at byte {error.start})")
    if len(text) < context + 2:
        sys.exit(f"{path} has {len(text)} characters, but --context {context} needs {context + 2}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file; default: Python's manual")
    parser.add_argument("--seconds", type=float, default=35, help="how long to train")
    parser.add_argument("--context", type=int, default=512, help="characters in a sequence")
    parser.add_argument("--device", default="cpu", help="cpu, or vulkan")
    arguments = parser.parse_args()
    if arguments.context < 2 or not arguments.seconds > 0:
        parser.error("--context must be 2 or more, and --seconds positive")
    text = read_text(arguments.text, arguments.context)
    precision = "mixed precision" if has_matrix_units(arguments.device) else "float32"
    print(f"Training on {len(text):,} characters, on {arguments.device}, in {precision}")

    losses, start = [], time.perf_counter()
    with tqdm(total=arguments.seconds, bar_format="{percentage:3.0f}%|{bar}| {desc}") as bar:
        for loss in train(
            flash_ext.TransformerEncoderLayer, text, arguments.context, arguments.device
        ):
            losses.append(loss)
            elapsed = time.perf_counter() - start
            bar.set_description_str(f"step {len(losses)}, loss {loss:.3f}", refresh=False)
            bar.update(min(elapsed, arguments.seconds) - bar.n)
            if elapsed >= arguments.seconds and len(losses) > 1:
                break
    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} after {len(losses)} steps\n")

    print(f"{'layer':24}{'tokens/s':>10}{'peak MiB' * STATUS.exists():>10}")
    for name, layer, device in (
        ("flash_ext", flash_ext.TransformerEncoderLayer, arguments.device),
        ("torch", nn.TransformerEncoderLayer, "cpu"),
    ):
        # A process each, so that neither inherits the other's memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            speed, memory = pool.submit(measure, layer, text, arguments.context, device).result()
        print(f"{name + ' on ' + device:24}{speed:10,.0f}" + f"{memory:10,.0f}" * STATUS.exists())


if __name__ == "__main__":
    main()
