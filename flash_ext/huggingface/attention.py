"""The attention function that transformers calls."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flash_ext import _torch
from flash_ext._arguments import calls, options
from flash_ext._problem import compute_type
from flash_ext.errors import ArgumentError
from flash_ext.huggingface import batching
from flash_ext.huggingface.lazy_mask import LazyMask
from flash_ext.huggingface.rules import Rule

NAME = "tiled"  # transformers treats a name with "flash" or "sdpa" in it specially

# Arguments by which a model asks for something that we do not do.
_REFUSED = ("output_attentions", "head_mask")


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Tensors are `(B, H, tokens, D)`, and the result is `(B, tokens, H, D)`."""
    config = getattr(module, "config", None)
    if getattr(config, "output_attentions", False):
        others.setdefault("output_attentions", True)
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise ArgumentError(f'attn_implementation="{NAME}" cannot honour {name}: use "eager"')

    if (probe := others.get(batching.PROBE)) is not None:
        probe.attended(key, value, (attention_mask, position_bias), sliding_window)
    # In continuous batching a mask says all, if there is one.
    is_batching = "read_index" in others
    if attention_mask is not None and others.get("block_table") is None:
        rule = _rule_of(attention_mask, key.shape[2], is_batching)
        if is_batching:
            cu_seq_lens_q = cu_seq_lens_k = None
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        # With no mask, several queries start at the first key: the rest is unused static cache.
        keys = query.shape[2] if causal and query.shape[2] > 1 and not is_batching else None
        rule = Rule(None, bool(causal), window, keys)
    if rule.keys not in (None, key.shape[2]) and (rule.causal or rule.mask is not None):
        key, value = key[:, :, : rule.keys], value[:, :, : rule.keys]
        position_bias = None if position_bias is None else position_bias[..., : rule.keys]

    sinks: Any = others.get("s_aux") if others.get("sinks") is None else others["sinks"]
    has_sink_per_token = sinks is not None and sinks.dim() == 4
    fields = options.problem_fields(
        dropout_p=dropout,
        is_causal=rule.causal,
        scale=scaling,
        align="bottom_right",
        window=rule.window,
        softcap=softcap,
        sinks=None if has_sink_per_token else sinks,
    )
    masks = [mask for mask in (rule.mask, position_bias) if mask is not None]
    if others.get("block_table") is not None:
        if masks or has_sink_per_token or "k_cache" not in others:
            raise ArgumentError(f'"{NAME}" cannot honour block_table in this model: use "sdpa"')
        paged = {**others, "cu_seq_lens_k": cu_seq_lens_k}
        return batching.decode(query, key, value, paged, fields), None
    masks = _with_selection(masks, attention_mask, others, key.shape[2])

    def dense(operands: list[Tensor], masks: list[Tensor]) -> Tensor:
        problem, dtype = calls.describe(operands + masks, True, fields)
        if has_sink_per_token:
            problem = problem._replace(sinks=sinks.to(compute_type(dtype)))
        return calls.run(problem, dtype)[0]

    operands = [query, key, value]
    offsets = _offsets(rule, cu_seq_lens_q, cu_seq_lens_k, query, key, config)
    if offsets is None:
        out = dense(operands, masks)
    elif has_sink_per_token or (masks and not _is_over_keys(masks, position_bias, offsets)):
        if is_batching:
            raise ArgumentError(f'"{NAME}" cannot batch this model continuously: use "sdpa"')
        together = _sequence_of(query, offsets[0]).mT == _sequence_of(key, offsets[1])
        out = dense(operands, _narrowed(masks, together))
    elif not masks:
        out, _ = calls.packed([_end_to_end(tensor) for tensor in operands], offsets, True, fields)
        out = _as_batch(out, query)
    else:
        out = _one_by_one(dense, operands, masks[0], *offsets)
    return out.transpose(1, 2).contiguous(), None


def _narrowed(masks: list[Tensor], keep: Tensor) -> list[Tensor]:
    """The masks, of which the first also hides what `keep` does."""
    if not masks:
        return [keep]
    hidden = False if masks[0].dtype == torch.bool else -torch.inf
    return [torch.where(keep, masks[0], hidden), *masks[1:]]


def _is_over_keys(masks: list[Tensor], bias: Tensor | None, offsets: tuple[Tensor, Tensor]) -> bool:
    return bias is None and masks[0].shape[1:3] == (1, 1) and _torch.is_readable(offsets[0])


