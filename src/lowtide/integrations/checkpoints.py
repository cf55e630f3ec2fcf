"""Disables other checkpointing in a fitted model. Plans cannot see it, so both would recompute the same values."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch
from ..patches import Patch, replace_attributes
from ..trace.tensors import flatten
from .common import get_imported


class _ForwardState(threading.local):
    model: torch.nn.Module | None = None  # whose forward is running
    has_model = False  # torch 2.4's compiler fails to guard on `model is not None`

    def swap_model(self, model: torch.nn.Module | None) -> torch.nn.Module | None:
        previous, self.model, self.has_model = self.model, model, model is not None
        return previous


_forward_state = _ForwardState()
_notified_models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def in_fitted_forward() -> bool:
    return _forward_state.has_model


class FittedForward:
    """Surrounds the forward of `model`. By itself, it leaves any checkpoint to run as it would without lowtide."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model: torch.nn.Module | None = model

    def __enter__(self) -> None:
        self._model = _forward_state.swap_model(self._model)

    def __exit__(self, *error: Any) -> None:
        _forward_state.swap_model(self._model)


@contextlib.contextmanager
def disable_checkpointing(model: torch.nn.Module) -> Iterator[None]:
    with FittedForward(model), _checkpoint_patch:
        yield


def has_checkpoints(model: torch.nn.Module) -> bool:
    return id(model) in _notified_models


def suppress_notice(model: torch.nn.Module) -> None:
    """Make `log_checkpointing_disabled` skip `model`."""
    _notified_models[id(model)] = model


def log_checkpointing_disabled(model: torch.nn.Module | None = None) -> None:
    """Log once for each model that its checkpointing is disabled."""
    model = _forward_state.model if model is None else model
    if model is not None and id(model) not in _notified_models:
        suppress_notice(model)
        logging.getLogger("lowtide").warning(  # a notice, which `-W error` should not turn into a failure
            "lowtide takes over from the activation checkpointing that is on in this %s: "
            "the budget now decides what is recomputed.",
            type(model).__name__,
        )


@Patch
def _checkpoint_patch() -> Iterator[None]:
    original, setup = _torch.get_checkpoint_module(), _torch.get_checkpoint_setup_name()
    reentrant: list[tuple[Any, Callable[..., Any]]] = [(original.CheckpointFunction, _run_torch_function)]
    if deepspeed_function := get_imported(
        "deepspeed.runtime.activation_checkpointing.checkpointing", "CheckpointFunction"
    ):
        reentrant.append((deepspeed_function, _run_deepspeed_function))
    applies = [(cls, "apply", _wrap_apply(cls, run)) for cls, run in reentrant]
    setups = [(module, setup, _wrap_setup(getattr(module, setup))) for module in _torch.find_checkpoint_modules()]
    with replace_attributes([*setups, *applies]):
        yield


def _wrap_setup(original: Callable[..., Iterator[None]]) -> Callable[..., Iterator[None]]:
    def set_up(*args: Any, **kwargs: Any) -> Iterator[None]:
        if not in_fitted_forward():  # on another thread
            yield from original(*args, **kwargs)
            return
        log_checkpointing_disabled()
        context = (kwargs.get("context_fn") or args[2])()[0]  # the forward's
        with contextlib.nullcontext() if hasattr(context, "policy_fn") else context:
            yield

    return set_up


def _wrap_apply(function_class: Any, run: Callable[..., Any]) -> Any:
    def apply(cls: Any, *args: Any) -> Any:
        if cls is not function_class or not in_fitted_forward():
            return super(function_class, cls).apply(*args)
        log_checkpointing_disabled()
        return run(*args)

    return classmethod(apply)


def _run_torch_function(function: Callable[..., Any], _: bool, *args: Any) -> Any:
    return function(*args)


def _run_deepspeed_function(function: Callable[..., Any], outputs: list[Any], *args: Any) -> Any:
    result = function(*args)
    outputs += [result] if isinstance(result, torch.Tensor) else result
    return tuple(flatten(result))
