"""Keeps CUDA's caching allocator from fragmenting while device memory is scarce.

It returns a segment to the driver only when all of it is free, so one long-lived tensor can make gigabytes unusable.
Expandable segments are returned page by page.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator

import torch

from .. import _torch, devices
from ..patches import Patch

_OPTION = "expandable_segments"
# These pass device tensors between processes, which most containers forbid for expandable segments.
_IPC_LIBRARIES = ("vllm", "sglang")


@Patch
def _expandable_segments() -> Iterator[None]:
    settings = _torch.get_allocator_settings()
    if _OPTION in settings:  # the user has decided
        yield
        return
    _torch.set_allocator_settings(f"{settings},{_OPTION}:True".lstrip(","))
    torch.cuda.empty_cache()  # or tensors would still be placed in the cached segments
    logging.getLogger("lowtide").warning(  # a notice, which `-W error` should not turn into a failure
        "lowtide: enabling the CUDA allocator's expandable segments, as this job needs much of the device's memory. "
        "To forbid that, set PYTORCH_CUDA_ALLOC_CONF=%s:False.",
        _OPTION,
    )
    yield
    _torch.set_allocator_settings(f"{_OPTION}:False")
    _torch.set_allocator_settings(settings)


def prevent_fragmentation(owner: object, device: torch.device, required_bytes: float) -> bool:
    """A step of `owner` will allocate up to `required_bytes`. Returns whether this changed the allocator."""
    if device.type != "cuda" or _expandable_segments.is_retained(owner):
        return False
    is_supported = sys.platform == "linux" and not torch.version.hip and torch.cuda.get_allocator_backend() == "native"
    is_safe = is_supported and not any(name in sys.modules for name in _IPC_LIBRARIES)
    if is_safe and 2 * required_bytes > devices.get_free_and_total(device)[0]:
        _expandable_segments.retain(owner)
    return _expandable_segments.is_retained(owner)


def restore_allocator(owner: object) -> None:
    """`owner` runs no more steps. Its garbage collection has the same effect."""
    _expandable_segments.release(owner)
