"""Operators that other libraries register, such as flash-attn's and bitsandbytes'.

One whose schema declares no write is replayed like torch's own. A schema does not show whether a kernel communicates,
has state or uses atomics, so its first call is probed: it runs again, and must have no side effect and the same result.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch, devices
from .._torch.custom_operators import call_kernel, use_caller_keys
from ..errors import LowtideError
from ..memory.meter import create_meter
from .builder import TraceBuilder
from .checksum import checksums_differ, compute_checksum
from .function_replay import AutocastState, get_autocast_state, use_autocast
from .functions import FUNCTION_TRAITS, MAX_KEPT_BYTES, FunctionTraits, GeneratorSnapshot
from .operator_info import OPERATOR_INFOS, OperatorInfo, get_operator_info
from .randomness import call_with_recorded_state, record_final_states
from .tensors import flatten
from .values import Op

_MAX_WORKSPACE_COUNT = 256  # per operator
_MAX_ROUNDING_ERROR = 0.05  # relative to a result's norm, as atomics in bfloat16 may cause


def record_custom_operator(
    trace: TraceBuilder, op_info: OperatorInfo, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`trace.record` for an operator that is not aten's. Call it from a dispatch mode's handler."""
    tensors = flatten((args, [*kwargs.values()]))
    if not tensors or _torch.get_schema(op_info.func) is None:
        return trace.record(op_info, args, kwargs)
    sources = {devices.CPU, *(tensor.device for tensor in tensors if not tensor.is_meta)}
    with use_caller_keys():  # in plain PyTorch, autocast applies to the operators that the kernel calls
        autocast = get_autocast_state(sources)
    traits = FUNCTION_TRAITS.get(op_info.func) or FUNCTION_TRAITS.setdefault(op_info.func, FunctionTraits())
    replayable_info = _get_replayable_info(op_info.func) if traits.replayable else None
    if replayable_info is None or trace.no_replay_depth:
        with use_autocast(autocast):
            return _record_call(trace, op_info, args, kwargs, tensors)

    generators = GeneratorSnapshot(sources)
    with use_autocast(autocast):
        result = _record_call(trace, replayable_info, args, kwargs, tensors)
    if (op := trace.ops[-1]).args is None:
        return result
    if not trace.function_call:  # its backward is a custom Function's too
        trace.functions[len(trace.ops)] = len(trace.ops) - 1
    op.func = _Call(op_info.func, autocast)
    if rng_states := generators.find_advanced(torch.Tag.nondeterministic_seeded in op_info.func.tags):
        op.rng_states = rng_states
        record_final_states(op)
    if rng_states is not None and not (traits.probed or _torch.get_active_modes()):  # a mode may replace the kernel
        traits.probed, traits.replayable = True, False  # if the probe raises, the operator is never replayed
        with _torch.disable_modes():
            traits.replayable = _probe_operator(op, args, kwargs, flatten(result))
    for _, index in op.new_outputs:
        if (
            not (traits.probed and traits.replayable and rng_states is not None)
            or trace.values[index].nbytes <= MAX_KEPT_BYTES
        ):
            trace.mark_source(trace.values[index])
    return result


@functools.cache
def _get_replayable_info(func: _torch.Operator) -> OperatorInfo | None:
    """None unless the schema is that of a function from tensors and constants to new tensors."""
    op_info, schema = OPERATOR_INFOS[id(func)], _torch.get_schema(func)
    is_collective = "c10d" in schema.name or any(argument.name == "group_name" for argument in schema.arguments)
    has_object = any(kind in str(schema) for kind in ("__torch__", "PyObject", "Generator", "Any "))
    has_alias = any(result.alias_info for result in schema.returns)
    is_racy = torch.Tag.nondeterministic_bitwise in func.tags
    if op_info.writes or op_info.has_hidden_writes or is_collective or has_object or has_alias or is_racy:
        return None
    return dataclasses.replace(op_info, replayable=True, tuned=True)


