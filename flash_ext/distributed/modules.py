"""Makes a model's attention modules work on shards of the sequence."""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from torch import distributed as dist

from flash_ext._problem import Problem
from flash_ext.distributed import functional
from flash_ext.distributed.sharding import Layout, check_layout
from flash_ext.errors import ArgumentError
from flash_ext.modules.attention import MultiheadAttention, describe
from flash_ext.modules.masking import is_causal
from flash_ext.modules.shard_dropout import ShardDropout

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class _AcrossRanks:
    group: Any
    layout: Layout

    def __deepcopy__(self, memo: Any) -> "_AcrossRanks":
        return self  # a process group cannot be copied

    def rank(self) -> int:
        return dist.get_rank(self.group)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        masks: list[Tensor | None],
        dropout_p: float,
        causal: bool,
        need_weights: bool,
        offsets: Any,
    ) -> Tensor:
        def checked() -> Problem:
            attn_mask, padding = masks
            if need_weights or offsets is not None:
                raise ArgumentError(
                    "a sequence-parallel module needs need_weights=False and dense tensors"
                )
            if attn_mask is not None and not (
                causal and is_causal(attn_mask.detach(), q.shape[-2])
            ):
                raise ArgumentError(
                    "a sequence-parallel module takes is_causal and key padding, "
                    "but no attn_mask other than the causal one"
                )
            return describe(q, k, v, [padding], dropout_p, causal, None)

        return functional.attend_across_ranks(checked, self.group, self.layout)


def sequence_parallel(model: Model, group: Any = None, *, layout: Layout = "contiguous") -> Model:
    """Makes every `flash_ext` attention in `model` attend across the shards that `group` holds.

    Each rank then feeds the model its shard of the tokens, and of any padding mask. A parameter's
    gradient is the sum of the ranks', which `DistributedDataParallel` can take. Dropout modules
    draw a pattern of their own on each rank, even from the same seed. Returns `model`.
    """
    check_layout(layout)
    found = {name: m for name, m in model.named_modules() if isinstance(m, nn.MultiheadAttention)}
    if not found:
        raise ArgumentError("the model has no attention module")
    for name, module in found.items():
        if not isinstance(module, MultiheadAttention):
            raise ArgumentError(
                f"{name} is torch's, and would see one shard: call flash_ext.convert first"
            )
        if module.bias_k is not None or module.add_zero_attn:
            raise ArgumentError(
                f"{name} has add_bias_kv or add_zero_attn, which every rank would repeat"
            )
    ranks = _AcrossRanks(group, layout)
    for module in found.values():
        module._tiled_across_ranks = ranks  # type: ignore[assignment]
    for part in model.modules():
        # Dropout1d and its kin drop whole channels, which the shards have to agree on.
        if isinstance(part, (nn.Dropout, nn.AlphaDropout)):
            part.forward = ShardDropout(part, ranks.rank)  # type: ignore[method-assign]
    return model
