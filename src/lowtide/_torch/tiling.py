"""What tiling needs from torch: mixed-precision products, the function mode stack, and hooks for lazy tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import _C

from .modes import can_hook_saved_tensors, disable_dispatch_modes, enable_modes, is_fake_mode_active

get_function_mode_count = _C._len_torch_function_stack


@functools.cache
def has_float32_product(device: torch.device) -> bool:
    """Whether `torch.addmm` takes 16-bit operands with `out_dtype=torch.float32` on `device`."""
    if device.type != "cuda" or torch.version.hip or "dtype_out" not in torch.ops.aten.addmm.overloads():  # 2.8
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def insert_function_mode(mode: Any, index: int) -> None:
    """Push `mode` below the modes from `index` up, so that their contexts still pop the right ones."""
    inner_modes = [_C._pop_torch_function_stack() for _ in range(get_function_mode_count() - index)]
    for each in (mode, *reversed(inner_modes)):
        _C._push_on_torch_function_stack(each)


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Tensor subclasses' `__torch_function__` runs, even where it is off, but no mode's does."""
    modes = [_C._pop_torch_function_stack() for _ in range(get_function_mode_count())]
    try:
        with _C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def only_subclasses() -> Iterator[None]:
    """Tensor subclasses work, even under `disable_modes`, but no mode or saved-tensor hook sees their operators."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    with without_function_modes(), disable_dispatch_modes(), enable_modes(), hooks:
        yield


def is_in_graph_function() -> bool:
    """Whether `apply` is running the forward of a Function whose outputs may get a `grad_fn`."""
    return not (torch.is_grad_enabled() or _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def can_defer_calls() -> bool:
    """False under transforms and tracers, and inside a Function, whose kernels may need addresses."""
    if torch.autograd.forward_ad._current_level >= 0:
        return False
    if torch.is_grad_enabled():
        return can_hook_saved_tensors()
    is_transformed = _C._are_functorch_transforms_active() or torch.jit.is_tracing() or is_fake_mode_active()
    return not (is_transformed or is_in_graph_function())


@contextlib.contextmanager
def as_no_grad() -> Iterator[None]:
    """Replaces inference mode, in which composite operators reach dispatch modes, with `no_grad`."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield


Replacement = tuple[Any, str, Any]  # an object, the name of its attribute, and the new value


def replace_function_arguments(cls: type, replace: Callable[[Any], Any]) -> Replacement:
    """Gives custom Functions `replace(arg)` for each argument of type `cls`, unless `apply` is native."""
    unwrap = torch._functorch.utils.unwrap_dead_wrappers

    def replace_and_unwrap(args: tuple[Any, ...]) -> Any:
        return unwrap(tuple([replace(arg) if type(arg) is cls else arg for arg in args]))

    return torch._functorch.utils, "unwrap_dead_wrappers", replace_and_unwrap


def bypass_ddp_sink(should_bypass: Callable[[Any, bool], bool]) -> Replacement:
    """Keeps DDP from copying an output for which `should_bypass(output, is_only_output)`.

    DDP copies outputs when it looks for unused weights, so that backward reaches those that the loss ignores.
    """
    sink = torch.nn.parallel.distributed._DDPSink

    def apply(cls: Any, ddp: Any, *outputs: Any) -> Any:
        is_only = not ddp().static_graph and sum(getattr(output, "requires_grad", False) for output in outputs) == 1
        bypassed = [should_bypass(output, is_only) for output in outputs]
        copies = super(sink, cls).apply(ddp, *[None if skip else output for output, skip in zip(outputs, bypassed)])
        return tuple([output if skip else copy for output, copy, skip in zip(outputs, copies, bypassed)])

    return sink, "apply", classmethod(apply)
