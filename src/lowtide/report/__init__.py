"""`report`: what a fitted model's plan does, and its predicted and measured peaks.

`describe` fills the `facts` from a step's result, `layout` formats them, and `text` and `page` render that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

import torch

from ..api import list_models
from ..attach import get_attachment
from ..dropins.offload import OffloadActivations
from ..errors import LowtideError
from ..fitting.model_state import ModelState
from .document import Report
from .group import create_group_report

__all__ = ["Report", "report"]


@overload
def report(model: torch.nn.Module | Sequence[torch.nn.Module]) -> Report: ...
@overload
def report(model: OffloadActivations) -> str: ...
def report(model: torch.nn.Module | Sequence[torch.nn.Module] | OffloadActivations) -> Report | str:
    """Describe the latest step of a fitted model, of a list of them, or of an `OffloadActivations`."""
    if isinstance(model, OffloadActivations):
        return repr(model)
    model_states = [*map(_find_model_state, list_models(model))]
    return create_group_report(model_states) if len(model_states) > 1 else Report.from_model_state(model_states[0])


def _find_model_state(model: torch.nn.Module) -> ModelState:
    kind = type(model).__name__
    model_states = {
        name: state for name, module in model.named_modules() if isinstance(state := get_attachment(module), ModelState)
    }
    if not model_states:
        raise LowtideError(f"This {kind} is not fitted: call lowtide.fit on it first.")
    outermost, *others = model_states
    if siblings := [name for name in others if outermost and not name.startswith(f"{outermost}.")]:
        raise LowtideError(f"This {kind} has several fitted parts, such as {outermost} and {siblings[0]}. Pass one.")
    return model_states[outermost]
