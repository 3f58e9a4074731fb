"""`nn.MultiheadAttention` on our kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flash_ext import _torch
from flash_ext._arguments import checks, nested
from flash_ext._backends import native
from flash_ext._ops.attention_function import attend
from flash_ext._ops.attention_weights import attend_with_weights
from flash_ext._ops.dispatch import needs_grad
from flash_ext._ops.snapshots import is_plain
from flash_ext._problem import UNBOUNDED, Problem
from flash_ext._symbolic import match, surely_equal
from flash_ext.errors import ArgumentError
from flash_ext.modules import fusion, fx, masking, unfused


class MultiheadAttention(nn.MultiheadAttention):
    """Torch's module, with its arguments and its `state_dict`, in linear memory.

    With `need_weights`, as by default, the weights that it returns take quadratic memory.
    `is_causal` needs no mask. A query that sees no key attends to nothing, where torch gives NaN.
    """

    # Our own members start with _tiled_, so that those of a converted subclass cannot hide them.

    # Set by `flash_ext.distributed.sequence_parallel`, to take the kernel's place.
    _tiled_across_ranks = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if not torch.jit.is_scripting():
            arguments = (query, key, value, key_padding_mask, need_weights, attn_mask)
            if fx.is_symbolic(query):
                return fx.call_as_leaf(self, *arguments, average_attn_weights, is_causal)
            if isinstance(query, Tensor) and query.is_nested:
                return _forward_nested(self, *arguments, average_attn_weights, is_causal)
            if is_causal and attn_mask is not None:
                is_causal = not masking.attention_ignores_hint(self, query, key, value, attn_mask)
            query, key, value = own_inputs(self, query, key, value)
        out, weights = self._tiled_before_projection(
            query,
            key,
            value,
            key_padding_mask,
            need_weights,
            attn_mask,
            is_causal,
            None,
            average_attn_weights,
        )
        if weights is not None:
            weights = weights.squeeze(1) if average_attn_weights else weights
            weights = weights if query.dim() == 3 else weights.squeeze(0)
        if not torch.jit.is_scripting():
            return fusion.apply(self.out_proj, out), weights
        return self.out_proj(out), weights

    def _tiled_before_projection(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None,
        need_weights: bool,
        attn_mask: Tensor | None,
        is_causal: bool,
        offsets: list[Tensor] | None = None,
        average: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The heads' results side by side, and with `need_weights` their weights or the mean.

        `offsets` are those of the queries and of the keys, if unbatched inputs hold many sequences.
        """
        if not self._tiled_is_sharded():
            trusted = key_padding_mask is None and not need_weights
            attn_mask, is_causal = _mask_or_hint(attn_mask, is_causal, trusted)
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if not torch.jit.is_tracing():
                attn_mask = check_inputs(self, query, key, value, key_padding_mask, attn_mask)
        batch = query.size(0 if self.batch_first else 1) if query.dim() == 3 else 1
        if attn_mask is not None and attn_mask.dim() == 3:
            attn_mask = attn_mask.unflatten(0, [batch, self.num_heads])
        if key_padding_mask is not None:
            key_padding_mask = key_padding_mask.reshape(batch, 1, 1, key_padding_mask.size(-1))
        masks = [attn_mask, key_padding_mask]
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not (query is key and key is value) and offsets is None:
                key, value = _blank_hidden(self, query, key, value, masks, is_causal)
        q, k, v = [self._tiled_heads_first(x) for x in self._tiled_project(query, key, value)]
        if self.bias_k is not None or self.add_zero_attn:
            k, v, masks = self._tiled_append_keys(k, v, masks)

        out, weights = self._tiled_attend(q, k, v, masks, is_causal, need_weights, offsets, average)
        return self._tiled_merge_heads(out, query.dim() == 3), weights

    def _tiled_is_sharded(self) -> bool:
        """Its mask then covers one shard, and only the causal rule says what the others see."""
        if not torch.jit.is_scripting():
            return self._tiled_across_ranks is not None
        return False

    def _tiled_packs(self) -> bool:
        """Whether it can take sequences that lie end to end."""
        return self.bias_k is None and not self.add_zero_attn and not self._tiled_is_sharded()

    def _tiled_project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Query, key and value, each as `(..., H, D)`."""
        packed, bias = self.in_proj_weight, self.in_proj_bias
        heads, width = self.num_heads, self.head_dim
        inputs, counts = [query, key, value], [1, 1, 1]
        if packed is not None and key is value:  # one product then gives several of the three
            inputs, counts = ([query], [3]) if query is key else ([query, key], [1, 2])
        sizes = [count * heads * width for count in counts]
        if packed is not None:
            weights = _split(packed, sizes)
        else:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        biases = None if bias is None else _split(bias, sizes)
        results: list[Tensor] = []
        for i, x in enumerate(inputs):
            together = _linear(x, weights[i], None if biases is None else biases[i])
            if counts[i] == 1:
                results.append(torch.unflatten(together, -1, [heads, width]))
            else:
                results += torch.unflatten(together, -1, [counts[i], heads, width]).unbind(-3)
        return results

    def _tiled_heads_first(self, x: Tensor) -> Tensor:
        """A `(B, H, L, D)` view of a projection."""
        if x.dim() == 3:
            return x.unsqueeze(0).transpose(1, 2)
        return x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3)

    def _tiled_merge_heads(self, x: Tensor, batched: bool) -> Tensor:
        """The inverse, which is a view too: the kernels' results lie as their queries do."""
        x = x.transpose(1, 2) if self.batch_first or not batched else x.permute(2, 0, 1, 3)
        return (x if batched else x.squeeze(0)).flatten(-2)

    def _tiled_append_keys(
        self, k: Tensor, v: Tensor, masks: list[Tensor | None]
    ) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """`add_bias_kv` and `add_zero_attn` each add a key that no mask hides."""
        keys, values = [k], [v]
        shape = [k.size(0), self.num_heads, 1, self.head_dim]
        bias_k, bias_v = self.bias_k, self.bias_v
        if bias_k is not None and bias_v is not None:
            keys.append(bias_k.to(k.dtype).view(shape[1:]).expand(shape))
            values.append(bias_v.to(v.dtype).view(shape[1:]).expand(shape))
        if self.add_zero_attn:
            keys.append(k.new_zeros(shape))
            values.append(v.new_zeros(shape))
        padded: list[Tensor | None] = []
        for mask in masks:
            padded.append(None if mask is None else F.pad(mask, [0, len(keys) - 1]))
        return torch.cat(keys, 2), torch.cat(values, 2), padded

    def _tiled_attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        masks: list[Tensor | None],
        causal: bool,
        need_weights: bool,
        offsets: list[Tensor] | None,
        average: bool,
    ) -> tuple[Tensor, Tensor | None]:
        dropout_p = float(self.dropout) if self.training else 0.0
        if not torch.jit.is_scripting():
            if self._tiled_across_ranks is not None:
                arguments = (q, k, v, masks, dropout_p, causal, need_weights, offsets)
                return self._tiled_across_ranks(*arguments), None
            if offsets is not None or not (need_weights or unfused.exporting()):
                problem = describe(q, k, v, masks, dropout_p, causal, offsets)
                return attend(problem)[0], None
            if (
                need_weights
                and is_plain(q)
                and native.serves((q, k, v, *masks))
                and not _torch.in_forward_mode()
            ):
                return attend_with_weights(
                    describe(q, k, v, masks, dropout_p, causal, None), average
                )
        out, weights = unfused.attention(q, k, v, masks, dropout_p, causal, need_weights)
        return out, weights.mean(1, keepdim=True) if average and weights is not None else weights


