"""Running a custom operator's kernel from a dispatch mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import _C

#: In a dispatch mode's handler: restores the caller's dispatch keys, which include autocast's.
use_caller_keys = _C._RestorePythonTLSSnapshot
_BELOW_MODES = _C._dispatch_keyset_full_after(_C.DispatchKey.Python)


def call_kernel(func: Any, tensors: Sequence[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `func` below the active dispatch modes, which still see the operators that its kernel calls."""
    keys = _C._dispatch_keys(tensors[0])
    for tensor in tensors[1:]:
        keys = keys | _C._dispatch_keys(tensor)
    return func.redispatch(keys & _BELOW_MODES, *args, **kwargs)
