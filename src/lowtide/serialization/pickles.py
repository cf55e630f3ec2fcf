"""The module paths and names in pickled models, which must resolve after their targets are renamed or moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from ..attach import restore as unpickle_attachment
from ..dropins.offload_model import OffloadModel, _Slice
from ..fitting.entry_points import TrainingStep
from ..streaming.entry_points import DeviceMoveHook, Owner, SubmoduleHook
from ..streaming.model_state import restore as unpickle_streamed

#: Never edit or remove a key. Before renaming a target, add its current module path and name.
#: Each target must keep accepting the arguments and instance attributes that earlier releases pickled.
PICKLED_NAMES: dict[tuple[str, str], object] = {
    ("lowtide.attach", "restore"): unpickle_attachment,
    ("lowtide.dropins.offload_model", "OffloadModel"): OffloadModel,
    ("lowtide.dropins.offload_model", "_Slice"): _Slice,
    ("lowtide.fitting.entries", "TrainingStep"): TrainingStep,
    ("lowtide.fitting.entry_points", "TrainingStep"): TrainingStep,
    ("lowtide.streaming.doors", "Anchor"): DeviceMoveHook,
    ("lowtide.streaming.doors", "Door"): SubmoduleHook,
    ("lowtide.streaming.doors", "Owner"): Owner,
    ("lowtide.streaming.entry_points", "DeviceMoveHook"): DeviceMoveHook,
    ("lowtide.streaming.entry_points", "Owner"): Owner,
    ("lowtide.streaming.entry_points", "SubmoduleHook"): SubmoduleHook,
    ("lowtide.streaming.model_state", "restore"): unpickle_streamed,
    ("lowtide.streaming.streamed", "restore"): unpickle_streamed,
}


def register_pickled_names() -> None:
    """Called while `lowtide` is imported, which `pickle` does before it looks up a submodule in `sys.modules`."""
    for (module_name, attribute_name), target in PICKLED_NAMES.items():
        vars(_import_or_create_module(module_name)).setdefault(attribute_name, target)


def _import_or_create_module(module_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError:
        _import_or_create_module(module_name.rpartition(".")[0])
        return sys.modules.setdefault(module_name, ModuleType(module_name))
