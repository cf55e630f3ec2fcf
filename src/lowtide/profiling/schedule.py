"""A plan's recording schedule, and the mapping between a step that follows it and the plan's profile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..planner.graph import SOURCE, Graph, Placement, Plan
from ..planner.solve import Solution
from ..runtime.step import Step
from ..trace.schedule import Detail, Entry, create_entry, select_details


@dataclass(frozen=True)
class Schedule:
    entries: Sequence[Entry]
    #: [operator][device]: the bytes to keep free before an operator, until the next one that is not skipped.
    operator_bytes: Sequence[Sequence[int]]
    #: [operator][device]: the live results of skipped operators, which `STORAGE_TRACKER` does not count.
    untracked_bytes: Sequence[Sequence[int]]


def create_schedule(
    step: Step, graph: Graph, solution: Solution, operator_bytes: Sequence[Sequence[int]]
) -> Schedule | None:
    """`step` has recorded all of a forward that matches `graph`. None if its backward may not release every node."""
    trace, placements = step.trace.build(), solution.plan.placements
    if graph.streamed or not all(graph.backward_nodes):
        return None
    required_ops = [*solution.replayed, *(op for end, start in graph.functions.items() for op in range(start, end + 1))]
    released = [value for value, placement in placements.items() if placement is Placement.OFFLOAD]
    details = select_details(trace, placements, required_ops, released)

    changes = np.zeros((graph.loss_index + 2, len(graph.load)), np.int64)
    for index, detail in enumerate(details):
        for value in graph.flow.writes[index] if detail in (Detail.SKIP, Detail.POLL) else ():
            changes[index + 1, graph.device[value]] += graph.size[value]
            changes[max(graph.release_index[value], index + 1), graph.device[value]] -= graph.size[value]
    untracked_bytes = changes.cumsum(0)[: graph.loss_index + 1]

    starts = [index for index, detail in enumerate(details) if detail is not Detail.SKIP]
    required_bytes, curve = np.array(operator_bytes, np.int64) + untracked_bytes, solution.curve.T[: graph.loss_index]
    if starts:
        required_bytes[starts] += np.maximum.reduceat(curve, starts) - curve[starts]
    return Schedule(
        list(map(create_entry, trace.operators, details)), required_bytes.tolist(), untracked_bytes.tolist()
    )


def matches_graph(step: Step, graph: Graph, profile_value_indices: Mapping[int, int]) -> bool:
    """Whether a step that followed a schedule has `graph`'s backward nodes and data flow."""

    def is_same(actual: Sequence[int], expected: Sequence[int]) -> bool:
        """External values have no index in the profile."""
        for value, profile_index in zip(actual, expected):
            if profile_value_indices.get(value) != profile_index and (
                graph.size[profile_index] or graph.flow.producer[profile_index] != SOURCE
            ):
                return False
        return len(actual) == len(expected)

    backward_nodes, trace = step.get_saved_values(), step.trace
    return (
        (len(backward_nodes), len(trace.ops)) == (len(graph.backward_nodes), graph.loss_index)
        and all(map(is_same, backward_nodes, graph.backward_nodes))
        and all(is_same(actual, expected) for actual, expected in zip(trace.flow.reads, graph.flow.reads) if actual)
    )


def translate_plan(plan: Plan, profile_value_indices: Mapping[int, int], step: Step) -> Plan:
    """`plan` in the value indices of a step that followed its schedule."""
    indices = {profile_index: value for value, profile_index in profile_value_indices.items()}
    sources = {
        value: placement for value, placement in step.store.held.items() if step.trace.flow.producer[value] == SOURCE
    }
    return Plan(
        sources | {indices[value]: placement for value, placement in plan.placements.items() if value in indices},
        {indices[value]: node for value, node in plan.resident_from.items() if value in indices},
        [(node, indices[value]) for node, value in plan.fetches if value in indices],
    )
