"""Whether `override_sdpa` applies to a call."""

from flash_ext import _torch
from flash_ext._backends.history import History, inside_function


def _inside_checkpoint() -> bool:
    hooks = _torch.saved_tensor_hooks(True)
    return hooks is not None or inside_function() or _torch.running_node_number() is not None


_history = History()
_around: set[object] = set()
# A hold that begins inside a checkpoint begins again in the repeat, and so needs no history.
_within: set[object] = set()


def hold(holder: object) -> None:
    """Switches the override on, for all threads, until every holder has been released."""
    _history.note(bool(_around))
    (_within if _inside_checkpoint() else _around).add(holder)
    _history.note(bool(_around))


def release(holder: object) -> None:
    _around.discard(holder)
    _within.discard(holder)
    _history.note(bool(_around))


def is_on() -> bool:
    return _history.recall(bool(_around)) or bool(_within)
