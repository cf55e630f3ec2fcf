"""The interface of an offload backend, and of the handles that it returns."""

from __future__ import annotations

import abc

import torch


class OffloadHandle(abc.ABC):
    """A storage's bytes in a backend. Deleting the handle frees that space.

    At most one copy is in flight: the offload, which starts when the handle is created, or a fetch.
    The handle references the device storage until `wait` returns.
    """

    #: Set by `wait` if the offload failed. The handle then keeps the original storage, and `fetch` returns it.
    write_failed = False

    def is_done(self) -> bool:
        """Whether `wait` would delay neither the host nor the device."""
        return True

    def wait(self) -> None:  # noqa: B027 (a blocking handle has no copy in flight)
        """Order the device's current stream after the copy in flight."""

    @abc.abstractmethod
    def fetch(self) -> torch.UntypedStorage:
        """Start copying the bytes to a new device storage, which may be read after `wait`."""


class OffloadBackend(abc.ABC):
    saturation_bytes: int  # the size from which a copy reaches full bandwidth
    failure_count = 0  # of offloads
    busy_seconds = 0.0  # CPU time of the backend's worker thread

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The bytes that the backend has reserved, in use or not."""

    @abc.abstractmethod
    def get_capacity(self) -> int:
        """The maximum of `size`."""

    @abc.abstractmethod
    def put(self, storage: torch.UntypedStorage) -> OffloadHandle | None:
        """Start offloading `storage`. Returns None if the backend is full."""
