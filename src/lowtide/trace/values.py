"""The elements of a recording. A *value* is a storage at one version; a tensor is a view of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._torch import KernelFlags, StorageRef

DeviceChecksum = tuple[torch.Tensor, torch.Stream]  # a checksum on an accelerator, and the stream that computes it
Checksum = int | DeviceChecksum


@dataclass(eq=False, slots=True)
class Value:
    # Static: equal in all steps that have the same `Trace`.
    index: int
    nbytes: int
    device: torch.device
    creation_index: int  # the operator that created it; -1 for a parameter
    release_index: int | None = None  # the first operator at which the model no longer referenced it
    overwritten: bool = False
    external: bool = False  # existed before the step, or was allocated outside the recorded operators
    is_argument: bool = False  # external, but may be offloaded
    volatile: bool = False  # external, and the caller may overwrite it before backward
    is_replay_input: bool = False  # a source that a replayable operator reads
    streamed: bool = False  # a copy of a streamed weight, which is transferred again rather than held
    is_initialized: bool = True  # False for `empty` until an operator sets every element
    is_dense: bool = True  # False if it may have uninitialized padding, so that it cannot have a checksum

    # Per step: references to memory, and state that changes as the step runs.
    storage_ref: Callable[[], torch.UntypedStorage | None] = field(init=False)
    data: torch.UntypedStorage | None = None  # set while lowtide holds the bytes on their device
    saves: int = 0  # the number of live saved tensors that refer to it
    checksum: Checksum | None = None
    version_alias: tuple[torch.Tensor, int] | None = None  # for an external replay input: see `get_version_alias`
    expected_release: int = 0  # the operator index from which to poll for its release, if a profile predicts that
    get_gathered_storage: Callable[[], torch.UntypedStorage] | None = None  # see `GatheredParameters`
    expired: bool = False  # derived from gathered parameters that have since been freed

    def relocate(self, copy: torch.UntypedStorage, operator_index: int) -> None:
        """Make this a replay input stored in `copy`, which only lowtide references."""
        self.data, self.storage_ref = copy, StorageRef(copy)
        self.external = self.is_argument = self.volatile = self.overwritten = False
        self.version_alias = self.checksum = None
        self.creation_index = self.release_index = operator_index
        self.is_replay_input = True


class StorageState(StorageRef):
    """A weak reference to a storage, with its current value."""

    __slots__ = ("address_escaped", "key", "value")
    key: int
    value: Value
    address_escaped: bool  # code outside the dispatcher has its address, so it may change at any time


_new_tuple = tuple.__new__  # a named tuple's own constructor is a call in Python


class View(NamedTuple):
    """A tensor's metadata, with a value index instead of a storage."""

    value: int
    dtype: torch.dtype
    offset: int
    size: Sequence[int]
    stride: Sequence[int]

    @staticmethod
    def from_tensor(tensor: torch.Tensor, value: int) -> View:
        return _new_tuple(View, (value, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))

    def create_tensor(self, storage: torch.UntypedStorage) -> torch.Tensor:
        _, dtype, offset, size, stride = self
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


RngState = tuple[torch.device | torch.Generator, torch.Tensor]  # a generator or a device's default one, and its state
Line = tuple[str, int]  # of source code: a file, and a line number


class Op:
    """One operator call of one step. Without `args` it cannot be replayed, and its results are sources."""

    args: Sequence[Any] | None = None  # with a View for each tensor
    kwargs: dict[str, Any]
    flags: KernelFlags | None  # None if only the default dtype affects its result
    rng_states: Sequence[RngState] = ()  # before the call
    final_rng_states: Sequence[torch.Tensor] = ()  # of the same generators
    new_outputs: Sequence[tuple[int, int]] = ()  # (index among the returned tensors, value)
    in_place_writes: Sequence[tuple[int, int | None]] = ()  # (old value, new value unless that is a source)
    workspace = 0
    seconds = 0.0
    module: str | None = None
    line: Line | None = None

    def __init__(self, func: Any) -> None:
        self.kind = self.func = func  # what the model called, and what replay calls

    def get_signature(self) -> tuple[Any, ...]:
        """Equal for calls of the same operator on the same dtypes, sizes and strides."""
        views = [item for arg in self.args or () for item in (arg if type(arg) is list else (arg,))]
        return (id(self.kind), *[view[1:2] + view[3:] for view in views if type(view) is View])
