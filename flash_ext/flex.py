"""`flex_attention`, with a backward."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flash_ext._arguments import block_masks, calls, options
from flash_ext._arguments.recorded import eagerly
from flash_ext._arguments.score_mods import attend_modified
from flash_ext._ops.attention_function import attend
from flash_ext.errors import ArgumentError

__all__ = ["flex_attention"]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Replaces `torch.nn.attention.flex_attention.flex_attention`. It needs no compilation.

    Args:
        query: `(B, H, L, D)`.
        key: `(B or 1, H or fewer, S, D)`.
        value: `(B or 1, H or fewer, S, Dv)`.
        score_mod: `score_mod(score, batch, head, query index, key index)` gives a new score. The
            tensors that it captures get gradients. It runs in torch operators, a block at a time.
        block_mask: A `BlockMask`. Its empty blocks cost nothing, and only its partial ones evaluate
            `mask_mod`, once for all calls that share it.
        scale: Defaults to `1 / sqrt(D)`.
        enable_gqa: Lets consecutive query heads share a head of key and value.
        return_lse: Also returns the `(B, H, L)` logsumexp.
        kernel_options: Ignored: they tune torch's kernels, and change no result.
        return_aux: An `AuxRequest` for the logsumexp, which then comes in an `AuxOutput`.
    """
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise ArgumentError("return_aux can ask only for lse, and not together with return_lse")
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)
    fields = options.problem_fields(scale=scale, return_lse=wants_lse)
    problem, dtype = calls.describe((query, key, value), enable_gqa, fields)
    if problem.query.dim() != 4:
        raise ArgumentError(f"query must be (B, H, L, D), not {tuple(query.shape)}")
    blocks = None if block_mask is None else eagerly(block_masks.blocks_of)(block_mask, problem)
    if score_mod is not None and problem.query.shape[:3].numel() * problem.key.shape[2] > 0:
        out, lse = eagerly(attend_modified)(problem, score_mod, blocks)
    elif blocks is not None:
        out, lse = attend(problem._replace(block_map=blocks.map, block_pool=blocks.pool))
    else:
        out, lse = attend(problem)
    out = out.to(dtype)
    if return_aux is None:
        return (out, lse.squeeze(-1)) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput  # loaded, since its request is here

    return out, AuxOutput(lse=lse.squeeze(-1) if wants_lse else None)
