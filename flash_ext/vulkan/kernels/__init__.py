"""Operators that are written in other operators, and so need no shader of their own.

Importing this package registers them.
"""

from flash_ext.vulkan.kernels import decomposed, sampling, scaling, selection, statistics, windows

__all__ = ["decomposed", "sampling", "scaling", "selection", "statistics", "windows"]
