"""Device queries, with fallbacks for the CPU and for backends that lack a feature."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from . import _torch
from .errors import LowtideError

CPU = torch.device("cpu")


class AllocatorStats(NamedTuple):
    """An accelerator allocator's statistics, in bytes."""

    current: int
    peak: int
    cumulative: int  # the sum of all allocations so far; 0 if the backend does not count it
    reserved: int
    fragmented: int = 0  # free, but in a segment that is partly in use, and so cannot be returned to the driver
    failure_count: int = 0  # of allocations


def get_allocator_counters(device: torch.device) -> AllocatorStats | None:
    stats = {} if device == CPU else _torch.get_allocator_stats(device)
    if "allocated_bytes" not in stats:
        return None
    used = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]["current"]
    fragmented = stats["inactive_split_bytes"]["all"]["current"] if "inactive_split_bytes" in stats else 0
    failure_count = stats.get("num_ooms", 0)
    return AllocatorStats(used["current"], used["peak"], used["allocated"], reserved, fragmented, failure_count)


def resolve_device(device: torch.device) -> torch.device:
    """The device that a tensor created on `device` would have now: "cuda" gains an index, and "cpu:0" loses one."""
    if device == CPU or (device.index is not None and device.type != "cpu"):
        return device
    with _torch.disable_modes():
        return torch.empty(0, device=device).device


def synchronize(device: torch.device) -> None:
    if device == CPU:
        return
    if has_streams(device):
        _torch.get_current_stream(device).synchronize()
    elif hasattr(module := torch.get_device_module(device), "synchronize"):
        module.synchronize()


@functools.cache
def has_streams(device: torch.device) -> bool:
    """Whether copies to pinned host memory can overlap with `device`'s kernels."""
    if device.type in ("cpu", "mps", "meta"):
        return False
    try:
        with _torch.no_dispatch():
            torch.empty(1, device=CPU, pin_memory=True)
        return _torch.create_stream(device) != _torch.get_current_stream(device)
    except (AttributeError, RuntimeError, ValueError):
        return False


def get_stream(device: torch.device) -> torch.Stream | None:
    return _torch.get_current_stream(device) if has_streams(device) else None


def use_stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    """For work on a tensor that was created on `stream`, while the model may be on another stream."""
    if stream is None or stream == _torch.get_current_stream(stream.device):
        return contextlib.nullcontext()
    return _torch.on_stream(stream)


def has_dedicated_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps", "meta")


def is_out_of_memory(error: BaseException) -> bool:
    """Every accelerator raises CUDA's error. The CPU's allocator raises a plain one."""
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or (isinstance(error, torch.cuda.OutOfMemoryError) and not isinstance(error, LowtideError))


def get_autocast_dtype(device_type: str) -> torch.dtype | None:
    is_enabled = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


def get_rng_state(source: torch.device | torch.Generator) -> torch.Tensor:
    """The state of a generator, or of a device's default one."""
    if isinstance(source, torch.Generator):
        return source.get_state()
    if source == CPU:
        return torch.get_rng_state()
    state: torch.Tensor = torch.get_device_module(source).get_rng_state(source)
    return state


def set_rng_state(source: torch.device | torch.Generator, state: torch.Tensor) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(state)
    elif source == CPU:
        torch.set_rng_state(state)
    elif source.type == "cuda":
        # An alias shares the state, but not the flag that makes cuDNN reseed its RNN dropout.
        torch.cuda.default_generators[source.index or 0].graphsafe_get_state().set_state(state)
    else:
        torch.get_device_module(source).set_rng_state(state, source)


@contextlib.contextmanager
def use_rng_state(source: torch.device | torch.Generator, state: torch.Tensor) -> Iterator[None]:
    """Draw from `state` temporarily. On CUDA the switches are atomic, so no other thread's draw is undone."""
    restore: Callable[[], object]
    if isinstance(source, torch.device) and source.type == "cuda":
        generator = torch.cuda.default_generators[source.index or 0]
        restore = functools.partial(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(torch.Generator(source).set_state(state))
    else:
        restore = functools.partial(set_rng_state, source, get_rng_state(source))
        set_rng_state(source, state)
    try:
        yield
    finally:
        restore()


def get_free_and_total(device: torch.device) -> tuple[int, int]:
    """The bytes that this process can still allocate on `device`, and its capacity."""
    if not has_dedicated_memory(device):
        return _get_host_free_and_total()
    module: Any = torch.get_device_module(device)
    try:
        query = getattr(module, "mem_get_info", None) or torch.accelerator.get_memory_info
        free, total = query(device)
    except (AttributeError, RuntimeError):
        return sys.maxsize, sys.maxsize
    allocator = get_allocator_counters(device) or AllocatorStats(0, 0, 0, 0)
    if hasattr(module, "get_per_process_memory_fraction"):
        total = int(total * module.get_per_process_memory_fraction(device))
    return min(free + allocator.reserved, total) - allocator.current, total


def _get_host_free_and_total() -> tuple[int, int]:
    memory = psutil.virtual_memory()
    limits = [(memory.available, memory.total), *_get_cgroup_limits()]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append((limit - used_bytes, limit))
    return max(0, min(free for free, _ in limits)), min(total for _, total in limits)


_CGROUP_FILES = {  # controller: directory, limit, usage, and the reclaimable part of that usage
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _get_cgroup_limits(root: Path = Path("/")) -> list[tuple[int, int]]:
    """(free, total) under each control group that caps this process's memory."""
    limits, membership = [], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_file, usage_file, cache_key = _CGROUP_FILES[controller]
        for group in (Path(path), *Path(path).parents):
            directory = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            with contextlib.suppress(OSError, ValueError):  # not mounted here, or "max"
                limit = int((directory / limit_file).read_text())
                stats = dict(entry.split() for entry in (directory / "memory.stat").read_text().splitlines())
                used = int((directory / usage_file).read_text()) - int(stats.get(cache_key, 0))
                limits.append((limit - used, limit))
    return limits


_Unbounded = ctypes.c_char * sys.maxsize  # making a type for each size would cost more than a small copy


def view_host_memory(address: int, nbytes: int) -> memoryview:
    """A view that does not keep the memory alive."""
    return memoryview(_Unbounded.from_address(address)).cast("B")[:nbytes]


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


@functools.cache
def _get_mallinfo() -> Any:
    """glibc's `mallinfo2`, if it is glibc that allocates tensors."""
    query = getattr(ctypes.PyDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if query is None:
        return None
    query.restype = _MallocInfo
    before = query()
    with _torch.no_dispatch():
        probe = torch.empty(1 << 20, dtype=torch.uint8, device=CPU)
    after = query()
    return query if after.mapped + after.in_use - before.mapped - before.in_use >= len(probe) // 2 else None


def get_heap_bytes() -> int:
    """Host memory in use. Only differences are meaningful.

    The resident set is the fallback, since it misses memory that the allocator reuses.
    """
    if query := _get_mallinfo():
        info = query()
        return int(info.mapped + info.in_use)
    return psutil.Process().memory_info().rss
