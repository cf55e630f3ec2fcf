"""Runs an optimizer's own `step` on one chunk of parameters at a time, and copies offloaded state through the device.

    to device   | in 0 | in 1     | in 2      | in 3      |
    compute            | step 0   | step 1    | step 2    | step 3
    to host                | out 0     | out 1     | out 2     | out 3

So the state of three chunks is on the device at once, beside the temporaries of one.
"""

from __future__ import annotations

import collections
import functools
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _torch, devices
from ..errors import LowtideError
from ..offload.dedicated import create_host_tensor
from ..offload.transfer import Transfer, start_copy, synchronize_copies
from ..sizes import MIB
from .separable import Group, count_state_tensors, has_device_counters, is_elementwise, is_parameter_sized
from .state import ParameterState, wrap_state

_TEMPORARY_FACTOR = 4  # a bound on an update's temporaries, in multiples of its parameters
_CHUNKS_IN_FLIGHT = 3
_SLICE_ALIGNMENT = 1024  # elements, so that each takes the same vectorized path as in the whole tensor
# Only one direction of the link is busy during the first and the last chunk, but each chunk costs host time.
_MIN_CHUNK_COUNT, _MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 32, 16 * MIB, 64 * MIB


class ParameterUpdate(ParameterState):
    """A parameter that has a gradient. With `stream_device`, it is on the host, and is copied there with its state."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        group: Group,
        parameter: torch.Tensor,
        stream_device: torch.device | None,
    ) -> None:
        super().__init__(optimizer, parameter)
        self.is_streamed, self.device = stream_device is not None, stream_device or self.device
        self.group, self.state_count = group, count_state_tensors(optimizer, group)
        self.missing_count = max(self.state_count - len(self.keys), 0)  # the tensors that this step creates
        self.host_storages: list[torch.UntypedStorage] = []  # for those that it creates on the host
        self.created: dict[str, torch.Tensor] = {}
        self.counter_device = self.device if self.is_streamed and has_device_counters(optimizer, group) else None
        # The CPU's kernels divide a tensor between threads, and round the end of each part differently. A device's
        # are vectorized only if the size is a multiple of the vector's.
        has_equal_kernels = self.is_streamed or (not self.local.is_cpu and self.local.numel() % 8 == 0)
        self.is_divisible = is_elementwise(optimizer) and has_equal_kernels

    @functools.cached_property
    def is_offloaded(self) -> bool:
        """Read it only once the state has been placed."""
        return self.is_streamed or bool(self.host_storages) or self.count_bytes(offloaded=True) > 0

    @property
    def new_resident_bytes(self) -> int:
        return 0 if self.is_streamed else (self.missing_count - len(self.host_storages)) * self.local.nbytes

    def get_memory_factor(self, is_offloaded: bool) -> int:
        """The device memory that a chunk needs, in multiples of its parameters."""
        copied_count = self.state_count + 2 * self.is_streamed
        return _TEMPORARY_FACTOR + (_CHUNKS_IN_FLIGHT * copied_count if is_offloaded else self.missing_count)

    def get_min_chunk_bytes(self) -> int:
        """The device memory without which its update would exceed the budget."""
        if self.is_divisible:
            return _SLICE_ALIGNMENT * self.local.element_size() * self.get_memory_factor(is_offloaded=True)
        return self.local.nbytes * (_TEMPORARY_FACTOR + self.state_count)


def estimate_temporary_bytes(updates: Sequence[ParameterUpdate]) -> int:
    """A bound for an undivided step of `updates`, which are on one device."""
    sizes = [0]
    for _, members in itertools.groupby(updates, lambda update: id(update.group)):
        first, *_ = group_updates = list(members)
        foreach = first.group.get("foreach", False)
        combine: Any = sum if foreach or (foreach is None and not first.local.is_cpu) else max
        sizes.append(0 if first.group.get("fused") else combine([update.local.nbytes for update in group_updates]))
    return _TEMPORARY_FACTOR * max(sizes)


@dataclass
class _Piece:
    """A parameter, or the elements `span` of its memory."""

    update: ParameterUpdate
    span: slice | None
    parameter: torch.Tensor = field(init=False)  # as the optimizer sees it
    state: dict[str, Any] = field(default_factory=dict)
    resident_parts: dict[str, torch.Tensor] = field(default_factory=dict)  # the optimizer updates these in place
    gradient_version: int = 0  # of a streamed gradient, before the update

    @property
    def is_last(self) -> bool:
        return self.span is None or self.span.stop == self.update.local.numel()

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        local = _torch.get_local_tensor(tensor)
        return local if self.span is None else local.as_strided([local.numel()], [1])[self.span]

    def load(self) -> Iterator[Transfer]:
        """Create `parameter` and `state` on the device."""
        update, gradient = self.update, self.update.parameter.grad
        assert gradient is not None
        self.parameter = update.parameter
        if update.is_streamed:
            parts = self.select(update.parameter.detach()), self.select(gradient)
            self.parameter, device_gradient = (torch.empty_like(part, device=update.device) for part in parts)
            yield from map(start_copy, (self.parameter, device_gradient), parts)
            self.parameter.grad, self.gradient_version = device_gradient, _torch.get_version(device_gradient)
        elif self.span or update.local is not update.parameter:
            self.parameter = self.select(update.parameter).detach()
            self.parameter.grad = self.select(gradient)
        for key, value in update.entries.items():
            if key not in update.keys:
                if torch.is_tensor(value) and (update.counter_device or not self.is_last):  # slices start equally
                    value = value.to(update.counter_device, non_blocking=True, copy=True)
                self.state[key] = value
            elif (part := self.select(value)).device == update.device:
                self.state[key] = self.resident_parts[key] = part
            else:
                self.state[key] = torch.empty_like(part, device=update.device)
                yield start_copy(self.state[key], part)

    def store(self, optimizer: torch.optim.Optimizer) -> Iterator[Transfer]:
        """Write `state` back. New entries become visible in `optimizer.state` once they are complete."""
        update, entries, gradient = self.update, {}, self.parameter.grad
        if update.is_streamed:
            assert gradient is not None and update.parameter.grad is not None
            yield start_copy(self.select(update.parameter.detach()), self.parameter)
            # Fused kernels unscale the gradient in place, and increment no version.
            if _torch.get_version(gradient) != self.gradient_version or hasattr(optimizer, "grad_scale"):
                yield start_copy(self.select(update.parameter.grad), gradient)
        for key, value in self.state.items():
            if key in update.keys:
                entries[key] = update.entries[key]
            elif not is_parameter_sized(value, self.parameter):
                entries[key] = value
                continue
            elif key in update.created:
                entries[key] = update.created[key]
            else:
                entries[key] = update.created[key] = wrap_state(self._allocate_state(value), update.parameter)
            target = self.select(entries[key])
            if target.device != value.device:
                yield start_copy(target, value)
            elif value is not target and value is not self.resident_parts.get(key):
                target.copy_(value)
        if self.is_last and entries:
            optimizer.state[update.parameter].update(entries)
        self.parameter, self.state, self.resident_parts = update.parameter, {}, {}

    def _allocate_state(self, value: torch.Tensor) -> torch.Tensor:
        """The whole tensor of which the optimizer created `value`."""
        storages, like = self.update.host_storages, self.update.local if self.span else value
        if storages and storages[-1].nbytes() == like.nbytes:
            return create_host_tensor(storages.pop(), like)
        if self.span or self.update.is_streamed:
            return torch.empty_like(like, device=self.update.local.device)
        return value


def _create_chunks(
    updates: Sequence[ParameterUpdate], available_bytes: Mapping[torch.device, int]
) -> Iterator[list[_Piece]]:
    """A chunk has one group and one device, and its state is either offloaded or resident."""
    batches = collections.defaultdict(list)
    for update in updates:
        batches[update.is_offloaded, id(update.group), update.device].append(update)
    offloaded_bytes = sum(update.local.nbytes for key, batch in batches.items() if key[0] for update in batch)
    max_offloaded_bytes = min(max(offloaded_bytes // _MIN_CHUNK_COUNT, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
    # Resident chunks come first, so that the copies of all others form one pipeline.
    for (is_offloaded, _, device), batch in sorted(batches.items(), key=lambda item: item[0][0]):
        limit = available_bytes[device] // max(update.get_memory_factor(is_offloaded) for update in batch)
        yield from _divide_batch(batch, min(limit, max_offloaded_bytes) if is_offloaded else limit)


def _divide_batch(batch: Sequence[ParameterUpdate], limit: int) -> Iterator[list[_Piece]]:
    """Chunks of `limit` bytes of parameters. They are filled completely, as the slower of two copies sets the pace."""
    chunk: list[_Piece] = []
    free_bytes = limit
    for update in batch:
        start, count, item_bytes = 0, update.local.numel(), update.local.element_size()
        while (count - start) * item_bytes > free_bytes:
            length = free_bytes // item_bytes // _SLICE_ALIGNMENT * _SLICE_ALIGNMENT
            length = max(length, 0 if chunk else _SLICE_ALIGNMENT) if update.is_divisible else 0
            if 0 < length < count - start:
                chunk.append(_Piece(update, slice(start, start := start + length)))
            elif not chunk:
                break
            yield chunk
            chunk, free_bytes = [], limit
        chunk.append(_Piece(update, slice(start, count) if start else None))
        free_bytes -= (count - start) * item_bytes
    yield chunk


def run_chunked_step(
    optimizer: torch.optim.Optimizer, updates: Sequence[ParameterUpdate], available_bytes: Mapping[torch.device, int]
) -> float:
    """Apply `updates` with at most `available_bytes` of additional memory. No copy is in flight on return.

    Returns the duration, or 0 if no state is offloaded: then the host does not wait for the device.
    """
    step, chunks = _torch.get_unhooked_step(optimizer), list(_create_chunks(updates, available_bytes))
    assert step
    uploads: collections.deque[list[Transfer]] = collections.deque()
    downloads: collections.deque[list[Transfer]] = collections.deque()
    completed_count, copying_devices = 0, {update.device for update in updates if update.is_offloaded}
    for update in updates:
        if update.missing_count:  # chunks have another order than the parameters, which `optimizer.state` must have
            optimizer.state.setdefault(update.parameter, {})
    for device in copying_devices:  # the host waits at the end in any case
        devices.synchronize(device)
    start_time = time.perf_counter()
    try:
        for index, chunk in enumerate(chunks):
            while len(downloads) > _CHUNKS_IN_FLIGHT - 2:
                downloads.popleft()
            neighbors = chunks[max(index - 1, 0) : index + 2]
            if not (is_overlapped := all(_can_overlap(other, available_bytes) for other in neighbors)):
                downloads.clear()
            for other in chunks[index + len(uploads) : index + 1 + is_overlapped]:
                uploads.append([transfer for piece in other for transfer in piece.load()])
            uploads.popleft()  # deleting a transfer orders the compute stream after it
            group = {**chunk[0].update.group, "params": [piece.parameter for piece in chunk]}
            view = _torch.create_optimizer_view(optimizer, [group])
            view.state.update({piece.parameter: piece.state for piece in chunk})
            step(view)
            downloads.append([transfer for piece in chunk for transfer in piece.store(optimizer)])
            del group, view
            completed_count += 1
    except Exception as error:
        if not completed_count:
            raise
        updated_count = sum(piece.is_last for chunk in chunks[:completed_count] for piece in chunk)
        raise LowtideError(
            f"optimizer.step() failed after updating {updated_count} of {len(updates)} parameters. The optimizer's "
            "state is intact, but repeating the step would update those twice. Resume from a checkpoint."
        ) from error
    finally:
        for device in copying_devices:
            synchronize_copies(device)
        for state in (optimizer.state.get(update.parameter, {}) for update in updates if update.counter_device):
            state |= {key: value.cpu() for key, value in state.items() if torch.is_tensor(value)}
    return time.perf_counter() - start_time if copying_devices else 0.0


def _can_overlap(chunk: list[_Piece], available_bytes: Mapping[torch.device, int]) -> bool:
    """False for a chunk that may need all available memory: a resident one, or an indivisible, large parameter."""
    update = chunk[0].update
    required_bytes = 0 if chunk[0].span else update.local.nbytes * update.get_memory_factor(is_offloaded=True)
    return update.is_offloaded and required_bytes <= available_bytes[update.device]
