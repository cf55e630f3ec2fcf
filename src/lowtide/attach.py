"""Hooks lowtide into a module's calls without changing its class, `forward` or state."""

from __future__ import annotations

import abc
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from . import _torch
from .errors import LowtideError
from .integrations.checkpoints import in_fitted_forward
from .switch import is_enabled

_MODEL_ATTRIBUTES = ("model", "submod", "lightning_module")  # of trainers and pipeline stages
_CLASSES_BY_PICKLE_KIND: dict[str, Callable[..., Attachment]] = {}


def check_module(model: object) -> None:
    if isinstance(model, type):
        raise LowtideError(f"Expected a torch.nn.Module, but got the class {model.__name__}. Pass an instance.")
    if not isinstance(model, torch.nn.Module):
        inner = next(
            (name for name in _MODEL_ATTRIBUTES if isinstance(getattr(model, name, None), torch.nn.Module)), None
        )
        hint = f" Pass its .{inner} instead." if inner else ""
        raise LowtideError(f"Expected a torch.nn.Module, but got {type(model).__name__}.{hint}")


class Attachment(abc.ABC):
    """Replaces a module's call. Copies and pickles of the module get its `settings` and no other state."""

    _pickle_kind: ClassVar[str]

    def __init_subclass__(cls, pickle_kind: str | None = None) -> None:
        """`pickle_kind` identifies the subclass in pickled models, so it must not change when that is renamed."""
        super().__init_subclass__()
        if pickle_kind is not None:
            cls._pickle_kind, _CLASSES_BY_PICKLE_KIND[pickle_kind] = pickle_kind, cls

    def __init__(self, module: torch.nn.Module, **settings: Any) -> None:
        check_module(module)
        self._module, self._settings = weakref.ref(module), settings

    @property
    def module(self) -> torch.nn.Module | None:
        return self._module()

    @property
    def has_entry_points(self) -> bool:
        """Whether `step` may also be reached through entry points other than a call of the module."""
        return False

    @abc.abstractmethod
    def step(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `call`, a forward for which autograd builds a graph."""

    def evaluate(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `call`, an eager forward under `no_grad` or `inference_mode`."""
        return call()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any
        if torch.compiler.is_compiling():  # the compiler decides what its graph saves
            if self.has_entry_points and torch.is_grad_enabled():
                warn_if_outside_step()
            module = self._module()
            return getattr(type(module), _torch.MODULE_CALL)(module, *args, **kwargs)
        # A shallow copy, such as DataParallel's replica, shares this object with the original.
        module = _torch.get_calling_module()
        if module is None or get_attachment(module) is not self:
            module = self._module()
        call = functools.partial(getattr(type(module), _torch.MODULE_CALL), module, *args, **kwargs)
        return self.run(module, call, args, kwargs)

    # With these, `Module.compile` treats this as the method that it replaces, and starts compiling below it.
    __name__, __code__ = _torch.MODULE_CALL, __call__.__code__

    def run(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `call` as a step, if it is one. Under `torch.compile`, `call` is compiled and lowtide is not."""
        compiler = _torch.swap_compiler(None)
        try:
            if compiler is not None:
                call = functools.partial(_call_compiled, compiler, call)
            nested = self.has_entry_points and in_fitted_forward()  # such as the model's own call, inside its wrapper's
            if not (torch.is_grad_enabled() or compiler is not None or in_fitted_forward()):
                return self.evaluate(module, call, args, kwargs)
            return self.step(module, call, args, kwargs) if is_enabled() and not nested else call()
        finally:
            _torch.swap_compiler(compiler)

    def attach(self) -> None:
        module: Any = self._module()
        detach(module)
        vars(module)[_torch.MODULE_CALL] = self

    def release(self, module: torch.nn.Module) -> None:  # noqa: B027
        """Undo whatever else `attach` did."""

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._pickle_kind, self._module(), self._settings)


def _call_compiled(compiler: Any, call: Callable[[], Any]) -> Any:
    _torch.swap_compiler(compiler)
    try:
        return call()
    finally:
        _torch.swap_compiler(None)


@_torch.runs_while_tracing
def warn_if_outside_step() -> bool:
    """Call this where the compiler traces through lowtide. Inside a step, the graph counts like any operator."""
    if not in_fitted_forward():
        warnings.warn(
            "lowtide cannot keep the budget of a fitted model that is called from compiled code. Compile the model "
            "or its blocks rather than the code around it, or fit the outermost module.",
            stacklevel=1,
        )
    return True


def restore(kind: str, module: torch.nn.Module, settings: dict[str, Any]) -> Attachment:
    """Pickled models name this function (see `serialization.pickles`), so it takes every release's arguments."""
    attachment = _CLASSES_BY_PICKLE_KIND[kind](module, **settings)
    vars(module)[_torch.MODULE_CALL] = attachment  # a `GraphModule` copies only the attributes that it knows
    return attachment


def get_attachment(module: torch.nn.Module) -> Attachment | None:
    attachment = vars(module).get(_torch.MODULE_CALL)
    return attachment if isinstance(attachment, Attachment) else None


def detach(module: torch.nn.Module) -> None:
    if attachment := get_attachment(module):
        del vars(module)[_torch.MODULE_CALL]
        attachment.release(module)


_torch.keep_uncompiled(Attachment.__call__)
_torch.keep_uncompiled(Attachment.run)
_torch.keep_uncompiled(_call_compiled)
_torch.hide_from_compiler(get_attachment)
_torch.hide_from_compiler(_torch.get_calling_module)
