"""Counts the memory that outlives a step: weights, gradients and optimizer state."""

from __future__ import annotations

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import _torch, devices
from ..patches import Patch
from ..planner.graph import Bytes
from ..weakset import ThreadSafeWeakSet
from .tracker import STORAGE_TRACKER

BytesByDevice = Counter[torch.device]


def get_plain_tensors(tensor: Any) -> Iterator[torch.Tensor]:
    """The ordinary tensors that hold `tensor`'s bytes."""
    if _torch.has_plain_storage(tensor):
        yield tensor
    elif tensor.is_sparse:
        yield from _torch.get_sparse_parts(tensor)
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from get_plain_tensors(inner)


def count_bytes(tensors: Iterable[torch.Tensor], counted: dict[int, Any]) -> BytesByDevice:
    """The bytes of the storages that are not in `counted`. Adds those storages to it, by id."""
    total: BytesByDevice = Counter()
    for tensor in tensors:
        for part in (tensor,) if _torch.has_plain_storage(tensor) else get_plain_tensors(tensor):
            storage = part.untyped_storage()
            if id(storage) not in counted:
                counted[id(storage)] = storage
                total[part.device] += storage.nbytes()
    return total


def count_bytes_by_device(device_list: Sequence[torch.device], tensors: Iterable[torch.Tensor]) -> Bytes:
    sizes = _torch.get_sizes(tensors)
    return np.array([sum(nbytes for other, nbytes in sizes if other == device) for device in device_list], np.int64)


#: Every optimizer that has taken a step under `tracking_optimizers`, or that `find_optimizers` found.
_OPTIMIZERS: ThreadSafeWeakSet[torch.optim.Optimizer] = ThreadSafeWeakSet()


@Patch
def tracking_optimizers() -> Iterator[None]:
    def add_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # the compiler would replay this with a strong reference
            _OPTIMIZERS.add(optimizer)

    with _torch.on_optimizer_step(add_optimizer):
        yield


def find_optimizers() -> None:
    """An optimizer that resumes from a checkpoint has state before its first step, so the hook is not sufficient."""
    classes, pending = set(), [torch.optim.Optimizer]
    while pending:
        classes.add(optimizer_class := pending.pop())
        pending += optimizer_class.__subclasses__()
    for referrer in gc.get_referrers(*classes):
        if type(referrer) in classes:
            _OPTIMIZERS.add(referrer)


def get_optimizers() -> list[torch.optim.Optimizer]:
    return list(_OPTIMIZERS)


def count_optimizer_entries() -> int:
    """Increases when any optimizer allocates its state."""
    return sum(len(getattr(optimizer, "state", ())) for optimizer in _OPTIMIZERS)


def _get_gradients(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [grad for tensor in tensors if tensor.is_leaf and (grad := tensor.grad) is not None]


class ModelMemory:
    """The persistent tensors of one model call.

    Args:
        modules: All modules of the called model.
        inputs: The call's tensor arguments.
        root_modules: All modules of the fitted model, if the called model is only a submodule of it.
        get_engine_tensors: Returns the tensors that a distributed engine currently holds.
        engine_buffer_bytes: What that engine holds outside Python.
    """

    def __init__(
        self,
        modules: Sequence[torch.nn.Module],
        inputs: Sequence[torch.Tensor],
        root_modules: Sequence[torch.nn.Module],
        get_engine_tensors: Callable[[], Iterable[torch.Tensor]],
        engine_buffer_bytes: int,
    ) -> None:
        self.input_refs = [weakref.ref(tensor) for tensor in inputs]
        self._get_engine_tensors, self._engine_buffer_bytes = get_engine_tensors, engine_buffer_bytes
        weights = [tensor for module in modules for tensor in _torch.get_own_tensors(module)]
        self.trained_weights = list({id(t): t for t in weights if t.requires_grad and t.is_leaf}.values())
        self.signature = hash(tuple([(tensor.dtype, tensor.requires_grad, tensor.shape) for tensor in weights]))
        weight_ids = set(map(id, weights))
        self._other_weights = [
            tensor
            for module in root_modules
            for tensor in _torch.get_own_tensors(module)
            if id(tensor) not in weight_ids
        ]
        counted: dict[int, Any] = {}
        with _torch.disable_modes():
            self.weight_bytes = count_bytes(weights, counted)
            #: Excludes the storages that a sharding engine has emptied.
            self.weight_storage_ids = {key for key, storage in counted.items() if storage.nbytes()}
            other_weight_bytes = count_bytes(self._other_weights, counted)
            self._optimizer_bytes = count_bytes(self._get_optimizer_state(), counted)
            self._input_bytes = count_bytes(inputs, counted)
        self._counted_ids = dict.fromkeys(counted)
        self._tracked_bytes = BytesByDevice()  # `STORAGE_TRACKER` counts these too
        for key in STORAGE_TRACKER.select_tracked(counted):
            self._tracked_bytes[counted[key].device] += counted[key].nbytes()
        accelerators = (device for device in self.weight_bytes + self._input_bytes if device != devices.CPU)
        #: The devices with a budget. The CPU has none if the model uses an accelerator.
        self.devices = sorted(accelerators, key=str) or [devices.CPU]
        self.weight_bytes += other_weight_bytes
        self.recount_gradients()

    def _get_optimizer_state(self) -> Iterator[torch.Tensor]:
        weight_ids = {id(tensor) for tensor in (*self.trained_weights, *self._other_weights)}
        for optimizer in _OPTIMIZERS:
            for parameter, state in list(getattr(optimizer, "state", {}).items()):
                if id(parameter) in weight_ids and isinstance(state, dict):
                    for item in state.values():
                        yield from (item,) if isinstance(item, torch.Tensor) else _torch.find_tensors(item)

    def recount_optimizer_state(self) -> None:
        with _torch.disable_modes():
            self._optimizer_bytes = count_bytes(self._get_optimizer_state(), {})

    def recount_gradients(self) -> None:
        """Also recounts the engine's tensors, which likewise change between a forward and its backward."""
        counted = self._counted_ids.copy()
        with _torch.disable_modes():
            self.gradient_bytes = count_bytes(_get_gradients(self.trained_weights), counted)
            self._other_bytes = count_bytes(_get_gradients(self._other_weights), counted)
            if self.devices == [devices.CPU]:  # allocator statistics would include these
                parts = (part for tensor in self._get_engine_tensors() for part in get_plain_tensors(tensor))
                untracked = (part for part in parts if not STORAGE_TRACKER.tracks(part.untyped_storage()))
                self._other_bytes += count_bytes(untracked, counted)
                self._other_bytes[devices.CPU] += self._engine_buffer_bytes

    def estimate_allocated_bytes(self, device: torch.device) -> int:
        """The bytes of all tensors on `device` that lowtide knows of, including those of steps."""
        parts = self.weight_bytes, self.gradient_bytes, self._optimizer_bytes, self._input_bytes, self._other_bytes
        return sum([part[device] for part in parts]) + STORAGE_TRACKER[device].live - self._tracked_bytes[device]

    def get_bytes_by_category(self) -> dict[str, Bytes]:
        parts = {
            "weights": self.weight_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self._optimizer_bytes,
        }
        return {name: np.array([part[device] for device in self.devices]) for name, part in parts.items()}
