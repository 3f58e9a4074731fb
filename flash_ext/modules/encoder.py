"""`nn.TransformerEncoderLayer` on our kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flash_ext._arguments import checks, nested
from flash_ext.modules import fusion, fx, masking, unfused
from flash_ext.modules.attention import MultiheadAttention, own_inputs, packs


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """Torch's layer, with its arguments and its `state_dict`, faster and in linear memory.

    Training and eval run the same code. `is_causal` needs no mask.
    """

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
    ) -> None:
        super().__init__(
            d_model,
            nhead,
            dim_feedforward,
            dropout,
            activation,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
            device,
            dtype,
        )
        # A new module would draw its weights again, and the seed would no longer give torch's.
        self.self_attn.__class__ = MultiheadAttention

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if not torch.jit.is_scripting():
            if fx.is_symbolic(src):
                return fx.call_as_leaf(self, src, src_mask, src_key_padding_mask, is_causal)
            if not (isinstance(src, Tensor) and src.is_nested):
                checks.dense_tensor("src", src)
            elif _runs_packed(self, src_mask, src_key_padding_mask):
                x, offsets, nest = nested.pack("src", src)
                return nest(self._tiled_blocks(x, None, None, is_causal, [offsets, offsets]))
        return self._tiled_blocks(src, src_mask, src_key_padding_mask, is_causal, None)

    def _tiled_blocks(
        self,
        x: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        causal: bool,
        offsets: list[Tensor] | None,
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this exact form)
            if causal and mask is not None and masking.layer_ignores_hint(self, x):
                causal = False
        if self.norm_first:
            x = self._tiled_add_attention(x, self.norm1(x), mask, padding, causal, offsets)
            return self._tiled_add_feed_forward(x, self.norm2(x))
        x = self.norm1(self._tiled_add_attention(x, x, mask, padding, causal, offsets))
        return self.norm2(self._tiled_add_feed_forward(x, x))

    def _tiled_add_attention(
        self,
        residual: Tensor,
        x: Tensor,
        mask: Tensor | None,
        padding: Tensor | None,
        causal: bool,
        offsets: list[Tensor] | None,
    ) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if _has_stock_attention(self):
                attention: Any = self.self_attn
                x = x if self.norm_first else own_inputs(attention, x, x, x)[0]
                x, _ = attention._tiled_before_projection(
                    x, x, x, padding, False, mask, causal, offsets
                )
                return fusion.apply(attention.out_proj, x, self.dropout1, residual=residual)
        mask, padding = _as_floats(mask, x), _as_floats(padding, x)
        return residual + self._sa_block(x, mask, padding, is_causal=causal)

    def _tiled_add_feed_forward(self, residual: Tensor, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if _may_fuse(self, "_ff_block"):
                x = fusion.apply(self.linear1, x, self.dropout, activation=self.activation)
                return fusion.apply(self.linear2, x, self.dropout2, residual=residual)
        return residual + self._ff_block(x)


_ATTENTION = MultiheadAttention.forward
_BLOCKS = {name: getattr(nn.TransformerEncoderLayer, name) for name in ("_sa_block", "_ff_block")}


def _may_fuse(layer: nn.Module, block: str) -> bool:
    """Whether that method of torch's layer is still torch's own."""
    stock = getattr(type(layer), block) is _BLOCKS[block] and block not in layer.__dict__
    return stock and not unfused.exporting()


def _has_stock_attention(layer: TransformerEncoderLayer) -> bool:
    attention = layer.self_attn
    stock = type(attention) is MultiheadAttention and MultiheadAttention.forward is _ATTENTION
    return stock and fusion.unhooked(attention) and _may_fuse(layer, "_sa_block")


def _runs_packed(layer: TransformerEncoderLayer, *masks: Tensor | None) -> bool:
    """Only attention looks across tokens, and only ours knows where a packed sequence ends."""
    return _has_stock_attention(layer) and packs(layer.self_attn, *masks)  # type: ignore[arg-type]


def _as_floats(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """Torch's layer hands its masks on as floats, which users' code below it may rely on."""
    return None if mask is None else unfused.additive(mask, like.dtype)
