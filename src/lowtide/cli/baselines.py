"""Estimates the peak of per-block gradient checkpointing from a profile of the plain step."""

from __future__ import annotations

from collections.abc import Collection

from ..fitting.result import StepResult
from ..planner.graph import SOURCE, Placement, Plan
from ..planner.simulate import simulate


def estimate_checkpointing_peak(result: StepResult, block_names: Collection[str]) -> int:
    """Checkpointing keeps the inputs of each module in `block_names`, and all that is saved outside those."""
    graph = result.plan_entry.solver.graph

    def find_block(module: str | None) -> str | None:
        parts = (module or "").split(".")
        return next(
            (name for count in range(len(parts)) if (name := ".".join(parts[: count + 1])) in block_names), None
        )

    # An operator has no name inside a module that the model has not registered, such as a replaceable kernel.
    blocks: list[str | None] = []
    for module in result.profile.modules:
        blocks.append(blocks[-1] if module is None and blocks else find_block(module))
    uses = [(op, value) for op, reads in enumerate(graph.flow.reads) if blocks[op] for value in reads]
    for op, values in zip(graph.node_op_index, graph.backward_nodes):
        # A node saves its inputs before its operator runs, and its outputs afterwards.
        is_output = any(graph.creation_index[value] == op - 1 for value in values) and blocks[op - 1]
        uses += [(op - 1 if is_output or op == len(blocks) else op, value) for value in values]
    kept = {
        value: Placement.KEEP
        for op, value in uses
        if graph.flow.producer[value] != SOURCE and not graph.overwritten[value]
        if blocks[op] is None or blocks[op] != blocks[graph.flow.producer[value]]
    }
    return int((result.external_bytes + simulate(graph, Plan(kept)).curve.max(1))[0])
