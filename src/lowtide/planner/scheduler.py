"""Which values backward still needs, and the replay that supplies them.

The simulation and the real backward pass both run this code, each with its own `ReplayBackend`, so the
predicted peak and the real one cannot diverge.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from typing import Protocol

from .graph import SOURCE, Flow, Placement, Plan


class ReferenceCounts:
    """Reference counts over a flow.

    1. A value is needed by each backward node that saved it and by each pending operator that reads it.
    2. An operator is pending while one of its results is needed and not present.
    3. Sources are always present. Any other value stops being present when it is not needed.
    """

    def __init__(self, flow: Flow, present: Iterable[int]) -> None:
        self.flow = flow
        self.use_counts = [0] * len(flow.producer)
        self.missing_counts = [0] * len(flow.writes)  # each operator's needed, absent results
        self.present = [op == SOURCE for op in flow.producer]
        for value in present:
            self.present[value] = True

    def acquire(self, values: Iterable[int]) -> None:
        use_counts, missing_counts, present, flow = self.use_counts, self.missing_counts, self.present, self.flow
        pending = list(values)
        while pending:
            value = pending.pop()
            use_counts[value] += 1
            if use_counts[value] == 1 and not present[value]:
                op = flow.producer[value]
                missing_counts[op] += 1
                if missing_counts[op] == 1:
                    pending += flow.reads[op]

    def release(self, values: Iterable[int]) -> list[int]:
        """Returns the values that were present and are no longer needed."""
        use_counts, missing_counts, present, flow = self.use_counts, self.missing_counts, self.present, self.flow
        pending, unneeded = list(values), []
        while pending:
            value = pending.pop()
            use_counts[value] -= 1
            if use_counts[value]:
                continue
            op = flow.producer[value]
            if present[value]:
                present[value] = op == SOURCE
                unneeded.append(value)
            else:
                missing_counts[op] -= 1
                if not missing_counts[op]:
                    pending += flow.reads[op]
        return unneeded

    def mark_present(self, value: int) -> list[int]:
        """Make a needed value present. Returns the values that were present only to rebuild it."""
        self.present[value] = True
        op = self.flow.producer[value]
        self.missing_counts[op] -= 1
        return [] if self.missing_counts[op] else self.release(self.flow.reads[op])

    def mark_absent(self, value: int) -> None:
        """The reverse of `mark_present`."""
        self.present[value] = False
        op = self.flow.producer[value]
        self.missing_counts[op] += 1
        if self.missing_counts[op] == 1:
            self.acquire(self.flow.reads[op])

    def find_replay_order(self, targets: Iterable[int]) -> list[int]:
        """The operators that rebuild `targets` from present values, in forward order."""
        present, flow = self.present, self.flow
        pending, ops = list(targets), set()
        while pending:
            value = pending.pop()
            if not present[value] and (op := flow.producer[value]) not in ops:
                ops.add(op)
                pending += flow.reads[op]
        return sorted(ops)


class ReplayBackend(Protocol):
    """Holds the values' bytes, or counts them."""

    def load(self, value: int) -> None:
        """Ensure that a present value is on its device."""

    def run(self, op: int, results: Sequence[int], unneeded: Collection[int]) -> None:
        """Replay `op` and take `results` from it. It may overwrite the values in `unneeded`."""

    def offload_value(self, value: int) -> None:
        """Move a value from its device to an offload backend."""

    def free(self, value: int) -> None:
        """Backward no longer needs this value."""


class ReplayScheduler:
    """Supplies each backward node with its saved values, according to a plan."""

    def __init__(
        self,
        flow: Flow,
        backward_nodes: Sequence[Sequence[int]],
        plan: Plan,
        present: Collection[int],
        backend: ReplayBackend,
    ) -> None:
        self._backward_nodes, self._plan, self._backend = backward_nodes, plan, backend
        self._counts = counts = ReferenceCounts(flow, present)
        self._offloaded = {value for value, placement in plan.placements.items() if placement is Placement.OFFLOAD}
        self._remaining_count = len(backward_nodes)  # the nodes below this index are yet to run
        counts.acquire(chain.from_iterable(backward_nodes))
        for value in present:
            if not counts.use_counts[value]:
                counts.present[value] = flow.producer[value] == SOURCE
                backend.free(value)

    def seek(self, backward_node: int) -> None:
        """Backward is at `backward_node`. The index increases for a second pass over a retained graph."""
        while self._remaining_count > backward_node + 1:
            self._remaining_count -= 1
            for value in self._counts.release(self._backward_nodes[self._remaining_count]):
                self._backend.free(value)
        while self._remaining_count <= backward_node:
            self._counts.acquire(self._backward_nodes[self._remaining_count])
            self._remaining_count += 1

    def finish(self, backward_node: int) -> None:
        """`backward_node` has run. This frees its values sooner than the next `seek` would."""
        if backward_node == self._remaining_count - 1:
            self.seek(backward_node - 1)

    def is_needed(self, value: int) -> bool:
        return self._counts.use_counts[value] > 0

    def supply(self, backward_node: int) -> None:
        """Load or rebuild every value that `backward_node` saved."""
        if self._remaining_count != backward_node + 1:
            self.seek(backward_node)
        targets, present = self._backward_nodes[backward_node], self._counts.present
        for value in targets:
            if not present[value]:
                self._rebuild(backward_node)
        for value in targets:
            self._backend.load(value)

    def _rebuild(self, backward_node: int) -> None:
        counts, backend, targets = self._counts, self._backend, self._backward_nodes[backward_node]
        present, use_counts, reads, writes = counts.present, counts.use_counts, counts.flow.reads, counts.flow.writes
        placements, resident_from, offloaded = self._plan.placements, self._plan.resident_from, self._offloaded
        replay_order = counts.find_replay_order(targets)
        last_read = {value: op for op in replay_order for value in reads[op]}
        for op in replay_order:
            results, unneeded = [], set()
            for value in reads[op]:
                if present[value]:
                    backend.load(value)
                elif last_read[value] == op:
                    unneeded.add(value)
            for value in writes[op]:
                if present[value] or not use_counts[value]:
                    continue
                results.append(value)
                if resident_from.get(value, backward_node) >= backward_node or value in placements or value in targets:
                    unneeded.update(counts.mark_present(value))
                elif value not in last_read:
                    unneeded.add(value)
            backend.run(op, results, unneeded)
            for value in unneeded:
                backend.free(value)
            for value in (*reads[op], *results) if offloaded else ():
                early = (
                    value in offloaded
                    and resident_from.get(value, backward_node) < backward_node
                    and value not in targets
                )
                if early and last_read.get(value, op) == op:
                    backend.offload_value(value)
