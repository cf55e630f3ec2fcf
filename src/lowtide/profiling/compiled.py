"""A compiled graph is one operator and one autograd node, which a plan can only keep or replay entirely."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ..planner.graph import Graph

COMPILED_GRAPH_ADVICE = (
    "Most of this model is one compiled graph, and lowtide cannot recompute part of one: compile its blocks "
    "instead (`for block in model.blocks: block.compile()`), or lower the compiler's activation_memory_budget."
)


def find_compiled_nodes(op_kinds: Sequence[Any], graph: Graph) -> Iterator[tuple[int, list[int]]]:
    """The index and saved values of each compiled backward node. Matched by name, as a saved plan has only that."""
    for backward_node, (op, values) in enumerate(zip(graph.node_op_index, graph.backward_nodes)):
        if values and op < len(op_kinds) and getattr(op_kinds[op], "__name__", "") == "CompiledFunction":
            yield backward_node, values


def is_one_graph(op_kinds: Sequence[Any], graph: Graph) -> bool:
    """Whether one compiled graph saves more than half of all saved bytes."""
    saved = sum(graph.size[value] for value in {value for values in graph.backward_nodes for value in values})
    return any(
        2 * sum(graph.size[value] for value in values) > saved for _, values in find_compiled_nodes(op_kinds, graph)
    )
