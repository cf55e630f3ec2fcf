"""A weak collection that any thread can list while others add to it, which a `WeakSet` does not allow."""

from __future__ import annotations

import weakref
from collections.abc import Iterator


class ThreadSafeWeakSet[Member]:
    def __init__(self) -> None:
        self._members: set[weakref.ref[Member]] = set()

    def add(self, member: Member) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def discard(self, member: Member) -> None:
        self._members.discard(weakref.ref(member))

    def __iter__(self) -> Iterator[Member]:
        return (member for reference in self._members.copy() if (member := reference()) is not None)
