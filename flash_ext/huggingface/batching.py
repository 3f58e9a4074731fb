"""Continuous batching, as in `generate_batch`, on our attention."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_ext._arguments import calls, pages
from flash_ext.huggingface.lazy_mask import LazyMask

_PACKAGE = "transformers.generation.continuous_batching"
PROBE = "flash_ext_probe"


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


class _Probe:
    """Stands in for the cache, to see whether a model attends to just what it has cached."""

    def __init__(self) -> None:
        self._cached: tuple[Tensor, ...] = ()
        self.verdicts: set[bool] = set()
        self.has_window = False

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any) -> Any:
        self._cached, kwargs[PROBE] = (key_states, value_states), self
        return self._cached

    def attended(self, key: Tensor, value: Tensor, masks: Iterable[Any], window: Any) -> None:
        is_unmasked = all(mask is None or isinstance(mask, LazyMask) for mask in masks)
        self.verdicts.add([*map(id, self._cached)] == [id(key), id(value)] and is_unmasked)
        self.has_window |= window is not None
        self._cached = ()

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0

    def get_mask_sizes(self, query_length: int, *_: Any, **__: Any) -> tuple[int, int]:
        return query_length, 0


class _Abilities(NamedTuple):
    needs_no_mask: bool = False  # the offsets and its keywords say all
    can_decode: bool = False  # which caches whatever reaches it


@torch.no_grad()
def _abilities_of(model: Any) -> _Abilities:
    group_layers = importlib.import_module(f"{_PACKAGE}.cache").group_layers_by_attn_type
    slides = set(group_layers(model.config)) != {"full_attention"}
    probe, zero = _Probe(), torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    model(input_ids=zero, position_ids=zero, cache=probe, use_cache=False)
    is_plain = probe.verdicts == {True} and probe.has_window == slides
    return _Abilities(is_plain, is_plain and not slides)


def admit(name: str) -> None:
    """transformers has fixed lists of the implementations that batch, page and need a mask."""
    known: dict[int, _Abilities] = {}

    def abilities(config: Any) -> _Abilities | None:
        is_ours = config._attn_implementation == name
        return known.get(id(config), _Abilities()) if is_ours else None

    def batches(_: Any, model: Any, *rest: Any) -> bool:
        if abilities(config := model.config):
            known[id(config)] = _abilities_of(model)
            weakref.finalize(config, known.pop, id(config), None)
        return abilities(config) is not None

    def has_pages(config: Any, *rest: Any) -> bool:
        return bool((found := abilities(config)) and found.can_decode)

    def needs_mask(config: Any) -> bool:
        return bool((found := abilities(config)) and not found.needs_no_mask)

    def widen(owner: Any, function_name: str, applies_to_us: Any) -> None:
        original = getattr(owner, function_name)

        @functools.wraps(original)
        def check(*args: Any, **kwargs: Any) -> Any:
            return applies_to_us(*args) or original(*args, **kwargs)

        setattr(owner, function_name, check)

    # A release that has these under other names goes on refusing us, since that changes last.
    with contextlib.suppress(ImportError, AttributeError):
        inputs, settings, api = (
            importlib.import_module(f"{_PACKAGE}.{module}")
            for module in ("input_outputs", "initialization", "continuous_api")
        )
        widen(inputs, "attn_mask_is_needed", needs_mask)
        widen(settings, "ensure_block_table_is_available", has_pages)
        widen(api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", batches)
