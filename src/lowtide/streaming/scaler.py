"""Makes torch's `GradScaler` safe for gradients on the host.

Its scale is on the device, with the loss. It copies that to each gradient's device without waiting, which is
right between accelerators. But the host would read the copy before it has arrived, and so would a fused optimizer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..patches import Patch, replace_attributes


class _BlockingCopyMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"non_blocking": False} if kwargs.get("non_blocking") else kwargs))


def _with_blocking_copies(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if not (scaler.is_enabled() and any(weight.is_cpu for weight in weights)):
            return method(scaler, optimizer, *args, **kwargs)
        with _BlockingCopyMode():
            return method(scaler, optimizer, *args, **kwargs)

    return wrapper


@Patch
def blocking_scalers() -> Iterator[None]:
    """Each streamed model retains this, since a scaler runs between the model's calls and has no hook."""
    cls = torch.amp.GradScaler
    with replace_attributes([(cls, name, _with_blocking_copies(getattr(cls, name))) for name in ("unscale_", "step")]):
        yield
