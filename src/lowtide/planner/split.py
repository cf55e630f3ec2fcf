"""A backward in two parts, as zero-bubble pipelines run it.

The first pass computes the gradients of a pipeline stage's inputs. Later, each node that has a weight runs again by
itself. The values that those nodes saved are retained in between if they fit, so they are not replayed twice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from .graph import Bytes, Flow, Graph, Plan
from .scheduler import ReplayBackend, ReplayScheduler


class FirstPassScheduler(ReplayScheduler):
    """Retains the values of the nodes in `plan.retained_nodes`."""

    def __init__(
        self,
        flow: Flow,
        backward_nodes: Sequence[Sequence[int]],
        plan: Plan,
        present: Collection[int],
        backend: ReplayBackend,
    ) -> None:
        super().__init__(flow, backward_nodes, plan, present, backend)
        self._unsupplied = set(plan.retained_nodes)

    def supply(self, backward_node: int) -> None:
        super().supply(backward_node)
        if backward_node in self._unsupplied:
            self._unsupplied.remove(backward_node)
            self._counts.acquire(self._backward_nodes[backward_node])


def supply_node(
    flow: Flow,
    required: Sequence[int],
    later: Iterable[Sequence[int]],
    present: Collection[int],
    backend: ReplayBackend,
) -> None:
    """Load or rebuild `required`, and free whatever neither they nor the `later` nodes depend on."""
    ReplayScheduler(flow, [[value for values in later for value in values], required], Plan(), present, backend).supply(
        1
    )


def compute_retained_bytes(graph: Graph, backward_nodes: Iterable[int], slots: int) -> Bytes:
    """The bytes that retaining the values of `backward_nodes` adds, as [device, backward offset]."""
    added = np.zeros((len(graph.load), slots), np.int64)
    last = {
        value: backward_node
        for backward_node in sorted(backward_nodes, reverse=True)
        for value in graph.backward_nodes[backward_node]
    }
    for value, backward_node in last.items():
        if not graph.is_replay_input[value]:  # those are retained in any case
            added[graph.device[value], graph.timeline.get_release_offset(backward_node)] += graph.size[value]
    return added.cumsum(1)
