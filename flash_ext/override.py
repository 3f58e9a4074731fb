"""Sends torch's own SDPA calls on CPU tensors to our kernels."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from flash_ext.functional import scaled_dot_product_attention

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _would_be_unfused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
) -> bool:
    """Torch's result is then contiguous and may be changed in place, which callers can rely on."""
    if query.dim() != 4 or dropout_p > 0 or query.shape[-1] != value.shape[-1]:
        return True
    return query.shape[0] != key.shape[0] or (
        mask is not None and (mask.requires_grad or mask.dim() == 3)
    )


def sdpa_kernel(*arguments: Any, **options: Any) -> Tensor:
    """A kernel for `aten::scaled_dot_product_attention` that honours `sdpa_kernel(MATH)`."""
    # Despite its module, this flag is the one that torch's fused CPU kernel obeys.
    if torch.backends.cuda.flash_sdp_enabled():
        out = scaled_dot_product_attention(*arguments, **options)
        return (
            out.clone(memory_format=torch.contiguous_format)
            if _would_be_unfused(*arguments)
            else out
        )
    return _SDPA._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **options)


class _Override:
    """One user's hold on the override, which stays in place until the last is removed.

    The operator is replaced, and not the Python function, which `CausalBias` knows by identity and
    which models import by name. Torch's fused modules would bypass it, so they are switched off.
    """

    _lock = threading.Lock()
    _holders: set["_Override"] = set()  # noqa: RUF012
    _undo = contextlib.ExitStack()

    def __init__(self) -> None:
        with self._lock:
            if not self._holders:
                mha = torch.backends.mha
                self._undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
                library = self._undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
                for key in ("AutogradCPU", "CPU"):
                    library.impl(_SDPA, sdpa_kernel, key)
            self._holders.add(self)

    def remove(self) -> None:
        with self._lock:
            self._holders.discard(self)
            if not self._holders:
                self._undo.close()


@contextlib.contextmanager
def override_sdpa() -> Iterator[None]:
    """Runs torch's `scaled_dot_product_attention` on our CPU kernels, whoever calls it.

    It applies to the whole process, nests, and restores everything on exit. For the same without a
    `with` block, call `torch.nn.attention.activate_flash_attention_impl("flash_ext")`.
    """
    override = _Override()
    try:
        yield
    finally:
        override.remove()


attention.register_flash_attention_impl("flash_ext", register_fn=_Override)
