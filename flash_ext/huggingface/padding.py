"""`skip_padding` for transformers' encoders: each layer runs on the real tokens, end to end."""

from typing import Any

import torch
from torch import Tensor, nn

from flash_ext import _torch
from flash_ext._arguments.padding import Packing
from flash_ext._patch import ForwardPatch
from flash_ext.huggingface.lazy_mask import LazyMask

LAYERS = {
    "albert": "AlbertLayer",
    "bert": "BertLayer",
    "bert_generation": "BertGenerationLayer",
    "camembert": "CamembertLayer",
    "data2vec": "Data2VecTextLayer",
    "distilbert": "TransformerBlock",
    "electra": "ElectraLayer",
    "ernie": "ErnieLayer",
    "mobilebert": "MobileBertLayer",
    "modernbert": "ModernBertEncoderLayer",
    "nomic_bert": "NomicBertLayer",
    "roberta": "RobertaLayer",
    "roberta_prelayernorm": "RobertaPreLayerNormLayer",
    "roc_bert": "RoCBertLayer",
    "xlm_roberta": "XLMRobertaLayer",
    "xlm_roberta_xl": "XLMRobertaXLLayer",
}
"""By model, the layers in which only attention looks across tokens."""


def is_encoder_layer(module: nn.Module) -> bool:
    package, _, path = type(module).__module__.partition(".models.")
    listed = package == "transformers" and LAYERS.get(path.split(".")[0]) == type(module).__name__
    return listed and not getattr(module, "is_decoder", False)


class SkipPadding(ForwardPatch):
    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.module()
        forward = type(layer).forward
        if attention_mask is None:
            return forward(layer, hidden_states, attention_mask, *args, **kwargs)
        padded, is_all_it_hides = _padding_of(attention_mask)
        if padded is None:
            return forward(layer, hidden_states, attention_mask, *args, **kwargs)
        length = hidden_states.shape[1]  # the mask may also cover a prefix of keys
        packs = (
            is_all_it_hides and padded.shape[1] == length and not _needs_rows(layer, args, kwargs)
        )
        if not packs or (on_host := padded.cpu()).all():
            out = forward(layer, hidden_states, attention_mask, *args, **kwargs)
            return _on_first(out, lambda states: states.masked_fill(padded[:, -length:, None], 0))

        batch = hidden_states.shape[0]
        packing = Packing(on_host.expand(batch, -1), hidden_states.device)

        def pack(tensor: Tensor) -> Tensor:
            return packing.pack(tensor.expand(batch, *tensor.shape[1:]))[None]

        kwargs.update(cu_seq_lens_q=packing.offsets, cu_seq_lens_k=packing.offsets)
        if (rotations := kwargs.get("position_embeddings")) is not None:
            kwargs["position_embeddings"] = tuple(map(pack, rotations))
        out = forward(layer, pack(hidden_states), None, *args, **kwargs)
        return _on_first(out, lambda states: packing.unpack(states[0]))


def _on_first(out: Any, function: Any) -> Any:
    return (function(out[0]), *out[1:]) if isinstance(out, tuple) else function(out)


def _needs_rows(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether something else in this call goes by the batch's shape."""
    chunked = getattr(layer, "chunk_size_feed_forward", 0) > 0
    # PEFT's hooks can give each row an adapter of its own.
    hooked = any(_torch.has_pre_hooks(part) for part in layer.modules() if part is not layer)
    return chunked or hooked or any(arg is not None for arg in (*args, kwargs.get("cu_seq_lens_q")))


def _padding_of(mask: Tensor) -> tuple[Tensor | None, bool]:
    """`(B, L)`, True for padding, and whether packed sequences can do without the mask."""
    rule = mask.rule() if isinstance(mask, LazyMask) and not _torch.is_recording_graph() else None
    if rule is not None and rule.mask is None:
        return None, False
    if rule is None or rule.mask is None or rule.mask.shape[1:3] != (1, 1):
        if mask.dim() == 2:  # flash attention's
            return mask == 0, False
        kept = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
        return ~kept.any(2).any(1), False
    padded = ~rule.mask[:, 0, 0]
    if rule.causal or rule.starts or not _torch.is_readable(padded):
        return padded, False
    # A window counts positions, so the padding must not lie between tokens.
    kept = ~padded.cpu()
    starts = kept[:, 1:] & ~kept[:, :-1]
    return padded, rule.window is None or bool((starts.sum(1) + kept[:, 0] <= 1).all())
