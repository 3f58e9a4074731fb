"""Loads the native extension, which registers the CPU kernels of our operators."""

import os
import warnings

import torch  # noqa: F401  (loads the libraries that the extension links to)

from flash_ext.errors import ArgumentError

load_error: str | None = None
"""Why the extension is missing, or None if it loaded."""

try:
    import flash_ext._C as _C
except ImportError as error:
    load_error = str(error)
    warnings.warn(
        f"flash_ext could not load its native extension ({error}). Attention on the CPU falls back "
        "to a slower version in plain torch operators. Reinstall the package to rebuild it.",
        RuntimeWarning,
        stacklevel=1,
    )
else:
    if forced := os.environ.get("FLASH_EXT_ISA"):
        try:
            _C.select_isa(forced)
        except ValueError as error:
            raise ArgumentError(f"FLASH_EXT_ISA: {error}") from None
