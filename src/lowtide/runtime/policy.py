"""The decisions that a step delegates to its creator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..planner.graph import Placement, Plan
from ..trace.values import Op, Value
from .step import Step
from .store import ValueStore


class Policy:
    """The default `StepPolicy`: it holds only sources, and rebuilds each value when backward first needs it.

    A policy may outlive its step, so it must not reference the step or its store.
    """

    def keeps_output(self, store: ValueStore, value: Value) -> bool:
        """Whether to keep a saved value that is still referenced after the forward, and so may be modified unseen."""
        return True

    def register_parameter(self, parameter: torch.Tensor, value: Value) -> None:
        """The forward uses `parameter` for the first time."""

    def before_operator(self, store: ValueStore, op: Op) -> None:
        """`op` is about to run, or to be appended to the trace."""

    def execute(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return op.func(*args, **kwargs)

    def replay(self, op: Op, call: Callable[[], Any]) -> Any:
        return call()

    def choose_placement(self, value: Value, source: bool) -> Placement | None:
        """Called when a value is created, saved or made a replay input. A source is held even for None."""
        return None

    def evict_after_oom(self, store: ValueStore) -> bool:
        """An operator ran out of memory. Returns whether to call it again."""
        return False

    def on_backward_oom(self) -> None:
        """A replay or a fetch ran out of memory. The step offloads values, and repeats it."""

    def plan(self, step: Step) -> Plan:
        """Backward begins. The step then drops the values that the plan does not hold."""
        return Plan(dict(step.store.held))

    def on_backward_end(self) -> None:
        """A backward pass is about to return."""
