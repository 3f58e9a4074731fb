"""The parts from which the encoder and decoder layers are made.

Each block takes its input and the residual to add to its result. It is fused where that cannot
change the answer, and otherwise calls the method that torch's layer has for it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from flash_ext.modules import fusion, masking, unfused
from flash_ext.modules.attention import MultiheadAttention, own_inputs
from flash_ext.modules.tokens import Tokens

Block = Callable[[Tensor, Tensor], Tensor]

# As they are at import, so that a class which is patched later is called again.
_ATTENTION = MultiheadAttention.forward
_TORCHS_BLOCKS = {
    name: [
        getattr(kind, name, None)
        for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
    ]
    for name in ("_sa_block", "_mha_block", "_ff_block")
}


def with_norm(layer: Any, norm: nn.Module, x: Tensor, block: Block) -> Tensor:
    return block(norm(x), x) if layer.norm_first else norm(block(x, x))


def _may_fuse(layer: nn.Module, block: str) -> bool:
    """Whether that method of torch's layer is still torch's own."""
    stock = getattr(type(layer), block) in _TORCHS_BLOCKS[block] and block not in layer.__dict__
    return stock and not unfused.exporting()


def has_stock_attention(layer: nn.Module, attention: Any, block: str = "_sa_block") -> bool:
    stock = type(attention) is MultiheadAttention and MultiheadAttention.forward is _ATTENTION
    return stock and fusion.unhooked(attention) and _may_fuse(layer, block)


def works_by_token(layer: nn.Module, *norms: nn.Module) -> bool:
    """Whether nothing but attention looks across tokens, as far as we can tell."""
    by_token = all(isinstance(norm, (nn.LayerNorm, nn.RMSNorm, nn.Identity)) for norm in norms)
    return by_token and _may_fuse(layer, "_ff_block")


def as_floats(mask: Tensor | None, like: Tensor) -> Tensor | None:
    """Torch's encoder layer hands its masks on as floats, which users' code may rely on."""
    return None if mask is None else unfused.additive(mask, like.dtype)


def attention(
    layer: Any, tokens: Tokens, memory: Tokens | None, mask: Tensor | None, causal: bool
) -> Block:
    """Self-attention, or with `memory` the decoder's cross-attention."""
    module, dropout, method = layer.self_attn, layer.dropout1, "_sa_block"
    if memory is not None:
        module, dropout, method = layer.multihead_attn, layer.dropout2, "_mha_block"
    source = tokens if memory is None else memory
    stock = has_stock_attention(layer, module, method)

    def fused(x: Tensor, keys: Tensor, residual: Tensor, *rest: Any) -> Tensor:
        query = x if layer.norm_first else own_inputs(module, x)[0]
        key = query if memory is None else own_inputs(module, keys)[0]
        heads, _ = module._tiled_before_projection(query, key, key, *rest)
        return fusion.apply(module.out_proj, heads, dropout, residual=residual)

    def packed(x: Tensor, residual: Tensor) -> Tensor:
        keys = x if memory is None else memory.values
        return fused(x, keys, residual, None, False, None, causal, [tokens.offsets, source.offsets])

    def padded(x: Tensor, residual: Tensor) -> Tensor:
        x, residual, padding = tokens.spread(x), tokens.spread(residual), source.padding
        keys = x if memory is None else memory.whole()
        if stock:
            return tokens.gather(fused(x, keys, residual, padding, False, mask, causal))
        masks = [mask, padding]
        if isinstance(layer, nn.TransformerEncoderLayer):
            masks = [as_floats(each, x) for each in masks]
        inputs = [x] if memory is None else [x, keys]
        return tokens.gather(residual + getattr(layer, method)(*inputs, *masks, is_causal=causal))

    if not stock or tokens.offsets is None or source.offsets is None or not module._tiled_packs():
        return padded
    # Packing moves the positions, which keeps the causal rule true only within one sequence.
    if memory is not None:
        return packed if mask is None and not (causal and tokens.length) else padded
    return packed if mask is None or (causal and masking.is_causal(mask, tokens.length)) else padded


def feed_forward(layer: Any, dropout: nn.Module) -> Block:
    def block(x: Tensor, residual: Tensor) -> Tensor:
        if not _may_fuse(layer, "_ff_block"):
            return residual + layer._ff_block(x)
        x = fusion.apply(layer.linear1, x, layer.dropout, activation=layer.activation)
        return fusion.apply(layer.linear2, x, dropout, residual=residual)

    return block
