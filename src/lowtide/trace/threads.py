"""Tests whether a kernel gives the same bits on autograd's device thread, where replay runs, as on this one.

cuDNN caches its convolution plans per thread. The forward's thread may have cached one that was found by
benchmarking, or a fallback for lack of workspace, and autograd's thread would select another.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .. import _torch, devices
from .checksum import checksums_differ, compute_checksum
from .values import Checksum

_CACHE_LIMIT = 10_000  # as for cuDNN's own cache


class _Cache(threading.local):
    def __init__(self) -> None:
        self.results: dict[Hashable, bool] = {}


_cache = _Cache()


def is_thread_independent(func: Callable[..., torch.Tensor], args: Sequence[Any]) -> bool:
    """Runs `func(*args)` on both threads once per signature, which waits for the device of `args[0]`."""
    key = (func, *map(_describe_argument, args), *[get() for _, get in _torch.CUDNN_FLAGS])
    results = _cache.results
    if key not in results:
        if len(results) >= _CACHE_LIMIT:
            results.clear()
        try:
            results[key] = _compare_threads(func, args)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            return False
    return results[key]


def _describe_argument(arg: Any) -> Hashable:
    if isinstance(arg, torch.Tensor):
        return arg.device, arg.dtype, arg.shape, arg.stride(), arg.storage_offset() % 32  # plans depend on alignment
    return tuple(arg) if isinstance(arg, list) else arg


def _compare_threads(func: Callable[..., torch.Tensor], args: Sequence[Any]) -> bool:
    checksums: list[Checksum] = []

    def append_checksum(_: object = None) -> None:
        with _torch.disable_modes(), torch.no_grad():
            checksums.append(compute_checksum(func(*args).untyped_storage()))

    append_checksum()
    with _torch.disable_modes():
        # A backward that starts at a leaf creates no node, so the forward's sequence numbers are unaffected.
        leaf = torch.empty(0, device=args[0].device, requires_grad=True)
        leaf.register_hook(append_checksum)
        torch.autograd.backward(leaf, torch.empty_like(leaf))
        return not checksums_differ(*checksums)
