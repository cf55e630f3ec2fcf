"""Decides when offloaded values are prefetched."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from .graph import Bytes, Graph, TransferCost
from .timeline import SLOTS_PER_NODE

_PREFETCH_MARGIN = 0.05  # of backward, as a margin: small copies and busy cores fall short of the link's rate


def schedule_fetches(
    graph: Graph,
    link: TransferCost,
    offloaded: Iterable[int],
    resident_from: Mapping[int, int],
    curve: Bytes,
    limit: Bytes,
) -> list[tuple[int, int]]:
    """Start each fetch early enough to hide it, as far as `limit` allows, and add it to `curve`."""
    # Seconds into backward at each node, assuming that a node takes as long as its forward did:
    # it usually takes twice that, which is the margin.
    elapsed = np.append(0.0, np.cumsum(graph.forward_seconds))[graph.node_op_index]
    values = sorted(
        (value for value in offloaded if value in resident_from), key=lambda value: (resident_from[value], value)
    )
    start_nodes, start_time = {}, 0.0
    for value in values:  # the link serves one copy at a time, so work back from the last deadline
        start_time = max(start_time, elapsed[resident_from[value]]) + graph.size[value] / link.rate
        start_nodes[value] = min(
            int(np.searchsorted(elapsed, start_time + elapsed[-1] * _PREFETCH_MARGIN)) + 1, len(elapsed) - 1
        )
    fetches, latest, timeline = [], len(elapsed) - 1, graph.timeline
    for value in reversed(values):
        device, stop = graph.device[value], timeline.get_supply_index(resident_from[value])
        backward_node = min(start_nodes[value], latest)
        start = timeline.get_execute_index(backward_node)
        over_limit = np.flatnonzero(curve[device, start:stop] + graph.size[value] > limit[device])
        if len(over_limit):  # delay it to the first node that executes after the last such slot
            backward_node -= int(over_limit[-1]) // SLOTS_PER_NODE + 1
        if backward_node > resident_from[value]:
            curve[device, timeline.get_execute_index(backward_node) : stop] += graph.size[value]
            fetches.append((backward_node, value))
        latest = max(backward_node, resident_from[value])  # never ahead of a value that is needed sooner
    return fetches
