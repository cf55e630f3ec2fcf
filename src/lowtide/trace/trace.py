"""The immutable result of a recording. It references no tensor or storage, so it can outlive its step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..planner.graph import Flow
from .values import Line


class TracedOperator(NamedTuple):
    kind: Any  # the operator or Function that the model called
    is_replayable: bool
    reads: tuple[int, ...]  # value indices. Both are empty unless it is replayable
    writes: tuple[int, ...]
    workspace: int
    seconds: float
    module: str | None
    line: Line | None


class TracedValue(NamedTuple):
    """The fields mean the same as in `Value`."""

    producer: int  # an operator index, or SOURCE
    nbytes: int
    device: torch.device
    creation_index: int
    release_index: int | None
    overwritten: bool


@dataclass(frozen=True)
class Trace:
    """The operators of one forward, their data flow and their sizes. `TraceBuilder.build` creates it."""

    operators: tuple[TracedOperator, ...]
    values: tuple[TracedValue, ...]
    functions: Mapping[int, int]  # as in `Graph`
    dynamic: bool  # whether the size of some value depends on the data

    def create_flow(self) -> Flow:
        """The data flow in the planner's format."""
        return Flow(
            [value.producer for value in self.values],
            [list(operator.reads) for operator in self.operators],
            [list(operator.writes) for operator in self.operators],
        )
