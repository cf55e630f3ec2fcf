"""The entry points of a streamed model other than its call. Pickled models name these classes."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .. import _torch
from ..attach import Attachment
from .placement import create_host_converter


class StreamedModel(Protocol):
    target: torch.device

    def run_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class Owner:
    """A submodule's reference to its `StreamedModelState`. It is empty in a separate copy of the submodule."""

    def __init__(self, streamed: StreamedModel | None = None) -> None:
        self.streamed: Callable[[], StreamedModel | None] = weakref.ref(streamed) if streamed else lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Owner, ()


class SubmoduleHook(Attachment):
    """Streams a submodule that is called directly, as `generate` calls an encoder."""

    def __init__(self, module: torch.nn.Module, owner: Owner) -> None:
        super().__init__(module)
        self.owner = owner

    def step(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return call()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, streamed = self._module(), self.owner.streamed()
        if streamed is None:
            return getattr(type(module), _torch.MODULE_CALL)(module, *args, **kwargs)
        return streamed.run_module(module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return SubmoduleHook, (self._module(), self.owner)


_torch.hide_from_compiler(SubmoduleHook.__call__)


class DeviceMoveHook:
    """Replaces the method behind `model.to(device)`, which frameworks call implicitly."""

    def __init__(self, module: torch.nn.Module, owner: Owner) -> None:
        self._module, self.owner = weakref.ref(module), owner

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        module, streamed = self._module(), self.owner.streamed()
        convert = create_host_converter(convert, streamed.target) if streamed else convert
        return getattr(type(module), _torch.MODULE_CONVERT)(module, convert, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceMoveHook, (self._module(), self.owner)
