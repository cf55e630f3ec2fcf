"""Parameters that are gathered only while one module runs, as under FSDP and ZeRO-3.

The engine gathers them again for that module's backward, so replay reads them then, and lowtide never holds
them or communicates. The module's values can be rebuilt only during its backward, so one that later code uses
becomes a source first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from .. import _torch
from ..errors import LowtideError
from ..planner.graph import SOURCE
from .checksum import DISCARD_ADVICE
from .tracker import ValueTracker
from .values import StorageState


class GatheredParameters:
    """One call of such a module. It ignores parameters that an enclosing call already tracks."""

    def __init__(self, trace: ValueTracker, weights: Sequence[torch.Tensor]) -> None:
        self._trace, self._first_value_index = trace, len(trace.values)
        with _torch.disable_modes():
            self._states: list[StorageState] = [state for weight in weights if (state := self._track_weight(weight))]

    def _track_weight(self, weight: torch.Tensor) -> StorageState | None:
        trace, tensor = self._trace, _torch.get_local_tensor(weight)
        if not _torch.has_plain_storage(tensor) or not (storage := tensor.untyped_storage()).nbytes():
            return None
        if (
            trace.is_tracked(storage)
            and (old := trace.get_state(tensor)).value.get_gathered_storage
            and not old.address_escaped
        ):
            return None
        trace.untrack_storage(storage)
        state = trace.track_storage(storage, SOURCE)
        value = state.value
        value.external, value.is_replay_input, value.creation_index = True, True, -1
        value.get_gathered_storage = functools.partial(
            _get_gathered_storage, weight, tensor.shape, int(tensor.storage_offset())
        )
        trace.observer.register_parameter(weight, value)
        return state

    def end(self) -> None:
        for state in self._states:
            state.address_escaped = True  # it may not be gathered when a later reader is replayed
        if self._states:
            for value in self._trace.values[self._first_value_index :]:
                value.expired = True


def _get_gathered_storage(weight: torch.Tensor, shape: torch.Size, offset: int) -> torch.UntypedStorage:
    tensor = _torch.get_local_tensor(weight)
    if (tensor.shape, tensor.storage_offset()) != (shape, offset) or not tensor.untyped_storage().nbytes():
        raise LowtideError(
            f"Recomputing needs a sharded weight of shape {tuple(shape)} that is not gathered at this point of "
            "backward. That happens when a sharded module leaves a tensor for the loss, such as an auxiliary loss, "
            f"somewhere other than in its outputs. Return it from the module's forward. {DISCARD_ADVICE}"
        )
    return tensor.untyped_storage()
