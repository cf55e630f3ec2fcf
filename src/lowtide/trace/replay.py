"""Runs recorded operators again, and checks that their results equal the forward's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from .. import _torch
from ..errors import LowtideError
from ..profiler import record_range
from .builder import TraceBuilder
from .checksum import DISCARD_ADVICE, ErrorFactory, compute_checksum
from .functions import FUNCTION_TRAITS, reset_probes
from .randomness import call_with_recorded_state
from .tensors import copy_storage, flatten
from .values import Op, Value, View

Storages = dict[int, torch.UntypedStorage]


class Replayer:
    """Use inside `disable_modes`, and call `restore` afterwards."""

    def __init__(self, trace: TraceBuilder) -> None:
        self._trace = trace
        self._caller_flags: _torch.KernelFlags | None = None
        self._flags: _torch.KernelFlags = ()
        self._checked: set[int] = set()

    def run(self, index: int, unneeded: Collection[int]) -> Storages:
        """The results of an operator whose inputs are on their device. It may overwrite `unneeded` ones."""
        trace = self._trace
        op = self._op = trace.ops[index]
        storages = {}
        for read in trace.flow.reads[index]:
            value = trace.values[read]
            if value.get_gathered_storage:  # a change to it shows in the checksums of the results
                storages[read] = value.get_gathered_storage()
                continue
            assert value.data is not None
            if value.is_replay_input and read not in self._checked:
                self._check_source(value, value.data)
            storages[read] = value.data
        for old, _ in op.in_place_writes:
            if old not in unneeded or trace.values[old].is_replay_input:
                storages[old] = copy_storage(storages[old])

        flags = op.flags or (self._flags if torch.get_default_dtype() is trace.default_dtype else trace.flags)
        if flags is not self._flags:
            if self._caller_flags is None:
                self._caller_flags = self._flags = _torch.get_kernel_flags()
            _torch.switch_kernel_flags(self._flags, flags)
            self._flags = flags
        assert op.args is not None
        with record_range("lowtide::replay"):
            args = _convert_to_tensors(op.args, storages)
            kwargs = dict(zip(op.kwargs, _convert_to_tensors([*op.kwargs.values()], storages))) if op.kwargs else {}
            returned = flatten(
                call_with_recorded_state(op, args, kwargs) if op.rng_states else op.func(*args, **kwargs)
            )

        results = {new: storages[old] for old, new in op.in_place_writes if new is not None}
        for tensor_index, new in op.new_outputs:
            if tensor_index >= len(returned):
                raise _create_mismatch_error(op)
            results[new] = returned[tensor_index].untyped_storage()
        return results

    def check(self, value: Value, storage: torch.UntypedStorage) -> None:
        if storage.nbytes() != value.nbytes:
            raise self._get_error_factory(value)()
        if value.checksum is not None:
            self._trace.verifier.expect(value.checksum, compute_checksum(storage), self._get_error_factory(value))

    def restore(self) -> None:
        if self._caller_flags is not None:
            _torch.switch_kernel_flags(self._flags, self._caller_flags)
            self._caller_flags, self._flags = None, ()

    def reset_source_checks(self) -> None:
        self._checked.clear()

    def _check_source(self, value: Value, storage: torch.UntypedStorage) -> None:
        if value.version_alias and _torch.get_version(value.version_alias[0]) != value.version_alias[1]:
            raise self._get_error_factory(value)()
        self.check(value, storage)
        self._checked.add(value.index)

    def _get_error_factory(self, value: Value) -> ErrorFactory:
        if self._trace.is_source(value):
            return functools.partial(_create_modified_error, self._op, value.nbytes)
        return functools.partial(_create_mismatch_error, self._trace.ops[value.creation_index])


def _describe_operator(op: Op) -> str:
    return f"{op.func} in {op.module}" if op.module else str(op.func)


def _create_modified_error(reader: Op, nbytes: int) -> LowtideError:
    return LowtideError(
        f"A tensor of {nbytes:,} bytes that {_describe_operator(reader)} read in the forward was modified in place, "
        "or freed, before backward could recompute from it. Modify a clone, or wait until after backward. "
        f"{DISCARD_ADVICE}"
    )


def _create_mismatch_error(op: Op) -> LowtideError:
    reset_probes()
    if op.kind in FUNCTION_TRAITS:
        FUNCTION_TRAITS[op.kind].replayable = False
        return LowtideError(
            f"{_describe_operator(op)} gave another result when it was run again, so it is not repeatable. "
            f"From now on its results are kept. {DISCARD_ADVICE}"
        )
    return LowtideError(
        f"Recomputing the result of {_describe_operator(op)} gave other bits than the forward did. Either a weight or "
        "an input that it depends on was modified in place before backward, for example through `.data` or by a fused "
        "optimizer: modify a clone, or wait until after backward. Or a kernel wrote a tensor without PyTorch's "
        "knowledge: call such a kernel inside a torch.autograd.Function, where lowtide will detect it from now on. "
        f"{DISCARD_ADVICE}"
    )


def _convert_to_tensors(args: Sequence[Any], storages: Storages) -> list[Any]:
    converted = []
    for arg in args:
        if type(arg) is View:
            arg = arg.create_tensor(storages[arg.value])
        elif type(arg) is list or type(arg) is tuple:
            arg = type(arg)(_convert_to_tensors(arg, storages))
        converted.append(arg)
    return converted
