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


class _Slot(NamedTuple):
    """Stands for the n-th tensor that a record has met."""

    n: int


class Witness:
    """Tells later whether a tensor still has the contents that it had."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._copy = tensor.clone() if tensor.is_inference() else None  # it counts no writes
        self._version = None if tensor.is_inference() else _torch.version(tensor)

    def holds(self) -> bool:
        if self._copy is None:
            return _torch.version(self.tensor) == self._version
        return torch.equal(self._copy, self.tensor)


def _subscript(tensor: Tensor, index: Any) -> Tensor:
    """`tensor[index]`, without reading the indices that are single numbers, as torch would."""
    items = index if isinstance(index, tuple) else (index,)
    single = [isinstance(i, Tensor) and i.dim() == 0 and i.dtype != torch.bool for i in items]
    if any(isinstance(i, Tensor) and i.dim() > 0 for i in items) or not any(single):
        return tensor[index]
    pairs = list(zip(items, single, strict=True))
    shape = torch.empty(tensor.shape, device="meta")[tuple(0 if s else i for i, s in pairs)].shape
    return tensor[tuple(i[None] if s else i for i, s in pairs)].reshape(shape)


def _out_of_place(name: str) -> Any:
    """`vmap` cannot write a result that varies into a tensor that does not."""
    if name.startswith("__i"):
        return getattr(Tensor, f"__{name[3:]}", None)
    return getattr(Tensor, name[:-1], None) if name[-1] == "_" and name[-2] != "_" else None


class Recorded(TorchFunctionMode):
    """`function`, as it runs on `examples`. `name` is for messages."""

    def __init__(self, name: str, function: Callable[..., Any], examples: Sequence[Tensor]) -> None:
        super().__init__()
        if not callable(function):
            raise ArgumentError(f"{name} must be a function, not {type(function).__name__}")
        self._name, self._count = name, len(examples)
        self._steps: list[tuple[Any, ...]] = []
        self._met = list(examples)  # which also keeps their ids from being reused
        self._slots = {id(tensor): _Slot(n) for n, tensor in enumerate(examples)}
        self._sources = [{n} for n in range(len(examples))]
        self._captured: dict[int, Witness] = {}
        with torch.no_grad(), self:
            result = function(*examples)
        if not isinstance(result, Tensor) or result.numel() != 1:
            raise ArgumentError(f"{name} must return a tensor of one element, not {result!r}")
        self._result = self._slot_of(result)
        self.uses = self._sources[self._result.n]
        """The positions of the arguments on which the result depends."""

    def _add(self, tensor: Tensor, sources: set[int]) -> _Slot:
        self._slots[id(tensor)] = slot = _Slot(len(self._met))
        self._met.append(tensor)
        self._sources.append(sources)
        return slot

    def _slot_of(self, tensor: Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            self._captured[self._add(tensor, set()).n] = Witness(tensor)
        return self._slots[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves, layout = _torch.tree_flatten((args, kwargs or {}))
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
        if tensors := [leaf for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor)]:
            slots = [self._add(tensor, sources) for tensor in tensors]
            self._steps.append((_out_of_place(name) or func, layout, leaves, slots))
        return result

    def is_like(self, earlier: "Recorded") -> bool:
        """Whether the two give the same results."""
        pairs = zip(self._captured.values(), earlier._captured.values(), strict=False)
        return (self._steps, self._result) == (earlier._steps, earlier._result) and all(
            now.tensor is then.tensor and then.holds() for now, then in pairs
        )

    def captured(self) -> list[Tensor]:
        """The tensors that the function uses besides its arguments."""
        return [witness.tensor for witness in self._captured.values()]

    def _replay(self, captured: Sequence[Tensor], *arguments: Tensor) -> Tensor:
        values = dict(enumerate(arguments)) | dict(zip(self._captured, captured, strict=True))
        for func, layout, leaves, slots in self._steps:
            given = [values[leaf.n] if isinstance(leaf, _Slot) else leaf for leaf in leaves]
            args, kwargs = _torch.tree_unflatten(given, layout)
            results = (
                r for r in _torch.tree_leaves(func(*args, **kwargs)) if isinstance(r, Tensor)
            )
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
