"""Snapshots a custom Function's arguments, including Python objects such as a weight's quantization state.

Every replay gets new objects, as they were when the call began. So a forward that modifies an object modifies the
caller's only once, and later changes to the caller's do not affect replay. The tensors in an object are inputs of the
call like any others.
"""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .. import _torch
from .tensors import flatten

_IMMUTABLE_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, range, type(None), type(...)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_MAX_OBJECT_COUNT = 128  # per call. An argument may lead to a whole model or data set


class UnsupportedArgumentError(Exception):
    """An argument has state that a snapshot cannot capture."""


@dataclass(eq=False, slots=True)
class _TensorSlot:
    index: int


@dataclass(eq=False, slots=True)
class _Composite:
    """`create(parts)` returns a new container or object. A part is immutable, a `_TensorSlot` or a `_Composite`."""

    create: Callable[[list[Any]], Any]
    parts: list[Any]


class ArgumentSnapshot:
    """Holds no tensor: `capture` returns them, and `restore` takes their replacements."""

    def __init__(self) -> None:
        self.has_subclasses = False  # whether `restore` creates tensors that implement `__torch_dispatch__`
        self._root: Any = None
        self._tensors: list[torch.Tensor] = []
        self._captured: dict[int, tuple[object, _TensorSlot | _Composite | None]] = {}  # by id. None while incomplete

    def capture(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """Returns `find_plain_tensors(args)`, then the tensors in objects. Raises `UnsupportedArgumentError`."""
        tensors = self._tensors = find_plain_tensors(args)
        self._captured = {id(tensor): (tensor, _TensorSlot(index)) for index, tensor in enumerate(tensors)}
        try:
            self._root = self._capture_part(tuple(args))
        finally:
            self._tensors, self._captured = [], {}
        return tensors

    def _capture_part(self, item: Any) -> Any:
        if type(item) in _IMMUTABLE_TYPES:
            return item
        if known := self._captured.get(id(item)):
            if known[1] is None:
                raise UnsupportedArgumentError(f"A {type(item).__name__} contains itself.")
            return known[1]
        if _is_stateless(item):
            return item
        part: _TensorSlot | _Composite
        if isinstance(item, torch.Tensor) and not _is_wrapper_subclass(item):
            part = _TensorSlot(len(self._tensors))
            self._tensors.append(item)
        elif len(self._captured) - len(self._tensors) > _MAX_OBJECT_COUNT:
            raise UnsupportedArgumentError(f"The arguments contain more than {_MAX_OBJECT_COUNT} objects.")
        else:
            self._captured[id(item)] = item, None
            self.has_subclasses |= isinstance(item, torch.Tensor)
            create, children = _decompose_object(item)
            part = _Composite(create, [self._capture_part(child) for child in children])
        self._captured[id(item)] = item, part
        return part

    def restore(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """New arguments around `tensors`. Parts that were one object are one object again."""
        args: tuple[Any, ...] = _restore_part(self._root, tensors, {})
        return args


def _restore_part(part: Any, tensors: Sequence[torch.Tensor], restored: dict[_Composite, Any]) -> Any:
    if type(part) is _TensorSlot:
        return tensors[part.index]
    if type(part) is not _Composite:
        return part
    if part not in restored:
        restored[part] = part.create([_restore_part(child, tensors, restored) for child in part.parts])
    return restored[part]


def find_plain_tensors(args: Sequence[Any]) -> list[torch.Tensor]:
    """The tensors in nested tuples and lists, without the subclasses that wrap other tensors."""
    return [tensor for tensor in flatten(args) if not _is_wrapper_subclass(tensor)]


def _is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """A DTensor is excluded, because its operators may communicate."""
    return hasattr(type(tensor), "__tensor_flatten__") and not _torch.is_dtensor(tensor)


def _is_stateless(item: object) -> bool:
    """A function without a closure has no more state than the globals that a forward can call anyway."""
    if isinstance(item, types.FunctionType):
        return item.__closure__ is None and not vars(item)
    if isinstance(item, types.BuiltinFunctionType):
        return isinstance(item.__self__, (types.ModuleType, type(None)))
    return type(item) is object or isinstance(item, (enum.Enum, bool, int, float, str, np.number))


def _decompose_object(item: Any) -> tuple[Callable[[list[Any]], Any], Sequence[Any]]:
    """A function that creates an equal object from a list of parts, and the parts."""
    cls: Any = type(item)
    if cls in (tuple, list, set, frozenset):
        return cls, list(item)
    if cls is dict:
        return dict, list(item.items())
    if isinstance(item, tuple) and hasattr(cls, "_make") and not hasattr(item, "__dict__"):
        return cls._make, item
    if hasattr(cls, "__tensor_flatten__"):
        names, context = cls.__tensor_flatten__(item)
        if item.requires_grad or _torch.find_tensors(context):
            raise UnsupportedArgumentError(f"A {cls.__name__} requires a gradient, or has tensors in its metadata.")
        create = functools.partial(_create_subclass, cls, names, context, item.shape, item.stride())
        return create, [getattr(item, name) for name in names]
    if callable(item) or (shared_names := _get_shared_attribute_names(cls)) is None:
        raise UnsupportedArgumentError(f"A {cls.__name__} has state other than its attributes.")
    state: Any = object.__getstate__(item)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    attributes = {name: getattr(cls, name) for name in shared_names} | (attributes or {}) | slots
    create = functools.partial(_create_object, cls, tuple(attributes), frozenset(slots))
    return create, list(attributes.values())


@functools.lru_cache(256)
def _get_shared_attribute_names(cls: type) -> tuple[str, ...] | None:
    """The mutable class attributes, of which a copy needs its own. None if `_create_object` cannot copy a `cls`."""
    if hasattr(cls, "__del__"):
        return None
    try:
        instance = _allocate_object(cls)
    except TypeError:  # it has a base that is implemented in C
        return None
    names = tuple(
        name
        for base in cls.__mro__
        for name, value in vars(base).items()
        if not name.startswith(("__", "_abc_")) and not (callable(value) or hasattr(type(value), "__get__"))
        if type(value) not in _IMMUTABLE_TYPES and not _is_stateless(value)
    )
    return names if not names or hasattr(instance, "__dict__") else None


def _allocate_object(cls: Any) -> Any:
    return (types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object).__new__(cls)


def _create_object(cls: type, names: Sequence[str], slot_names: frozenset[str], values: list[Any]) -> Any:
    instance = _allocate_object(cls)
    for name, value in zip(names, values):
        if name in slot_names:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance


def _create_subclass(
    cls: Any, names: Sequence[str], context: Any, size: torch.Size, stride: Sequence[int], tensors: list[Any]
) -> Any:
    return cls.__tensor_unflatten__(dict(zip(names, tensors)), context, size, stride)
