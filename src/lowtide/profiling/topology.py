"""A step's autograd graph as plain numbers. Holding its nodes would keep an abandoned graph alive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from .. import _torch
from ..trace.builder import TraceBuilder
from .origins import find_ctx_values

Edge = tuple[int, int]  # a node, and which of its gradients


@dataclass(slots=True)
class Node:
    name: str  # without "Backward0"
    number: int  # its sequence number; -1 if it is not the step's own
    sizes: _torch.Sizes  # of the gradients that it receives
    accumulates: bool  # into a `.grad`
    workspace: int | None  # its temporary bytes, if it declares them
    edges: list[Edge] = field(default_factory=list)


@dataclass
class Topology:
    nodes: list[Node]
    roots: list[Edge]  # by output
    ctx_values: set[int]  # the values that custom Functions hold as attributes

    def find_reachable(self, roots: Iterable[Edge]) -> set[int]:
        """The nodes that a backward from `roots` runs."""
        reachable, pending = set(), [node for node, _ in roots]
        while pending:
            if (node := pending.pop()) not in reachable:
                reachable.add(node)
                pending += [target for target, _ in self.nodes[node].edges]
        return reachable

    def select_weight_nodes(self, sequence_numbers: Iterable[int]) -> set[int]:
        """Those of `sequence_numbers` whose nodes use a leaf, or a view or cast of one."""
        numbers = set(sequence_numbers)

        def is_leaf(node: Node) -> bool:
            while len(node.edges) == 1 and node.number not in numbers:
                node = self.nodes[node.edges[0][0]]
            return node.accumulates

        saving = (node for node in self.nodes if node.number in numbers)
        return {node.number for node in saving if any(is_leaf(self.nodes[target]) for target, _ in node.edges)}


def create_topology(outputs: Sequence[torch.Tensor], first_node: int, trace: TraceBuilder) -> Topology:
    """The nodes from `outputs` down to the one with sequence number `first_node`."""
    nodes: list[Node] = []
    indices: dict[_torch.Node, int] = {}
    pending: list[_torch.Node] = []

    def get_index(node: _torch.Node) -> int:
        if node not in indices:
            accumulates, name = hasattr(node, "variable"), node.name()
            number = -1 if accumulates else _torch.get_sequence_number(node)
            # An in-place operator on a view saves under the number before its node's.
            number = number - name.endswith("CopySlices") if number >= first_node else -1
            indices[node] = len(nodes)
            sizes = _torch.get_incoming_gradient_sizes(node, trace.result_sizes)
            workspace = getattr(node, "lowtide_workspace", None)
            nodes.append(Node(name.rpartition("Backward")[0], number, sizes, accumulates, workspace))
            pending.extend([node] if number >= 0 else [])
        return indices[node]

    roots = [(get_index(out.grad_fn), out.output_nr) for out in outputs if out.grad_fn is not None]
    targets = {}
    while pending:
        node = pending.pop()
        targets[node] = node.next_functions
        nodes[indices[node]].edges = [(get_index(to), slot) for to, slot in targets[node] if to is not None]
    ctx_values = find_ctx_values(targets, trace)
    _torch.free_without_recursion(targets)
    return Topology(nodes, roots, ctx_values)
