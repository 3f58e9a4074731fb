"""`override_sdpa`, which sends torch's own attention calls to our kernels."""

import contextlib
import threading
from collections.abc import Iterator

from torch.compiler import config as compiler
from torch.nn import attention

from flash_ext._override import kernels, switch


class _Override:
    """One user's hold on the override, which lasts until the last is removed."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        with self._lock:
            kernels.install()
            compiler.cache_key_tag += kernels.CACHE_TAG
            switch.hold(self)

    def remove(self) -> None:
        with self._lock:
            compiler.cache_key_tag = compiler.cache_key_tag.removesuffix(kernels.CACHE_TAG)
            switch.release(self)


@contextlib.contextmanager
def override_sdpa() -> Iterator[None]:
    """Runs torch's `scaled_dot_product_attention` on our CPU kernels, whoever calls it.

    It applies to the whole process, nests, and is safe between threads. For the same without a
    `with` block, call `torch.nn.attention.activate_flash_attention_impl("flash_ext")`.
    """
    override = _Override()
    try:
        yield
    finally:
        override.remove()


attention.register_flash_attention_impl("flash_ext", register_fn=_Override)
