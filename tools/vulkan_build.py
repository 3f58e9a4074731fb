"""Generates what the Vulkan back end is built from: the API's header, and SPIR-V from Slang."""

import contextlib
import importlib.util
import io
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import spirv

SHADERS = Path(__file__).resolve().parent.parent / "csrc/vulkan/shaders"

EXTENSIONS = [
    "KHR_cooperative_matrix",
    "KHR_shader_bfloat16",
    "KHR_pipeline_executable_properties",
    "EXT_memory_budget",
    "NV_shader_sm_builtins",
    "AMD_shader_core_properties2",
]

FLAVOURS = {
    "float32": ["-DFLOAT32"],
    "float64": ["-DFLOAT64"],
    "int64": ["-DINT64"],
    "float16_matrix": ["-DFLOAT32", "-DMATRIX_ELEMENT=half"],
    "bfloat16_matrix": ["-DFLOAT32", "-DMATRIX_ELEMENT=BFloat16"],
}
_FLOATS = ["float32", "float64"]
_MATRICES = ["float16_matrix", "bfloat16_matrix"]
_TILED = [*_FLOATS, *_MATRICES]
MODULES = {
    **dict.fromkeys(["elementwise", "elementwise_chain", "reduce"], (*_FLOATS, "int64")),
    **dict.fromkeys(["scan", "sort", "accumulate"], (*_FLOATS, "int64")),
    **dict.fromkeys(["elementwise_rare", "adam"], tuple(_FLOATS)),
    **dict.fromkeys(
        ["rows", "epilogue", "matvec", "attention_rows", "attention_cover", "idle_runs"],
        tuple(_FLOATS),
    ),
    **dict.fromkeys(["matmul", "attention_forward", "attention_backward"], tuple(_TILED)),
    **dict.fromkeys(["attention_forward_apart", "attention_backward_apart"], tuple(_TILED)),
    "layout_check": tuple(_MATRICES),
}
# A module whose name ends in one of these is its source compiled with a definition.
_VARIANTS = {"apart": "-DATTEMPTS_APART", "chain": "-DCHAIN", "rare": "-DRARE"}


class ToolMissingError(Exception):
    """A package that the Vulkan build needs is not installed."""


def _package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ToolMissingError(f"the package {name} was not installed when flash_ext was built")
    return Path(spec.origin).parent


def generate_header(folder: Path) -> None:
    """Writes vulkan_core.h from Khronos's registry, so that the build needs no SDK."""
    registry_folder, header = _package_folder("vulkan_object"), folder / "vulkan_core.h"
    if header.exists() and header.stat().st_mtime > Path(__file__).stat().st_mtime:
        return
    from vulkan_object import cgenerator, reg, vkconventions

    folder.mkdir(parents=True, exist_ok=True)
    extensions = f"^VK_({'|'.join(EXTENSIONS)})$"
    options = cgenerator.CGeneratorOptions(
        conventions=vkconventions.VulkanConventions(),
        filename=header.name,
        directory=str(folder),
        apiname="vulkan",
        addExtensions=extensions,
        emitExtensions=extensions,
        prefixText=[
            "#include <stddef.h>",
            "#include <stdint.h>",
            "#define VKAPI_PTR",
            "#define VK_NO_PROTOTYPES",
        ],
        protectProto="#ifndef",
        protectProtoStr="VK_NO_PROTOTYPES",
        apientryp="VKAPI_PTR *",
    )
    with contextlib.redirect_stderr(io.StringIO()):
        registry = reg.Registry(cgenerator.COutputGenerator(diagFile=None), options)
        registry.loadFile(str(registry_folder / "vk.xml"))
        registry.apiGen()
    (folder / "vk_platform.h").touch()


def _compile(compiler: Path, module: str, flavour: str, target: Path) -> None:
    # The packaged compiler has no optimiser; drivers optimise after specialisation anyway.
    # From SPIR-V 1.4 on it copies structures with OpCopyLogical, which Mesa 22 rejects.
    version = "spirv_1_6" if flavour.endswith("matrix") else "spirv_1_3"
    flags = ["-target", "spirv", "-profile", version, "-O0", "-fvk-use-scalar-layout"]
    # 41012 lists the capabilities used, and 41017 objects to functions that a shader never calls.
    # 41035 cannot see that a loop to a specialisation constant fills an array.
    flags += ["-warnings-disable", "41012,41017,41035", "-warnings-as-errors", "all"]
    stem, _, ending = module.rpartition("_")
    flags += [_VARIANTS[ending]] if ending in _VARIANTS else []
    source = SHADERS / f"{stem if ending in _VARIANTS else module}.slang"
    unfinished = target.with_suffix(".tmp")
    subprocess.run([compiler, source, *FLAVOURS[flavour], *flags, "-o", unfinished], check=True)
    code = spirv.Module(unfinished.read_bytes())
    code.drop_source_language()
    code.straighten_loops()
    if flavour.endswith("matrix"):
        code.specialise_matrix_shapes()
        code.order_shared_memory()
        code.scope_large_functions()
    unfinished.write_bytes(code.to_bytes())
    unfinished.replace(target)


def compile_shaders(folder: Path) -> None:
    compiler = _package_folder("slangtorch") / "bin/slangc"
    try:
        subprocess.run([compiler, "-v"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolMissingError(
            f"the shader compiler did not run when flash_ext was built ({error})"
        ) from error
    newest = max(
        path.stat().st_mtime
        for path in [Path(__file__), Path(spirv.__file__), *SHADERS.rglob("*.*")]
    )
    folder.mkdir(parents=True, exist_ok=True)
    jobs = [(m, f, folder / f"{m}.{f}.spv") for m, flavours in MODULES.items() for f in flavours]
    stale = [job for job in jobs if not job[2].exists() or job[2].stat().st_mtime < newest]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: _compile(compiler, *job), stale))
