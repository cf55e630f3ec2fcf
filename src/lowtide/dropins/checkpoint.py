"""`checkpoint`, `checkpoint_sequential` and `checkpoint_wrapper`, as in torch, DeepSpeed and FairScale."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import _torch
from ..attach import Attachment, get_attachment
from ..errors import LowtideError
from ..integrations.deepspeed import is_cpu_checkpointing_enabled
from ..planner.graph import Placement
from ..switch import is_capturing, is_enabled
from .recompute import RegionOffloader, Selector, recompute


def checkpoint(
    function: Callable[..., Any] | None = None,
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    respect_saved_tensors_hooks: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Call `function(*args, **kwargs)`, keeping its inputs and recomputing what it saves for backward.

    `function` runs once: backward replays its kernels. So `use_reentrant`, `preserve_rng_state`,
    `early_stop` and `determinism_check` have no effect: randomness is always the forward's,
    only what is needed is replayed, and replays are always checked. Without `function`, this returns
    a decorator.

    Args:
        context_fn: torch's selective policies, or a context for the forward paired with a null one.
        debug: Run the checks of a custom Function's first call on every call.
        respect_saved_tensors_hooks: Pass what a selective policy saves to the hooks that are active.
    """
    if determinism_check not in ("default", "none"):
        raise LowtideError(f'determinism_check={determinism_check!r} is unknown. Choose "default" or "none".')

    def run_region(wrapped: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_capturing():
            options: dict[str, Any] = {"context_fn": context_fn} if context_fn else {}
            return _run_torch_checkpoint(wrapped, args, kwargs, preserve_rng_state=preserve_rng_state, **options)
        context, select = _parse_contexts(*context_fn()) if context_fn else (contextlib.nullcontext(), None)
        call = functools.partial(wrapped, *args, **kwargs)
        with context:
            if not is_enabled():
                return call()
            offload = RegionOffloader() if is_cpu_checkpointing_enabled() else None
            return recompute(call, (args, kwargs), select, offload, debug, share_kept=bool(respect_saved_tensors_hooks))

    if function is not None:
        return run_region(function, *args, **kwargs)
    if args or kwargs:
        unexpected = ", ".join(kwargs) or "positional arguments"
        raise LowtideError(f"checkpoint got {unexpected} but no function. Pass them to the decorated function.")
    return lambda wrapped: functools.wraps(wrapped)(lambda *args, **kwargs: run_region(wrapped, *args, **kwargs))


def _run_torch_checkpoint(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], **options: Any) -> Any:
    """`kwargs` is passed by position, so that torch takes none of its keys for an option."""

    def call(keywords: dict[str, Any], *positional: Any) -> Any:
        return function(*positional, **keywords)

    return _torch.get_checkpoint_module().checkpoint(call, kwargs, *args, use_reentrant=False, **options)


def _parse_contexts(forward_context: Any, recompute_context: Any) -> tuple[Any, Selector | None]:
    if policy := getattr(forward_context, "policy_fn", None):
        return contextlib.nullcontext(), functools.partial(_select_placement, policy)
    if not isinstance(recompute_context, contextlib.nullcontext):
        raise LowtideError(
            f"context_fn returned a {type(recompute_context).__name__} for the recomputation, but lowtide replays only "
            "operators, so it would never be entered. Return contextlib.nullcontext() instead, or use "
            "torch.utils.checkpoint.create_selective_checkpoint_contexts."
        )
    return forward_context, None


def _select_placement(
    policy: Any, result: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Placement | None:
    choice = policy(_torch.create_selective_context(result), func, *args, **kwargs)
    name = ("SAVE" if choice else "RECOMPUTE") if isinstance(choice, bool) else choice.name
    return Placement.OFFLOAD if name.endswith("OFFLOAD") else Placement.KEEP if name.endswith("SAVE") else None


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Run `functions` in order, in `segments` groups, of which all but the last are checkpointed."""
    steps = list(functions)
    if not isinstance(segments, int) or not 1 <= segments <= len(steps):
        raise LowtideError(f"segments={segments!r} must be between 1 and the number of functions, {len(steps)}.")

    def run_segment(segment: list[Callable[[Any], Any]], value: Any) -> Any:
        for step in segment:
            value = step(value)
        return value

    size = len(steps) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(run_segment, steps[start : start + size], input)
    return run_segment(steps[size * (segments - 1) :], input)


class Checkpointed(Attachment, pickle_kind="Checkpointed"):
    def __init__(self, module: torch.nn.Module, offload_to_cpu: bool) -> None:
        super().__init__(module, offload_to_cpu=offload_to_cpu)
        self._offloader = RegionOffloader() if offload_to_cpu else None

    def run(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if is_capturing():
            return _run_torch_checkpoint(lambda *_, **__: call(), args, kwargs)
        return super().run(module, call, args, kwargs)

    def step(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return recompute(call, (args, kwargs), offload=self._offloader)


_torch.keep_uncompiled(Checkpointed.run)
_torch.hide_from_compiler(is_capturing)


def checkpoint_wrapper[Model: torch.nn.Module](module: Model, offload_to_cpu: bool = False) -> Model:
    """Checkpoint every call of `module`, in place. Returns `module`.

    With `offload_to_cpu`, the inputs are offloaded to host memory until backward.
    """
    wrapper = Checkpointed(module, bool(offload_to_cpu))
    if (existing := get_attachment(module)) and not isinstance(existing, Checkpointed):
        raise LowtideError(f"This {type(module).__name__} is managed by lowtide.fit. Call lowtide.remove on it first.")
    wrapper.attach()
    return module
