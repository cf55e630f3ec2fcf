"""Contiguous host storages that back one tensor each, for data that outlives a step.

A pool's buffer would not do: it may span several slabs, and `torch.save` would write each of those whole.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from .. import _torch, devices
from ..sizes import MIB

_MIN_REGISTERED_BYTES = MIB
_UNPINNED_DIVISOR = 8  # pinning existing tensors leaves this part of the host's memory available


class _RegisteredMapping(mmap.mmap):
    """Memory that CUDA has page-locked. It is a shared mapping, so a fork neither copies nor remaps it."""

    address, process_id = 0, 0
    runtime: Any

    def __del__(self) -> None:
        if self.address and self.process_id == os.getpid():
            self.runtime.cudaHostUnregister(self.address)


def get_dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """The strides of `torch.empty_like(tensor)`."""
    return torch.empty_like(tensor, device="meta").stride()


def create_host_tensor(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=like.dtype, device=devices.CPU).set_(storage, 0, like.shape, get_dense_strides(like))


def pin_tensors(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Move host tensors to pinned memory, except those whose present memory anything else may use."""
    if not devices.has_streams(device) or not (tensors := [tensor for tensor in tensors if not tensor.is_pinned()]):
        return
    file_mappings = _find_private_file_mappings()
    for tensor in tensors:
        storage = tensor.untyped_storage()
        # Memory that torch does not own may be a NumPy array's. A privately mapped checkpoint is not shared.
        is_owned = storage.resizable() or any(storage.data_ptr() in addresses for addresses in file_mappings)
        is_whole = 0 < tensor.nbytes == storage.nbytes() and tensor.stride() == get_dense_strides(tensor)
        if is_owned and is_whole and not (storage.is_shared() or _torch.has_aliases(tensor) or tensor.is_inference()):
            free, total = devices.get_free_and_total(devices.CPU)
            has_room = tensor.nbytes <= free - total // _UNPINNED_DIVISOR
            if has_room and (pinned := allocate_pinned_storage(tensor.nbytes, device)) is not None:
                _torch.set_data(tensor, create_host_tensor(pinned, tensor).copy_(tensor.detach()))


def _find_private_file_mappings() -> list[range]:
    path = Path("/proc/self/maps")
    entries = [line.split() for line in path.read_bytes().splitlines()] if path.exists() else []
    spans = [entry[0].split(b"-") for entry in entries if entry[1].endswith(b"p") and entry[4] != b"0"]
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def allocate_pinned_storage(nbytes: int, device: torch.device) -> torch.UntypedStorage | None:
    """For copies to and from `device`; pageable if that cannot use pinned memory. None if allocation fails."""
    try:
        if device.type == "cuda" and nbytes >= _MIN_REGISTERED_BYTES and (storage := _register(nbytes, device)):
            return storage
        is_pinned = devices.has_streams(device)
        return torch.empty(nbytes, dtype=torch.uint8, device=devices.CPU, pin_memory=is_pinned).untyped_storage()
    except (OSError, RuntimeError) as error:  # when pinning fails, torch raises CUDA's error as a plain RuntimeError
        if isinstance(error, OSError) or devices.is_out_of_memory(error) or "out of memory" in str(error):
            return None
        raise


def _register(nbytes: int, device: torch.device) -> torch.UntypedStorage | None:
    """torch's pinned allocator would round `nbytes` up to a power of two, and retain the memory once it is freed."""
    mapping = _RegisteredMapping(-1, nbytes)
    storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    mapping.runtime, mapping.process_id = torch.cuda.cudart(), os.getpid()
    with torch.cuda.device(device):
        if int(mapping.runtime.cudaHostRegister(storage.data_ptr(), nbytes, 1)):  # 1 is cudaHostRegisterPortable
            with contextlib.suppress(RuntimeError):  # the next launch reports the error, and clears it
                torch.ones(1, device=device)
            return None
    mapping.address = storage.data_ptr()
    return storage


def allocate_file_storage(nbytes: int, directory: Path) -> torch.UntypedStorage | None:
    """A mapping of an unnamed file, whose pages the operating system can reclaim. None if the disk is full."""
    try:
        with tempfile.NamedTemporaryFile(dir=directory) as file:
            if hasattr(os, "posix_fallocate"):  # writing to a sparse mapping on a full disk raises SIGBUS
                os.posix_fallocate(file.fileno(), 0, nbytes)
            return torch.from_file(file.name, shared=True, size=nbytes, dtype=torch.uint8).untyped_storage()
    except OSError:
        return None
