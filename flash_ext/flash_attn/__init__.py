"""The interface of flash-attn 2 on our kernels. Code for that package changes only its import.

Or it changes nothing, after `install()`.
"""

import contextlib
import importlib.util
import sys

from flash_ext.flash_attn import bert_padding, flash_attn_interface, layers
from flash_ext.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"
"""The release of flash-attn whose interface this has. Model code compares it."""

__all__ = [
    "bert_padding",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "layers",
]


def install() -> bool:
    """Makes `import flash_attn` find this package, in this process. Returns whether it does.

    It changes nothing, and returns False, where the real flash-attn is installed.
    """
    if "flash_attn" not in sys.modules and importlib.util.find_spec("flash_attn") is None:
        # Early releases of transformers 5 fail on a flash_attn that no distribution owns.
        with contextlib.suppress(ImportError, AttributeError):
            checks = importlib.import_module("transformers.utils.import_utils")
            checks.PACKAGE_DISTRIBUTION_MAPPING["flash_attn"] = ["flash_ext"]
        for name, module in list(sys.modules.items()):
            if name == __name__ or name.startswith(f"{__name__}."):
                sys.modules[name.removeprefix("flash_ext.")] = module
    return sys.modules.get("flash_attn") is sys.modules[__name__]
