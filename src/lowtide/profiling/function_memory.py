"""The temporary memory of a custom Function's backward, which its inputs and outputs do not show.

It is estimated for a profile's first backward, and measured during that for all later ones.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _torch
from ..memory.meter import MemoryMeter, create_meter
from ..planner.graph import Bytes, Graph
from ..runtime.step import Step
from .compiled import find_compiled_nodes
from .gradients import Gradients
from .topology import Topology

_COMPILED_FACTOR = 2  # in multiples of the largest tensor that a compiled graph saved


def estimate_function_memory(op_kinds: Sequence[Any], graph: Graph) -> Bytes:
    """By device and backward offset: as much as the Function's forward allocated, as for a chunked loss."""
    timeline = graph.timeline
    temporaries = np.zeros((len(graph.load), timeline.backward_length), np.int64)
    for node, end in enumerate(graph.node_op_index):
        if graph.backward_nodes[node] and (start := graph.functions.get(end, end)) < end:
            increase = graph.load[:, start:end].max(1) - graph.load[:, max(start - 1, 0)]
            temporaries[:, timeline.get_execute_offset(node)] = increase
    for node, values in find_compiled_nodes(op_kinds, graph):  # most of its forward is not traced either
        largest, offset = max(values, key=graph.size.__getitem__), timeline.get_execute_offset(node)
        temporaries[:, offset] = 0
        temporaries[graph.device[largest], offset] = _COMPILED_FACTOR * graph.size[largest]
    return np.maximum(temporaries, 0)


class FunctionMemoryMonitor:
    """Measures the peak of each custom Function's node in one backward. It references neither the step nor a node."""

    def __init__(
        self, step: Step, outputs: Sequence[torch.Tensor], first_node: int, device_list: Sequence[torch.device]
    ) -> None:
        """Call it as the forward returns, after the hooks that detect the start of backward have been registered."""
        self._get_step, self._devices = weakref.ref(step), device_list
        self._peaks: dict[int, Bytes] = {}  # by sequence number: the most that the node added on each device
        self._running: dict[int, list[MemoryMeter]] = {}
        self._is_active, self._is_upper_bound = True, True
        saving_nodes = {number: index for index, number in enumerate(step.node_sequence_numbers)}
        saved_values = step.get_saved_values()
        for node in _find_function_nodes(outputs, first_node):
            index = saving_nodes.get(number := _torch.get_sequence_number(node))
            saved = (index, saved_values[index][0]) if index is not None and saved_values[index] else None
            node.register_prehook(functools.partial(self._start_node, number, saved))
            node.register_hook(functools.partial(self._end_node, number))

    def _start_node(self, number: int, saved: tuple[int, int] | None, _: object) -> None:
        if not self._is_active:
            return
        if saved and (step := self._get_step()):  # replay is planned separately, so it must precede the measurement
            with _torch.disable_modes():
                step.unpack(saved[0], step.trace.values[saved[1]])
        self._running[number] = meters = [create_meter(device) for device in self._devices]
        for meter in meters:
            meter.start(is_profiling=True)

    def _end_node(self, number: int, *_: object) -> None:
        peaks = []
        for meter in self._running.pop(number, ()):
            sample = meter.take_sample()
            meter.stop()
            self._is_upper_bound &= meter.counts_all_tensors
            peaks.append(sample.max_peak if sample and sample.max_peak > meter.noise_bytes else 0)
        if peaks:
            self._peaks[number] = np.array(peaks, np.int64)

    def update_gradients(self, gradients: Gradients) -> bool:
        """After backward: replace the estimates in `gradients`. Returns whether any node was measured.

        An allocator's counters give an upper bound. A sampled heap gives a lower one, which only raises an estimate.
        """
        self._is_active = False
        numbers, first_events = np.unique(gradients.event_sequence_numbers, return_index=True)
        events = dict(zip(numbers.tolist(), first_events.tolist()))
        peaks = {events[number]: peak for number, peak in self._peaks.items() if number in events}
        for event, peak in peaks.items():
            _set_peak(gradients, event, peak, self._is_upper_bound)
        if self._is_upper_bound:
            gradients.measured_events = sorted(peaks)
        return bool(peaks)


def copy_measurements(
    source: Gradients, source_topology: Topology, target: Gradients, target_topology: Topology, growth: float
) -> None:
    """For a step whose tensors are at most `growth` times those of `source`'s, if its backward has the same Functions.

    Its other nodes may differ, as they do once a step no longer defers calls for tiling.
    """
    if not source.measured_events:
        return
    source_names, target_names = _get_node_names(source, source_topology), _get_node_names(target, target_topology)
    expected = [source_names[event] for event in source.measured_events]
    events = sorted(event for event, name in target_names.items() if name in expected)
    if [target_names[event] for event in events] == expected:
        peaks = (source.peak_bytes + source.estimated_bytes - source.start_bytes) * max(growth, 1)
        for source_event, event in zip(source.measured_events, events):
            _set_peak(target, event, peaks[:, source_event].astype(np.int64), is_upper_bound=True)
        target.measured_events = events


def _get_node_names(gradients: Gradients, topology: Topology) -> dict[int, str | None]:
    """By the first event of each node."""
    names = {node.number: node.name for node in topology.nodes}
    numbers, first_events = np.unique(gradients.event_sequence_numbers, return_index=True)
    return dict(zip(first_events.tolist(), map(names.get, numbers.tolist())))


def _set_peak(gradients: Gradients, event: int, peak: Bytes, is_upper_bound: bool) -> None:
    """`event` is the first of a node that adds `peak` to the memory with which it starts."""
    excess = gradients.start_bytes[:, event] + peak - gradients.peak_bytes[:, event]
    if is_upper_bound:
        gradients.estimated_bytes[:, event] = 0
        if (excess < 0).any():  # the node returns saved tensors, or overwrites its incoming gradient
            numbers = gradients.event_sequence_numbers
            gradients.peak_bytes[:, numbers == numbers[event]] += np.minimum(excess, 0)[:, None]
    gradients.estimated_bytes[:, event] = np.maximum(gradients.estimated_bytes[:, event], excess)


def _find_function_nodes(outputs: Sequence[torch.Tensor], first_node: int) -> list[Any]:
    """The step's own nodes of custom Functions, without lowtide's, which declare their workspace."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    targets: dict[Any, Any] = {}
    while pending:
        node = pending.pop()
        if node is not None and node not in targets and _torch.get_sequence_number(node) >= first_node:
            targets[node] = node.next_functions
            pending += [target for target, _ in targets[node]]
    _torch.free_without_recursion(targets)
    return [node for node in targets if hasattr(node, "needs_input_grad") and not hasattr(node, "lowtide_workspace")]
