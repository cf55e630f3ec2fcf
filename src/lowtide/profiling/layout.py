"""The properties of a model that tiling and operator attribution use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .. import _torch
from ..memory.model import count_bytes_by_device, get_plain_tensors
from ..planner.graph import Bytes

_MAX_HEAD_WEIGHTS = 4  # an embedding, a head, and an adapter for each


@dataclass(frozen=True)
class ModelLayout:
    """It is the same in every step with the same modules and weights."""

    module_ids: tuple[int, ...]
    names: Mapping[int, str]  # by module id
    head_width: int
    trained_bytes: Bytes
    late_gradient_bytes: Bytes  # an embedding's gradient is computed last, unless a head shares the weight

    @classmethod
    def inspect(cls, modules: Sequence[torch.nn.Module], device_list: Sequence[torch.device]) -> ModelLayout:
        weights = [tensor for module in modules for tensor in _torch.get_own_tensors(module)]
        use_counts = Counter(map(id, weights))
        tables = [module.weight for module in modules if isinstance(module, torch.nn.Embedding)]
        trained = {id(weight): weight for weight in weights if weight.requires_grad and weight.is_leaf}
        sizes = _torch.get_gradient_sizes(t for weight in trained.values() for t in get_plain_tensors(weight))
        return cls(
            tuple(map(id, modules)),
            {id(module): name for name, module in modules[0].named_modules()},
            _find_head_width(weights),
            np.array([sum(nbytes for other, nbytes in sizes if other == device) for device in device_list], np.int64),
            count_bytes_by_device(device_list, (t for t in tables if t.requires_grad and use_counts[id(t)] == 1)),
        )


def _find_head_width(weights: Iterable[torch.Tensor]) -> int:
    """The largest dimension of any matrix, or 0 if many matrices have it, as those of repeated layers do."""
    shapes = {id(weight): weight.shape for weight in weights}
    widths = Counter(max(shape) for shape in shapes.values() if len(shape) == 2 and shape[1] > 1)  # not packed
    width = max(widths, default=0)
    return width if widths[width] <= _MAX_HEAD_WEIGHTS else 0
