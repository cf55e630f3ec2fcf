"""Tracks the storages of one forward through their versions.

1. A value's bytes never change. An in-place operator creates a new value in the same storage.
2. A value is either the result of a replayable operator or a *source*.
3. A source that a replayable operator reads is a *replay input*: it is held until the step ends, and copied
   before the model overwrites it. So every other value can always be rebuilt.
4. A value whose contents the recorded operators do not determine becomes a source, so no replay passes through it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

import torch

from .. import _torch, devices
from ..planner.graph import SOURCE, Flow
from ..sizes import KIB
from .checksum import compute_checksum
from .operator_info import OperatorInfo
from .tensors import copy_storage, get_version_alias
from .values import Op, StorageState, Value

Tensor = torch.Tensor
MAX_SNAPSHOT_BYTES = 16 * KIB  # an external replay input up to this size is copied, in case it is modified later


class Observer(Protocol):
    """Owns the memory that the trace describes."""

    def register_parameter(self, parameter: Tensor, value: Value) -> None:
        """The forward uses `parameter` for the first time."""

    def run(self, op: Op, op_info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Free enough memory for `op`, and call it."""

    def on_operator_start(self, op: Op) -> None:
        """`op` is added to the trace without `run`: it is skipped, or represents operators that have just run."""

    def on_value_created(self, value: Value, storage: torch.UntypedStorage) -> None: ...

    def on_storage_untracked(self, storage: torch.UntypedStorage) -> None: ...

    def on_replay_input(self, value: Value) -> None:
        """`value.data` was set, and must stay available."""

    def on_value_overwritten(self, value: Value) -> None:
        """`value`'s storage is about to be modified."""


