"""The module that torch exposes as `torch.sim`. Names and arguments follow `torch.cuda`."""

import contextlib
from collections.abc import Iterator

import torch

from . import extension

_Device = torch.device | str | int | None

_native = extension.load()


def _resolve_index(device: _Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        return current_device()
    if not 0 <= index < device_count():
        raise RuntimeError(f"invalid device ordinal {index}")
    return index


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return bool(_native.sim_is_initialized())


def __getattr__(name: str) -> bool:
    if name == "_initialized":  # torch.utils.checkpoint reads it, and it changes on the C++ side
        return is_initialized()
    raise AttributeError(f"module 'torch.sim' has no attribute {name!r}")


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 4


def current_device() -> int:
    return _native.sim_current_device()


@contextlib.contextmanager
def device(device: _Device) -> Iterator[None]:
    previous = current_device()
    if device != -1:  # torch passes -1 to keep the current device
        _native.sim_set_device(_resolve_index(device))
    try:
        yield
    finally:
        _native.sim_set_device(previous)


# ---- random numbers


def manual_seed_all(seed: int) -> None:
    state = torch.Generator().manual_seed(seed).get_state()
    for index in range(device_count()):
        set_rng_state(state, index)


def get_rng_state(device: _Device = "sim") -> torch.Tensor:
    return torch.ops.sim.get_rng(_resolve_index(device))


def set_rng_state(state: torch.Tensor, device: _Device = "sim") -> None:
    torch.ops.sim.set_rng(_resolve_index(device), state)


# ---- memory


def memory_allocated(device: _Device = None) -> int:
    return _native.sim_memory_allocated(_resolve_index(device))


def max_memory_allocated(device: _Device = None) -> int:
    return _native.sim_max_memory_allocated(_resolve_index(device))


def reset_peak_memory_stats(device: _Device = None) -> None:
    _native.sim_reset_peak(_resolve_index(device))


def set_capacity(device: _Device, nbytes: int) -> None:
    """Makes allocations beyond `nbytes` in total raise OutOfMemoryError. 0 lifts the limit."""
    _native.sim_set_capacity(_resolve_index(device), nbytes)


def bytes_copied(device: _Device = None) -> tuple[int, int]:
    """All that has been copied so far: from the host to the device, and back."""
    return _native.sim_bytes_copied(_resolve_index(device), 1), _native.sim_bytes_copied(_resolve_index(device), 0)


# ---- streams


def races() -> list[str]:
    """Returns and clears the unordered accesses since the last call."""
    return torch.ops.sim.races()


# Before 2.6, only a backend's own module can switch streams.
if not hasattr(torch, "accelerator"):
    Stream = torch.Stream

    def current_stream(device: _Device = None) -> torch.Stream:
        index = _resolve_index(device)
        kind = int(torch._C._autograd.DeviceType.PrivateUse1)
        return torch.Stream(stream_id=_native.sim_current_stream(index), device_index=index, device_type=kind)

    def set_stream(stream: torch.Stream) -> None:
        _native.sim_set_stream(stream.device_index, stream.stream_id)
