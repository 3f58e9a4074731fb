"""Continuous batching, as in `generate_batch`, on our attention."""

import contextlib
import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from flash_ext._arguments import calls, pages

_PACKAGE = "transformers.generation.continuous_batching"


def decode(
    query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any], fields: calls.Fields
) -> Tensor:
    """Appends one token to each sequence's pages, and attends to them where they lie.

    Tensors are `(1, H, sequences, D)`, and the result is `(1, sequences, H, D)`.
    """
    count = query.shape[2]
    ends = pages.integers("cu_seq_lens_k", given["cu_seq_lens_k"][: count + 1], count + 1).diff()
    table = pages.integers("block_table", given["block_table"], count, None)
    live = int(ends.count_nonzero())  # a batch may be padded with empty sequences
    cache = pages.Cache(given["k_cache"], given["v_cache"], table[:live], ends[:live].tolist())
    new = (tensor[0, :, :live, None].permute(1, 2, 0, 3) for tensor in (key, value))
    offsets = torch.arange(live + 1, device="cpu")
    return cache.attend(query[0].transpose(0, 1), offsets, fields, *new)[0][None]


def admit(name: str) -> None:
    """transformers keeps fixed lists of the implementations that batch, and of those that page."""

    def unless_ours(owner: Any, function_name: str, config_of: Any) -> None:
        original = getattr(owner, function_name)

        @functools.wraps(original)
        def check(*args: Any, **kwargs: Any) -> None:
            if config_of(*args)._attn_implementation != name:
                original(*args, **kwargs)

        setattr(owner, function_name, check)

    # A release that has these under other names goes on refusing us.
    with contextlib.suppress(ImportError, AttributeError):
        manager = importlib.import_module(_PACKAGE).ContinuousBatchingManager
        unless_ours(manager, "switch_to_cb_friendly_attn", lambda _, model, *rest: model.config)
        settings = importlib.import_module(f"{_PACKAGE}.initialization")
        unless_ours(settings, "ensure_block_table_is_available", lambda config, *rest: config)
