"""Device placement of everything but the streamed weights: inputs, outputs, and the result of `model.to`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .. import _torch, devices
from ..errors import LowtideError
from ..memory.model import find_optimizers, get_optimizers
from .quantized import is_frozen_subclass


def parse_device(device: Any, name: str) -> torch.device:
    try:
        parsed = torch.device(device.strip().lower() if isinstance(device, str) else device)
    except (RuntimeError, TypeError):
        raise LowtideError(f'{name}={device!r} is not a device. Write it as "cuda" or "cuda:1".') from None
    backend = getattr(torch, parsed.type, None)
    if not (hasattr(backend, "is_available") and backend.is_available()):  # type: ignore[union-attr]
        raise LowtideError(f"{name}={device!r}, but PyTorch finds no {parsed.type} device here.")
    if parsed.type != "cpu" and (parsed.index or 0) >= (count := getattr(backend, "device_count", lambda: 1)()):
        raise LowtideError(f"{name}={device!r}, but the {parsed.type} devices here are numbered 0 to {count - 1}.")
    return parsed


def map_tensors(item: Any, function: Callable[[Any], Any], visited: dict[int, Any]) -> Any:
    """`item` with `function` applied to its tensors. `visited` maps the id of each object to (object, result).

    Unlike pytree's `tree_map`, this enters any dataclass or mutable mapping, preserves aliasing and cycles, and
    returns a container itself if none of its tensors changes.
    """
    if id(item) not in visited:
        visited[id(item)] = item, item  # ends cycles, and prevents the reuse of its id
        visited[id(item)] = item, _map_item(item, function, visited)
    return visited[id(item)][1]


def _map_item(item: Any, function: Callable[[Any], Any], visited: dict[int, Any]) -> Any:
    if isinstance(item, (torch.Tensor, PackedSequence)):  # whose `to` leaves its batch sizes on the host
        return function(item)
    children = get_children(item) or {}
    changed = {key: new for key, old in children.items() if (new := map_tensors(old, function, visited)) is not old}
    if not changed:
        return item
    if isinstance(item, tuple):
        return getattr(item, "_make", type(item))((children | changed).values())
    result = copy.copy(item)
    for key, new in changed.items():
        set_child(result, key, new)
    return result


def get_children(item: Any) -> dict[Any, Any] | None:
    """A container's elements by index, key or attribute name. None if `item` is not a container."""
    if isinstance(item, (list, tuple)):
        return dict(enumerate(item))
    if isinstance(item, MutableMapping):
        return dict(item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
        return fields | getattr(item, "__dict__", {})
    return None


def set_child(container: Any, key: Any, child: Any) -> None:
    if isinstance(container, (list, MutableMapping)):
        container[key] = child
    else:
        object.__setattr__(container, key, child)  # the dataclass may be frozen


def move_to_host(model: torch.nn.Module) -> None:
    """`model.cpu()`, except that it also moves optimizer state, and keeps the parameters' identity on any device."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not _torch.has_plain_storage(tensor):
            raise LowtideError(f"{name} is a {type(tensor).__name__} on {tensor.device}. Load the model on the CPU.")
    find_optimizers()
    for tensor in (*model.parameters(), *model.buffers()):
        gradient, tensor.grad = tensor.grad, None
        _torch.replace_data(tensor, tensor.detach().cpu())
        tensor.grad = None if gradient is None else gradient.cpu()
        for optimizer in get_optimizers():
            if tensor in (state := getattr(optimizer, "state", {})):
                state[tensor] = map_tensors(state[tensor], lambda value: value.cpu(), {})


def create_host_converter(
    convert: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Wrap `convert` so that it changes a host tensor's dtype and layout, but does not move it to `device`."""

    def convert_on_host(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != devices.CPU or not (_torch.has_plain_storage(tensor) or is_frozen_subclass(tensor)):
            return convert(tensor)
        probe = torch.empty((2,) * min(tensor.dim(), 5), dtype=tensor.dtype, device=devices.CPU)
        converted = convert(probe)
        if converted.device.type in ("cpu", "meta"):
            return convert(tensor)
        if converted.device.type != device.type or device.index not in (None, converted.device.index):
            raise LowtideError(
                f"This model is streamed to {device}, so it cannot move to {converted.device}. Call lowtide.fit with "
                f'stream_to="{converted.device}", or lowtide.remove first.'
            )
        if converted.stride() == probe.stride():
            return tensor if converted.dtype == tensor.dtype else tensor.to(converted.dtype)
        layout = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        return tensor.to(converted.dtype, memory_format=layout)

    return convert_on_host
