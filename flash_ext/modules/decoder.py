"""`nn.TransformerDecoderLayer` on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flash_ext._arguments import checks
from flash_ext.errors import ArgumentError
from flash_ext.modules import blocks, fx, masking, tokens
from flash_ext.modules.attention import MultiheadAttention, check_inputs, refuse_masks


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """Torch's layer, with its arguments and its `state_dict`, faster and in linear memory.

    `tgt_is_causal` needs no mask. With `skip_padding`, the tokens that the two key padding masks
    hide are not computed, and those of `tgt` give zeros.
    """

    skip_padding = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        skip_padding: bool = False,
    ) -> None:
        sizes, options = (d_model, nhead, dim_feedforward), (batch_first, norm_first, bias)
        super().__init__(*sizes, dropout, activation, layer_norm_eps, *options, device, dtype)
        self.self_attn.__class__ = self.multihead_attn.__class__ = MultiheadAttention
        self.skip_padding = checks.flag("skip_padding", skip_padding)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        padding, memory_padding = tgt_key_padding_mask, memory_key_padding_mask
        if not torch.jit.is_scripting():
            masks = (tgt_mask, memory_mask, padding, memory_padding)
            if fx.is_symbolic(tgt):
                return fx.call_as_leaf(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
            return _forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)

        # TorchScript gets torch's own blocks.
        x = tgt
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), tgt_mask, padding, tgt_is_causal)
            y = self.norm2(x)
            x = x + self._mha_block(y, memory, memory_mask, memory_padding, memory_is_causal)
            x = x + self._ff_block(self.norm3(x))
        else:
            x = self.norm1(x + self._sa_block(x, tgt_mask, padding, tgt_is_causal))
            y = self._mha_block(x, memory, memory_mask, memory_padding, memory_is_causal)
            x = self.norm2(x + y)
            x = self.norm3(x + self._ff_block(x))
        if hasattr(self, "skip_padding"):  # noqa: SIM102  (TorchScript needs the two apart)
            if self.skip_padding and padding is not None:
                x = x.masked_fill(masking.padded_rows(padding, self.self_attn.batch_first), 0)
        return x


def _forward(
    layer: TransformerDecoderLayer,
    tgt: Tensor,
    memory: Tensor,
    mask: Tensor | None,
    memory_mask: Tensor | None,
    padding: Tensor | None,
    memory_padding: Tensor | None,
    causal: bool,
    memory_causal: bool,
) -> Tensor:
    own, other = _tokens(layer, tgt, memory, padding, memory_padding, mask, memory_mask)
    if causal and mask is not None:
        causal = not masking.attention_ignores_hint(layer.self_attn, tgt, tgt, tgt, mask)
    x = own.values
    x = blocks.with_norm(layer, layer.norm1, x, blocks.attention(layer, own, None, mask, causal))
    across = blocks.attention(layer, own, other, memory_mask, memory_causal)
    x = blocks.with_norm(layer, layer.norm2, x, across)
    x = blocks.with_norm(layer, layer.norm3, x, blocks.feed_forward(layer, layer.dropout3))
    return own.result(x)


def _tokens(
    layer: Any, tgt: Any, memory: Any, padding: Any, memory_padding: Any, *masks: Tensor | None
) -> list[tokens.Tokens]:
    inputs = [(tgt, padding), (memory, memory_padding)]
    if getattr(tgt, "is_nested", False):
        refuse_masks(padding, memory_padding, *masks)
        modules = {"_sa_block": layer.self_attn, "_mha_block": layer.multihead_attn}
        if all(
            blocks.has_stock_attention(layer, m, n) and m._tiled_packs() for n, m in modules.items()
        ):
            nested = [tokens.NestedTokens("tgt", tgt), tokens.NestedTokens("memory", memory)]
            if tgt.size(0) != memory.size(0):
                raise ArgumentError(f"tgt has {tgt.size(0)} sequences, but memory {memory.size(0)}")
            return [*nested]
        return [tokens.Tokens(*each) for each in inputs]
    checks.dense_tensor("tgt", tgt)
    checks.dense_tensor("memory", memory)
    if not layer.skip_padding or (padding is None and memory_padding is None):
        return [tokens.Tokens(*each) for each in inputs]
    check_inputs(layer.self_attn, tgt, tgt, tgt, padding, masks[0])
    check_inputs(layer.multihead_attn, tgt, memory, memory, memory_padding, masks[1])
    by_token = blocks.works_by_token(layer, layer.norm1, layer.norm2, layer.norm3)
    return tokens.without_padding(inputs, layer.self_attn.batch_first, by_token)
