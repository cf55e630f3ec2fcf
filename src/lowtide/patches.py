"""Reference-counted changes to process-wide state. Each is undone when its last user is gone."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any


class Patch:
    """Decorates a generator that applies a change, yields, and undoes it.

    The change is in effect while any thread is inside `with patch`, and while any owner retains it.
    """

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change = contextlib.contextmanager(change)
        self._lock = threading.RLock()  # an owner's finalizer can run inside `__enter__`
        self._user_count, self._undo = 0, contextlib.ExitStack()
        self._finalizers: dict[int, weakref.finalize[[int], Any]] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._user_count += 1  # first, so that such a finalizer does not see a count of zero
            if self._user_count == 1:
                try:
                    self._undo.enter_context(self._change())
                except BaseException:
                    self._user_count -= 1
                    raise

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._undo.close()

    def retain(self, owner: object) -> None:
        """Apply the change until `owner` is released or garbage-collected. A repeated call has no effect."""
        with self._lock:
            if (key := id(owner)) not in self._finalizers:
                self.__enter__()
                self._finalizers[key] = weakref.finalize(owner, self._remove_owner, key)

    def is_retained(self, owner: object) -> bool:
        return id(owner) in self._finalizers

    def release(self, owner: object) -> None:
        if finalizer := self._finalizers.get(id(owner)):
            finalizer()

    def release_all(self) -> None:
        for finalizer in self._finalizers.copy().values():
            finalizer()

    def _remove_owner(self, key: int) -> None:
        del self._finalizers[key]
        self.__exit__()


@contextlib.contextmanager
def replace_attributes(replacements: Sequence[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each (owner, name, value) for the duration of the context. A later assignment by other code is kept."""
    originals = [vars(owner).get(name) for owner, name, _ in replacements]
    for replacement in replacements:
        setattr(*replacement)
    try:
        yield
    finally:
        for (owner, name, value), original in zip(replacements, originals):
            if vars(owner).get(name) is not value:
                continue
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
