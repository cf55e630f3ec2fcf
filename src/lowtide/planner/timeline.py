"""The time axis of a step's memory curves."""

from __future__ import annotations

from typing import NamedTuple

SLOTS_PER_NODE = 3


class Timeline(NamedTuple):
    """Maps the phases of a step to indices, and back. In order of index:

    - one slot for each operator of the forward, at the operator's own index;
    - the loss phase, at `loss_index`;
    - the autograd nodes that run before the first backward node, at `backward_start`;
    - three slots for each backward node, from the last node to the first: supplying its saved values, executing
      it, and the autograd nodes that follow it and saved nothing.

    An array that covers only backward is indexed by an *offset*: the index minus `backward_start`.
    """

    operator_count: int
    node_count: int

    @property
    def loss_index(self) -> int:
        return self.operator_count

    @property
    def backward_start(self) -> int:
        return self.operator_count + 1

    @property
    def backward_length(self) -> int:
        return 1 + SLOTS_PER_NODE * self.node_count

    @property
    def length(self) -> int:
        return self.backward_start + self.backward_length

    def get_supply_index(self, node: int) -> int:
        """The slot in which the saved values of `node` are loaded or replayed."""
        return self.operator_count + 2 + SLOTS_PER_NODE * (self.node_count - 1 - node)

    def get_execute_index(self, node: int) -> int:
        return self.get_supply_index(node) + 1

    def get_release_index(self, node: int) -> int:
        """The slot after `node` has run and released its saved values. `node_count` gives `backward_start`."""
        return self.get_supply_index(node) + 2

    def get_execute_offset(self, node: int) -> int:
        return self.get_execute_index(node) - self.backward_start

    def get_release_offset(self, node: int) -> int:
        return self.get_release_index(node) - self.backward_start

    def get_node(self, index: int) -> int:
        """The backward node that `index` belongs to. `backward_start` belongs to the last node, or -1 if none."""
        return self.node_count - 1 - max(index - self.backward_start - 1, 0) // SLOTS_PER_NODE
