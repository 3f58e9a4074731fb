"""The mask that we hand to a model: eager attention's, but built only if something reads it."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from flash_ext import _torch
from flash_ext.huggingface import rules
from flash_ext.huggingface.rules import Rule


def create(**arguments: Any) -> Tensor:
    """The mask interface of transformers."""
    from transformers.masking_utils import eager_mask  # in a way that torch 2.11 can compile

    arguments.update(rules.NEVER_SKIP)
    if _torch.is_recording_graph():
        return eager_mask(**arguments)

    transformed = _torch.in_transform()

    def build() -> Tensor:
        # The mask outlives whichever mode or transform happens to read it first.
        outside = contextlib.nullcontext() if transformed else _torch.outside_transforms()
        with outside, _torch.outside_dispatch_modes(), torch.inference_mode(False):
            return eager_mask(**arguments).contiguous()

    with torch.inference_mode(False):  # so that a backward may keep the rule's tensors
        # The owners of these two may change them in place, as a static cache does its offset.
        arguments["q_offset"] = int(arguments.get("q_offset", 0))
        if arguments.get("attention_mask") is not None:
            arguments["attention_mask"] = arguments["attention_mask"].clone()
        return (_MaskInTransform if transformed else LazyMask)(
            _Contents(rules.read(arguments), build),
            (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]),
            dtype=arguments.get("dtype", torch.float32),
            device=arguments.get("device", "cpu"),
        )


class _Contents:
    """What a mask shares with its detached aliases."""

    def __init__(self, rule: Rule | None, build: Callable[[], Tensor]) -> None:
        self.rule = rule  # None once the values no longer follow it
        self.build = build
        self.values: Tensor | None = None


def _values_of(mask: "LazyMask") -> Tensor:
    return mask.dense


def _forwarded(name: str) -> Any:
    """Forwards a method that reads memory directly, and so never reaches the dispatcher."""
    return lambda self, *args, **kwargs: getattr(self.dense, name)(*args, **kwargs)


class LazyMask(Tensor):
    """An additive `(B, 1, L, S)` mask without memory of its own.

    Our attention reads its rule, so padding, windows and packing take linear memory. Any other
    operator gets its values, which are built once, and of which every view is a real view.
    """

    contents: _Contents

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, contents: _Contents, shape: Any, **layout: Any) -> "LazyMask":
        with torch.inference_mode(False):
            mask = _torch.make_wrapper_subclass(cls, shape, **layout)
        mask.contents = contents
        return mask

    @classmethod
    def _like(cls, tensor: Tensor, contents: _Contents) -> "LazyMask":
        layout = {"strides": tensor.stride(), "dtype": tensor.dtype, "device": tensor.device}
        return cls(contents, tensor.shape, **layout)

    @property
    def dense(self) -> Tensor:
        if self.contents.values is None:
            self.contents.values = self.contents.build()
        return self.contents.values

    def rule(self) -> Rule | None:
        """None if the values have to be used instead."""
        contents, values = self.contents, self.contents.values
        if self.requires_grad:
            return None
        if contents.rule is None or values is None:
            return contents.rule
        # Only a comparison finds every write: those through `.data` and NumPy leave no trace.
        if not torch.equal(values, contents.build()) or unpack_dual(self).tangent is not None:
            contents.rule = None
        return contents.rule

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # as checkpointing does to its inputs
            return cls._like(args[0], args[0].contents)
        plain_args, kwargs = _torch.tree_map_only(cls, _values_of, (args, kwargs or {}))
        result = func(*plain_args, **kwargs)
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], cls):
            with _torch.outside_subclass_dispatch():
                torch.ops.aten.set_(args[0], args[0].dense)  # takes on the new shape and strides
        return result

    @property
    def data(self) -> Tensor:
        return self.dense.data

    @data.setter
    def data(self, values: Tensor) -> None:
        torch.ops.aten.set_(self, values.detach())

    tolist = _forwarded("tolist")
    numpy = _forwarded("numpy")
    data_ptr = _forwarded("data_ptr")
    __repr__ = _forwarded("__repr__")
    __dlpack__ = _forwarded("__dlpack__")
    __reduce_ex__ = _forwarded("__reduce_ex__")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.dense, memo)

    # A compiled or exported function that is given the mask works on its values.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: None, shape: Any, strides: Any) -> "LazyMask":
        values = inner["dense"]
        return LazyMask._like(values, _Contents(None, lambda: values))


class _MaskInTransform(LazyMask):
    """One made under `vmap` or `grad`, which must see the values' operators, not the mask's."""

    _METADATA = ("shape", "size", "ndim", "dim", "dtype", "device")

    def rule(self) -> Rule | None:
        return self.contents.rule if self.contents.values is None else None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = func.__self__ if func.__name__ == "__get__" else func
        if named.__name__ not in cls._METADATA:
            args, kwargs = _torch.tree_map_only(cls, _values_of, (args, kwargs))
        with _torch.outside_subclass_functions():
            return func(*args, **(kwargs or {}))