def _record_call(
    trace: TraceBuilder,
    op_info: OperatorInfo,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: Sequence[torch.Tensor],
) -> Any:
    """Also sets the operator's workspace: what its kernel allocates and frees, such as a dequantized weight."""
    workspaces, shapes = FUNCTION_TRAITS[op_info.func].workspaces, tuple([tensor.shape for tensor in tensors])
    if tensors[0].is_meta or (shapes in workspaces and not trace.probing):
        result = trace.record(op_info, args, kwargs)
    else:
        (meter := create_meter(tensors[0].device)).start(is_profiling=True)
        try:
            result, sample = trace.record(op_info, args, kwargs), meter.take_sample()
        finally:
            meter.stop()
        result_bytes = sum(tensor.nbytes for tensor in flatten(result) if _torch.has_plain_storage(tensor))
        # `sample.end` is the lower of the two if values were evicted for the call.
        workspace = sample.max_peak - min(result_bytes * op_info.returns_new, sample.end) if sample else 0
        if len(workspaces) >= _MAX_WORKSPACE_COUNT:
            workspaces.clear()
        # An allocator gives an upper bound, and a kernel's first call may allocate buffers that later ones reuse.
        select = min if meter.counts_all_tensors else max
        workspace = workspace if workspace > meter.noise_bytes else 0
        workspaces[shapes] = select(workspace, workspaces.get(shapes, workspace))
    trace.ops[-1].workspace = workspaces.get(shapes, 0)
    return result


class _Call:
    def __init__(self, func: _torch.Operator, autocast: AutocastState) -> None:
        self.func, self.autocast = func, autocast

    def __str__(self) -> str:
        return str(self.func)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), use_autocast(self.autocast):
            return self.func(*args, **kwargs)


def _probe_operator(op: Op, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[torch.Tensor]) -> bool:
    """Whether replay would return `results` again, without a side effect. Call it with modes disabled."""
    guarded = copy.copy(op)
    guarded.func = functools.partial(_call_guarded, op.func)
    try:
        call_with_recorded_state(guarded, args, kwargs)
    except Exception:  # a side effect, or a kernel that does not support dispatch modes
        return False
    repeated = flatten(call_with_recorded_state(op, args, kwargs))  # under a mode, some operators round differently
    for tensor_index, _ in op.new_outputs:
        expected, actual = results[tensor_index], repeated[tensor_index]
        if (storage := expected.untyped_storage()).nbytes() <= MAX_KEPT_BYTES:
            continue
        if checksums_differ(compute_checksum(storage), compute_checksum(actual.untyped_storage())):
            if tensor_index == 0 and _exceeds_rounding(expected, actual):  # later results are often uninitialized
                raise LowtideError(
                    f"{op.func} returned another result for the same arguments, so it has state, which lowtide has "
                    "advanced by calling it again. From now on its results are kept. Run the step again, or declare "
                    "that state as an argument in mutates_args."
                )
            return False
    return True


def _exceeds_rounding(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if expected.shape != actual.shape or not expected.is_floating_point():
        return False
    return bool((expected.float() - actual.float()).norm() > _MAX_ROUNDING_ERROR * expected.float().norm())


def _call_guarded(call: _Call, *args: Any, **kwargs: Any) -> None:
    with _torch.only_mode(_SideEffectGuard()), torch.no_grad(), use_autocast(call.autocast):
        call_kernel(call.func, flatten((args, [*kwargs.values()])), args, kwargs)


class _SideEffectGuard(_torch.DispatchMode):
    """Raises before an operator that communicates, draws from a private generator or writes an older tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: set[int] = set()  # of the storages that the kernel has allocated

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, op_info = kwargs or {}, OPERATOR_INFOS.get(id(func)) or get_operator_info(func)
        written = {_torch.get_address(t.untyped_storage()) for t in op_info.get_written_tensors(args, kwargs)}
        has_generator = any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
        if "c10d" in str(func) or op_info.has_hidden_writes or has_generator or not written <= self._addresses:
            raise LowtideError(f"{func} has a side effect.")
        result = func(*args, **kwargs)
        if op_info.returns_new and not op_info.view:
            self._addresses.update(_torch.get_address(tensor.untyped_storage()) for tensor in flatten(result))
        return result
