"""Records a `mask_mod` or a `score_mod`, which is a function of single numbers, to replay it.

A record keeps what the function meant at the time of the call, even if its closure changes before
the backward. Two records also show whether a mask that was worked out earlier still holds.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flash_ext import _torch
from flash_ext.errors import ArgumentError

_READS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy")
_MOST_COPIED = 1 << 20


def eagerly(function: Callable[..., Any]) -> Any:
    """For a function that makes a record, which no tracer can follow."""
    if _torch.is_exporting():
        raise ArgumentError("a BlockMask or a score_mod cannot be exported: pass a dense mask")
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function, reason="mask_mod and score_mod run outside graphs")
    return function


class _Slot(NamedTuple):
    """Stands for the n-th tensor that a record has met."""

    n: int


class _Step(NamedTuple):
    func: Any
    layout: Any
    leaves: list[Any]
    results: list[_Slot]
    has_gradient: bool
    allocates: bool


class Witness:
    """Tells later whether a tensor still has the contents that it had."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        # Torch counts no writes to inference tensors, and none through `.data` or numpy.
        copies = tensor.is_inference() or (tensor.is_cpu and tensor.numel() <= _MOST_COPIED)
        self._copy = tensor.detach().clone() if copies else None
        self._state = None if copies else self._state_now()

    def _state_now(self) -> tuple[int, int]:
        return _torch.version(self.tensor), self.tensor.data_ptr()

    def holds(self) -> bool:
        if self._copy is None:
            return self._state_now() == self._state
        return torch.equal(self._copy, self.tensor)


