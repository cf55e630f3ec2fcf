"""The internals of `nn.Module`, and torch's global hooks."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

#: `Module.__call__` looks this up on the instance. It covers the module's hooks too, and, unlike
#: `forward`, no framework replaces or inspects it.
MODULE_CALL = "_call_impl"
#: `Module.__call__` prefers this one, if it is set. `Module.compile` sets it.
COMPILED_CALL = "_compiled_call_impl"
_MODULE_CALL_CODES = (torch.nn.Module._wrapped_call_impl.__code__,)
#: `to`, `cuda`, `half` and the like all go through this method, which is also looked up on the instance.
MODULE_CONVERT = "_apply"


def get_parameter_dict(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def get_buffer_dict(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def get_own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    """A module's parameters and buffers, several times faster than by its public methods."""
    tensors = (*module._parameters.values(), *module._buffers.values())
    return [t for t in tensors if t is not None and not torch.nn.parameter.is_lazy(t)]


def get_all_modules(root: torch.nn.Module) -> list[torch.nn.Module]:
    """`list(root.modules())`, several times faster, and at any depth."""
    found: dict[int, torch.nn.Module] = {}
    pending: list[Any] = [root]
    while pending:
        if (module := pending.pop()) is not None and (key := id(module)) not in found:
            found[key] = module
            if children := module._modules:
                pending += reversed(children.values())
    return list(found.values())


def get_all_parameters(modules: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    """One that modules share comes once for each."""
    return [weight for module in modules for weight in module._parameters.values() if weight is not None]


def get_pre_hooks(module: torch.nn.Module) -> Iterable[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


#: The functions that iterate over torch's global hooks.
_HOOK_CALLERS = (
    torch.optim.Optimizer.profile_hook_step(lambda: None).__code__,
    torch.nn.Module.add_module.__code__,
    torch.nn.Module.__setattr__.__code__,
)


class GlobalHook:
    """The handle of a global hook, and a context manager. Unlike torch's handle, a finalizer may remove it."""

    def __init__(self, handle: RemovableHandle) -> None:
        self._handle = handle

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        self.remove()

    def remove(self) -> None:
        hooks: Any = self._handle.hooks_dict_ref()
        if self._handle.id in hooks and _is_calling_hooks():
            # Deleting a key would make the running iteration raise. Disable the hook, and retry at the next collection.
            hooks[self._handle.id] = lambda *_: None
            weakref.finalize(_Cycle(), self.remove).atexit = False
        else:
            self._handle.remove()


def _is_calling_hooks() -> bool:
    """Whether any thread may be iterating over the global hooks."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code in _HOOK_CALLERS for stack in stacks for frame, _ in stack)


class _Cycle:
    """Only the garbage collector frees this."""

    def __init__(self) -> None:
        self.reference = self


def on_optimizer_step(hook: Callable[..., None], before: bool = False) -> GlobalHook:
    return GlobalHook((register_optimizer_step_pre_hook if before else register_optimizer_step_post_hook)(hook))


def on_module_registration(hook: Callable[..., None]) -> GlobalHook:
    return GlobalHook(torch.nn.modules.module.register_module_module_registration_hook(hook))


def get_calling_module() -> torch.nn.Module | None:
    """The innermost module whose call is running."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code not in _MODULE_CALL_CODES:
        frame = frame.f_back
    # Reading f_locals keeps a frame's locals alive, which is harmless only for this frame.
    return None if frame is None else frame.f_locals["self"]
