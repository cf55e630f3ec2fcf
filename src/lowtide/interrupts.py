"""Defers KeyboardInterrupt until a step can handle it: in the model's own code, or in an operator.

Python raises it between any two bytecodes, and `with` does not protect its own entry and exit. In lowtide's code
that could leave autograd disabled or a lock acquired, and in a destructor it would be discarded. So there the
signal is sent again after a short delay.

The handler is installed only from a step's forward to the end of its backward. asyncio and other libraries
install their own only if they find Python's default one.
"""

from __future__ import annotations

import _thread
import ctypes
import signal
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType

import torch

from .patches import Patch

_RETRY_DELAY = 0.002
_TIMEOUT = 2.0  # seconds, after which the interrupt is raised in any case
_OPERATOR_CODE = type(torch.ops.aten.add.Tensor).__call__.__code__
_FINALIZER_CODE = weakref.finalize.__call__.__code__


class _Handler:
    def __init__(self) -> None:
        self._deferred_since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self._deferred_since = self._deferred_since or now
        if _is_in_critical_section(frame) and now - self._deferred_since < _TIMEOUT:
            _thread.start_new_thread(_resend_signal, ())  # `threading` takes locks that this thread may hold
        else:
            self._deferred_since = None
            raise KeyboardInterrupt


@Patch
def deferred() -> Iterator[None]:
    """Replaces Python's default SIGINT handler. A handler that the program has set is kept."""
    if _is_main_thread() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _Handler())
    yield
    if _is_main_thread():
        _restore_default_handler()
    elif isinstance(signal.getsignal(signal.SIGINT), _Handler):
        # An accelerator's backward ends on autograd's thread, but only the main thread may set a handler.
        ctypes.pythonapi.Py_AddPendingCall(_restore_if_unused, None)


def _restore_default_handler() -> None:
    if isinstance(signal.getsignal(signal.SIGINT), _Handler):
        signal.signal(signal.SIGINT, signal.default_int_handler)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)  # type: ignore[untyped-decorator]
def _restore_if_unused(_: object) -> int:
    with deferred:  # its exit restores the handler, unless another step has begun
        return 0


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _resend_signal() -> None:
    time.sleep(_RETRY_DELAY)
    if hasattr(signal, "pthread_kill"):  # unlike `interrupt_main`, this interrupts a blocking call
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


def _is_in_critical_section(frame: FrameType | None) -> bool:
    if frame and frame.f_code is _OPERATOR_CODE:  # any operator may fail, so its callers handle exceptions
        return False
    while frame:
        if frame.f_globals.get("__name__", "").startswith(f"{__package__}.") or frame.f_code is _FINALIZER_CODE:
            return True
        if frame.f_code.co_name == "forward":
            return False
        frame = frame.f_back
    return False
