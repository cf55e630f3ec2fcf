"""Custom autograd Functions, in which fused kernels (Triton, C++) run outside the dispatcher.

A Function's operators are recorded like any others, and checked for evidence of hidden kernels: an escaped
address, an `empty` that no operator filled, or bytes that changed without an operator. On such evidence the whole
call becomes one *opaque* operator, which is replayed by calling `forward` again. A call with side effects beyond
its arguments is never replayed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import _torch, devices
from ..errors import LowtideError
from ..planner.graph import SOURCE
from .arguments import ArgumentSnapshot, UnsupportedArgumentError, find_plain_tensors
from .builder import Inputs, TraceBuilder
from .checksum import DISCARD_ADVICE, checksums_differ, compute_checksum
from .function_replay import FunctionReplay, get_autocast_state
from .operator_info import OperatorInfo
from .tensors import copy_storage, flatten
from .values import Checksum, Op, RngState, StorageState, Value

# ZeRO-3 puts a Function around every module's inputs and outputs, and replaces `linear` by one.
_PLAIN_PACKAGES = ("torch.", "deepspeed.runtime.zero.linear", "deepspeed.runtime.zero.parameter_offload")
_MT19937_STATE_BYTES = 4 * (624 + 1)  # the key and the position
MAX_KEPT_BYTES = 64  # kernels return seeds and flags this small, often uninitialized, so they are not replayed


@dataclass
class FunctionTraits:
    """What earlier calls of a Function, or of a custom operator, did."""

    probed: bool = False  # False until a call has been checked for hidden writes
    opaque: bool = False
    replayable: bool = True
    writes: set[int] = field(default_factory=set)  # indices of the tensor arguments that it modifies
    workspaces: dict[Any, int] = field(default_factory=dict)  # of an operator, by the shapes of its tensors


FUNCTION_TRAITS: weakref.WeakKeyDictionary[Any, FunctionTraits] = weakref.WeakKeyDictionary()


def reset_probes() -> None:
    """A replay differed, perhaps because a Function's behavior changed. Probe each one's next call."""
    for traits in FUNCTION_TRAITS.values():
        traits.probed = False


@dataclass
class _Input:
    tensor_index: int
    state: StorageState
    value: Value
    external: bool
    parameter: bool
    checksum: Checksum | None = None
    backup: torch.UntypedStorage | None = None


class FunctionCall:
    """One running call of a Function."""

    def __init__(self, trace: TraceBuilder, cls: type, args: Sequence[Any], has_keywords: bool = False) -> None:
        self._trace, self._cls = trace, cls
        self._compiled = _torch.is_compiled_function(cls)
        self._traits = FUNCTION_TRAITS.get(cls) or FUNCTION_TRAITS.setdefault(
            cls, FunctionTraits(opaque=self._compiled)
        )
        self._probing, self._traits.probed = trace.probing or not self._traits.probed, True
        self._opaque = self._launched_graph = self._has_random_operator = False
        self._created: dict[int, tuple[StorageState, Value, Checksum | None]] = {}

        # Only an opaque call is replayed. If one becomes opaque unexpectedly, its results are kept in this step.
        self._is_self_contained = (
            self._traits.replayable and (self._probing or self._traits.opaque) and not has_keywords
        )
        snapshot, tensors = ArgumentSnapshot(), None
        if self._is_self_contained:
            with contextlib.suppress(UnsupportedArgumentError), _torch.disable_modes():
                tensors = snapshot.capture(args)
        self._tensors: Inputs = []
        self._view_args = trace.convert_to_views(tensors or find_plain_tensors(args), self._tensors)
        self._is_self_contained = (
            tensors is not None and not trace.no_replay_depth and trace.can_replay_from(self._tensors)
        )
        self._inputs: dict[int, _Input] = {}
        self._first_value_index, self._call = len(trace.values), None
        sources = {devices.CPU, *(state.value.device for state, _ in self._tensors if state is not None)}
        if self._is_self_contained:
            self._generators, autocast = GeneratorSnapshot(sources), get_autocast_state(sources)
            with _torch.disable_modes():
                self._call = FunctionReplay(cls, args, snapshot, tensors or (), autocast, trace.verifier)
        with _torch.disable_modes():
            for tensor_index, (state, tensor) in enumerate(self._tensors):
                if state is not None and not state.address_escaped and state.key not in self._inputs:
                    self._inputs[state.key] = self._track_input(tensor_index, state, tensor)
        if self._traits.opaque:
            self._mark_opaque()

    @classmethod
    @contextlib.contextmanager
    def track_unrecorded(cls, trace: TraceBuilder) -> Iterator[None]:
        """For operators that run unrecorded and write no input: the results passed to `on_output` become sources."""
        function_call = trace.function_call = cls(trace, cls, ())
        try:
            yield
        finally:
            trace.function_call = None
            trace.no_replay_depth -= function_call._opaque

    def _track_input(self, tensor_index: int, state: StorageState, tensor: torch.Tensor) -> _Input:
        """On an accelerator, checksums take too much host time for every call.

        After the first call, an unexpected write there is detected in replay: by the checksums of saved tensors,
        and otherwise by `FunctionReplay`.
        """
        value, parameter = state.value, _torch.is_parameter(tensor)
        item = _Input(tensor_index, state, value, self._trace.is_external(state), parameter)
        written = tensor_index in self._traits.writes
        if self._probing or not (parameter or written or (value.is_dense and devices.has_streams(value.device))):
            item.checksum = compute_checksum(tensor.untyped_storage())
        if written or (self._probing and not parameter):
            item.backup = self._create_backup(value, tensor.untyped_storage())
        return item

    def _create_backup(self, value: Value, storage: torch.UntypedStorage | None) -> torch.UntypedStorage | None:
        """A copy of a value that would be lost if the call overwrote it."""
        if storage is None or value.overwritten or not self._trace.is_source(value):
            return None
        return copy_storage(storage) if value.data is None or value.data is storage else None

    def _mark_opaque(self) -> None:
        if not self._opaque:
            self._traits.probed &= self._probing or self._traits.opaque
            self._opaque = self._traits.opaque = True
            self._trace.no_replay_depth += 1

    # ---- FunctionObserver

    def handle_address_escape(self, state: StorageState) -> bool:
        """Returns whether `run` accounts for writes through the address of `state`'s storage."""
        self._mark_opaque()
        if item := self._inputs.get(state.key):
            if item.backup is None and item.checksum is not None:
                item.backup = self._create_backup(item.value, state())
        elif not self._owns(state):  # state that replay might update again
            self._is_self_contained = False
            return False
        return True

    def on_graph_launch(self) -> None:
        """The call launches a CUDA graph, whose next launch overwrites the results."""
        self._mark_opaque()
        self._launched_graph, self._is_self_contained, self._traits.replayable = True, False, False

    def _owns(self, state: StorageState) -> bool:
        return state.key in self._created and self._created[state.key][0] is state

    def on_operator(
        self, op_info: OperatorInfo, inputs: Inputs, written: Sequence[StorageState], filled: Sequence[StorageState]
    ) -> None:
        if self._compiled and not self._launched_graph:
            self._track_compiled_storages(inputs)
        # With grad enabled it builds a graph of its own, whose saved tensors replay would not return.
        if op_info.has_hidden_writes or torch.is_grad_enabled() or (op_info.foreign and "c10d" in str(op_info.func)):
            self._is_self_contained = False
        if written and any(state.key not in self._inputs and not self._owns(state) for state in written):
            self._is_self_contained = False
        self._has_random_operator |= op_info.random
        if op_info.foreign and not op_info.replayable:
            self._is_self_contained &= FUNCTION_TRAITS.get(op_info.func, self._traits).replayable
            self._mark_opaque()
        if self._opaque or op_info.empty:
            return
        for state, _ in inputs:
            if state is not None and not any(state is other for other in filled):
                self._check_hidden_write(state)

    def _track_compiled_storages(self, inputs: Inputs) -> None:
        """Compiled code allocates outside the dispatcher, and its only external tensors are its arguments."""
        for state, tensor in inputs:
            if state is None or state.key in self._inputs or _torch.is_parameter(tensor):
                continue
            if state.value.external and state.value.index >= self._first_value_index:
                state.value.external = False
                self.on_storage_created(state, tensor.untyped_storage())
                self._trace.observer.on_value_created(state.value, tensor.untyped_storage())

    def on_storage_created(self, state: StorageState, storage: torch.UntypedStorage) -> None:
        """`storage` was allocated inside the call."""
        initial_checksum = None
        if self._probing and not self._opaque and state.value.is_initialized:
            initial_checksum = compute_checksum(storage)
        self._created[state.key] = state, state.value, initial_checksum

    def _check_hidden_write(self, state: StorageState) -> None:
        """Mark the call opaque if a hidden kernel may have written a storage that the call allocated."""
        if self._opaque or not self._owns(state) or (storage := state()) is None:
            return
        _, value, initial_checksum = self._created[state.key]
        if not state.value.is_initialized or (
            initial_checksum is not None
            and state.value is value
            and checksums_differ(initial_checksum, compute_checksum(storage))
        ):
            self._mark_opaque()

    def on_output(self, tensor: torch.Tensor) -> None:
        """The call returns or saves `tensor`, which it may have allocated outside the dispatcher."""
        trace = self._trace
        if (
            _torch.has_plain_storage(tensor)
            and not _torch.is_parameter(tensor)
            and not trace.is_tracked(storage := tensor.untyped_storage())
        ):
            if self._launched_graph:
                return trace.mark_untracked(trace.get_state(tensor))
            self._mark_opaque()
            state = trace.track_storage(storage, SOURCE)
            self.on_storage_created(state, storage)
            trace.observer.on_value_created(state.value, storage)

    # ---- the end of the call

    def run(self, apply: Callable[[], Any], saved: list[torch.Tensor]) -> Any:
        """Call `apply`, during which the pack hook appends the saved tensors to `saved`."""
        trace = self._trace
        trace.function_call, start = self, len(trace.ops)
        try:
            result = apply()
            trace.functions.setdefault(len(trace.ops), start)
            for tensor in (*flatten(result), *saved):
                self.on_output(tensor)
            for state, _, _ in list(self._created.values()):
                self._check_hidden_write(state)
            changed = self._find_changed_inputs()
        except BaseException:
            for state in [item.state for item in self._inputs.values()] if self._opaque else ():
                trace.mark_untracked(state)
            raise
        finally:
            trace.function_call = None
            trace.no_replay_depth -= self._opaque
        if self._opaque:
            self._record_opaque_call([*flatten(result), *saved], changed, start)
        return result

    def _find_changed_inputs(self) -> list[_Input]:
        changed = []
        for item in self._inputs.values():
            if item.state.value is not item.value or item.tensor_index in self._traits.writes:
                changed.append(item)
            elif item.checksum is not None and (storage := item.state()) is not None:
                after = compute_checksum(storage)
                if not self._probing and not isinstance(after, int):  # comparing now would stall the host
                    self._trace.verifier.expect(
                        item.checksum, after, functools.partial(_create_write_error, self._cls, item.tensor_index)
                    )
                elif checksums_differ(item.checksum, after):
                    self._mark_opaque()
                    changed.append(item)
        if self._opaque:
            self._traits.writes.update(item.tensor_index for item in changed)
        return changed

    def _record_opaque_call(self, outputs: list[torch.Tensor], changed: list[_Input], start: int) -> None:
        """Append one operator that produces the call's results, instead of its inner operators from index `start`."""
        trace, op = self._trace, Op(self._cls)
        for item in changed:
            self._restore_old_value(item)
        replayable = self._is_self_contained and self._traits.replayable
        rng_states = self._generators.find_advanced(self._has_random_operator) if replayable else None
        replayable = rng_states is not None
        reads: list[int] = []
        if replayable and (call := self._call):
            op.func, op.workspace = call, self._compute_workspace(start)
            op.args, op.kwargs, op.flags = self._view_args, {}, trace.get_current_flags()
            op.rng_states = rng_states or ()
            changed_keys = {item.state.key for item in changed}
            reads = trace.record_reads([pair for pair in self._tensors if pair[0] and pair[0].key not in changed_keys])
            reads += [item.value.index for item in changed]
            call.unverified = [
                (item.tensor_index, item.value, functools.partial(_create_write_error, self._cls, item.tensor_index))
                for key, item in self._inputs.items()
                if item.checksum is None and not item.parameter and key not in changed_keys
            ]
        trace.observer.on_operator_start(op)

        changes, new_outputs, op_index = [], [], len(trace.ops)
        for item in changed:
            is_rebuildable = replayable and not item.external
            new = trace.advance_version(item.state, op_index if is_rebuildable else SOURCE, item.external)
            changes.append((item.value.index, new.index if is_rebuildable else None))
        for tensor_index, tensor in enumerate(outputs):
            if _torch.has_plain_storage(tensor) and self._owns(state := trace.get_state(tensor)):
                del self._created[state.key]
                is_rebuildable = replayable and state.value.nbytes > MAX_KEPT_BYTES
                trace.on_overwrite(state)
                new = trace.advance_version(state, op_index if is_rebuildable else SOURCE, False)
                new.is_dense = tensor.nbytes == new.nbytes
                new_outputs += [(tensor_index, new.index)] * is_rebuildable
        op.in_place_writes, op.new_outputs = changes, new_outputs
        trace.append(op, reads, [new for _, new in (*changes, *new_outputs) if new is not None])
        for state, _, _ in self._created.values():
            if state() is not None:  # for example, stored on ctx
                trace.mark_untracked(state)

    def _compute_workspace(self, start: int) -> int:
        """By how much the call's peak exceeded what it still holds. Replay allocates that too."""
        ops = self._trace.ops[start:]
        changes = np.zeros(len(ops) + 1, np.int64)
        for value in self._trace.values[self._first_value_index :]:
            if not value.external:
                changes[value.creation_index - start] += value.nbytes
                if value.release_index is not None:
                    changes[value.release_index - start] -= value.nbytes
        live_bytes = changes.cumsum()
        return int((live_bytes + np.array([*(op.workspace for op in ops), 0])).max() - live_bytes[-1])

    def _restore_old_value(self, item: _Input) -> None:
        """An input was overwritten, possibly by a hidden kernel. Move its old value to the backup, or invalidate it."""
        trace, value, storage = self._trace, item.value, item.state()
        if item.state.value is not value:
            trace.on_overwrite(item.state)
        if not trace.is_source(value):
            value.overwritten, value.release_index = True, len(trace.ops)
            trace.observer.on_value_overwritten(value)
        elif item.backup is not None and (self._is_self_contained or value.is_replay_input):
            trace.relocate(value, item.backup)
        elif value.data is None or value.data is storage:
            self._is_self_contained = False
            if value.is_replay_input:
                value.checksum = item.checksum  # so that a replay which reads it raises
            else:
                value.overwritten, value.release_index = True, len(trace.ops)
                trace.observer.on_value_overwritten(value)


