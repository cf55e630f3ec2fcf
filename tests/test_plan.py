"""The planner, on graphs of plain numbers."""

import cProfile
import pstats
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.planner.graph import SOURCE, Flow, Graph, Placement, TransferCost
from lowtide.planner.scheduler import ReplayScheduler
from lowtide.planner.solve import Solver
from lowtide.planner.timeline import Timeline

MIB = 1 << 20


def build_graph(reads, sizes, seconds, saved, source_ops=()):
    """Value 0 is the input. Operator i produces value i + 1."""
    count = len(reads)
    producer = [SOURCE, *(SOURCE if op in source_ops else op for op in range(count))]
    flow = Flow(producer, [() if op in source_ops else r for op, r in enumerate(reads)], [])
    flow.writes = [() if op in source_ops else (op + 1,) for op in range(count)]
    release_index = list(range(count + 1))
    for op, values in enumerate(reads):
        for value in values:
            release_index[value] = op + 1
    read = {value for values in flow.reads for value in values}
    load = np.zeros((1, Timeline(count, len(saved)).length), np.int64)
    for value, size in enumerate(sizes, 1):
        load[0, value - 1 : release_index[value]] += size
    return Graph(
        flow,
        backward_nodes=[[value] for value in saved],
        node_op_index=list(saved),
        size=[0, *sizes],
        device=[0] * (count + 1),
        creation_index=[0, *range(count)],
        release_index=release_index,
        overwritten=[False] * (count + 1),
        is_replay_input=[op == SOURCE and value in read for value, op in enumerate(producer)],
        seconds=seconds,
        workspace=[0] * count,
        load=load,
        estimated_bytes=load * 0,
    )


def build_chain(length, seconds=None):
    return build_graph([[op] for op in range(length)], [MIB] * length, seconds or [0.01] * length, range(1, length + 1))


def build_random_graph(seed):
    rng, count = random.Random(seed), random.Random(seed).randrange(2, 120)
    reads = [sorted({op, max(0, op - rng.choice([0, 1, 2, 5, 30]))}) for op in range(count)]
    sizes = [rng.choice([1, 1, 2, 4, 16]) * MIB for _ in range(count)]
    saved = [value for value in range(1, count + 1) if rng.random() < 0.6]
    source_ops = {op for op in range(count) if rng.random() < 0.03}
    return build_graph(reads, sizes, [rng.random() ** 3 / 50 for _ in range(count)], saved, source_ops)


class CheckingBackend:
    """A `ReplayBackend` that asserts that each requested value is available."""

    def __init__(self, graph, plan):
        self.graph, self.offloaded = (
            graph,
            {v for v, placement in plan.placements.items() if placement is Placement.OFFLOAD},
        )
        self.resident = set(plan.placements) - self.offloaded

    def load(self, value):
        assert value in self.resident | self.offloaded
        self.resident.add(value)

    def run(self, op, results, unneeded):
        assert set(self.graph.flow.reads[op]) <= self.resident
        self.resident.update(results)

    def offload_value(self, value):
        self.resident.discard(value)
        self.offloaded.add(value)

    def free(self, value):
        if not self.graph.is_replay_input[value]:
            self.resident.discard(value)
            self.offloaded.discard(value)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.floats(0, 1), st.sampled_from([None, 1e8, 1e10]))
def test_any_limit_above_the_lowest_is_met_and_backward_gets_its_values(seed, fraction, rate):
    graph = build_random_graph(seed)
    solver = Solver(graph, lambda: rate and TransferCost(rate, 0.01 / rate, 100 * MIB))
    low = solver.solve_lowest_peak().peak
    limit = low + ((solver.plain.peak - low).clip(0) * fraction).astype(np.int64)
    solution = solver.solve_fastest(limit)
    assert solution.fits(limit)
    assert graph.count_bytes(solution.plan.placements, Placement.OFFLOAD) <= (100 * MIB if rate else 0)

    backend = CheckingBackend(graph, solution.plan)
    scheduler = ReplayScheduler(graph.flow, graph.backward_nodes, solution.plan, solution.plan.placements, backend)
    for backward_node in reversed(range(len(graph.backward_nodes))):
        scheduler.supply(backward_node)
        assert set(graph.backward_nodes[backward_node]) <= backend.resident
        scheduler.finish(backward_node)
    assert all(graph.is_replay_input[value] for value in backend.resident)