def _with_selection(
    masks: list[Tensor], given: Any, others: dict[str, Any], keys: int
) -> list[Tensor]:
    """A sparse model names the keys that each query sees, and may have put them in its mask."""
    if given is not None and not isinstance(given, LazyMask):
        return masks
    if others.get("block_indices") is not None:
        raise ArgumentError(f'"{NAME}" can honour block_indices only in a mask: use "eager"')
    if (indices := others.get("indices")) is None:
        return masks
    keep = indices.new_zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool)
    keep.scatter_(-1, indices.long().where((indices >= 0) & (indices < keys), keys), True)
    return _narrowed(masks, (keep if keep.dim() == 4 else keep[:, None])[..., :keys])


def _rule_of(mask: Tensor, keys: int, is_batching: bool) -> Rule:
    if not _torch.is_recording_graph() and isinstance(mask, LazyMask) and (rule := mask.rule()):
        return rule
    mask = mask.narrow(-1, 0, min(keys, mask.shape[-1]))  # of a lazy mask, a view of its values
    if (is_batching or _torch.is_recording_graph()) and mask.is_floating_point():
        # Only -inf lets tiles be skipped. In a row that keeps a score, it weighs as `lowest` does.
        lowest = torch.finfo(mask.dtype).min
        beside_kept = mask.amax(-1, keepdim=True) > lowest / 2
        mask = mask.masked_fill((mask == lowest) & beside_kept, -torch.inf)
    return Rule(mask)


def _offsets(
    rule: Rule, of_q: Tensor | None, of_k: Tensor | None, query: Tensor, key: Tensor, config: Any
) -> tuple[Tensor, Tensor] | None:
    """The sequences' offsets, by the mask and the keywords. None if each row is one sequence."""
    batch, _, length, _ = query.shape
    given = [offsets for offsets in (of_q, of_k) if offsets is not None]
    cuts = set(rule.starts)
    if given:
        of_q, of_k = given[0], given[-1]
        if not (_torch.is_readable(of_q) and _torch.is_readable(of_k)):
            return of_q, of_k
        # Padding may follow the last sequence, unless these may be another text's offsets.
        exact = getattr(config, "is_encoder_decoder", False)
        queries = _checked("cu_seq_lens_q", of_q, batch * length, exact)
        same_tokens = length == key.shape[2]
        keys = _checked("cu_seq_lens_k", of_k, batch * key.shape[2], exact or not same_tokens)
        if queries != keys or not same_tokens:
            return of_q, of_k
        cuts.update(queries)
    if all(cut % length == 0 for cut in cuts):
        return None
    offsets = torch.tensor(sorted(cuts.union(range(0, batch * length + 1, length))), device="cpu")
    return offsets, offsets


def _checked(name: str, offsets: Tensor, tokens: int, exact: bool) -> list[int]:
    values = offsets.tolist()
    rising = offsets.dim() == 1 and values[:1] == [0] and values == sorted(values)
    if not rising or values[-1] > tokens or (exact and values[-1] < tokens):
        raise ArgumentError(
            f"{name} must rise from 0 to {tokens}, the number of tokens in the text "
            f"(the decoder's, if the model has two), but it is {offsets}"
        )
    return values


def _end_to_end(tensor: Tensor) -> Tensor:
    """`(B, H, tokens, D)` as `(H, B * tokens, D)`."""
    return tensor.transpose(0, 1).flatten(1, 2)


def _as_batch(rows: Tensor, query: Tensor) -> Tensor:
    """The inverse of `_end_to_end`."""
    return rows.unflatten(1, (query.shape[0], query.shape[2])).transpose(0, 1)


def _one_by_one(
    dense: Callable[..., Tensor], operands: list[Tensor], mask: Tensor, of_q: Tensor, of_k: Tensor
) -> Tensor:
    """Packed sequences with a mask over the keys, which the kernel for packing does not take."""
    query, key, _ = operands
    per_key = mask.expand(key.shape[0], 1, 1, key.shape[2]).mT
    pieces = [
        _end_to_end(tensor).split([b - a for a, b in itertools.pairwise(offsets.tolist())], 1)
        for tensor, offsets in zip((*operands, per_key), (of_q, of_k, of_k, of_k), strict=True)
    ]
    outs = [dense([q, k, v], [keep.mT]) for q, k, v, keep in zip(*pieces, strict=True)]
    return _as_batch(torch.cat(outs, 1), query)


def _sequence_of(tensor: Tensor, offsets: Tensor) -> Tensor:
    """The sequence that each token belongs to, as `(B, 1, 1, tokens)`."""
    batch, _, tokens, _ = tensor.shape
    flat = torch.arange(batch * tokens, device=offsets.device)
    sequence = torch.bucketize(flat, offsets.long(), right=True)
    return sequence.view(batch, 1, 1, tokens).to(tensor.device)