def _create_write_error(cls: type, tensor_index: int) -> LowtideError:
    FUNCTION_TRAITS[cls].opaque = True
    FUNCTION_TRAITS[cls].writes.add(tensor_index)
    return LowtideError(
        f"{cls.__name__}.forward modified tensor input {tensor_index} in place, but earlier calls did not. "
        f"Later steps account for that. {DISCARD_ADVICE}"
    )


def is_transparent(cls: type) -> bool:
    """Whether a Function is known to run no kernel outside the dispatcher."""
    own = cls.__module__.startswith(_PLAIN_PACKAGES) and not _torch.is_compiled_function(cls)
    return (own and cls.__module__ != torch.cuda.graphs.__name__) or _torch.is_library_function(cls)


class GeneratorSnapshot:
    """The states of the default generators before a call whose kernels may draw from them unobserved."""

    def __init__(self, used_devices: Iterable[torch.device]) -> None:
        with _torch.disable_modes():
            self._states: list[RngState] = [(device, devices.get_rng_state(device)) for device in used_devices]
        self._seeds = _get_host_seeds()

    def find_advanced(self, has_random_operator: bool) -> list[RngState] | None:
        """The earlier states of the generators that have advanced. None if replay could not repeat those draws."""
        with _torch.disable_modes():
            advanced = [pair for pair in self._states if not torch.equal(pair[1], devices.get_rng_state(pair[0]))]
        may_be_other_thread = not has_random_operator and any(device == devices.CPU for device, _ in advanced)
        return None if may_be_other_thread or self._seeds != _get_host_seeds() else advanced


def _get_host_seeds() -> object:
    """Changes when a call draws a seed from Python or numpy, which replay could not give it again."""
    generator = np.random.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return random.getstate(), repr(generator.state)
    return random.getstate(), ctypes.string_at(generator.ctypes.state_address, _MT19937_STATE_BYTES)  # `state` is slow
