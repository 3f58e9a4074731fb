import enum
from typing import Any

from torch import Tensor

class DeviceKind(enum.Enum):
    discrete = 0
    integrated = 1
    software = 2

class MatrixShape:
    m: int
    n: int
    k: int
    def __init__(self, m: int, n: int, k: int, /) -> None: ...

class MatrixLayout:
    transposed: bool
    handover: int
    def __init__(
        self, n_lanes: int, n_run: int, m_run: int, transposed: bool, handover: int, /
    ) -> None: ...

class Budget:
    registers: int
    shared_per_thread: int

class Limits:
    kind: DeviceKind
    shared_bytes: int
    max_threads: int
    subgroup: int
    multiprocessors: int
    float64: bool
    float16_matrix: MatrixShape | None
    bfloat16_matrix: MatrixShape | None
    layout: MatrixLayout | None
    keeps_subnormal_halves: bool
    budget: Budget
    backward_budget: Budget
    turns_tiles: bool
    work_per_submission: float
    few_shapes: bool
    chained_elements: int
    inspects_all: bool
    def __init__(self, other: Limits = ..., /) -> None: ...

class Adapter:
    name: str
    driver: str
    total_memory: int
    limits: Limits
    reports_budget: bool
    shares_graphics_queue: bool

def call(operator: str, arguments: tuple[Any, ...], /) -> tuple[Tensor | None, ...] | None: ...
def argument_names() -> list[str]: ...
def set_folders(shaders: str, cache: str, /) -> None: ...
def adapters() -> list[Adapter]: ...
def problems() -> str: ...
def is_too_late() -> bool: ...
def install() -> None: ...
def is_any_open() -> bool: ...
def is_forked() -> bool: ...
def current_device() -> int: ...
def set_device(index: int, /) -> None: ...
def finish() -> None: ...
def synchronize(index: int, /) -> None: ...
def empty_cache(index: int, /) -> None: ...
def set_memory_limit(index: int, size: int, /) -> None: ...
def statistics(index: int, /) -> dict[str, int]: ...
def fallback_counts() -> dict[str, int]: ...

# For the tests and `make gpu-compile`.

class CompiledShader:
    name: str
    variant: str
    flavour: str
    launches: int
    tiling: dict[str, int]
    statistics: dict[str, float]
    spills: float

class Chip:
    def __init__(
        self,
        vendor: int,
        is_mesa: bool = False,
        least_subgroup: int = 32,
        most_subgroup: int = 32,
        warps_per_multiprocessor: int = 0,
        has_mixed_sign_dot: bool = False,
        has_float8: bool = False,
    ) -> None: ...

def compiled_shaders(index: int, /) -> list[CompiledShader]: ...
def with_vendor_rules(limits: Limits, chip: Chip, /) -> Limits: ...
def spills_in(statistics: dict[str, float], /) -> float: ...
def set_limits(index: int, limits: Limits, /) -> None: ...
def checked_limits(index: int, /) -> Limits: ...
def simulate_spills(count: int, /) -> None: ...
def simulate_memory_budget(size: int, /) -> None: ...
def simulate_device_loss() -> None: ...
