"""Generates what the Vulkan back end is built from: the API's header, and SPIR-V from Slang."""

import contextlib
import io
import os
import subprocess
from pathlib import Path

from tools import spirv
from tools.toolchains import ToolMissingError, package_folder

SHADERS = Path(__file__).resolve().parent.parent / "csrc/vulkan/shaders"
TOOLS = [Path(__file__), Path(spirv.__file__)]

EXTENSIONS = [
    "KHR_cooperative_matrix",
    "KHR_shader_bfloat16",
    "KHR_pipeline_executable_properties",
    "KHR_portability_enumeration",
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


def generate_header(folder: Path) -> None:
    """Writes vulkan_core.h from Khronos's registry, so that the build needs no SDK."""
    registry_folder, header = package_folder("vulkan_object"), folder / "vulkan_core.h"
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


def compile_shader(compiler: str, module: str, flavour: str, target: str) -> None:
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
    unfinished = Path(target).with_suffix(".tmp")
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


def find_compiler() -> Path:
    """PyPI's has no build for macOS, so SLANGC can name another."""
    compiler = Path(os.environ.get("SLANGC") or package_folder("slangtorch") / "bin/slangc")
    try:
        subprocess.run([compiler, "-v"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolMissingError(
            f"the shader compiler did not run when flash_ext was built ({error})"
        ) from error
    return compiler
