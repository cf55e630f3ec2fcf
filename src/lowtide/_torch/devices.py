"""Streams and allocator statistics."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _C


def _exchange_stream(stream: torch.Stream) -> None:
    if hasattr(torch, "accelerator"):
        torch.accelerator.set_stream(stream)
    else:
        torch.get_device_module(stream.device).set_stream(stream)


_get_stream = getattr(_C, "_accelerator_getStream", None)


def get_current_stream(device: torch.device) -> torch.Stream:
    if _get_stream and device.index is not None:
        return _get_stream(device.index)
    if hasattr(torch, "accelerator"):  # 2.6
        return torch.accelerator.current_stream(device)
    return torch.get_device_module(device).current_stream(device)


def create_stream_reader(device: torch.device) -> Callable[[], object]:
    """A fast function whose result identifies the current stream of `device`. It is called for every operator."""
    if device.type == "cuda" and hasattr(_C, "_cuda_getCurrentRawStream"):
        return functools.partial(_C._cuda_getCurrentRawStream, device.index)
    return functools.partial(get_current_stream, device)


def create_stream(device: torch.device) -> torch.Stream:
    kind = torch.Stream if hasattr(torch, "accelerator") else torch.get_device_module(device).Stream
    return kind(device)


class on_stream:
    """Not `with stream`: that keeps its state on the stream, so two threads cannot be in it at once.

    It also ends by setting the earlier device, which makes a CUDA context there if there was none.
    """

    __slots__ = ("_device_guard", "_previous", "_stream")

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        device = self._stream.device
        self._device_guard = torch.get_device_module(device).device(device.index)
        self._device_guard.__enter__()
        self._previous = get_current_stream(device)
        _exchange_stream(self._stream)

    def __exit__(self, *error: Any) -> None:
        _exchange_stream(self._previous)
        self._device_guard.__exit__(*error)


def get_allocator_stats(device: torch.device) -> dict[str, Any]:
    """The allocator's nested statistics; empty where the backend has none."""
    module = torch.get_device_module(device)
    if hasattr(module, "memory_stats_as_nested_dict"):
        return module.memory_stats_as_nested_dict(device)
    with contextlib.suppress(AttributeError, RuntimeError):  # before 2.9, or not implemented
        return _C._accelerator_getDeviceStats(device.index or 0)
    return {}


def get_allocator_settings() -> str:
    """The latest options of CUDA's caching allocator, in the format of PYTORCH_CUDA_ALLOC_CONF."""
    if hasattr(_C, "_accelerator_getAllocatorSettings"):
        return _C._accelerator_getAllocatorSettings()
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def set_allocator_settings(settings: str) -> None:
    """Some options that `settings` omits return to their defaults."""
    getattr(_C, "_accelerator_setAllocatorSettings", torch.cuda.memory._set_allocator_settings)(settings)


def reset_peak(device: torch.device) -> None:
    module = torch.get_device_module(device)
    (module if hasattr(module, "reset_peak_memory_stats") else torch.accelerator).reset_peak_memory_stats(device)


def get_accelerator_modules() -> dict[str, Any]:
    """The available backends that have memory of their own, by device type."""
    modules = {kind: getattr(torch, kind, None) for kind in ("cuda", "xpu", _C._get_privateuse1_backend_name())}
    return {kind: module for kind, module in modules.items() if module and module.is_available()}


def get_initialized_accelerators() -> list[torch.device]:
    """Querying a backend that is not initialized would initialize it."""
    return [
        torch.device(kind, index)
        for kind, module in get_accelerator_modules().items()
        if getattr(module, "is_initialized", module.is_available)()
        for index in range(module.device_count())
    ]
