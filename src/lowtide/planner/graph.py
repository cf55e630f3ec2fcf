"""The planner's input and output.

A step runs the forward's operators, then the *loss phase* (the caller's code), then the *backward nodes*: the
autograd nodes that saved a tensor. Those are numbered in forward order, so backward runs them from last to first.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .timeline import Timeline

Bytes = NDArray[np.int64]
SOURCE = -1  # the producer of a value that cannot be rebuilt


class Placement(enum.Enum):
    """Where a value is held until backward. A value without a placement is recomputed."""

    KEEP = "keep"
    OFFLOAD = "offload"


Placements = dict[int, Placement]


@dataclass
class Flow:
    """Which operator produces and reads which value. An operator that cannot be replayed reads nothing."""

    producer: list[int] = field(default_factory=list)  # by value
    reads: list[Sequence[int]] = field(default_factory=list)  # by operator
    writes: list[Sequence[int]] = field(default_factory=list)  # by operator


@dataclass(frozen=True)
class TransferCost:
    """The link to the offload backends."""

    rate: float  # bytes per second, in the slower direction
    cost: float  # seconds taken from computation per byte offloaded and fetched, even when hidden
    capacity: int
    is_fallback: bool = False  # to be used only if nothing fits without it


@dataclass
class Graph:
    flow: Flow
    backward_nodes: list[list[int]]  # the values that each node saved
    node_op_index: list[int]  # the number of operators that ran before each node saved them

    # By value.
    size: list[int]  # 0 if lowtide cannot free it
    device: list[int]  # a device index: the first axis of `load`
    creation_index: list[int]  # the operator that created it
    release_index: list[int]  # the first operator at which the model's own code no longer references it
    overwritten: list[bool]  # so it cannot be held, unless it is a source
    is_replay_input: list[bool]  # a source that some operator reads: it stays until the step ends

    # By operator.
    seconds: list[float]  # the time that a replay adds to the step
    workspace: list[int]

    # Bytes that no plan can free, as [device, slot]; see `Timeline`.
    load: Bytes
    estimated_bytes: Bytes  # the part of `load` that is an estimate

    #: Values that no plan holds: copies of streamed weights, which are in host memory already.
    streamed: frozenset[int] = frozenset()
    #: For each call of a custom Function, by the number of operators at its end, that number at its start.
    functions: Mapping[int, int] = field(default_factory=dict)
    #: By operator, without replay's overhead. Version 1 plans may lack it.
    kernel_seconds: Sequence[float] = ()

    @property
    def forward_seconds(self) -> Sequence[float]:
        """The time that each operator takes in the forward, during which copies can be hidden."""
        return self.kernel_seconds or self.seconds

    @property
    def timeline(self) -> Timeline:
        return Timeline(len(self.flow.writes), len(self.backward_nodes))

    @property
    def loss_index(self) -> int:
        """`timeline.loss_index`, which is also the number of operators."""
        return len(self.flow.writes)

    def find_sources(self) -> set[int]:
        """The values that have to be held because they cannot be rebuilt."""
        producer = self.flow.producer
        saved = {v for backward_node in self.backward_nodes for v in backward_node if producer[v] == SOURCE}
        return saved.union(v for v, is_replay_input in enumerate(self.is_replay_input) if is_replay_input)

    def count_bytes(self, placements: Mapping[int, Placement], placement: Placement) -> int:
        return sum(self.size[value] for value, assigned in placements.items() if assigned is placement)

    def can_offload(self, value: int) -> bool:
        """Whether the model releases `value` while there is still time to offload it."""
        return self.size[value] > 0 and self.release_index[value] < self.loss_index


@dataclass(frozen=True)
class Plan:
    placements: Mapping[int, Placement] = field(default_factory=dict)
    #: The backward node from which a value that is not kept stays on its device. If it is rebuilt earlier, it is
    #: dropped or offloaded again. A value without an entry stays whenever it is rebuilt.
    resident_from: Mapping[int, int] = field(default_factory=dict)
    #: (backward node, value), in backward's order: start prefetching the value at that node.
    fetches: Sequence[tuple[int, int]] = ()
    #: In a split backward, the nodes that will run again, and those of them whose values are retained until then.
    repeated_nodes: frozenset[int] = frozenset()
    retained_nodes: frozenset[int] = frozenset()
