"""Patches the few torch methods that lowtide must intercept and that have no hook, while it records.

They are `Function.apply`, the methods that expose a tensor's address or replace its data, and the context in which
`torch.func` forbids saved-tensor hooks. A function mode would intercept some of them, at twice the cost per operator.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from ..patches import Patch, replace_attributes
from ..trace.composites import replacing_composites
from ..trace.functions import FunctionCall, is_transparent
from ..trace.recorder import get_current_trace
from ..trace.tensors import flatten
from .cuda_graphs import patch_graph_trees, patching_graph_launches
from .nested_backward import wrap_engine
from .saved import on_data_assigned, suspend_hooks

# `__array__` and `__cuda_array_interface__` go through the first two.
_ADDRESS_GETTERS = (
    (torch.Tensor, "data_ptr"),
    (torch.Tensor, "numpy"),
    (torch.Tensor, "__dlpack__"),
    (torch.Tensor, "apply_"),
    (torch.Tensor, "map_"),
    (torch.Tensor, "map2_"),
    (torch.UntypedStorage, "data_ptr"),
)


@Patch
def patching_torch() -> Iterator[None]:
    replacements: list[tuple[Any, str, Any]] = [
        *((owner, name, _wrap_address_getter(getattr(owner, name))) for owner, name in _ADDRESS_GETTERS),
        (torch.autograd.graph, "disable_saved_tensors_hooks", _disable_hooks),
        (*_torch.ENGINE_ENTRY, wrap_engine(getattr(*_torch.ENGINE_ENTRY))),
    ]
    if _torch.APPLY_IS_NATIVE:
        replacements.append((type(torch.autograd.Function), "forward", property(_get_forward, _set_forward)))
    with (
        replace_attributes(replacements),
        patching_native_calls,
        replacing_composites,
        patching_graph_launches,
        patch_graph_trees(),
    ):
        yield


@functools.lru_cache(16)
def _wrap_address_getter(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
        owner = _materialize(owner, "to_dlpack") if method.__name__.endswith("to_dlpack") else owner
        if not torch.compiler.is_compiling() and (trace := get_current_trace()):
            with _torch.no_dispatch():
                trace.on_address_escape(owner if isinstance(owner, torch.Tensor) else _torch.as_bytes(owner))
        return method(owner, *args, **kwargs)

    _torch.hide_from_compiler(wrapper)
    return wrapper


@Patch
def patching_native_calls() -> Iterator[None]:
    """The calls that bypass `__torch_function__`. Lazy tensors also need them, and outlive the forward."""
    replacements = [
        (torch.Tensor, "data", property(_torch.get_data, _set_data)),
        (_torch.FunctionBase, "apply", classmethod(_apply)),
        *((owner, "to_dlpack", _wrap_address_getter(owner.to_dlpack)) for owner in (torch, torch.utils.dlpack)),
    ]
    with replace_attributes(replacements):
        yield


def _materialize(argument: Any, cause: str) -> Any:
    """The real tensor for a lazy one, which has no storage."""
    materialize = getattr(type(argument), "lowtide_materialize", None)
    return materialize(argument, cause) if materialize else argument


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    _torch.set_data(tensor, _materialize(data, "an assignment to .data"))
    if not isinstance(tensor, torch.nn.Parameter):
        on_data_assigned(tensor)


@contextlib.contextmanager
def _disable_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
    with suspend_hooks(), _torch.disable_saved_tensors_hooks(*args, **kwargs):
        yield


class _RunningFunction(threading.local):
    saved: list[torch.Tensor] | None = None  # by the innermost Function that is being applied


_running = _RunningFunction()


def notify_saved(tensor: torch.Tensor) -> None:
    """A pack hook received `tensor`."""
    if _running.saved is not None:
        _running.saved.append(tensor)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple([_materialize(arg, "a custom autograd Function") for arg in args])
    for mode in _torch.get_function_modes():  # streaming's, which torch does not call for Functions
        if hasattr(mode, "before_function"):
            args, kwargs = mode.before_function(args, kwargs)
    apply = functools.partial(super(_torch.FunctionBase, cls).apply, *args, **kwargs)
    trace, outer = get_current_trace(), _running.saved
    saved = _running.saved = []
    try:
        if trace is None or trace.function_call or is_transparent(cls):
            result = apply()
        else:
            with patch_graph_trees():
                result = FunctionCall(trace, cls, args, has_keywords=bool(kwargs)).run(apply, saved)
    finally:
        _running.saved = outer
    if saved:
        nodes = (tensor.grad_fn for tensor in flatten(result))
        _preserve_saved_leaves(next((node for node in nodes if hasattr(node, "needs_input_grad")), None), saved)
    return result


def _set_forward(cls: Any, forward: Any) -> None:
    """Importing the compiler does this. The property is removed meanwhile, or the assignment would recurse."""
    meta: Any = type(torch.autograd.Function)
    forward_property = vars(meta)["forward"]
    del meta.forward
    try:
        cls.forward = forward
    finally:
        meta.forward = forward_property


def _get_forward(cls: Any) -> Any:
    """`cls.forward`. A native `apply` that was bound to a name earlier can only be intercepted here."""
    forward = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)).__get__(None, cls)
    if _running.saved is not None or is_transparent(cls) or not _torch.is_in_function_forward():
        return forward

    def recorded_forward(*args: Any) -> Any:
        context = args[0] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else None
        trace = get_current_trace()
        saved: list[torch.Tensor] = []

        def call() -> Any:
            result = forward(*args)
            saved.extend(flatten(getattr(context, "to_save", None)))
            return result

        function_call = trace and not trace.function_call and FunctionCall(trace, cls, args[context is not None :])
        result = function_call.run(call, saved) if function_call else call()
        _preserve_saved_leaves(context, saved)
        return result

    return recorded_forward


_torch.hide_from_compiler(_apply)
_torch.hide_from_compiler(_get_forward)


class _SavedLeaf:
    """Holding a plain tensor would keep its memory. torch.compile sets an attribute on those with dynamic shapes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._get_original = weakref.ref(tensor) if type(tensor) is torch.Tensor else lambda: tensor
        self._attributes = vars(tensor)

    def restore(self, unpacked: torch.Tensor) -> torch.Tensor:
        if (original := self._get_original()) is not None:
            return original
        vars(unpacked).update(self._attributes)
        return unpacked


def _preserve_saved_leaves(context: Any, saved: list[torch.Tensor]) -> None:
    """Under hooks a saved leaf is unpacked as a new tensor. Give backward the original, which has its attributes."""
    originals = [_SavedLeaf(t) if t.is_leaf and (type(t) is not torch.Tensor or vars(t)) else None for t in saved]
    if context is not None and any(original is not None for original in originals):
        context.lowtide_originals = originals
        context.__class__ = _create_context_class(context.__class__)


@functools.lru_cache(256)
def _create_context_class(base: Any) -> type:
    def saved_tensors(context: Any) -> tuple[Any, ...]:
        unpacked, originals = base.saved_tensors.__get__(context), context.lowtide_originals
        # The Function's own saved tensors come last: it may have built an inner graph before.
        own_originals = iter(originals[len(originals) - sum(t is not None for t in unpacked) :])
        return tuple(t if t is None or (own := next(own_originals, None)) is None else own.restore(t) for t in unpacked)

    return type(base.__name__, (base,), {"saved_tensors": property(saved_tensors)})
