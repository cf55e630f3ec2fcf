"""transformers, diffusers and PEFT."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .checkpoints import log_checkpointing_disabled
from .common import get_imported


def is_cache_source(filename: str) -> bool:
    """Whether `filename` is the module of transformers that creates the tensors of a key-value cache."""
    return bool(filename == get_imported("transformers.cache_utils", "__file__"))


@contextlib.contextmanager
def bypass_checkpoint_functions(modules: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Bypass the layers' checkpoint function altogether, since it may bring saved-tensor hooks of its own.

    The `gradient_checkpointing` flags stay set, so transformers disables `use_cache` as it would without lowtide.
    """
    name = "_gradient_checkpointing_func"
    # If another thread has already replaced the function, that thread restores it.
    layers = [
        (attributes, attributes[name])
        for attributes in map(vars, modules)
        if attributes.get(name) not in (None, _call_once)
    ]
    for attributes, _ in layers:
        attributes[name] = _call_once
    try:
        yield
    finally:
        for attributes, function in layers:
            attributes[name] = function


def _call_once(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        log_checkpointing_disabled()
    kwargs.pop("use_reentrant", None)
    return function(*args, **kwargs)


def is_tuner(module: torch.nn.Module) -> bool:
    """PEFT's tuners call their base model's `forward` directly."""
    return isinstance(module, get_imported("peft.tuners.tuners_utils", "BaseTuner"))
