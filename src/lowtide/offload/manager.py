"""Creates the backends for the offload settings, and estimates their transfer cost for the planner."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil
import torch

from .. import devices
from ..errors import LowtideError
from ..planner.graph import TransferCost
from ..sizes import KIB, parse_size
from .bandwidth import Bandwidth, measure_bandwidth
from .base import OffloadBackend, OffloadHandle
from .dedicated import allocate_file_storage, allocate_pinned_storage
from .disk import DiskBackend
from .host import HostBackend
from .ranks import get_local_rank_count

_BACKEND_NAMES = {"auto": "auto", "host": "host", "cpu": "host", "disk": "disk", "none": None}
_HOST_RESERVE_DIVISOR = 16  # without `host_limit`, dedicated storages leave this part of the host's memory available


@dataclass(frozen=True)
class OffloadSettings:
    """The validated offload keywords."""

    backend: str | None = None
    directory: Path | None = None
    host_limit: int | None = None

    @classmethod
    def parse(cls, offload: object, offload_dir: object, host_limit: object) -> OffloadSettings:
        choice = "none" if offload is None or offload is False else offload
        if not isinstance(choice, str) or choice.strip().lower() not in _BACKEND_NAMES:
            raise LowtideError(f'offload={offload!r} is unknown. Choose "auto", "host" ("cpu"), "disk" or None.')
        backend, directory = _BACKEND_NAMES[choice.strip().lower()], None
        if offload_dir is not None:
            if backend != "disk":
                raise LowtideError(f'offload_dir={offload_dir!r} is only used with offload="disk".')
            if not isinstance(offload_dir, (str, os.PathLike)):
                raise LowtideError(f"offload_dir={offload_dir!r} is not a path.")
            directory = Path(os.path.expandvars(os.path.expanduser(offload_dir))).absolute()
        if host_limit is None:
            return cls(backend, directory)
        return cls(backend, directory, 0 if host_limit in (0, "0") else parse_size(host_limit, "host_limit"))


class OffloadManager:
    """Offloads a storage to the first backend that has space for it: host memory, then disk."""

    def __init__(self, settings: OffloadSettings, pin: bool = True) -> None:
        self.settings, self._pin = settings, pin
        self._host_backends: dict[torch.device, HostBackend] = {}
        # By device, backend, and the backend's failure count.
        self._bandwidths: dict[tuple[torch.device, OffloadBackend, int], Bandwidth] = {}
        self._host_limit = self._dedicated_bytes = 0
        self._disk = None
        if settings.backend == "disk":
            self._disk = DiskBackend(settings.directory or platformdirs.user_cache_path("lowtide"))

    def supports_device(self, device: torch.device) -> bool:
        return self._disk is not None or (self.settings.backend is not None and devices.has_dedicated_memory(device))

    def check_device(self, device: torch.device) -> None:
        """Raise if offloading with these settings cannot free memory on `device`."""
        if self._disk and not devices.has_dedicated_memory(device) and _is_in_ram(self._disk.directory):
            raise LowtideError(
                f"{self._disk.directory} is kept in RAM, so offloading to it frees nothing on {device}. "
                "Set offload_dir to a directory on a disk."
            )

    def divide_host_limit(self, candidates: list[torch.device]) -> None:
        """Add the devices in `candidates` that can offload to the host, and divide `host_limit` between all."""
        new_devices = [d for d in candidates if d not in self._host_backends and devices.has_dedicated_memory(d)]
        if new_devices := [*filter(self.supports_device, new_devices)]:
            limit = self.settings.host_limit
            if limit is None:
                limit = devices.get_free_and_total(devices.CPU)[0] // 2 // get_local_rank_count()
                limit += self._dedicated_bytes // 2
            self._host_backends |= {device: HostBackend(device, 0, self._pin) for device in new_devices}
            self._host_limit = limit
            self._count_dedicated_bytes(0)

    def _count_dedicated_bytes(self, nbytes: int) -> None:
        """Add `nbytes`, and give the pools what remains. By default that is half of the remaining memory."""
        self._dedicated_bytes += nbytes
        limit = self._host_limit - self._dedicated_bytes // (2 if self.settings.host_limit is None else 1)
        for backend in self._host_backends.values():
            backend.pool.limit = max(limit // len(self._host_backends), backend.pool.size)

    def allocate_storage(self, nbytes: int, device: torch.device) -> torch.UntypedStorage | None:
        """Host memory, or else a mapped file, for a tensor of `device` that outlives a step. None if both are full."""
        if not (self.supports_device(device) and devices.has_dedicated_memory(device)):
            return None
        if (limit := self.settings.host_limit) is None:
            free, total = devices.get_free_and_total(devices.CPU)
            available = (free - total // _HOST_RESERVE_DIVISOR) // get_local_rank_count()
        else:
            available = limit - self._dedicated_bytes - sum(backend.size for backend in self._host_backends.values())
        if nbytes <= available and (storage := allocate_pinned_storage(nbytes, device)) is not None:
            self._count_dedicated_bytes(nbytes)
            weakref.finalize(storage, self._count_dedicated_bytes, -nbytes).atexit = False
            return storage
        if self._disk and nbytes <= self._disk.get_capacity() - self._disk.size:
            return allocate_file_storage(nbytes, self._disk.directory)
        return None

    def _get_backends(self, device: torch.device) -> list[OffloadBackend]:
        self.divide_host_limit([device])
        return [backend for backend in (self._host_backends.get(device), self._disk) if backend]

    def put(self, storage: torch.UntypedStorage) -> OffloadHandle | None:
        for backend in self._get_backends(storage.device):
            if handle := backend.put(storage):
                return handle
        return None

    def get_transfer_cost(self, device: torch.device, saved_bytes: int, max_probe_bytes: int) -> TransferCost | None:
        """The cost of offloading `saved_bytes`, measured with at most `max_probe_bytes` of device memory."""
        seconds = overhead = 0.0
        total_capacity = used_bytes = 0
        for backend in self._get_backends(device):
            capacity = backend.get_capacity()
            # A backend retains the probe's space, so the probe must be smaller than what a plan would offload.
            probe_bytes = min(max_probe_bytes, saved_bytes // 32, capacity // 2)
            if bandwidth := self._get_bandwidth(backend, device, probe_bytes):
                nbytes = min(capacity, max(saved_bytes, 1) - used_bytes)
                total_capacity += capacity
                used_bytes += nbytes
                seconds += nbytes * bandwidth.seconds_per_byte
                overhead += nbytes * bandwidth.overhead_per_byte
        if not used_bytes:
            return None
        return TransferCost(used_bytes / seconds, overhead / used_bytes, int(total_capacity * 0.98))

    def _get_bandwidth(self, backend: OffloadBackend, device: torch.device, probe_bytes: int) -> Bandwidth | None:
        """Cached. It is measured again for a much larger probe, or after a failed write."""
        key = device, backend, backend.failure_count
        probe_bytes = min(max(probe_bytes, KIB), backend.saturation_bytes)
        if backend.get_capacity() < probe_bytes:
            return None
        is_stale = key not in self._bandwidths or probe_bytes > 4 * self._bandwidths[key].probe_bytes
        if is_stale and (bandwidth := measure_bandwidth(backend, device, probe_bytes)):
            self._bandwidths[key] = bandwidth
        return self._bandwidths.get(key)


def _is_in_ram(directory: Path) -> bool:
    directory = directory.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)]
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype in ("tmpfs", "ramfs")
