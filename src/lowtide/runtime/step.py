"""One forward and the backward passes over it.

Only autograd's saved tensors reference the step. So any number of steps can be active, and one whose graph is
abandoned is freed with it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from .. import _torch, devices, interrupts
from ..memory.tracker import STORAGE_TRACKER
from ..offload.manager import OffloadManager
from ..planner.graph import SOURCE, Placement, Plan
from ..planner.scheduler import ReplayScheduler
from ..planner.split import FirstPassScheduler, supply_node
from ..trace.builder import TraceBuilder
from ..trace.checksum import ChecksumVerifier
from ..trace.composites import replacing_composites
from ..trace.operator_info import OperatorInfo
from ..trace.recorder import Recorder
from ..trace.values import Op, StorageState, Value
from .collector import GarbageMonitor, collector_paused
from .distributed import SavedDTensor
from .saved import ManagedTensor, SavedTensor, UnmanagedTensor, use_pack_hook
from .store import ValueStore
from .torch_patches import notify_saved, patching_torch

#: In effect until a step's backward ends or its graph is freed. Registering kernels for each region would be slow.
STEP_PATCHES = (interrupts.deferred, replacing_composites)
_CLONE = torch.ops.aten.clone.default


class StepPolicy(Protocol):
    """`Policy` implements and documents these."""

    def keeps_output(self, store: ValueStore, value: Value) -> bool: ...
    def register_parameter(self, parameter: torch.Tensor, value: Value) -> None: ...
    def before_operator(self, store: ValueStore, op: Op) -> None: ...
    def execute(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...
    def replay(self, op: Op, call: Callable[[], Any]) -> Any: ...
    def choose_placement(self, value: Value, source: bool) -> Placement | None: ...
    def evict_after_oom(self, store: ValueStore) -> bool: ...
    def on_backward_oom(self) -> None: ...
    def plan(self, step: Step) -> Plan: ...
    def on_backward_end(self) -> None: ...


class Step:
    """Packs saved tensors into a `ValueStore` in the forward, and unpacks them through a `ReplayScheduler`."""

    def __init__(self, trace: TraceBuilder, offload_manager: OffloadManager | None, policy: StepPolicy) -> None:
        self.trace, self.policy = trace, policy
        self.store = ValueStore(trace, offload_manager, policy.replay, policy.on_backward_oom)
        self.node_op_index: list[int] = []
        self.node_sequence_numbers: list[int] = []  # by backward node
        self.kept_outputs: dict[Value, None] = {}
        self.lock = threading.Lock()
        self.repeated_nodes: set[int] = set()  # the nodes that the rest of a split backward has yet to run
        self._backward_nodes: list[list[StorageState]] = []
        self._get_latest_node: Callable[[], _BackwardNode | None] = lambda: None
        self._released_nodes: collections.deque[int] = collections.deque()
        self._clone_sequence_number = -1
        self._recording = False
        self._garbage_monitor = GarbageMonitor()
        self._open_node_count = 0  # in backward, every node from this index on has been released
        self._plan: Plan | None = None
        self._scheduler: ReplayScheduler | None = None
        self._pass_id: int | None = None
        self._supplied_node: int | None = None
        self._fetch_count = 0

    @property
    def in_backward(self) -> bool:
        return self._scheduler is not None

    def get_saved_values(self) -> list[list[int]]:
        return [[*{state.value.index: None for state in backward_node}] for backward_node in self._backward_nodes]

    # ---- forward

    def record(self, call: Callable[[], Any]) -> Any:
        with self.recording():
            return call()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        for patch in STEP_PATCHES:
            patch.retain(self)
        self.trace.observer, self._recording = self, True
        try:
            with collector_paused, patching_torch, use_pack_hook(self._pack), Recorder(self.trace):
                yield
            self._process_released_nodes()
            self.store.poll_releases(poll_all=True)
            self._keep_outputs()
            self.store.drop_pending()
        except BaseException:
            _release_patches(self)
            raise
        finally:
            self._recording = False
            self.trace.close()

    def _keep_outputs(self) -> None:
        read: set[int] = set()
        for state in itertools.chain.from_iterable(self._backward_nodes):
            storage, value = state(), state.value
            if storage is None or value.external or not _torch.is_shared(storage):
                continue
            if self.policy.keeps_output(self.store, value):
                read = read or set(itertools.chain.from_iterable(self.trace.flow.reads))
                self.kept_outputs[value] = None
                self.trace.mark_source(value)
                value.is_replay_input |= value.index in read  # replay may need it after its own nodes have run
                self.store.hold(value, storage, self.store.held.get(value.index, Placement.KEEP))

    def register_parameter(self, parameter: torch.Tensor, value: Value) -> None:
        self.policy.register_parameter(parameter, value)

    def on_operator_start(self, op: Op) -> None:
        if self._released_nodes:
            self._process_released_nodes()
        self._garbage_monitor.poll(len(self.trace.ops))
        self.store.poll_releases()
        self.policy.before_operator(self.store, op)

    def run(self, op: Op, op_info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.on_operator_start(op)
        try:
            return self.policy.execute(op, args, kwargs)
        except RuntimeError as error:
            can_retry = not op_info.writes and not op_info.foreign and (op.args is not None or not op_info.random)
            if not (devices.is_out_of_memory(error) and can_retry and self.policy.evict_after_oom(self.store)):
                raise
        for source, state in op.rng_states:
            devices.set_rng_state(source, state)
        return self.policy.execute(op, args, kwargs)

    def on_value_created(self, value: Value, storage: torch.UntypedStorage) -> None:
        if not value.external:
            STORAGE_TRACKER.track(storage, value.device, value.nbytes)
        self._apply_placement(value, storage)

    def on_storage_untracked(self, storage: torch.UntypedStorage) -> None:
        STORAGE_TRACKER.forget(storage)

    def on_replay_input(self, value: Value) -> None:
        assert value.data is not None
        if not value.external:
            STORAGE_TRACKER.track(value.data, value.device, value.nbytes)
        self.store.hold(value, value.data, self.policy.choose_placement(value, True) or Placement.KEEP)

    def on_value_overwritten(self, value: Value) -> None:
        self.store.discard(value)

    def _apply_placement(self, value: Value, storage: torch.UntypedStorage) -> None:
        source = self.trace.flow.producer[value.index] == SOURCE
        placement = self.policy.choose_placement(value, source)
        if value.saves or (placement and not source):
            self.store.hold(value, storage, placement or (Placement.KEEP if source else None))

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        notify_saved(tensor)
        if type(tensor) is not torch.Tensor and _torch.is_dtensor(tensor) and not _torch.is_parameter(tensor):
            return SavedDTensor(tensor, self._pack_plain)
        return self._pack_plain(tensor)

    def _pack_plain(self, tensor: torch.Tensor) -> SavedTensor:
        trace = self.trace
        with _torch.no_dispatch(), _torch.no_torch_function():
            if trace.function_call:
                trace.function_call.on_output(tensor)
            state = None if _torch.is_parameter(tensor) else trace.find_state(tensor)
            if state is None or trace.is_on_other_stream((value := state.value).device):  # its backward runs there too
                pass
            elif trace.is_external(state) and not value.is_argument:
                value.volatile = False  # autograd checks its version, as it does in plain PyTorch
            else:
                backward_node = self._get_saving_node(tensor)
                if not value.is_initialized:  # some kernel may have filled it
                    trace.mark_source(value)
                (states := self._backward_nodes[backward_node.index]).append(state)
                if not value.is_dense and not trace.is_source(value):  # its sources may change before it is dropped
                    trace.record_source_checksums(value, [other.value for other in states])
                value.saves += 1
                if value.saves == 1 and value.index not in self.store.held:
                    self._apply_placement(value, tensor.untyped_storage())
                return _SavedValue(tensor, backward_node, state)
        return UnmanagedTensor(tensor)

    def _get_saving_node(self, saved: torch.Tensor) -> _BackwardNode:
        number, backward_node, ops = _torch.get_next_sequence_number() - 1, self._get_latest_node(), self.trace.ops
        # An in-place operator saves a clone of its target, whose node takes the number after the operator's own.
        if ops and ops[-1].kind is _CLONE and _is_cloned_by(saved, number):
            self._clone_sequence_number = number
        number -= number == self._clone_sequence_number
        if backward_node is None or number != self.node_sequence_numbers[-1]:
            backward_node = _BackwardNode(self, len(self._backward_nodes))
            self._get_latest_node = weakref.ref(backward_node)
            self._backward_nodes.append([])
            self.node_sequence_numbers.append(number)
            self.node_op_index.append(0)
        self.node_op_index[-1] = len(self.trace.ops)
        return backward_node

    # ---- backward

    def on_node_released(self, index: int) -> None:
        """Autograd released the saved tensors of a backward node. That can happen on any thread, at any time."""
        self._released_nodes.append(index)
        if not self._recording and self.lock.acquire(blocking=False):
            try:
                self._process_released_nodes()
            finally:
                self.lock.release()

    def _process_released_nodes(self) -> None:
        while self._released_nodes:
            index = self._released_nodes.popleft()
            self.repeated_nodes.discard(index)
            states, self._backward_nodes[index] = self._backward_nodes[index], []
            for state in states:
                value = state.value
                value.saves -= 1
                if (
                    not value.saves
                    and not value.is_replay_input
                    and (self._scheduler is None or self.trace.is_source(value))
                ):
                    self.store.discard(value)
            if self._scheduler:
                self._scheduler.finish(index)

    def unpack(self, backward_node: int, value: Value) -> torch.UntypedStorage:
        with self.lock:
            try:
                if self._released_nodes:
                    self._process_released_nodes()
                if self._recording or _torch.get_backward_id() is None:
                    return self._load_out_of_order(value)
                self._supply_node(backward_node)
                if self.store.has_run_out_of_memory:
                    self.store.load(value.index)
                assert value.data is not None
                return value.data
            except BaseException:
                self._abort_pass()
                raise
            finally:
                self.store.replayer.restore()

    def begin_backward(self) -> None:
        """Plan a backward pass before its first unpack, for callers that detect its start."""
        with self.lock, _torch.disable_modes():
            self._begin_pass()

    def _begin_pass(self, planned: bool = True) -> None:
        if planned and self._scheduler is None:
            self._process_released_nodes()
            self._open_node_count = len(self._backward_nodes)
            self.store.releases_sources &= not _torch.retains_graph()
            self._apply_plan(self.policy.plan(self))
        if self._pass_id != (current := _torch.get_backward_id()):
            _torch.queue_callback(functools.partial(_end_backward, weakref.ref(self), self.policy, self.trace.verifier))
            self._pass_id, self._supplied_node, self._fetch_count = current, None, 0

    def _apply_plan(self, plan: Plan) -> None:
        store, values = self.store, self.trace.values
        for index in list(store.held):
            value, placement = values[index], plan.placements.get(index)
            if placement is None and not self.trace.is_source(value):
                store.drop(value)
            elif placement is Placement.OFFLOAD and store.is_exclusively_held(value):
                store.start_offload(value)
        store.wait_for_all_offloads()
        self._plan, self.repeated_nodes = plan, set(plan.repeated_nodes)
        scheduler_class = FirstPassScheduler if plan.retained_nodes else ReplayScheduler
        self._scheduler = scheduler_class(self.trace.flow, self.get_saved_values(), plan, list(store.held), store)

    def _supply_node(self, backward_node: int) -> None:
        if self._scheduler is None and backward_node in self.repeated_nodes:
            self._begin_pass(planned=False)
            required, *later = (
                [state.value.index for state in self._backward_nodes[i]] for i in (backward_node, *self.repeated_nodes)
            )
            return supply_node(self.trace.flow, required, later, list(self.store.held), self.store)
        self._begin_pass()
        assert self._scheduler and self._plan
        if backward_node == self._supplied_node:
            return
        self._check_order(backward_node)
        self._scheduler.supply(backward_node)
        self._supplied_node, fetches = backward_node, self._plan.fetches
        while self._fetch_count < len(fetches) and fetches[self._fetch_count][0] >= backward_node:
            if self._scheduler.is_needed(value := fetches[self._fetch_count][1]):
                self.store.try_prefetch(value)
            self._fetch_count += 1

    def _check_order(self, backward_node: int) -> None:
        """Backward moves to `backward_node`. A later pass may need any unreleased node that it skips."""
        if not self.store.releases_sources:
            return
        while self._open_node_count > backward_node + 1 and not self._backward_nodes[self._open_node_count - 1]:
            self._open_node_count -= 1
        if self._open_node_count > backward_node + 1 and self._plan:
            self.store.retain_sources()
            self._scheduler = ReplayScheduler(
                self.trace.flow, self.get_saved_values(), self._plan, list(self.store.held), self.store
            )

    def _load_out_of_order(self, value: Value) -> torch.UntypedStorage:
        """Load or rebuild a value without the scheduler, such as for `autograd.grad` inside the forward."""
        store = self.store
        if (storage := value.data) is None and (storage := value.storage_ref()) is None:
            backend = _NonDestructiveBackend(store)
            scheduler = ReplayScheduler(self.trace.flow, [[value.index]], Plan(), list(store.held), backend)
            scheduler.supply(0)
            storage = value.data
            scheduler.seek(-1)
            self.trace.verifier.verify_all()
        else:
            store.load(value.index)
        assert storage is not None
        return storage

    def end_pass(self) -> None:
        with self.lock, _torch.disable_modes():
            self._pass_id = self._supplied_node = None
            self._process_released_nodes()
            if self._scheduler:
                self._check_order(-1)
                self._scheduler.seek(-1)
            self._scheduler = None
            if not self.repeated_nodes:
                self.store.replayer.reset_source_checks()

    def _abort_pass(self) -> None:
        """An error may have left the reference counts inconsistent. Another pass starts from the sources."""
        if self._scheduler is not None:
            self._scheduler = self._pass_id = self._supplied_node = None
            if self.store.releases_sources:
                self.store.retain_sources()
            for value in [self.trace.values[index] for index in self.store.held]:
                if not self.trace.is_source(value) and (value.checksum is not None or not value.saves):
                    self.store.discard(value)  # any other stays, as its replay could not be verified


def _is_cloned_by(tensor: torch.Tensor, number: int) -> bool:
    node = tensor.grad_fn
    return node is not None and node.name() == "CloneBackward0" and _torch.get_sequence_number(node) == number


class _NonDestructiveBackend:
    """A `ReplayBackend` that frees only the values that it rebuilt."""

    def __init__(self, store: ValueStore) -> None:
        self._store, self._held = store, set(store.held)
        self.load, self.offload_value = store.load, store.offload_value

    def run(self, op: int, results: Sequence[int], unneeded: Any) -> None:
        self._store.run(op, results, [value for value in unneeded if value not in self._held])

    def free(self, value: int) -> None:
        if value not in self._held:
            self._store.discard(self._store.trace.values[value])


class _BackwardNode:
    """Shared by the saved tensors of one autograd node."""

    __slots__ = ("__weakref__", "index", "step")

    def __init__(self, step: Step, index: int) -> None:
        self.step, self.index = step, index

    def __del__(self) -> None:
        self.step.on_node_released(self.index)


class _SavedValue(ManagedTensor):
    __slots__ = ("_backward_node", "_state")

    def __init__(self, tensor: torch.Tensor, backward_node: _BackwardNode, state: StorageState) -> None:
        super().__init__(tensor)
        self._backward_node, self._state = backward_node, state

    def get_storage(self) -> torch.UntypedStorage:
        return self._backward_node.step.unpack(self._backward_node.index, self._state.value)


def _end_backward(reference: weakref.ref[Step], policy: StepPolicy, verifier: ChecksumVerifier) -> None:
    """This must not reference the step: a checkpointed block's inputs are freed when its last node has run."""
    if step := reference():
        step.end_pass()
    with _torch.disable_modes():
        verifier.verify_all()
    policy.on_backward_end()
    _release_patches(step)


def _release_patches(step: Step | None) -> None:
    for patch in STEP_PATCHES:
        patch.release(step)