class ValueTracker:
    """Maps storages to values. It is `TraceBuilder`'s base class, as delegation would add calls per operator."""

    observer: Observer

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.ops: list[Op] = []
        self.flow = Flow()
        self.streams: dict[torch.device, torch.Stream | None] = {}  # those on which the forward began
        self._states: dict[int, StorageState] = {}  # by id of the storage
        self._volatile_storages: dict[int, torch.UntypedStorage] = {}
        self._stream_readers: dict[torch.device, tuple[Callable[[], object], object]] = {}

    def close(self) -> None:
        """End the forward. This breaks the reference cycles, so that reference counting frees an abandoned step."""
        self._states.clear()
        self._volatile_storages.clear()
        del self.observer

    # ---- storages

    def is_tracked(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._states

    def find_state(self, tensor: Tensor) -> StorageState | None:
        """The state of `tensor`'s storage, or None if it has no plain storage. It is fastest for a tracked one."""
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested:
            try:
                state = self._states.get(id(tensor.untyped_storage()))
            except RuntimeError:  # a functorch wrapper
                return None
            if state is not None and not (state.value.expired or tensor.is_conj() or tensor.is_neg()):
                return state
        return self.get_state(tensor) if _torch.has_plain_storage(tensor) else None

    def get_state(self, tensor: Tensor) -> StorageState:
        """The state of `tensor`'s plain storage. An untracked storage is tracked as an external source."""
        storage = tensor.untyped_storage()
        state = self._states.get(id(storage))
        if state is None:
            state = self.track_storage(storage, SOURCE)
            state.value.external, state.value.volatile = True, id(storage) in self._volatile_storages
            if isinstance(base := _torch.get_base(tensor), torch.nn.Parameter):
                state.value.creation_index = -1
                self.observer.register_parameter(base, state.value)
        elif state.value.expired and not self.is_source(state.value):
            self.on_overwrite(state)
            self.advance_version(state, SOURCE, False)
        return state

    def track_storage(self, storage: torch.UntypedStorage, producer: int) -> StorageState:
        state = self._states[key := id(storage)] = StorageState(storage, self._on_storage_freed)
        state.key, state.address_escaped, state.value = key, False, self._create_value(storage, producer)
        return state

    def untrack_storage(self, storage: torch.UntypedStorage) -> None:
        """Other code accounts for `storage` and frees it, even if this forward allocated it."""
        if state := self._states.get(id(storage)):
            self._on_storage_freed(state)
        self.observer.on_storage_untracked(storage)

    def _create_value(self, storage: torch.UntypedStorage, producer: int) -> Value:
        value = Value(len(self.values), storage.nbytes(), storage.device, len(self.ops))
        value.storage_ref = _torch.StorageRef(storage)
        self.values.append(value)
        self.flow.producer.append(producer)
        return value

    def _on_storage_freed(self, state: StorageState) -> None:
        if self._states.pop(state.key, None) is not None and state.value.release_index is None:
            state.value.release_index = len(self.ops)

    def register_argument(self, tensor: Tensor) -> Value:
        """Before the forward: allow `tensor`, which is not a parameter, to be offloaded."""
        value = self.get_state(tensor).value
        value.is_argument = True
        self.is_on_other_stream(value.device)  # records the current stream
        return value

    def mark_volatile(self, tensors: Iterable[Tensor]) -> None:
        """Before the forward: make replay read copies of `tensors`, unless they are slices of larger storages."""
        for tensor in tensors:
            if _torch.has_plain_storage(tensor) and 2 * tensor.nbytes >= (storage := tensor.untyped_storage()).nbytes():
                self._volatile_storages[id(storage)] = storage

    def is_external(self, state: StorageState) -> bool:
        """Whether the storage came from outside the forward, even if its value has since been copied."""
        return state.value.external or state.value.storage_ref() is not state()

    # ---- sources

    def is_source(self, value: Value) -> bool:
        return self.flow.producer[value.index] == SOURCE

    def mark_source(self, value: Value) -> None:
        """Never replay `value`. It must be held, or not yet read by any operator."""
        self.flow.producer[value.index] = SOURCE

    def add_replay_input(self, value: Value, tensor: Tensor) -> None:
        """Make a source a replay input. It needs no checksum: a change shows in those of the values rebuilt from it."""
        storage = tensor.untyped_storage()
        value.is_replay_input, value.data = True, storage
        if value.external:
            if _torch.is_parameter(tensor):  # the model references it anyway
                value.version_alias = _torch.get_base(tensor), _torch.get_version(tensor)
            elif (value.volatile or value.nbytes <= MAX_SNAPSHOT_BYTES) and not value.saves:
                return self.relocate(value, copy_storage(storage))
            else:
                with _torch.disable_modes():
                    value.version_alias = get_version_alias(tensor)
        self.observer.on_replay_input(value)

    def relocate(self, value: Value, copy: torch.UntypedStorage) -> None:
        """Make `value` a replay input that is stored in `copy`."""
        if not value.external:
            self.observer.on_value_overwritten(value)
        value.relocate(copy, len(self.ops))
        self.observer.on_replay_input(value)

    # ---- writes

    def on_overwrite(self, state: StorageState) -> None:
        """The storage's bytes are about to change."""
        value, storage = state.value, state()
        if not value.is_replay_input:
            value.overwritten, value.release_index = True, len(self.ops)
            self.observer.on_value_overwritten(value)
        elif value.data is storage and storage is not None:
            with devices.use_stream(replay_stream := self.streams.get(value.device)):
                self.relocate(value, copy_storage(storage))
            if replay_stream and self.is_on_other_stream(value.device):
                _torch.get_current_stream(value.device).wait_stream(replay_stream)

    def advance_version(self, state: StorageState, producer: int, external: bool) -> Value:
        """The storage's bytes have changed. Saved tensors refer to the new value, as they do in plain PyTorch."""
        old, storage = state.value, state()
        assert storage is not None
        new = state.value = self._create_value(storage, producer)
        new.external, new.is_dense = external, old.is_dense
        new.saves, old.saves = old.saves, 0
        self.observer.on_value_created(new, storage)
        return new

    def mark_untracked(self, state: StorageState) -> None:
        """From now on the storage may change at any time, so no operator that reads it is replayable."""
        if not state.address_escaped:
            state.address_escaped, external = True, self.is_external(state)
            self.on_overwrite(state)
            self.advance_version(state, SOURCE, external)

    # ---- checksums

    def record_checksum(self, value: Value, storage: torch.UntypedStorage) -> None:
        """Make the replay of a saved value verifiable, before the value is dropped."""
        if value.is_dense:
            value.checksum = compute_checksum(storage)
        else:
            self.record_source_checksums(value)

    def record_source_checksums(self, value: Value, saved_with: Collection[Value] | None = None) -> None:
        """Verify a value with padding through the sources from which it is rebuilt.

        The search stops at saved values, which get their own checksum if they are dropped. `saved_with` restricts
        those to the values of one backward node, which stay saved for as long as `value` does.
        """
        producer, pending, visited = self.flow.producer, [value] if value.nbytes else [], set[int]()
        while pending:
            for index in set(self.flow.reads[producer[pending.pop().index]]) - visited:
                visited.add(index)
                if (read := self.values[index]).checksum is not None:
                    continue
                if producer[index] == SOURCE:
                    read.checksum = None if read.data is None else compute_checksum(read.data)
                elif not (read.is_dense and (read.saves if saved_with is None else read in saved_with)):
                    pending.append(read)

    # ---- streams

    def is_on_other_stream(self, device: torch.device) -> bool:
        """Whether the model switched streams. Replay and offload would not be ordered with that work."""
        read_stream, initial = self._stream_readers.get(device) or self._record_stream(device)
        return read_stream() != initial

    def _record_stream(self, device: torch.device) -> tuple[Callable[[], object], object]:
        """Take the current stream of `device` as the one on which the forward began."""
        stream = self.streams[device] = devices.get_stream(device)
        read_stream = _torch.create_stream_reader(device) if stream else type(None)
        return self._stream_readers.setdefault(device, (read_stream, read_stream()))
