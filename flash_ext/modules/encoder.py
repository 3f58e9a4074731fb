"""`nn.TransformerEncoderLayer` on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flash_ext._arguments import checks
from flash_ext.modules import blocks, fx, masking, tokens
from flash_ext.modules.attention import MultiheadAttention, check_inputs, refuse_masks


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """Torch's layer, with its arguments and its `state_dict`, faster and in linear memory.

    Training and eval run the same code. `is_causal` needs no mask. With `skip_padding`, the tokens
    that `src_key_padding_mask` hides are not computed, and give zeros.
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
        # A new module would draw its weights again, and the seed would no longer give torch's.
        self.self_attn.__class__ = MultiheadAttention
        self.skip_padding = checks.flag("skip_padding", skip_padding)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        padding = src_key_padding_mask
        if not torch.jit.is_scripting():
            if fx.is_symbolic(src):
                return fx.call_as_leaf(self, src, src_mask, padding, is_causal)
            return _forward(self, src, src_mask, padding, is_causal)

        # TorchScript gets torch's own blocks, and they get masks of floats.
        x, mask, bias = src, blocks.as_floats(src_mask, src), blocks.as_floats(padding, src)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), mask, bias, is_causal=is_causal)
            x = x + self._ff_block(self.norm2(x))
        else:
            x = self.norm1(x + self._sa_block(x, mask, bias, is_causal=is_causal))
            x = self.norm2(x + self._ff_block(x))
        if hasattr(self, "skip_padding"):  # noqa: SIM102  (TorchScript needs the two apart)
            if self.skip_padding and padding is not None:
                x = x.masked_fill(masking.padded_rows(padding, self.self_attn.batch_first), 0)
        return x


def _forward(
    layer: TransformerEncoderLayer,
    src: Tensor,
    mask: Tensor | None,
    padding: Tensor | None,
    causal: bool,
) -> Tensor:
    own = _tokens(layer, src, mask, padding)
    if causal and mask is not None and own.offsets is None:
        causal = not masking.layer_ignores_hint(layer, src)
    x = own.values
    x = blocks.with_norm(layer, layer.norm1, x, blocks.attention(layer, own, None, mask, causal))
    x = blocks.with_norm(layer, layer.norm2, x, blocks.feed_forward(layer, layer.dropout2))
    return own.result(x)


def _tokens(layer: Any, src: Any, mask: Tensor | None, padding: Tensor | None) -> tokens.Tokens:
    attention = layer.self_attn
    if getattr(src, "is_nested", False):
        refuse_masks(mask, padding)
        # Only our own attention knows where a packed sequence ends.
        if blocks.has_stock_attention(layer, attention) and attention._tiled_packs():
            return tokens.NestedTokens("src", src)
        return tokens.Tokens(src, None)
    checks.dense_tensor("src", src)
    if not layer.skip_padding or padding is None:
        return tokens.Tokens(src, padding)
    check_inputs(attention, src, src, src, padding, mask)
    by_token = blocks.works_by_token(layer, layer.norm1, layer.norm2)
    return tokens.without_padding([(src, padding)], attention.batch_first, by_token)[0]