@pytest.mark.parametrize("length", [100, 5000])
def test_a_chain_takes_about_the_square_root_of_its_length(length):
    lowest = Solver(build_chain(length), lambda: None).solve_lowest_peak()
    assert lowest.peak[0] <= (1.1 * (2 * length) ** 0.5 + 2) * MIB
    assert max(Counter(lowest.replayed).values()) <= 2


def test_a_deep_model_replays_twice_only_where_once_does_not_fit():
    def solver(depth):  # each block saves sixteen times its input
        count = 5 * depth
        reads = [[op - 4, op] if op % 5 == 4 else [op] for op in range(count)]
        sizes = [4 * MIB if op % 5 < 4 else MIB for op in range(count)]
        return Solver(build_graph(reads, sizes, [0.01] * count, range(1, count + 1)), lambda: None)

    shallow, deep = solver(16).solve_lowest_peak(), solver(256).solve_lowest_peak()
    assert deep.peak[0] <= 2 * shallow.peak[0] and max(Counter(deep.replayed).values()) == 2
    assert max(Counter(solver(256).solve_fastest(np.array([128 * MIB])).replayed).values()) == 1
    between = solver(256).solve_fastest(limit := np.array([64 * MIB]))
    assert between.fits(limit) and between.seconds <= deep.seconds


def test_the_most_expensive_values_are_kept():
    seconds = [1.0 if op % 4 == 1 else 0.001 for op in range(40)]
    solution = Solver(build_chain(40, seconds), lambda: None).solve_fastest(np.array([15 * MIB]))
    assert solution.replayed and all(seconds[op] < 1 for op in solution.replayed)


def test_available_bytes_shorten_a_second_level_of_replay():
    solver = Solver(build_chain(2000), lambda: None)
    low, once = solver.solve_lowest_peak().peak, solver.get_single_replay_peak(False)
    seconds = [solver.solve_fastest(low + (once - low) * part // 4).seconds for part in range(4)]
    assert seconds == sorted(set(seconds), reverse=True)


def build_scan(steps):
    """Two recurrent layers. Each step reads the layer's whole input, and its output waits to be stacked."""
    reads, sizes = [], []
    for _ in range(2):
        first = len(reads)
        for step in range(steps):
            reads += [[first], [first + 3 * step - (step > 0), first + 3 * step + 1], [first + 3 * step + 2]]
            sizes += [16 << 10, 16 << 10, 1 << 10]
        reads.append(list(range(first + 3, len(reads) + 1, 3)))
        sizes.append(steps << 10)
    return build_graph(reads, sizes, [1e-4] * len(reads), [v for v, size in enumerate(sizes, 1) if size == 16 << 10])


@pytest.mark.parametrize("graph", [lambda scale: build_chain(300 * scale), lambda scale: build_scan(50 * scale)])
def test_planning_takes_calls_in_proportion_to_operators(graph):
    def count_calls(graph):
        with cProfile.Profile() as profile:
            solver = Solver(graph, lambda: None)
            solver.solve_fastest((solver.solve_lowest_peak().peak + solver.plain.peak) // 2)
        return pstats.Stats(profile).total_calls

    assert count_calls(graph(10)) < 15 * count_calls(graph(1))


def test_a_fast_link_replaces_replay_and_a_slow_one_does_not():
    def solve(rate):
        return Solver(build_chain(40), lambda: TransferCost(rate, 1e-12, 1 << 40)).solve_fastest(np.array([15 * MIB]))

    fast, slow = solve(1e10), solve(1e5)
    assert not fast.replayed and all(
        backward_node > fast.plan.resident_from[value] for backward_node, value in fast.plan.fetches
    )
    assert len(fast.plan.fetches) >= 20
    assert slow.replayed and Placement.OFFLOAD not in slow.plan.placements.values()


def test_timeline_maps_nodes_to_indices_and_back():
    timeline = Timeline(operator_count=5, node_count=2)
    assert (timeline.loss_index, timeline.backward_start, timeline.length) == (5, 6, 13)
    assert (timeline.get_supply_index(1), timeline.get_execute_index(1), timeline.get_release_index(0)) == (7, 8, 12)
    assert (timeline.get_execute_offset(1), timeline.get_release_offset(0)) == (2, 6)
    assert [timeline.get_node(index) for index in range(6, 13)] == [1, 1, 1, 1, 0, 0, 0]
