"""Lets a checkpoint's repeated forward make the choices that its first forward made.

Activation checkpointing repeats a forward during the backward, when a `with` block may have ended
or only just begun. The repeat needs the kernel that ran the first time, or its saved tensors and
its dropout would differ. Autograd numbers each thread's nodes in order, so a thread notes the
numbers at which a choice changed, and a backward looks up the node that it is working on.
"""

import collections
import threading

from flash_ext import _torch


def inside_function() -> bool:
    """In the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not _torch.is_forward_mode_allowed()


class History(threading.local):
    """Of one setting, which is on or off. `initial` is for before the first note, if known."""

    def __init__(self, initial: bool | None = None) -> None:
        known = [] if initial is None else [(-1, initial)]
        self.changes: collections.deque[tuple[int, bool]] = collections.deque(known, maxlen=4096)
        self._last_repeat: int | None = None  # unless a forward has run since

    def note(self, on: bool, repeating: bool = False) -> None:
        if not self.changes:
            self.changes.append((-1, on))
        elif self.changes[-1][1] != on:
            # The change may have come long before this call, and a function's node has its number
            # before its forward runs.
            since = self._last_repeat or _torch.next_node_number() - inside_function()
            self.changes.append((since, on))
        self._last_repeat = _torch.next_node_number() if repeating else None

    def recall(self, on: bool) -> bool:
        """`on`, or in a backward what the setting was when the running node was made."""
        if (node := _torch.running_node_number()) is not None:
            on = next((then for since, then in reversed(self.changes) if since <= node), on)
        self.note(on, repeating=node is not None)
        return on
