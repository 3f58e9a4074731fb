"""Whether `override_sdpa` applies to a call.

Activation checkpointing repeats a forward during the backward, when the block may have ended or
only just begun. The repeat needs the kernel that ran the first time, or its saved tensors and its
dropout would differ. Autograd numbers each thread's nodes in order, so a thread notes the numbers
at which the override changed, and a backward looks up the node that it is working on.
"""

import collections
import threading

from flash_ext import _torch


def _inside_function() -> bool:
    """In the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not _torch.is_forward_mode_allowed()


def _inside_checkpoint() -> bool:
    hooks = _torch.saved_tensor_hooks(True)
    return hooks is not None or _inside_function() or _torch.running_node_number() is not None


class _History(threading.local):
    def __init__(self) -> None:
        self.changes: collections.deque[tuple[int, bool]] = collections.deque(maxlen=4096)
        self.last_repeat: int | None = None  # unless a forward has run since

    def note(self, on: bool, repeating: bool = False) -> None:
        if not self.changes:
            self.changes.append((-1, on))
        elif self.changes[-1][1] != on:
            # The change may have come long before this call, and a function's node has its number
            # before its forward runs.
            since = self.last_repeat or _torch.next_node_number() - _inside_function()
            self.changes.append((since, on))
        self.last_repeat = _torch.next_node_number() if repeating else None

    def at(self, number: int, default: bool) -> bool:
        return next((on for since, on in reversed(self.changes) if since <= number), default)


_history = _History()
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
    on = bool(_around)
    if (node := _torch.running_node_number()) is not None:
        on = _history.at(node, on)
    _history.note(on, repeating=node is not None)
    return on or bool(_within)
