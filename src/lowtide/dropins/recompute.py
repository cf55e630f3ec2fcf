"""A checkpointed region: a step that keeps its inputs and recomputes every other saved tensor."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch, devices
from ..offload.base import OffloadHandle
from ..offload.manager import OffloadManager, OffloadSettings
from ..planner.graph import Placement, Plan
from ..runtime.policy import Policy
from ..runtime.saved import SavedTensor, UnmanagedTensor, can_offload, use_pack_hook
from ..runtime.saved_tensor_offloader import SavedTensorOffloader, offload_after_deletion
from ..runtime.step import Step
from ..runtime.store import ValueStore
from ..trace.builder import TraceBuilder
from ..trace.recorder import get_current_trace
from ..trace.values import Op, Value

Selector = Callable[[Any, Any, Sequence[Any], dict[str, Any]], Placement | None]  # (result, operator, args, kwargs)


class _RecomputePolicy(Policy):
    def __init__(self, select: Selector | None) -> None:
        self.resident_from: dict[int, int] = {}
        self.chosen: dict[Placement, list[Value]] = {Placement.KEEP: [], Placement.OFFLOAD: []}
        self._select = select
        self._choice: Placement | None = None

    def keeps_output(self, store: ValueStore, value: Value) -> bool:
        """Autocast's cache references its copies of the weights, but frees them before backward."""
        trace, index = store.trace, value.creation_index
        is_weight_cast = (
            trace.ops[index].kind is torch.ops.aten._to_copy.default
            and all(trace.values[read].external for read in trace.flow.reads[index])
            and devices.get_autocast_dtype(value.device.type) is not None
        )
        return not is_weight_cast

    def before_operator(self, store: ValueStore, op: Op) -> None:
        self._choice = None

    def execute(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = op.func(*args, **kwargs)
        if self._select:
            self._choice = self._select(result, op.kind, args, kwargs)
        return result

    def choose_placement(self, value: Value, source: bool) -> Placement | None:
        if self._choice is None or value.saves or value.is_replay_input or value.external:
            return None  # the latest operator did not create it
        self.chosen[self._choice].append(value)
        return Placement.KEEP

    def plan(self, step: Step) -> Plan:
        return Plan(dict(step.store.held), self.resident_from)

    @contextlib.contextmanager
    def enter_nested_region(self, step: Step, select: Selector | None) -> Iterator[None]:
        """An inner region's intermediate values are recomputed only once backward enters that region."""
        first_index, outer_select = len(step.trace.values), self._select
        self._select = select or outer_select
        try:
            yield
        finally:
            self._select = outer_select
        step.store.poll_releases(poll_all=True)
        for value in step.trace.values[first_index:]:
            if value.release_index is not None:
                self.resident_from.setdefault(value.index, len(step.node_op_index) - 1)


def recompute(
    call: Callable[[], Any],
    inputs: object,
    select: Selector | None = None,
    offload: RegionOffloader | None = None,
    probing: bool = False,
    share_kept: bool = False,
) -> Any:
    """Run `call` as a region. `inputs` contains its tensor arguments.

    With `share_kept`, outer saved-tensor hooks get what `select` keeps, as well as the inputs.
    """
    if trace := get_current_trace():
        step: Any = trace.observer
        trace.probing |= probing
        is_nested = isinstance(step.policy, _RecomputePolicy)
        with step.policy.enter_nested_region(step, select) if is_nested else contextlib.nullcontext():
            return call()

    _torch.load_dispatch_machinery()
    policy = _RecomputePolicy(select)
    has_hooks = offload is not None or _torch.has_saved_tensor_hooks()
    step = Step(TraceBuilder(probing), None, policy)
    with _torch.disable_modes():
        tensors = [*filter(can_offload, _torch.find_tensors(inputs, objects=False))]
        arguments = [*map(step.trace.register_argument, tensors)]
    result = step.record(call)

    # Saving the inputs through autograd passes them to the active hooks: an offloader, or an outer checkpoint.
    if has_hooks:
        with offload.save_inputs() if offload else contextlib.nullcontext():
            for value in (*arguments, *(policy.chosen[Placement.KEEP] if share_kept else ())):
                _save_through_hooks(step, value)
        for tensor in tensors:
            offload_after_deletion(tensor)
        with offload.save_outputs() if offload else contextlib.nullcontext():
            for value in step.kept_outputs:
                _save_through_hooks(step, value)
    if policy.chosen[Placement.OFFLOAD]:
        with RegionOffloader().save_inputs():
            for value in policy.chosen[Placement.OFFLOAD]:
                _save_through_hooks(step, value)
    return result


def _save_through_hooks(step: Step, value: Value) -> None:
    storage = value.storage_ref() if value.data is None else value.data
    if storage is not None and (value.external or value.index in step.store.held):
        with _torch.disable_modes():
            tensor = _torch.as_bytes(storage)
        handle = _SavedTensorHandle(tensor)  # even if it is not needed, as an outer checkpoint counts saves
        if value.index in step.store.held:
            step.store.adopt_handle(value, handle)


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dummy: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return dummy.view(0)


class _SavedTensorHandle(OffloadHandle):
    """Bytes saved on an autograd node that never runs."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with _torch.no_dispatch():
            self._output = _Save.apply(torch.empty(0, device="cpu", requires_grad=True), tensor)

    def fetch(self) -> torch.UntypedStorage:
        with _torch.enable_modes():  # an outer checkpoint runs the user's code again
            storage: torch.UntypedStorage = self._output.grad_fn.saved_tensors[0].untyped_storage()
        return storage


class _RegionSequence:
    """Shared by all regions, so that a region's backward can prefetch the previous region's inputs."""

    def __init__(self) -> None:
        self.offloader = SavedTensorOffloader(
            OffloadManager(OffloadSettings("host")), max_offload_count=4, prefetch_count=1
        )
        self.regions: weakref.WeakKeyDictionary[RegionOffloader, None] = weakref.WeakKeyDictionary()  # of this forward
        self.unpack_count = 0  # the offloader's count when the latest region ended

    def pack(self, tensor: torch.Tensor) -> SavedTensor:
        with _torch.disable_modes():
            is_supported = self.offloader.offload_manager.supports_device(tensor.device)
            return self.offloader.pack(tensor) if is_supported else UnmanagedTensor(tensor)


_get_region_sequence = functools.cache(_RegionSequence)


class RegionOffloader:
    """Offloads one region's tensors to host memory.

    The last region of a forward must wait for its copies, or they would hold device memory until
    backward. A region that had a successor in the previous forward leaves that wait to its successor.
    """

    def __init__(self) -> None:
        self._has_successor = False

    def save_outputs(self) -> contextlib.AbstractContextManager[None]:
        """Nothing is copied yet: the next region usually saves the same storage, and one copy then serves both."""
        return use_pack_hook(_get_region_sequence().pack)

    @contextlib.contextmanager
    def save_inputs(self) -> Iterator[None]:
        sequence = _get_region_sequence()
        if self in sequence.regions or sequence.unpack_count != sequence.offloader.unpack_count:
            sequence.regions.clear()  # a new forward has begun
        if previous := next(reversed(list(sequence.regions)), None):
            previous._has_successor = True
        sequence.offloader.wait_for_all_offloads()
        with use_pack_hook(sequence.pack):
            yield
        sequence.offloader.flush(wait=not self._has_successor)
        self._has_successor, sequence.regions[self] = False, None
        sequence.unpack_count = sequence.offloader.unpack_count
