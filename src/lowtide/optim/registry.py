"""Connects fitted models with the optimizers that update them. The program passes neither to the other."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch, devices
from ..integrations.common import get_imported
from ..memory.model import get_optimizers
from ..patches import Patch, replace_attributes
from ..sizes import format_size
from ..weakset import ThreadSafeWeakSet
from .controller import OptimizerController
from .loading import loading_to_host
from .planner import StatePlanner

# After loading a checkpoint, Lightning moves all state to the device with this function.
_LIGHTNING_MODULES = ("lightning.pytorch.strategies.strategy", "pytorch_lightning.strategies.strategy")
_LIGHTNING_MOVE = "_optimizer_to_device"
_PLANNERS: ThreadSafeWeakSet[StatePlanner] = ThreadSafeWeakSet()
_CONTROLLERS: weakref.WeakKeyDictionary[torch.optim.Optimizer, OptimizerController] = weakref.WeakKeyDictionary()
#: The optimizers that have been compared with all of `_PLANNERS`, and their number of groups at that time.
_MATCHED: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()


def _keep_placement(module_name: str) -> Iterator[None]:
    move_state = get_imported(module_name, _LIGHTNING_MOVE)

    def move_unless_placed(optimizer: torch.optim.Optimizer, device: Any) -> None:
        if optimizer not in _CONTROLLERS or _CONTROLLERS[optimizer].restriction:
            move_state(optimizer, device)

    with replace_attributes([(sys.modules[module_name], _LIGHTNING_MOVE, move_unless_placed)]):
        yield


_LIGHTNING_PATCHES = {name: Patch(functools.partial(_keep_placement, name)) for name in _LIGHTNING_MODULES}


def add_planner(planner: StatePlanner) -> None:
    for name, patch in _LIGHTNING_PATCHES.items():  # Lightning may have been imported since an earlier `fit`
        if get_imported(name, _LIGHTNING_MOVE):
            patch.retain(planner)
    _PLANNERS.add(planner)
    _MATCHED.clear()


def remove_planner(planner: StatePlanner) -> None:
    """Return state to the device, unless another fitted model shares its optimizer."""
    controllers = get_controllers(planner)
    _PLANNERS.discard(planner)
    for patch in _LIGHTNING_PATCHES.values():
        patch.release(planner)
    for optimizer, controller in controllers:
        controller.planners.discard(planner)
        if any(controller.planners):
            continue
        if controller.close():
            del _CONTROLLERS[optimizer]
        else:
            warnings.warn(
                f"lowtide: {format_size(controller.count_bytes(offloaded=True))} of {type(optimizer).__name__}'s state "
                "does not fit on the device. It stays in host memory, and steps still copy it through the device.",
                stacklevel=1,
            )


def _get_controller(optimizer: torch.optim.Optimizer, is_stepping: bool = False) -> OptimizerController | None:
    """None if `optimizer` updates no fitted model, or wraps another optimizer, as accelerate's does."""
    if _torch.has_step_hooks(optimizer) and _MATCHED.get(optimizer) != len(groups := optimizer.param_groups):
        updated = {id(parameter) for group in groups for parameter in group["params"]}
        planners = [planner for planner in _PLANNERS if not updated.isdisjoint(map(id, planner.get_parameters()))]
        if planners or is_stepping:  # at other times, a sharded model may show its gathered parameters
            _MATCHED[optimizer] = len(groups)
        for planner in planners:
            if optimizer not in _CONTROLLERS:
                _CONTROLLERS[optimizer] = OptimizerController(optimizer, offload_state)
            _CONTROLLERS[optimizer].add_planner(planner)
    return _CONTROLLERS.get(optimizer)


def get_controllers(planner: StatePlanner) -> list[tuple[torch.optim.Optimizer, OptimizerController]]:
    """The optimizers that update `planner`'s model. The result keeps them alive."""
    pairs = ((optimizer, _get_controller(optimizer)) for optimizer in {*get_optimizers(), *_CONTROLLERS})
    found = [
        (optimizer, controller) for optimizer, controller in pairs if controller and planner in controller.planners
    ]
    return sorted(found, key=lambda pair: pair[1].index)


def offload_state(planner: StatePlanner, device: torch.device, nbytes: int) -> int:
    """Offload optimizer state until `nbytes` of `device` are free, as far as possible. Returns the bytes freed."""
    freed_bytes = 0
    for _, controller in get_controllers(planner) if planner.offload_manager.supports_device(device) else ():
        freed_bytes += controller.offload(device, nbytes - freed_bytes)
    return freed_bytes


def offload_state_for_forward(planner: StatePlanner, device: torch.device, scale: float) -> int:
    """Offload the state that a forward cannot run beside. Returns the bytes freed."""
    controllers = get_controllers(planner)
    for _, controller in controllers:
        controller.unchecked_count = 0
    if not (controllers and devices.has_dedicated_memory(device)):
        return 0
    return offload_state(planner, device, -planner.get_spare_bytes(device, 0, scale))


@Patch
def controlling_optimizers() -> Iterator[None]:
    load_state_dict = torch.optim.Optimizer.load_state_dict

    def prepare_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (controller := _get_controller(optimizer, is_stepping=True)):
            controller.become_last_hook()

    @functools.wraps(load_state_dict)
    def load_within_budget(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        controller = _get_controller(optimizer)
        if controller is None or controller.restriction or not any(controller.planners):
            return load_state_dict(optimizer, *args, **kwargs)
        with loading_to_host(controller):
            return load_state_dict(optimizer, *args, **kwargs)

    replacements = [(torch.optim.Optimizer, "load_state_dict", load_within_budget)]
    with _torch.on_optimizer_step(prepare_step, before=True), replace_attributes(replacements):
        yield
