"""Small buffers are on the device for a whole call, and on the host with their new values after it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from .. import _torch, devices
from ..sizes import KIB
from .aliases import DeviceAliases
from .weights import write_to_host

_MAX_MOVED_BYTES = 256 * KIB  # a larger buffer is streamed as a frozen weight is


def is_streamed_buffer(buffer: torch.Tensor | None) -> bool:
    return buffer is not None and _torch.has_plain_storage(buffer) and buffer.nbytes > _MAX_MOVED_BYTES


@contextlib.contextmanager
def move_buffers(device: torch.device, modules: Sequence[torch.nn.Module], aliases: DeviceAliases) -> Iterator[None]:
    """Afterwards the host has the buffers' new values, and any buffers that replaced them."""
    tables = [table for module in modules if (table := _torch.get_buffer_dict(module))]
    slots = [(table, name) for table in tables for name, old in table.items() if old is None or old.is_cpu]
    originals: dict[int, tuple[str, torch.Tensor]] = {}  # by the id of their copy
    copies: dict[int, torch.Tensor] = {}  # by the id of their original
    try:
        with torch.inference_mode(False):
            for table, name in slots:
                if (buffer := table[name]) is not None and not is_streamed_buffer(buffer):
                    if id(buffer) not in copies:
                        copy = aliases.pop_copy(buffer)
                        if copy is None or buffer.requires_grad:
                            copy = buffer.to(device)
                        copies[id(buffer)], originals[id(copy)] = copy, (name, buffer)
                    table[name] = copies[id(buffer)]
        yield
    finally:
        for name, buffer in originals.values():
            write_to_host(buffer, copies[id(buffer)])
            aliases.add(name, buffer, copies[id(buffer)])
        for table, name in slots:
            if (buffer := table.get(name)) is not None:
                table[name] = originals[id(buffer)][1] if id(buffer) in originals else buffer.to(devices.CPU)
