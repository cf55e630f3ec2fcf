"""The host tensors that are streamed, and the versions of them that a trace refers to."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

from .. import _torch, devices
from ..errors import LowtideError
from ..planner.graph import SOURCE
from ..trace.builder import TraceBuilder
from ..trace.checksum import DISCARD_ADVICE, compute_checksum
from ..trace.operator_info import OperatorInfo
from ..trace.values import Checksum, Op, Value

_OPERATOR_INFO = OperatorInfo(None, "stream", replayable=True)


def to_dense_layout(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`'s data without gaps or overlaps, laid out as `tensor.to(device)` would be."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor
    return tensor.clone()


def create_placeholder(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A one-element tensor expanded to `tensor`'s shape, for use as an edge in autograd's graph."""
    return tensor.new_empty((), dtype=dtype).expand(tensor.shape).detach()


def get_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a dense tensor."""
    start = int(tensor.storage_offset()) * tensor.element_size()
    return _torch.as_bytes(tensor.untyped_storage())[start : start + tensor.nbytes]


def compute_bytes_checksum(memory: torch.Tensor) -> Checksum:
    start = int(memory.storage_offset())
    storage = memory.untyped_storage()
    return compute_checksum(storage if len(memory) == storage.nbytes() else storage[start : start + len(memory)])


def write_to_host(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    """Give the host's `tensor` the values of its device `copy`, in place if possible. No version counter changes."""
    with _torch.no_dispatch(), torch.inference_mode(tensor.is_inference()), torch.no_grad():
        has_same_type = (copy.shape, copy.dtype) == (tensor.shape, tensor.dtype)
        if has_same_type and copy.layout is torch.strided and 0 not in tensor.stride():
            _torch.get_data(tensor).copy_(copy)
        else:
            _torch.set_data(tensor, copy.to(devices.CPU))


class Weight:
    """A parameter or a large buffer. In a trace, it is the `kind` of the operator that copies it to the device."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.tensor = name, weakref.ref(tensor)
        self.nbytes, self.frozen = tensor.nbytes, not tensor.requires_grad
        self.weight_versions: weakref.WeakSet[WeightVersion] = weakref.WeakSet()
        self._registered_trace: Callable[[], TraceBuilder | None] = lambda: None  # the latest trace that used it

    def __str__(self) -> str:
        return f"the streamed weight {self.name}"

    def record(self, trace: TraceBuilder, weight_version: WeightVersion) -> torch.Tensor:
        """Copy `weight_version` to the device as an operator of `trace`, so that replay can repeat the copy."""
        op = Op(self)
        op.func, op.kwargs, op.flags = weight_version, {}, trace.flags
        op.args = None if trace.no_replay_depth else ()
        copy: torch.Tensor = trace.observer.run(op, _OPERATOR_INFO, (), {})
        storage = copy.untyped_storage()
        value = weight_version.value = trace.track_storage(
            storage, SOURCE if trace.no_replay_depth else len(trace.ops)
        ).value
        value.streamed, op.new_outputs = True, () if trace.no_replay_depth else [(0, value.index)]
        if (tensor := self.tensor()) is not None and self._registered_trace() is not trace:
            self._registered_trace = weakref.ref(trace)
            trace.observer.register_parameter(tensor, value)
        trace.observer.on_value_created(value, storage)
        trace.append(op, [], [index for _, index in op.new_outputs])
        return copy

    def equals(self, copy: torch.Tensor) -> bool:
        tensor = self.tensor()
        return tensor is not None and torch.equal(tensor, copy.to(tensor.device))

    def overwrite(self, copy: torch.Tensor, replace: bool) -> None:
        """The forward wrote to a `copy`, or assigned it. Earlier versions keep the previous values for replay."""
        tensor = self.tensor()
        assert tensor is not None
        data, weight_versions = _torch.get_data(tensor), list(self.weight_versions)
        previous_data = data.clone() if weight_versions and not replace else data
        for weight_version in weight_versions:
            weight_version.supersede(previous_data)
        self.weight_versions.clear()
        if replace:
            _torch.set_data(tensor, copy.to(data.device))
        else:
            data.copy_(copy)


class WeightVersion:
    """A weight's values at one use. Calling it returns a copy on the device, in the forward and in replay."""

    def __init__(
        self, weight: Weight, tensor: torch.Tensor, copy_to_device: Callable[[WeightVersion], torch.Tensor]
    ) -> None:
        self.weight, self._copy_to_device = weight, copy_to_device
        self._data = self._original = _torch.create_alias(tensor)  # they differ after `supersede`
        self._version = _torch.get_version(self._data)
        self.is_current = True  # False once the forward has overwritten the weight
        self.value: Value | None = None  # of the copy, in the trace
        self.follows_assignment = False  # autograd may have saved the weight itself, rather than a view of it
        weight.weight_versions.add(self)

    def __str__(self) -> str:
        return str(self.weight)

    def supersede(self, data: torch.Tensor) -> None:
        self._data, self._version, self.is_current = data, _torch.get_version(data), False

    def read(self) -> torch.Tensor:
        return to_dense_layout(self._data)

    def __call__(self) -> torch.Tensor:
        if _torch.get_version(self._data) != self._version:
            raise LowtideError(
                f"{self.weight.name} was modified by an inplace operation between the forward and the backward that "
                f"needs it. Wait until after backward. {DISCARD_ADVICE}"
            )
        if self.value is not None and self.value.saves and self._has_changed():
            raise LowtideError(
                f"{self.weight.name} was modified after a forward saved it for this backward. Plain PyTorch would use "
                f"the new values or raise an error, and streaming has only the forward's. Run backward first. "
                f"{DISCARD_ADVICE}"
            )
        return self._copy_to_device(self)

    def _has_changed(self) -> bool:
        """Whether the tensor that plain PyTorch would have saved now differs from what the forward read."""
        saved = [self._original, self.weight.tensor() if self.follows_assignment else None]
        return any(
            tensor.untyped_storage() is not self._data.untyped_storage()
            and not torch.equal(get_bytes(to_dense_layout(tensor)), get_bytes(self.read()))
            for tensor in saved
            if tensor is not None
        )
