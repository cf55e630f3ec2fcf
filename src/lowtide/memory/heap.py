"""Returns freed tensors to the operating system while host memory is scarce.

glibc allocates blocks of up to 32 MiB from its heap, where the next aligned block of the same size does not fit into
a freed one. With that fragmentation, a step that drops its activations can take as much memory as one that keeps
them. Blocks from `mmap` are returned immediately but cost page faults, so they are used only where it could matter.
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import sys
from collections.abc import Iterator

from .. import devices
from ..patches import Patch
from ..sizes import MIB

if sys.platform == "linux":
    import resource

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LOW_THRESHOLD, _HIGH_THRESHOLD = 128 << 10, 32 * MIB  # the initial and the final value of glibc's dynamic threshold
_MIN_FRAGMENTED_BYTES = 16 * MIB
#: What plain training may take from the system, including fragmentation, for each byte of tensors.
FRAGMENTATION_FACTOR = 2


@Patch
def _low_threshold() -> Iterator[None]:
    """glibc cannot resume adjusting its thresholds, so they are restored to where that adjustment ends."""
    libc = ctypes.CDLL(None)
    settings = " ".join([*os.environ, os.environ.get("GLIBC_TUNABLES", "")])
    is_set_by_user = re.search(r"malloc[._](mmap|trim)_", settings, re.IGNORECASE)

    def set_threshold(nbytes: int) -> None:
        if not is_set_by_user:
            libc.mallopt(_M_MMAP_THRESHOLD, nbytes)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * nbytes)
            libc.malloc_trim(0)

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        libc.mallopt(_M_ARENA_MAX, 1)  # or each new thread reserves 64 MiB, at any moment; glibc cannot undo this
    set_threshold(_LOW_THRESHOLD)
    yield
    set_threshold(_HIGH_THRESHOLD)


def configure_threshold(owner: object, plain_bytes: float, available_bytes: float) -> None:
    """`owner` starts a step that adds `plain_bytes` in plain PyTorch and may add `available_bytes`, possibly inf."""
    fragmented_bytes = min(
        FRAGMENTATION_FACTOR * plain_bytes, 8 * available_bytes
    )  # fragmentation grows with what is dropped
    if (
        _is_glibc()
        and fragmented_bytes > _MIN_FRAGMENTED_BYTES
        and fragmented_bytes > devices.get_free_and_total(devices.CPU)[0]
    ):
        _low_threshold.retain(owner)
    else:
        release_threshold(owner)


def release_threshold(owner: object) -> None:
    """`owner` no longer needs the low threshold. Its garbage collection has the same effect."""
    _low_threshold.release(owner)


def has_process_limit() -> bool:
    """Whether the process has an rlimit on memory, which one untouched allocation can exhaust immediately."""
    if sys.platform != "linux":
        return False
    return any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )


@functools.cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
