"""Dispatch modes, function modes, and the compiler's frame evaluation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

no_dispatch = _C._DisableTorchDispatch
disable_dispatch_modes = _disable_current_modes
no_torch_function = _C.DisableTorchFunction
without_top_function_mode = torch.overrides._pop_mode_temporarily
#: The owner and name of the function through which `autograd.grad` and `autograd.backward` enter the engine.
ENGINE_ENTRY = (torch.autograd, "_engine_run_backward")
_is_excluded = _C._dispatch_tls_is_dispatch_key_excluded
_GRAPH_TREES = "torch._inductor.cudagraph_trees"
_CAN_HIDE = hasattr(_C._dynamo.eval_frame, "_FrameExecStrategy")


class DispatchMode(TorchDispatchMode):
    """A dispatch mode under which compiled code stays compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return not _CAN_HIDE  # torch's own wrapper costs 2 microseconds an operator, and imports the compiler


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a callback that runs under a compiled frame, and out of all it calls."""
    if _CAN_HIDE:
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def keep_uncompiled(function: Callable[..., Any]) -> None:
    """`torch.compile` does not start at `function`, but it may at what that calls."""
    frames = _C._dynamo.eval_frame
    if _CAN_HIDE:
        action = frames._FrameAction
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        frames.skip_code(function.__code__)


#: Sets what `torch.compile` has Python call for each new frame, and returns what that was.
swap_compiler: Callable[[Any], Any] = _C._dynamo.eval_frame.set_eval_frame


def runs_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True
    return function


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module` is the wrapper that `torch.compile` returns."""
    return isinstance(module, getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ()))


def are_graph_trees_imported() -> bool:
    return hasattr(sys.modules.get(_GRAPH_TREES), "CUDAGraphTreeManager")


def get_graph_tree_launcher() -> tuple[type, str]:
    """The class and name of the method through which Inductor warms up, captures and launches its CUDA graphs."""
    return sys.modules[_GRAPH_TREES].CUDAGraphTreeManager, "_run"


def load_dispatch_machinery() -> None:
    """Where a mode's first operator imports the compiler, do that before a step is measured."""
    if not _CAN_HIDE:
        import torch._dynamo  # noqa: F401


def get_active_modes() -> list[TorchDispatchMode]:
    """The dispatch modes that would see an operator called here."""
    if _is_excluded(_C.DispatchKey.Python):
        return []
    return _get_current_dispatch_mode_stack()


def pop_dispatch_modes() -> list[TorchDispatchMode]:
    """Removes this thread's modes, and returns them with the outermost first."""
    return [_pop_mode() for _ in _get_current_dispatch_mode_stack()][::-1]


def push_dispatch_modes(modes: list[TorchDispatchMode]) -> None:
    for mode in modes:
        _push_mode(mode)


def get_function_modes() -> list[Any]:
    """The torch function modes that would see a call made here, the innermost last."""
    return torch.overrides._get_current_function_mode_stack() if _C._is_torch_function_mode_enabled() else []


@contextlib.contextmanager
def only_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Operators go through `mode` and no other, even where modes are off."""
    with _disable_current_modes(), enable_modes(), no_torch_function(), mode:
        yield


def is_fake_mode_active() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def can_hook_saved_tensors() -> bool:
    """False where no eager autograd graph is being built, or where torch forbids the hooks or needs its own."""
    return (
        torch.is_grad_enabled()
        and not torch.is_inference_mode_enabled()
        and not _C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()
        and not is_fake_mode_active()
        and _C._autograd._saved_tensors_hooks_is_enabled()
        and not torch.autograd.graph._allow_mutation_on_saved_tensors_enabled
    )


class disable_modes:
    """Operators go straight to their kernels: no modes and no autocast."""

    __slots__ = ("_autocast", "_dispatch", "_function")

    def __enter__(self) -> None:
        self._dispatch, self._function, self._autocast = no_dispatch(), no_torch_function(), _C._DisableAutocast()
        self._dispatch.__enter__()
        self._function.__enter__()
        self._autocast.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._autocast.__exit__(None, None, None)
        self._function.__exit__(None, None, None)
        self._dispatch.__exit__(None, None, None)
        del self._autocast, self._function, self._dispatch  # in 2.4 they last as long as the objects do


@contextlib.contextmanager
def enable_modes() -> Iterator[None]:
    """Undoes `disable_modes`, for a call back into the user's code."""
    keys = (_C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot)
    with contextlib.ExitStack() as stack:
        for guard in (_C._EnableTorchFunction(), *(_C._SetExcludeDispatchKeyGuard(key, False) for key in keys)):
            stack.enter_context(guard)
        yield
