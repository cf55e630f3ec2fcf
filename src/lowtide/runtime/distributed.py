"""A saved DTensor. Its local tensor is saved as any other, and wrapped again for backward."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .. import _torch
from .saved import SavedTensor


class SavedDTensor(SavedTensor):
    __slots__ = ("_local",)

    def __init__(self, tensor: torch.Tensor, pack: Callable[[torch.Tensor], SavedTensor]) -> None:
        super().__init__(tensor)
        self._version_alias = _torch.create_storageless_dtensor(tensor)
        self._local = pack(_torch.get_local_tensor(tensor))

    def _get_tensor(self) -> torch.Tensor:
        return _torch.create_dtensor_like(self._version_alias, self._local.unpack())