def _mask_or_hint(mask: Tensor | None, causal: bool, trusted: bool) -> tuple[Tensor | None, bool]:
    """As in torch, `is_causal` is a hint that the mask is causal, and only one of them is used."""
    if causal and (trusted or mask is None):
        return None, True
    return mask, False


def _split(x: Tensor, sizes: list[int]) -> list[Tensor]:
    """A split into one part would still cost the backward a copy."""
    return list(x.split(sizes)) if len(sizes) > 1 else [x]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.jit.is_scripting():
        return fusion.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def _learns_projection(module: MultiheadAttention) -> bool:
    packed = module.in_proj_weight
    separate = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    return needs_grad(separate if packed is None else [packed])


def own_inputs(module: MultiheadAttention, *inputs: Tensor) -> list[Tensor]:
    """Copies of the inputs that torch's module copies, as `x += attention(x, x, x)[0]` needs.

    Torch puts the tokens first, and its projection then saves a contiguous copy.
    """

    def own(x: Tensor) -> Tensor:
        if not is_plain(x) or x.is_nested or x.dim() != 3:
            return x
        return x if (x.transpose(0, 1) if module.batch_first else x).is_contiguous() else x.clone()

    if not torch.is_grad_enabled() or not _learns_projection(module):
        return list(inputs)
    copies: list[Tensor] = []
    for index, x in enumerate(inputs):
        copies.append(copies[-1] if index > 0 and x is inputs[index - 1] else own(x))
    return copies


