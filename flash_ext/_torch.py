"""Every private name of torch that this package uses.

Torch may drop any of them in a new release. Importing this module never fails for that reason:
a name that is missing raises an error that says so, when it is first called.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

Function = TypeVar("Function", bound=Callable[..., Any])


def _missing(path: str) -> Any:
    """A class, so that it can also stand in `isinstance` and among a class's bases."""

    def refuse(*_: Any, **__: Any) -> Any:
        raise RuntimeError(
            f"flash_ext needs {path.replace(':', '.')}, which torch {torch.__version__} does not "
            "have. Update flash_ext, or install torch 2.13."
        )

    return type("Missing", (), {"__new__": refuse, "apply": refuse})


def _find(path: str) -> Any:
    """`path` is "module:attribute"."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _missing(path)


def _needs(owner: str, *names: str) -> Callable[[Function], Function]:
    """Marks a function that reads these attributes of `owner`, or of its instances."""
    found = _find(owner)
    declared = getattr(found, "__annotations__", {})
    lacking = [name for name in names if not (hasattr(found, name) or name in declared)]
    return lambda function: _missing(f"{owner}.{lacking[0]}") if lacking else function


def probe(path: str) -> bool:
    """The answer of a function that only guides tuning, or False if it cannot give one."""
    try:
        return bool(_find(path)())
    except Exception:
        return False


# Modes, transforms and tracers

dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack")
in_function_mode = _find("torch._C:_is_torch_function_mode_enabled")
in_transform = _find("torch._C:_are_functorch_transforms_active")
is_tracing = _find("torch._C:_is_tracing")
is_profiling = _find("torch._C:_autograd._profiler_enabled")
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled")
outside_autocast = _find("torch._C:_DisableAutocast")
outside_transforms = _find("torch._C:_DisableFuncTorch")
outside_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
_is_grad_wrapper = _find("torch._C:_functorch.is_gradtrackingtensor")
_is_transform_wrapper = _find("torch._C:_functorch.is_functorch_wrapped_tensor")
_unwrapped = _find("torch._C:_functorch.get_unwrapped")
is_all_true = _find("torch:_is_all_true")  # unlike `bool`, it works under vmap
check = _find("torch:_check")
FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor")
_active_mode = _find("torch._C:_get_dispatch_mode")
_recording_mode = _find("torch.utils._python_dispatch:_detect_infra_mode")


def _untraced(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


@_untraced  # torch 2.11 would answer True in every compilation
def is_exporting() -> bool:
    return torch.compiler.is_exporting()


@_untraced  # torch 2.11 would fail
def has_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device)


@_needs("torch._C:_TorchDispatchModeKey", "FAKE", "PROXY", "FUNCTIONAL")
def is_recording_graph() -> bool:
    """Whether no decision may depend on a tensor's values, since the graph has to serve others."""
    if torch.compiler.is_compiling() or is_tracing():
        return True
    if dispatch_mode_count() == 0 and not in_function_mode():
        return False
    keys = torch._C._TorchDispatchModeKey
    return bool(
        _active_mode(keys.FAKE) or _recording_mode(keys.PROXY) or _recording_mode(keys.FUNCTIONAL)
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can read this tensor's values, and may decide by them."""
    if is_recording_graph() or tensor.is_meta:
        return False
    while _is_grad_wrapper(tensor):
        tensor = _unwrapped(tensor)
    return not _is_transform_wrapper(tensor)


# Autograd

below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
is_forward_mode_allowed = _find("torch._C:_is_fwd_grad_enabled")
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction")
allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
backward_id = _find("torch._C:_current_graph_task_id")  # -1 outside a backward
after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback")
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
next_node_number = _find("torch._C:_autograd._get_sequence_nr")
_running_node = _find("torch._C:_current_autograd_node")


@_needs("torch.autograd.forward_ad", "_current_level")
def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@_needs("torch.autograd.graph:Node", "_sequence_nr")
def running_node_number() -> int | None:
    node = _running_node()
    return None if node is None else node._sequence_nr()


# Operators

DispatchKey = _find("torch._C:DispatchKey")
fused_attention_choice = _find("torch:ops.aten._fused_sdp_choice.default")
fused_multihead_attention = _find("torch:ops.aten._native_multi_head_attention.default")


@_needs("torch:ops.aten.add.Tensor", "_schema")
def schema_arguments(operator: Any) -> list[Any]:
    return operator._schema.arguments


@_needs("torch:ops.aten.add.Tensor", "_op_dk")
def kernel_of(operator: Any, key: Any) -> Callable[..., Any]:
    return functools.partial(operator._op_dk, key)


assert_later = _find("torch:_assert_async")
norms_of_each = _find("torch:_foreach_norm")
multiply_each = _find("torch:_foreach_mul_")
_has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
_is_in_dispatcher = _find("torch._C:_dispatch_has_kernel")
_COMPOSITES = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")


def is_dispatched(operator: Any) -> bool:
    """Some overloads are TorchScript's alone."""
    return _is_in_dispatcher(operator.name())


def is_composite(operator: Any) -> bool:
    """Whether torch has a kernel for it that serves every device."""
    return any(_has_kernel(operator.name(), f"Composite{kind}") for kind in _COMPOSITES)


def decomposition_of(name: str) -> Callable[..., Any] | None:
    """Torch's own, of the operator "name.overload"."""
    base, _, overload = name.partition(".")
    table = _find("torch._decomp:decomposition_table")
    operator = _find(f"torch:ops.aten.{base}.{overload or 'default'}")
    return table.get(operator) if isinstance(table, dict) else None


# Tensors and their subclasses

shares_memory = _find("torch._C:_is_alias_of")
lazy_clone = _find("torch:_lazy_clone")
view_base = _find("torch:Tensor._base.__get__")
has_own_dispatch = _find("torch:Tensor._python_dispatch.__get__")
make_wrapper_subclass = _find("torch:Tensor._make_wrapper_subclass")
no_torch_function = _find("torch._C:_disabled_torch_function_impl")
outside_subclass_functions = _find("torch._C:DisableTorchFunctionSubclass")
outside_subclass_dispatch = _find("torch._C:_DisableTorchDispatch")
version = _find("torch:Tensor._version.__get__")
tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")
tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map_only = _find("torch.utils._pytree:tree_map_only")

_JAGGED = "torch.nested._internal.nested_tensor"
_jagged_view = _find(f"{_JAGGED}:nested_view_from_values_offsets")


@_needs(f"{_JAGGED}:NestedTensor", "_ragged_idx")
def jagged_dim(tensor: Any) -> int:
    return tensor._ragged_idx


@_needs(f"{_JAGGED}:NestedTensor", "_values")
def jagged_values(tensor: Any) -> Tensor:
    """Without the view that `values()` records."""
    return tensor._values


@_needs(f"{_JAGGED}:NestedTensor", "_maybe_min_seqlen", "_maybe_max_seqlen")
def jagged_like(tensor: Any, values: Tensor) -> Tensor:
    """Unlike `nested_tensor_from_jagged`, this also runs while a graph is being traced."""
    known = {"min_seqlen": tensor._maybe_min_seqlen, "max_seqlen": tensor._maybe_max_seqlen}
    return _jagged_view(values, tensor.offsets(), jagged_dim(tensor), **known)


# Modules

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@_needs("torch.nn:Module", *_HOOKS)
@_needs("torch.nn.modules.module", *(f"_global{name}" for name in _HOOKS))
def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


@_needs("torch.nn:Module", *_HOOKS)
def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's own, before and after its forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


@_needs("torch.nn:Module", *_HOOKS)
def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


@_needs("torch.nn:Module", "_parameters")
def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Several times quicker than reading them as attributes."""
    return module._parameters


replicate = _find("torch.nn:Module._replicate_for_data_parallel")


def set_replicator(module: nn.Module, replicator: Callable[[], nn.Module]) -> None:
    module.__dict__["_replicate_for_data_parallel"] = replicator


# Patches

register_device_module = _find("torch:_register_device_module")
slot_name = _find("torch._C:_get_privateuse1_backend_name")


def _wrap(module: str, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces a function by `wrapper(function)`. What torch no longer has needs no patch."""
    if hasattr(owner := _find(module), name):
        setattr(owner, name, wrapper(getattr(owner, name)))


def wrap_jagged_attention(wrapper: Callable[[Any], Any]) -> None:
    _wrap("torch.nested._internal.ops", "jagged_scaled_dot_product_attention", wrapper)


def wrap_tensor_printer(wrapper: Callable[[Any], Any]) -> None:
    _wrap("torch._tensor_str", "_tensor_str", wrapper)


def wrap_default_compiler(wrapper: Callable[[Any], Any]) -> None:
    _wrap("torch:_TorchCompileInductorWrapper", "__call__", wrapper)


def hide_from_fast_paths() -> None:
    """Torch's transformer modules then keep an outside device off their fused inference path."""
    _wrap(
        "torch.utils.backend_registration", "_privateuse1_backend_name", lambda _: "privateuseone"
    )


def wrap_parallel_device(wrapper: Callable[[Any], Any]) -> None:
    _wrap("torch.nn.parallel.data_parallel:", "_get_available_device_type", wrapper)


def wrap_backward(wrapper: Callable[[Any], Any]) -> None:
    _wrap("torch.autograd", "_engine_run_backward", wrapper)


def wrap_backend_config(wrapper: Callable[[Any], Any]) -> None:
    _wrap("torch.distributed.distributed_c10d:BackendConfig", "__init__", wrapper)


def profile_with_events(device: str) -> None:
    """Has the profiler time each operator there by two events. It would look for a tracer."""

    def wrapper(initialise: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(initialise)
        def with_events(profile: Any, *args: Any, **kwargs: Any) -> None:
            initialise(profile, *args, **kwargs)
            if getattr(profile, "use_device", None) == device:
                profile.profiler_kind = torch.autograd.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK
                profile.kineto_activities = {torch.autograd.ProfilerActivity.CPU}

        return with_events

    _wrap("torch.autograd.profiler:profile", "__init__", wrapper)


def multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether torch's CPU products have hardware for this half type."""
    if dtype == torch.float16:
        return probe("torch:ops.mkldnn._is_mkldnn_fp16_supported")
    emulated = torch.backends.cpu.get_cpu_capability() == "AVX512" and not probe(
        "torch.cpu:_is_avx512_bf16_supported"
    )
    return probe("torch:ops.mkldnn._is_mkldnn_bf16_supported") and not emulated
