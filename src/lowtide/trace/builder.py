"""Records the operators of one forward. `tracker` states the invariants on values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any, Protocol

import torch

from .. import _torch, devices
from ..planner.graph import SOURCE
from .checksum import ChecksumVerifier
from .operator_info import OperatorInfo, estimate_workspace
from .randomness import prepare_random, record_final_states
from .schedule import Detail, Entry
from .tensors import flatten
from .trace import Trace, TracedOperator, TracedValue
from .tracker import MAX_SNAPSHOT_BYTES, ValueTracker
from .values import Op, StorageState, View

Tensor = torch.Tensor
Inputs = list[tuple[StorageState | None, Tensor]]  # the state is None if the tensor has no plain storage
_SCALAR_TYPES = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout})
_SKIP, _TRACK, _RECORD = Detail.SKIP, Detail.TRACK, Detail.RECORD  # module globals are faster to read
_EMPTY = torch.ops.aten.empty_strided.default


class FunctionObserver(Protocol):
    """Receives the events inside a custom Function. `FunctionCall` implements and documents the methods."""

    def on_operator(
        self, op_info: OperatorInfo, inputs: Inputs, written: Sequence[StorageState], filled: Sequence[StorageState]
    ) -> None: ...
    def on_storage_created(self, state: StorageState, storage: torch.UntypedStorage) -> None: ...
    def on_output(self, tensor: Tensor) -> None: ...
    def on_graph_launch(self) -> None: ...
    def handle_address_escape(self, state: StorageState) -> bool: ...


class TraceBuilder(ValueTracker):
    """The mutable recording of one step, with its arguments and storages. `build` returns the static part.

    With `probing`, every custom Function is checked for hidden writes as on its first call.
    """

    def __init__(self, probing: bool = False) -> None:
        super().__init__()
        self.probing = probing
        self.flags = _torch.get_kernel_flags()
        self.default_dtype = torch.get_default_dtype()
        self.verifier = ChecksumVerifier()
        self.function_call: FunctionObserver | None = None
        self.functions: dict[int, int] = {}  # as in `Graph`
        self.no_replay_depth = 0  # while positive, no operator is recorded as replayable
        self.dynamic = False  # as in `Trace`
        self.result_sizes: dict[int, _torch.Sizes] = {}  # by sequence number, for nodes without size metadata
        self.schedule: Sequence[Entry] = ()  # by operator index. Operators past its end are recorded
        self.is_partial = False  # whether operators may have been skipped

    def build(self) -> Trace:
        """A snapshot of what has been recorded, without any per-step state."""
        operators = (
            TracedOperator(
                op.kind, op.args is not None, tuple(reads), tuple(writes), op.workspace, op.seconds, op.module, op.line
            )
            for op, reads, writes in zip(self.ops, self.flow.reads, self.flow.writes)
        )
        values = (
            TracedValue(
                producer, value.nbytes, value.device, value.creation_index, value.release_index, value.overwritten
            )
            for value, producer in zip(self.values, self.flow.producer)
        )
        return Trace(tuple(operators), tuple(values), MappingProxyType(dict(self.functions)), self.dynamic)

    def on_address_escape(self, tensor: Tensor) -> None:
        """Code outside the dispatcher has `tensor`'s address."""
        if not _torch.has_plain_storage(tensor) or _torch.is_parameter(tensor):
            return  # kernels routinely read parameters by address. The checksums of results detect a write
        state = self.get_state(tensor)
        if not (self.function_call and self.function_call.handle_address_escape(state)):
            self.mark_untracked(state)

    def convert_to_views(self, args: Iterable[Any], inputs: Inputs) -> list[Any]:
        """`args` with a View for each tensor. The tensors are added to `inputs`."""
        converted = []
        for arg in args:
            if type(arg) in _SCALAR_TYPES:
                pass
            elif isinstance(arg, Tensor):
                state = self.find_state(arg)
                inputs.append((state, arg))
                arg = None if state is None else View.from_tensor(arg, state.value.index)
            elif type(arg) is list or type(arg) is tuple:
                arg = type(arg)(self.convert_to_views(arg, inputs))
            converted.append(arg)
        return converted

    def can_replay_from(self, inputs: Inputs, filled: Sequence[StorageState] = ()) -> bool:
        """Whether replay could be given these tensors again."""
        for state, tensor in inputs:
            if state is None or state.address_escaped:
                return False
            value = state.value
            if not value.is_initialized and id(state) not in map(id, filled):
                return False
            # A sharding engine gathers a parameter temporarily, and frees its storage afterwards.
            is_transient = (
                self.flow.producer[value.index] == SOURCE and value.creation_index >= 0 and not value.is_replay_input
            )
            if is_transient and _torch.is_parameter(tensor):
                return False
        return True

    def record_reads(self, inputs: Inputs) -> list[int]:
        """The distinct value indices of `inputs`. The sources among them become replay inputs."""
        reads = []
        for state, tensor in inputs:
            assert state is not None
            value = state.value
            if value.index not in reads:
                reads.append(value.index)
                if self.flow.producer[value.index] == SOURCE and not value.is_replay_input:
                    self.add_replay_input(value, tensor)
        return reads

    def append(self, op: Op, reads: Sequence[int], writes: Sequence[int]) -> None:
        if op.rng_states:
            record_final_states(op)
        self.ops.append(op)
        self.flow.reads.append(reads)
        self.flow.writes.append(writes)

    def follow_schedule(self, schedule: Sequence[Entry], used_devices: Iterable[torch.device]) -> None:
        self.schedule, self.is_partial = schedule, True
        for device in used_devices:
            self._record_stream(device)

    def skip(self, op_info: OperatorInfo, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call `func`, which runs `op_info`'s operator, if the schedule skips that. Otherwise return None."""
        if (index := len(self.ops)) >= len(self.schedule):
            return None
        op, detail = self.schedule[index]
        if detail is _RECORD or op.kind is not op_info.func or self.function_call:
            return None
        if detail is _TRACK and any(map(self.is_on_other_stream, self.streams)):
            return None
        if detail is not _SKIP:
            self.observer.on_operator_start(op)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if devices.is_out_of_memory(error):
                return None  # `record` evicts values and calls it again
            raise
        if detail is _TRACK:
            self._track_results(op, op_info, args, result, [], False)
        self.append(op, (), ())
        return result

    def record(self, op_info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operator and append it to the trace."""
        inputs: Inputs = []
        op = Op(op_info.func)
        view_args = self.convert_to_views(args, inputs)
        op.kwargs = dict(zip(kwargs, self.convert_to_views(kwargs.values(), inputs))) if kwargs else kwargs
        if kwargs and kwargs.get("device"):  # backward may have another current device
            device = op.kwargs["device"] = devices.resolve_device(kwargs["device"])
        else:
            device = inputs[0][1].device if inputs else devices.CPU
        on_cpu = device == devices.CPU
        on_other_stream = not on_cpu and self.is_on_other_stream(device)
        written, filled = self._get_written_states(op_info, args, kwargs) if op_info.writes else ((), ())
        if self.function_call:
            self.function_call.on_operator(op_info, inputs, written, filled)
        if op_info.has_hidden_writes or on_other_stream:
            for _, tensor in inputs:
                self.on_address_escape(tensor)

        reads: Sequence[int] = []
        if (
            op_info.replayable
            and not (self.no_replay_depth or on_other_stream or (op_info.random and device.type == "meta"))
            and (op_info.empty or self.can_replay_from(inputs, filled))
            and not (op_info.name == "clone" and self._is_backup(inputs))
            and (not op_info.racy or op_info.is_call_repeatable(args, on_cpu, kwargs))
            and (op_info.returns_new or not any(map(self._has_source, written)))
        ):
            op.args, on_cuda = view_args, device.type == "cuda"
            if op_info.tuned or torch.get_default_dtype() is not self.default_dtype:
                op.flags = op_info.read_flags(self.flags, on_cuda)
            else:  # on the CPU, the thread count affects every reduction
                op.flags = None if on_cuda else self.flags
            reads = [] if op_info.empty else self.record_reads(inputs)
            if op_info.random:
                prepare_random(op, op_info, args, kwargs, device)

        writes: list[int] = []
        if written:
            result = self._run_in_place(op, op_info, args, kwargs, written, filled, writes)
        else:
            result = self.observer.run(op, op_info, args, kwargs)
        if op_info.returns_new:
            self._track_results(op, op_info, args, result, writes, on_other_stream)
        self.append(op, reads, writes)
        return result

    def _has_source(self, state: StorageState) -> bool:
        return self.is_source(state.value)

    def _is_backup(self, inputs: Inputs) -> bool:
        """Whether `clone` copies a large external tensor, such as a queue of negatives, that is about to be written."""
        state, tensor = inputs[0]
        whole = state is not None and state.value.external and tensor.is_contiguous()
        return whole and not tensor.requires_grad and tensor.nbytes > MAX_SNAPSHOT_BYTES

    def get_current_flags(self) -> _torch.KernelFlags:
        return _torch.refresh_kernel_flags(self.flags)

    def _get_written_states(
        self, op_info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[StorageState], list[StorageState]]:
        """The storages that an operator writes, and those of them that it sets entirely."""
        written, filled = {}, []
        for tensor in op_info.get_written_tensors(args, kwargs):
            if _torch.has_plain_storage(tensor):
                state = written[id(tensor.untyped_storage())] = self.get_state(tensor)
                if op_info.fills_target(args) and tensor.nbytes == state.value.nbytes:
                    filled.append(state)
            elif tensor.is_complex() or tensor.is_neg():  # a conjugated or negated view of a plain storage
                self.mark_untracked(self.get_state(_torch.get_base(tensor)))
        return list(written.values()), filled

    def _run_in_place(
        self,
        op: Op,
        op_info: OperatorInfo,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Sequence[StorageState],
        filled: Sequence[StorageState],
        writes: list[int],
    ) -> Any:
        """Run an in-place operator, and add the values that its replay produces to `writes`."""
        externals = [self.is_external(state) for state in written]
        for state in written:
            self.on_overwrite(state)
        try:
            result = self.observer.run(op, op_info, args, kwargs)
        except BaseException:
            for state, external in zip(written, externals):  # the caller may catch this and continue
                self.advance_version(state, SOURCE, external)
            raise
        changes: list[tuple[int, int | None]] = []
        for state, external in zip(written, externals):
            old = state.value
            is_rebuildable = op.args is not None and not self.is_source(old)
            new = self.advance_version(state, len(self.ops) if is_rebuildable else SOURCE, external)
            new.is_initialized = old.is_initialized or not is_rebuildable or any(state is other for other in filled)
            changes.append((old.index, new.index if is_rebuildable else None))
            if is_rebuildable:
                writes.append(new.index)
        op.in_place_writes = changes
        return result

    def _track_results(
        self, op: Op, op_info: OperatorInfo, args: Sequence[Any], result: Any, writes: list[int], on_other_stream: bool
    ) -> None:
        """Track the new storages in `result`, and add the values that replay produces to `writes`."""
        for tensor_index, tensor in enumerate((result,) if type(result) is Tensor else flatten(result)):
            if not _torch.has_plain_storage(tensor) or id(storage := tensor.untyped_storage()) in self._states:
                continue
            state = self.track_storage(storage, SOURCE if op.args is None else len(self.ops))
            state.address_escaped, value = on_other_stream, state.value
            value.is_dense = tensor.nbytes == value.nbytes and tensor_index not in op_info.padded
            if op.args is not None:
                op.new_outputs = (*op.new_outputs, (tensor_index, value.index))
                writes.append(value.index)
                if op_info.empty:  # only the shape of its argument matters
                    value.is_initialized = False
                    op.func, op.args = _EMPTY, (tensor.shape, tensor.stride())
                    op.kwargs = {"dtype": tensor.dtype, "device": value.device}
            if op_info.tuned and not tensor_index:
                measured = 0 if op_info.own_workspace else op.workspace
                op.workspace = max(measured, estimate_workspace(op_info, args, tensor))
            if self.function_call:
                self.function_call.on_storage_created(state, storage)
            self.observer.on_value_created(value, storage)
        if op_info.dynamic and (op_info.name != "index" or _has_mask(args[1])):
            self.dynamic = True


def _has_mask(indices: Any) -> bool:
    return any(index.dtype is torch.bool for index in flatten(indices))
