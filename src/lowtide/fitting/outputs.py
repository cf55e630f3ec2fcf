"""The tensors through which backward can enter a step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from .. import _torch
from ..memory.model import get_plain_tensors
from ..memory.tracker import STORAGE_TRACKER
from ..tiling.lazy import get_real_tensors


def find_outputs(result: object, modules: Iterable[torch.nn.Module], first_node: int) -> list[torch.Tensor]:
    """What a forward returned, or stored on its modules as routers do with an auxiliary loss."""
    attributes = [item for module in modules for item in vars(module).values() if isinstance(item, torch.Tensor)]
    tensors = {
        id(part): part for tensor in (*_torch.find_tensors(result), *attributes) for part in get_real_tensors(tensor)
    }.values()
    return [
        t
        for t in tensors
        if (node := _torch.get_grad_fn(t)) is not None and _torch.get_sequence_number(node) >= first_node
    ]


def track_outputs(outputs: Iterable[torch.Tensor]) -> None:
    """For an unrecorded step. The caller may hold them long after its backward."""
    for part in (part for output in outputs for part in get_plain_tensors(output)):
        STORAGE_TRACKER.track(storage := part.untyped_storage(), part.device, storage.nbytes())


class BackwardStartHook:
    """Calls `callback` when backward reaches an output. It does not keep that output or its node alive."""

    def __init__(self, output: torch.Tensor, callback: Callable[[Sequence[torch.Tensor | None]], None]) -> None:
        def hook(gradients: Sequence[torch.Tensor | None]) -> None:
            callback(gradients)

        self._output, self._hook = weakref.ref(output), weakref.ref(hook)
        assert output.grad_fn is not None
        output.grad_fn.register_prehook(hook)
        base = _torch.get_base(output)
        if base is not output and base.grad_fn is not None:  # writing to a view replaces the view's node
            base.grad_fn.register_prehook(hook)

    def is_live(self) -> bool:
        """Whether the running backward may reach the output."""
        output = self._output()
        if output is None or (node := _torch.get_grad_fn(output)) is None:
            return self._hook() is not None
        return _torch.will_run(node)
