"""`fit` and `remove`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import _torch, devices
from .attach import check_module, detach
from .errors import LowtideError
from .integrations import unwrap
from .runtime.step import STEP_PATCHES
from .streaming.model_state import create_model_state

if TYPE_CHECKING:
    from .serialization.saved_plan import SavedPlan


def list_models(models: object) -> list[torch.nn.Module]:
    """The distinct modules in a list or tuple, or the one module."""
    candidates: Sequence[Any] = models if isinstance(models, (list, tuple)) and models else [models]
    for candidate in candidates:
        check_module(candidate)
    return list({id(module): module for module in candidates}.values())


def fit[Model: torch.nn.Module | Sequence[torch.nn.Module]](
    model: Model,
    budget: str | float = "auto",
    *,
    offload: str | None = "auto",
    offload_dir: str | os.PathLike[str] | None = None,
    host_limit: str | float | None = None,
    exact: bool = False,
    stream_to: str | torch.device | None = None,
    plan: str | os.PathLike[str] | SavedPlan | None = None,
) -> Model:
    """Make `model` train within `budget`, in place. Returns `model`.

    Args:
        model: A module, or a list of the modules that share a device and one budget.
        budget: A limit on all tensors on the model's device during forward, backward and the optimizer's
            step: a size such as "20GiB", a number of bytes, a share of the device such as "80%", "auto"
            for the device's available memory, or "min" for the lowest peak.
        offload: "host" (or "cpu") for pinned host memory, "disk" for that and then `offload_dir`,
            or None. "auto" is "host" on an accelerator with memory of its own, and otherwise None.
        offload_dir: Where "disk" writes. The default is the user's cache directory.
        host_limit: The most host memory to offload to. The default is half of what is available.
        exact: Forbid tiling, the one technique that changes rounding. It is never used where plain training fits.
        plan: A file from `report(model).plan.save`, so that no step has to measure. Its budget, `exact`
            and offload settings replace those that are left at their defaults.
        stream_to: A device such as "cuda". The model stays in host memory and trains there, with
            each weight copied to the device as it is used.
    """
    modules, saved_plan = [*map(unwrap, list_models(model))], None
    settings = dict(budget=budget, offload=offload, offload_dir=offload_dir, host_limit=host_limit, exact=bool(exact))
    if plan is not None:
        from .serialization.saved_plan import SavedPlan  # few runs need its JSON library

        if len(modules) > 1:
            raise LowtideError("A saved plan describes one model. Fit each model with its own plan.")
        saved_plan = SavedPlan.load(plan, modules[0])
        settings = saved_plan.merge_settings(settings)
    states = [create_model_state(stream_to, module, settings) for module in modules]
    # With an accelerator, the model may still be moved, so the check waits for the first step.
    if states[0].offload_manager.settings.directory and not _torch.get_accelerator_modules():
        states[0].offload_manager.check_device(devices.CPU)
    for model_state, module in zip(states, modules):
        if len(states) > 1:
            model_state.join_group(states)
        model_state.initialize(module, saved_plan)
        model_state.attach()
    return model


def remove[Model: torch.nn.Module | Sequence[torch.nn.Module]](model: Model) -> Model:
    """Undo `fit` or `checkpoint_wrapper` on `model` and on every module inside it. Returns `model`."""
    for module in (module for each in list_models(model) for module in each.modules()):
        detach(module)
    for patch in STEP_PATCHES:  # a forward whose backward never ran still retains them
        patch.release_all()
    return model
