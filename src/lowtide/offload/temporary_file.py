"""A temporary file that bypasses the page cache, which would otherwise retain the memory that offloading frees.

It is unnamed and private to its owner, so no data outlives the process. Direct I/O requires buffers, offsets
and lengths to be page-aligned.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import tempfile
import threading
import weakref
from pathlib import Path

from ..errors import LowtideError
from ..sizes import GIB
from .free_list import Ranges

_UNSUPPORTED_ERRORS = errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS
# Some filesystems accept O_DIRECT and then fail the I/O. The kernel cannot access some drivers' pinned memory.
_DIRECT_IO_ERRORS = errno.EINVAL, errno.EFAULT

_FILES: weakref.WeakSet[TemporaryFile] = weakref.WeakSet()
_FORK_LOCK = threading.RLock()  # open(2): a fork during direct I/O can corrupt the parent's memory too


def _close_in_child() -> None:
    """Otherwise DataLoader workers would keep the disk space allocated until they exit."""
    _FORK_LOCK.release()
    for file in _FILES:
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_FORK_LOCK.acquire, after_in_parent=_FORK_LOCK.release, after_in_child=_close_in_child)


class TemporaryFile:
    def __init__(self, directory: Path) -> None:
        if not hasattr(os, "preadv"):
            raise LowtideError(f'offload="disk" is not supported on {sys.platform}.')
        try:
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise LowtideError(
                f"Cannot offload to {directory}: {error.strerror}. Set offload_dir to a writable directory."
            ) from error
        self.close = weakref.finalize(self, self._file.close)
        self.close.atexit = False  # the worker may still be using the file
        self.size = 0
        _FILES.add(self)
        self._is_direct = self._set_direct_io(True)

    def _set_direct_io(self, enabled: bool) -> bool:
        import fcntl

        with contextlib.suppress(OSError):  # this filesystem has no direct I/O
            if sys.platform == "darwin":
                fcntl.fcntl(self._file, fcntl.F_NOCACHE, enabled)
            else:
                fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT * enabled)
            return enabled
        return False

    @property
    def is_closed(self) -> bool:
        """True in a forked child."""
        return self._file.closed

    def get_available_bytes(self) -> int:
        """By how much the file may grow. A margin is left for other files, such as the user's checkpoints."""
        disk = os.fstatvfs(self._file.fileno())  # not by path: the directory may have been removed
        return max(0, disk.f_bavail * disk.f_frsize - min(GIB, disk.f_blocks * disk.f_frsize // 20))

    def extend(self, nbytes: int) -> bool:
        """Preallocate `nbytes`, so that a full disk is detected here and not in a later write."""
        try:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), self.size, nbytes)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRORS:
                return False
        self.size += nbytes
        return True

    def transfer(self, buffers: list[memoryview], ranges: Ranges, write: bool) -> None:
        """Write or read `ranges` of the file, whose total size equals that of `buffers`."""
        remaining_buffers, memory = iter(buffers), memoryview(b"")
        for start, stop in ranges:
            while start < stop:
                memory = memory or next(remaining_buffers)
                count = self._transfer_once(memory[: min(stop - start, GIB)], start, write)
                memory, start = memory[count:], start + count
        if not self._is_direct:
            if write:  # otherwise writeback could fail unreported, and a read would return stale bytes
                os.fsync(self._file.fileno())
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def _transfer_once(self, memory: memoryview, offset: int, write: bool) -> int:
        try:
            with _FORK_LOCK:
                count = (os.pwritev if write else os.preadv)(self._file.fileno(), [memory], offset)
        except OSError as error:
            if error.errno not in _DIRECT_IO_ERRORS or not self._is_direct:
                raise
            self._is_direct = self._set_direct_io(False)
            return 0
        if not count:
            raise OSError("unexpected end of file")
        return count