def _blank_hidden(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor | None],
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Key and value with zeros for the tokens that no query sees.

    The projection's gradient multiplies those by zero, which would let NaN in padding through.
    """
    if not torch.is_grad_enabled() or unfused.exporting() or not _learns_projection(module):
        return key, value
    if module._tiled_is_sharded():
        masks, causal = masks[1:], False
    along = 1 if key.dim() == 3 and module.batch_first else 0
    hidden = masking.hidden_keys(masks, causal, query.shape[along], key.shape[along], key.device)
    if hidden is None:
        return key, value
    if along == 0:
        hidden = hidden.T if key.dim() == 3 else hidden[0]
    blanked = key.masked_fill(hidden[..., None], 0)
    return blanked, blanked if value is key else value.masked_fill(hidden[..., None], 0)


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks: list[Tensor | None],
    dropout_p: float,
    causal: bool,
    offsets: list[Tensor] | None,
) -> Problem:
    """A module's heads and masks as a problem."""
    kernel_types = (torch.bool, torch.float32, q.dtype)
    given = [m if m.dtype in kernel_types else m.to(q.dtype) for m in masks if m is not None]
    return Problem(
        q,
        k,
        v,
        given[0] if given else None,
        given[1] if len(given) > 1 else None,
        cu_seq_q=None if offsets is None else checks.offsets("offsets", offsets[0]),
        cu_seq_k=None if offsets is None else checks.offsets("offsets", offsets[1]),
        dropout_p=checks.probability("dropout", dropout_p),
        right=0 if causal else UNBOUNDED,
        true_blocks=True,
    )


def refuse_masks(*masks: Tensor | None) -> None:
    if any(mask is not None for mask in masks):
        raise ArgumentError("nested tensors take no mask")


def _forward_nested(
    module: MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    average_attn_weights: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    q = nested.pack("query", query)
    k = q if key is query else nested.pack("key", key)
    v = k if value is key else nested.pack("value", value)
    nested.check_same_lengths(k, v)
    refuse_masks(key_padding_mask, attn_mask)
    if not need_weights and (module._tiled_packs() or module._tiled_is_sharded()):
        out, _ = module._tiled_before_projection(
            q.values, k.values, v.values, None, False, None, is_causal, [q.offsets, k.offsets]
        )
        return q.nest(fusion.apply(module.out_proj, out)), None

    (query, is_query), (key, is_key), (value, _) = q.padded(), k.padded(), v.padded()
    if not module.batch_first:
        query, key, value = query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1)
    out, weights = MultiheadAttention.forward(
        module, query, key, value, ~is_key, need_weights, None, average_attn_weights, is_causal
    )
    if weights is not None:
        weights = weights * (is_query if average_attn_weights else is_query[:, None])[..., None]
    return q.nest((out if module.batch_first else out.transpose(0, 1))[is_query]), weights


def check_inputs(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
) -> Tensor | None:
    """Returns `attn_mask`, with a dimension for the heads if it has one matrix per sample."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.dense_tensor(name, tensor)
    if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
        raise ArgumentError(
            f"all need 2 or all 3 dimensions, but {checks.shapes(query, key, value)}"
        )
    widths = (module.embed_dim, module.kdim, module.vdim)
    if not match((query.shape[-1], key.shape[-1], value.shape[-1]), widths):
        raise ArgumentError(f"the widths must be {widths}, but {checks.shapes(query, key, value)}")
    along = 1 if query.dim() == 3 and module.batch_first else 0
    batch = (query.shape[1 - along],) if query.dim() == 3 else ()
    if not match(key.shape[:-1], value.shape[:-1]) or (
        batch and not match(batch, [key.shape[1 - along]])
    ):
        raise ArgumentError(f"batch sizes or lengths differ: {checks.shapes(query, key, value)}")
    scores = (query.shape[along], key.shape[along])
    heads = module.num_heads * (batch[0] if batch else 1)
    _check_mask("key_padding_mask", key_padding_mask, query, [(*batch, scores[1])])
    if batch and not module.training and isinstance(attn_mask, Tensor):  # noqa: SIM102
        if surely_equal(attn_mask.shape, (*batch, *scores)):  # torch's inference path takes these
            _check_mask("attn_mask", attn_mask, query, [(*batch, *scores)])
            return attn_mask[:, None]
    _check_mask("attn_mask", attn_mask, query, [scores, (heads, *scores)])
    return attn_mask


def _check_mask(
    name: str, mask: Tensor | None, query: Tensor, shapes: list[tuple[int, ...]]
) -> None:
    if mask is None:
        return
    checks.dense_tensor(name, mask)
    checks.same_device(name, mask, query)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentError(f"{name} must be boolean or floating-point, not {mask.dtype}")
    if not any(match(mask.shape, shape) for shape in shapes):
        expected = " or ".join(map(str, shapes))
        raise ArgumentError(f"{name} must have shape {expected}, not {tuple(mask.shape)}")
