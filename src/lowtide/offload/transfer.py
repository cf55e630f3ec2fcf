"""Asynchronous copies between host tensors and device tensors.

As in the host backend, device memory is allocated and freed on the compute stream only.
"""

from __future__ import annotations

import torch

from .. import _torch, devices
from .pinned import get_copy_streams


class Transfer:
    """References device memory that a side stream uses. Deleting it orders the owning stream after the copy."""

    def __init__(self, memory: torch.Tensor, side_stream: torch.Stream | None = None) -> None:
        self.memory = memory
        self._end = side_stream.record_event() if side_stream else None
        self._owner_stream = devices.get_stream(memory.device)

    def wait(self) -> None:
        """Order the device's current stream after the copy. The host does not wait."""
        if self._end:
            (current_stream := _torch.get_current_stream(self.memory.device)).wait_event(self._end)
            if current_stream != self._owner_stream:  # the model switched streams
                self.memory.record_stream(current_stream)

    def __del__(self) -> None:
        if self._end and self._owner_stream:
            self._owner_stream.wait_event(self._end)


def start_copy(target: torch.Tensor, source: torch.Tensor) -> Transfer:
    """Copy between the host and a device, after the work on that device's current stream."""
    memory = source if target.is_cpu else target
    if not devices.has_streams(memory.device):
        target.copy_(source)
        return Transfer(memory)
    side_stream = get_copy_streams(memory.device)[memory is target]
    side_stream.wait_stream(_torch.get_current_stream(memory.device))
    with _torch.on_stream(side_stream), _torch.disable_modes():
        target.copy_(source, non_blocking=True)
    return Transfer(memory, side_stream)


def synchronize_copies(device: torch.device) -> None:
    """Block until the host may read and write the memory of all copies started so far."""
    for side_stream in get_copy_streams(device) if devices.has_streams(device) else ():
        side_stream.synchronize()
