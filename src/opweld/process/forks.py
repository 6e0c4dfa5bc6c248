"""A forked child has one thread, so a lock that another thread held would stay shut for ever."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_renewed: weakref.WeakSet[Any] = weakref.WeakSet()


def at_fork(**hooks: Callable[[], Any]) -> None:
    """Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def wait_at_forks(lock: Any) -> None:
    """A fork waits for this lock, which lives for ever. Locks given later are taken first."""

    def release() -> None:
        lock.__exit__(None, None, None)

    at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def new_lock() -> "threading.RLock":
    """A lock that no fork waits for, and that is open in the child."""
    lock = threading.RLock()
    _renewed.add(lock)
    return lock


def _renew() -> None:
    for lock in _renewed:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


at_fork(after_in_child=_renew)
