"""Continues a prompt with a Hugging Face model that runs on flash_ext's kernels."""

import argparse
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import flash_ext

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Attention on a CPU is")
parser.add_argument(
    "--model", default="openai-community/gpt2", help="a name on the Hub, or a folder"
)
arguments = parser.parse_args()

model: Any = flash_ext.convert(AutoModelForCausalLM.from_pretrained(arguments.model))

tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
tokens = model.generate(**tokenizer(arguments.prompt, return_tensors="pt"), max_new_tokens=30)
print(tokenizer.decode(tokens[0]))
