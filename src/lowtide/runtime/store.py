"""Holds the storages of one step's values.

A value in `held` is first shared with the model. Once the model releases it, it is kept, offloaded (`OffloadedStorage`
has those states) or dropped. A dropped value is not in `held`, and replay recomputes it.

A value is checksummed or offloaded only after that release. So no write can follow, even outside the dispatcher, and
every copy frees memory.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from .. import _torch, devices
from ..memory.tracker import STORAGE_TRACKER
from ..offload.base import OffloadHandle
from ..offload.manager import OffloadManager
from ..offload.storage import OffloadedStorage, OffloadState, TransferQueue
from ..planner.graph import Placement
from ..trace.builder import TraceBuilder
from ..trace.replay import Replayer
from ..trace.values import Op, Value

MAX_POLLED_VALUES = 48  # shared values polled before every operator; older ones are polled periodically


class ValueStore:
    """The `ReplayBackend` that holds real storages. `run_replay(op, call)` replays an operator, and may time it."""

    def __init__(
        self,
        trace: TraceBuilder,
        offload_manager: OffloadManager | None,
        run_replay: Callable[[Op, Callable[[], Any]], Any],
        on_out_of_memory: Callable[[], None],
    ) -> None:
        self.trace, self.offload_manager = trace, offload_manager
        self.replayer = Replayer(trace)
        self.held: dict[int, Placement] = {}
        self._queue: TransferQueue[OffloadedStorage] = TransferQueue()
        self.offloading = self._queue.pending  # empty unless `wait_for_offload` has a value to release
        #: For a partial trace, whether backward is known to be the last pass. If not, sources are offloaded after use.
        self.releases_sources = trace.is_partial
        self.has_run_out_of_memory = False  # in backward. From then on, any held value may have been offloaded
        self._run_replay, self._on_out_of_memory = run_replay, on_out_of_memory
        self._shared_with_model: dict[Value, None] = {}
        self._pending_drops: set[int] = set()  # to be dropped once the model releases them
        self._offloaded: dict[int, OffloadedStorage] = {}  # never RESIDENT. `Value.data` follows their `data`

    # ---- forward

    def hold(self, value: Value, storage: torch.UntypedStorage, placement: Placement | None) -> None:
        """If `placement` is None, the value is dropped when the model releases it."""
        if (
            value.index not in self.held
            and (placement is Placement.OFFLOAD or not value.external)
            and value.release_index is None
        ):
            self._shared_with_model[value] = None
        value.data, self.held[value.index] = storage, placement or Placement.KEEP
        (self._pending_drops.discard if placement else self._pending_drops.add)(value.index)

    def drop_pending(self) -> None:
        """At the end of the forward, drop values without waiting for the model to release them."""
        while self._pending_drops:
            self.drop(self.trace.values[self._pending_drops.pop()])

    def poll_releases(self, poll_all: bool = False) -> None:
        """Drop or offload the values that the model has released, and release those whose copies have ended."""
        shared, op_index = self._shared_with_model, len(self.trace.ops)
        polls_all = poll_all or len(shared) <= MAX_POLLED_VALUES or op_index % (len(shared) // 8) == 0
        max_release_index = sys.maxsize if poll_all or self.trace.probing else op_index
        for value in [*shared] if polls_all else [*itertools.islice(reversed(shared), MAX_POLLED_VALUES)]:
            if value.expected_release > max_release_index:
                continue
            if value.data is None:
                del shared[value]
            elif not _torch.is_shared(value.data):
                del shared[value]
                if value.release_index is None:
                    value.release_index = op_index
                if value.index in self._pending_drops:
                    self.drop(value)
                elif self.held[value.index] is Placement.OFFLOAD:
                    self.start_offload(value)
        # An accelerator's event is slow to query, and eviction waits for copies when it needs their memory.
        while self.offloading and (poll_all or op_index % 8 == 0 or self._is_oldest_offload_on_cpu()):
            if not self._queue.is_oldest_done():
                break
            self.wait_for_offload()

    def _is_oldest_offload_on_cpu(self) -> bool:
        storage = self.offloading[0]()
        return storage is None or self.trace.values[storage.index].device == devices.CPU

    def has_many_shared_values(self) -> bool:
        """Whether the model shares too many values to poll them all before every operator."""
        return len(self._shared_with_model) > MAX_POLLED_VALUES

    def start_offload(self, value: Value) -> bool:
        """Start offloading a held value. If every backend is full, it is kept and the result is False."""
        assert value.data is not None
        if (storage := self._offloaded.get(value.index)) is None:
            storage, manager = OffloadedStorage(value.index, value.data), self.offload_manager
            if not (manager and value.nbytes and storage.offload(manager, self.trace.streams.get(value.device))):
                self.held[value.index] = Placement.KEEP
                return False
            self._offloaded[value.index] = storage
        self.held[value.index] = Placement.OFFLOAD
        self._queue.push(storage)
        return True

    def adopt_handle(self, value: Value, handle: OffloadHandle) -> None:
        """Release a held value whose bytes `handle` already has."""
        if (storage := self._offloaded.get(value.index)) is None:
            assert value.data is not None
            storage = self._offloaded[value.index] = OffloadedStorage(value.index, value.data)
        storage.adopt_handle(handle)
        self.held[value.index], value.data = Placement.OFFLOAD, None

    def wait_for_offload(self) -> None:
        """Wait for the oldest offload, and release its value."""
        if storage := self._queue.release_oldest():
            self.trace.values[storage.index].data = storage.data
            self._keep_if_write_failed(storage)

    def _keep_if_write_failed(self, storage: OffloadedStorage) -> None:
        if storage.state is OffloadState.RESIDENT:
            del self._offloaded[storage.index]
            self.held[storage.index] = Placement.KEEP

    def wait_for_all_offloads(self) -> None:
        while self.offloading:
            self.wait_for_offload()

    def discard(self, value: Value) -> None:
        self._pending_drops.discard(value.index)
        if self.held.pop(value.index, None) and value.index in self._offloaded:
            self._queue.discard(self._offloaded.pop(value.index))
        value.data = None

    def drop(self, value: Value) -> None:
        """Release a value that replay can recompute. If autograd may still unpack it, record its checksum."""
        if value.saves and value.checksum is None and value.index in self.held:
            with devices.use_stream(self.trace.streams.get(value.device)):
                if value.index in self._offloaded:
                    with _torch.disable_modes():
                        self.load(value.index)
                assert value.data is not None
                self.trace.record_checksum(value, value.data)
        self.discard(value)

    def evict(self, value: Value) -> None:
        """Drop a kept value, or offload it if it is a source."""
        if not self.trace.is_source(value):
            self.drop(value)
        else:
            self.offload_value(value.index)

    def is_exclusively_held(self, value: Value) -> bool:
        """Whether releasing `value` would free memory on its device."""
        return value.data is not None and not _torch.is_shared(value.data)

    def get_resident_bytes(self, device: torch.device) -> int:
        """The bytes that releasing every held value would free on `device`, excluding external values."""
        values, align_size = self.trace.values, STORAGE_TRACKER[device].align_size
        held_values = (values[index] for index in self.held)
        return sum(
            align_size(v.nbytes)
            for v in held_values
            if v.device == device and not v.external and self.is_exclusively_held(v)
        )

    # ---- backward

    def prefetch(self, index: int) -> None:
        value = self.trace.values[index]
        if value.data is None and (storage := self._offloaded.get(index)):
            original = None if value.overwritten else value.storage_ref()  # the caller may still reference it
            value.data = storage.prefetch(original)
            if original is None:
                STORAGE_TRACKER.track(value.data, value.device, value.nbytes)

    def try_prefetch(self, index: int) -> None:
        try:
            if not self.has_run_out_of_memory:
                self.prefetch(index)
        except RuntimeError as error:
            if not self._recover(error, ()):
                raise

    def load(self, value: int, in_use: Collection[int] = ()) -> None:
        if storage := self._offloaded.get(value):
            self._queue.discard(storage)
            while storage.data is None:
                try:
                    self.prefetch(value)
                except RuntimeError as error:
                    if not self._recover(error, in_use):
                        raise
            storage.wait()
            self._keep_if_write_failed(storage)

    def run(self, op: int, results: Sequence[int], unneeded: Collection[int]) -> None:
        reads, storages = self.trace.flow.reads[op], None
        while storages is None:
            for read in reads if self.has_run_out_of_memory else ():
                self.load(read, reads)
            try:
                storages = self._run_replay(self.trace.ops[op], lambda: self.replayer.run(op, unneeded))
            except RuntimeError as error:
                if not self._recover(error, reads):
                    raise
        for index in results:
            value, storage = self.trace.values[index], storages[index]
            self.replayer.check(value, storage)
            value.data, self.held[index] = storage, Placement.KEEP
            STORAGE_TRACKER.track(storage, value.device, value.nbytes)

    def _recover(self, error: RuntimeError, in_use: Collection[int]) -> bool:
        """Offload the oldest quarter of the held bytes, which backward needs last. Returns whether to try again."""
        if not devices.is_out_of_memory(error):
            return False
        is_first_failure, self.has_run_out_of_memory = not self.has_run_out_of_memory, True
        self._on_out_of_memory()
        values = (self.trace.values[index] for index in sorted(self.held.keys() - in_use))
        candidates = [value for value in values if not value.external and self.is_exclusively_held(value)]
        target_bytes, freed_bytes = sum(value.nbytes for value in candidates) // 4, 0
        for value in candidates:
            if freed_bytes <= target_bytes:
                self.offload_value(value.index)
                freed_bytes += value.nbytes * (value.data is None)
        return freed_bytes > 0 or is_first_failure

    def offload_value(self, value: int) -> None:
        if self.trace.values[value].data is not None and self.start_offload(self.trace.values[value]):
            self.wait_for_all_offloads()

    def free(self, value: int) -> None:
        entry = self.trace.values[value]
        if not self.trace.is_source(entry):
            self.drop(entry)
        elif not entry.saves and (not entry.is_replay_input or (self.releases_sources and not entry.external)):
            self.discard(entry)
        elif value in self._offloaded or (self.trace.is_partial and not entry.external):
            self.offload_value(value)

    def retain_sources(self) -> None:
        """Stop releasing sources. Every value that is still needed derives from held ones, which become sources."""
        self.releases_sources = False
        for index in self.held:
            self.trace.mark_source(value := self.trace.values[index])
            value.is_replay_input = True
