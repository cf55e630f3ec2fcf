"""Classifies by name the function that `__torch_function__` receives."""

from __future__ import annotations

from typing import Any

from . import _torch

_IN_PLACE = {f"__i{name}__" for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()}


def describe_function(func: Any) -> tuple[str, str | None]:
    """Returns a function's name and None, or an attribute's name and the descriptor method that accesses it."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name, None
    owner = func.__self__
    if isinstance(owner, property):  # lowtide's replacement for `Tensor.data` is a property
        return "data" if owner.fget is _torch.get_data else getattr(owner.fget, "__name__", ""), name
    return owner.__name__, name


def modifies_first_argument(name: str) -> bool:
    """Whether a function of this name modifies its first argument in place, and returns it."""
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
