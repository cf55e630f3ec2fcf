"""The interface through which another feature, such as weight streaming, extends a recorded step."""

from __future__ import annotations

from typing import Protocol

from ..planner.graph import Placement
from ..runtime.step import Step
from ..runtime.store import ValueStore
from ..trace.values import Op, Value
from .enforcer import BudgetEnforcer
from .eviction import EvictionPolicy


class PlacementPolicy(Protocol):
    """The per-operator part of `Policy`."""

    def before_operator(self, store: ValueStore, op: Op) -> None: ...
    def choose_placement(self, value: Value, source: bool) -> Placement | None: ...


class ExecutorHooks(Protocol):
    """A step with hooks is always recorded. They may outlive the `Step`, so they must not hold it."""

    def on_forward_start(self, enforcer: BudgetEnforcer, eviction_policy: EvictionPolicy) -> PlacementPolicy:
        """Returns `eviction_policy`, or a wrapper around it."""

    def is_transfer(self, op: Op) -> bool:
        """Transfers are not timed."""

    def on_out_of_memory(self) -> bool:
        """Returns whether any memory was freed."""

    def on_backward_start(self) -> None:
        """Backward has reached one of the model's outputs."""

    def on_backward_planned(self, enforcer: BudgetEnforcer, step: Step, is_first_pass: bool) -> None: ...

    def on_step_end(self, enforcer: BudgetEnforcer) -> None:
        """The first backward pass has ended."""