def _is_number(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dim() == 0 and item.dtype != torch.bool


def _is_single(index: tuple[Any, ...]) -> bool:
    return all(type(item) is int or _is_number(item) for item in index)


def _subscript(tensor: Tensor, items: tuple[Any, ...]) -> Tensor:
    """`tensor[items]`, without reading the indices that are single numbers, as torch would."""
    single = [*map(_is_number, items)]
    if any(isinstance(i, Tensor) and i.dim() > 0 for i in items) or not any(single):
        return tensor[items]
    pairs = list(zip(items, single, strict=True))
    shape = torch.empty(tensor.shape, device="meta")[tuple(0 if s else i for i, s in pairs)].shape
    return tensor[tuple(i[None] if s else i for i, s in pairs)].reshape(shape)


def _writes(name: str) -> bool:
    is_operator = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    return is_operator or name == "__setitem__" or (name[-1] == "_" and name[-2] != "_")


class Recorded(TorchFunctionMode):
    """`function`, as it runs on `examples`. `name` is for messages."""

    def __init__(self, name: str, function: Callable[..., Any], examples: Sequence[Tensor]) -> None:
        super().__init__()
        if not callable(function):
            raise ArgumentError(f"{name} must be a function, not {type(function).__name__}")
        self._name, self._count = name, len(examples)
        self._steps: list[_Step] = []
        self._writes = False
        self._met = list(examples)  # which also keeps their ids from being reused
        self._slots = {id(tensor): _Slot(n) for n, tensor in enumerate(examples)}
        self._sources = [{n} for n in range(len(examples))]
        self._captured: dict[int, Tensor] = {}
        self._origins: dict[int, tuple[Tensor, tuple[Any, ...]]] = {}
        results = []

        def record(dummy: Tensor) -> Tensor:
            with self:
                results.append(function(*examples))
            return dummy

        # Only under a transform does an `autograd.Function` reach us whole, with its backward.
        torch.vmap(record)(torch.empty(1, device="cpu"))
        (result,) = results
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise ArgumentError(f"{name} must return a tensor of one element, not {result!r}")
        self._result = self._slot_of(result)
        if not self._writes:
            self._drop_unused_steps()
        self.uses = set().union(*self._sources) if self._writes else self._sources[self._result.n]
        """The positions of the arguments on which the result depends."""

    def _add(self, tensor: Tensor, sources: set[int]) -> _Slot:
        self._slots[id(tensor)] = slot = _Slot(len(self._met))
        self._met.append(tensor)
        self._sources.append(sources)
        return slot

    def _slot_of(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            self._captured[self._add(tensor, set()).n] = tensor
        return self._slots[id(tensor)]

    def _joined(self, tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
        """`table[i][j]` as `table[i, j]`, which does not gather a whole row for each score."""
        index = index if isinstance(index, tuple) else (index,)
        if id(tensor) in self._origins and _is_single(index) and not self._writes:
            table, earlier = self._origins[id(tensor)]
            return table, earlier + index
        return tensor, index

    def _drop_unused_steps(self) -> None:
        needed, kept = {self._result}, []
        for step in reversed(self._steps):
            if needed.intersection(step.results):
                needed.update(leaf for leaf in step.leaves if isinstance(leaf, _Slot))
                kept.append(step)
        self._steps = kept[::-1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__getitem__":
            args = self._joined(*args)
        leaves, layout = _torch.tree_flatten((args, kwargs or {}))
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        leaves = [self._slot_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        sources = set().union(*(self._sources[s.n] for s in leaves if isinstance(s, _Slot)))
        name = func.__name__
        if sources and name in _READS:
            raise ArgumentError(
                f"{self._name} cannot branch on its arguments, or turn them into Python numbers: "
                "use torch.where, & and |, and index tensors in place of lists"
            )
        func = _subscript if name == "__getitem__" else func
        result = func(*args, **(kwargs or {}))
        if func is _subscript and _is_single(args[1]):
            self._origins[id(result)] = args
        tensors = [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor)]
        self._writes |= _writes(name)
        if tensors or _writes(name):
            is_new = not any(_torch.shares_memory(a, b) for a in tensors for b in given)
            slots = [self._add(tensor, sources) for tensor in tensors]
            self._steps.append(_Step(func, layout, leaves, slots, torch.is_grad_enabled(), is_new))
        return result

    def is_like(self, earlier: "Recorded") -> bool:
        """Whether the two give the same results for the same `captured` tensors."""
        try:
            return (self._steps, self._result) == (earlier._steps, earlier._result)
        except ValueError:  # arrays of numpy were compared
            return False

    def captured(self) -> list[Tensor]:
        """The tensors that the function uses besides its arguments."""
        return list(self._captured.values())

    def _replay(self, captured: Sequence[Tensor], *arguments: Tensor) -> Tensor:
        values = dict(enumerate(arguments)) | dict(zip(self._captured, captured, strict=True))
        # `vmap` cannot write what varies into a tensor that does not. So if need be, all vary.
        false = sum(arguments[-4:], arguments[-1]) < 0 if self._writes else None
        for func, layout, leaves, slots, has_gradient, allocates in self._steps:
            given = [values[leaf.n] if isinstance(leaf, _Slot) else leaf for leaf in leaves]
            args, kwargs = _torch.tree_unflatten(given, layout)
            with torch.set_grad_enabled(has_gradient and torch.is_grad_enabled()):
                returned = func(*args, **kwargs)
            results = [r for r in _torch.tree_leaves(returned) if isinstance(r, Tensor)]
            if false is not None and allocates:
                results = [result + false for result in results]
            values.update(zip((slot.n for slot in slots), results, strict=True))
        return values[self._result.n].reshape(())

    def mapped(self, captured: Sequence[Tensor], *levels: Sequence[int]) -> Callable[..., Tensor]:
        """The function over a grid. Each level, outermost first, names the arguments that vary."""

        def over(function: Any, varying: Sequence[int]) -> Any:
            return torch.vmap(
                function, tuple(0 if n in varying else None for n in range(self._count))
            )

        replay: Any = functools.partial(self._replay, captured)
        return functools.reduce(over, reversed(levels), replay)
