"""Attention over a sequence that is split between the ranks of a `torch.distributed` group."""

from flash_ext.distributed.functional import ring_attention
from flash_ext.distributed.modules import sequence_parallel
from flash_ext.distributed.sharding import shard, unshard

__all__ = ["ring_attention", "sequence_parallel", "shard", "unshard"]
