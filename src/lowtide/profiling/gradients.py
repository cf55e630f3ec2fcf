"""Computes from the autograd graph how much memory gradients will take, without running backward.

Sizes are exact, as each node knows the shapes it receives. What a node allocates for itself is an
estimate, kept in `estimated_bytes`. Measuring that would take a dispatch mode in backward, under which
some derivative formulas take other paths and round differently.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..planner.graph import Bytes
from ..planner.timeline import Timeline
from .topology import Topology

# Node names, without "Backward0". These return views of the gradient that they receive.
_VIEWS = {"T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Alias", "Clone", "Cat", "Stack", "Sum"}
_VIEWS |= {"PreBackwardFunctionForModule", "PostBackwardFunctionModule"}  # ZeRO-3's backward hooks
_SAME_SIZE_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Add", "Expand"}
# Temporaries, in multiples of the largest gradient that the node receives or returns.
_TEMPORARIES = {
    **dict.fromkeys(_VIEWS, 0),
    **dict.fromkeys(("Add", "Neg", "Mm", "Addmm", "ToCopy", "Slice", "Select", "Embedding", "Mean"), 0),
    **dict.fromkeys(("LogSoftmax", "Softmax", "NllLoss", "NllLoss2D", "MseLoss", "NativeDropout"), 0),
    **dict.fromkeys(("Relu", "Gelu", "Silu", "Tanh", "Sigmoid", "MaxPool2DWithIndices", "Expand"), 0),
    **dict.fromkeys(("Exp", "Elu", "LeakyRelu", "Softplus", "MaskedFill", "ConstantPadNd"), 0),
    **dict.fromkeys(("View", "UnsafeView", "ReshapeAlias", "Sub", "Bmm", "GroupedMm", "SafeSoftmax", "Where"), 1),
    **dict.fromkeys(("Split", "SplitWithSizes", "UnsafeSplit", "Unbind", "Topk", "UpsampleNearest2D"), 1),
    **dict.fromkeys(("Index", "IndexSelect", "IndexAdd", "IndexCopy", "Gather", "ScatterAdd"), 1),
    **dict.fromkeys(("NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm", "NativeGroupNorm"), 1),
    "Convolution": 2,
    "Div": 3,
    "MkldnnRnnLayer": 6,
    "Pow": 2,
    "ScaledDotProductFlashAttentionForCpu": 2,
}
_OTHER_TEMPORARIES = 4
_BROADCASTING = {"Addmm", "Add", "Sub", "Mul", "Div", "Expand"}
_MAX_STAGING_BYTES = 160 * 2048 * 512  # 512 bytes for each resident thread of the largest GPU


@dataclass
class Gradients:
    """Backward as a list of events, latest autograd node first. Arrays are [device, event]."""

    live_outputs: tuple[bool, ...]  # which of the model's outputs reach the loss
    skipped_nodes: set[int]  # the backward nodes that only the other outputs lead to
    node_sequence_numbers: Sequence[int]  # by backward node
    event_sequence_numbers: Bytes
    start_bytes: Bytes  # the intermediate gradients when the event's node starts
    peak_bytes: Bytes  # and while it runs
    estimated_bytes: Bytes
    parameter_bytes: Bytes  # the parameter gradients completed so far
    incoming_bytes: Bytes  # by device: the gradients that arrive from the caller's loss
    repeated_nodes: frozenset[int]  # in a split backward, the backward nodes that run again for their weights
    pending_bytes: Bytes  # by device: the gradients that those nodes hold until then
    measured_events: Sequence[int] = ()  # those of custom Functions' nodes, once an allocator has bounded their peaks

    def compute_curves(self, unallocated_grad_bytes: Bytes) -> tuple[Bytes, Bytes, Bytes]:
        """The load, its estimated part and the parameter gradients, by device and backward offset.

        Beyond `unallocated_grad_bytes`, a new gradient is added to an existing `.grad` and freed.
        """
        parameter_bytes = np.minimum(self.parameter_bytes, unallocated_grad_bytes[:, None])
        numbers, timeline = np.array(self.node_sequence_numbers, np.int64), Timeline(0, len(self.node_sequence_numbers))
        # An event belongs to the first backward node whose sequence number is at least its own.
        nodes: Any = len(numbers) - np.searchsorted(-numbers[::-1], -self.event_sequence_numbers, "right")
        is_node = np.isin(self.event_sequence_numbers, numbers)
        offsets = np.where(is_node, timeline.get_execute_offset(nodes), timeline.get_release_offset(nodes))
        # Every slot has at least the gradients that exist as the next event starts.
        starts = np.minimum(np.searchsorted(offsets, np.arange(timeline.backward_length)), len(offsets) - 1)
        certain = (self.start_bytes + parameter_bytes)[:, starts]
        load = certain.copy()
        for device in range(len(certain)):
            np.maximum.at(certain[device], offsets, (self.peak_bytes + parameter_bytes)[device])
            np.maximum.at(load[device], offsets, (self.peak_bytes + parameter_bytes + self.estimated_bytes)[device])
        return load, load - certain, parameter_bytes[:, starts]


class _Gradient:
    __slots__ = ("device", "is_expanded", "nbytes", "user_count")

    def __init__(self, device: int, nbytes: int) -> None:
        self.device, self.nbytes, self.user_count = device, nbytes, 1
        self.is_expanded = False  # some consumers see it expanded, as the gradient of a sum's input is


def trace_gradients(
    topology: Topology,
    live_outputs: Sequence[bool],
    sequence_numbers: Sequence[int],
    device_list: Sequence[torch.device],
    is_split: bool = False,
) -> Gradients:
    """Simulate a backward from the roots in `live_outputs`. `sequence_numbers` are those of the backward nodes."""
    repeated = topology.select_weight_nodes(sequence_numbers) if is_split else set()
    return _BackwardSimulation(topology, live_outputs, device_list, repeated).run(sequence_numbers)


def _estimate_temporaries(name: str, largest: int, output_sizes: list[int], is_expanded: bool) -> int:
    """The temporary bytes of a node. `largest` is the largest gradient that it receives or returns."""
    if name == "Mul":  # a full product for each operand that was broadcast, or a cast of a mask
        return largest * max(len(output_sizes) - output_sizes.count(largest), len(output_sizes) == 1)
    copies = is_expanded and name not in _VIEWS and name != "Add"  # a kernel may require a dense gradient
    return largest * max(_TEMPORARIES.get(name, _OTHER_TEMPORARIES), copies)


def _estimate_staging_bytes(incoming_bytes: int, output_sizes: list[int]) -> int:
    """CUDA sums a thousand rows or more, as for a bias's gradient, through a buffer that can exceed its input."""
    is_reduced = any(0 < 1000 * nbytes <= incoming_bytes for nbytes in output_sizes)
    return min(4 * incoming_bytes, _MAX_STAGING_BYTES) * is_reduced


class _BackwardSimulation:
    """A step that differs from every earlier one runs this, so it is optimized for speed."""

    def __init__(
        self, topology: Topology, live_outputs: Sequence[bool], device_list: Sequence[torch.device], repeated: set[int]
    ) -> None:
        self.nodes, self.live_outputs, self.repeated = topology.nodes, tuple(live_outputs), repeated
        self.device_indices = {device: index for index, device in enumerate(device_list)}
        self.roots = [root for root, is_live in zip(topology.roots, live_outputs) if is_live]
        self.reachable = topology.find_reachable(self.roots)
        self.dependency_counts = Counter([target for node in self.reachable for target, _ in self.nodes[node].edges])
        self.input_buffers: defaultdict[int, dict[int, _Gradient]] = defaultdict(dict)
        # The last entry is for the devices that have no budget.
        self.live_bytes, self.parameter_bytes = [0] * (len(device_list) + 1), [0] * (len(device_list) + 1)
        # #: Flattened. Per event: sequence number, device and bytes of the estimate, start bytes, peak bytes,
        # `parameter_bytes`.
        self.events: list[int] = []

    def run(self, sequence_numbers: Sequence[int]) -> Gradients:
        for node, slot in self.roots:
            if not self.dependency_counts[node] and slot not in self.input_buffers[node]:
                self.input_buffers[node][slot] = self._allocate(*self._get_size(node, slot))
        incoming_bytes, device_count = np.array(self.live_bytes[:-1], np.int64), len(self.live_bytes)
        for number, node in sorted([(-self.nodes[node].number, node) for node in self.reachable]):
            if number <= 0:
                self._visit(node)
        self._add_event(-1, 0, 0, self.live_bytes)
        table = np.array(self.events, np.int64).reshape(-1, 3 + 3 * device_count).T
        numbers, estimated = table[0], (table[1] % device_count == np.arange(device_count - 1)[:, None]) * table[2]
        start, peak, parameter_bytes = table[3:].reshape(3, device_count, -1)[:, :-1]
        unused = {node.number for node in self.nodes}.difference(numbers.tolist())
        skipped = {node for node, number in enumerate(sequence_numbers) if number in unused}
        repeated = frozenset(node for node, number in enumerate(sequence_numbers) if number in self.repeated) - skipped
        events = numbers, start, peak, estimated, parameter_bytes
        return Gradients(self.live_outputs, skipped, sequence_numbers, *events, incoming_bytes, repeated, start[:, -1])

    def _get_size(self, node: int, slot: int) -> tuple[int, int]:
        """The device index and the bytes of one of the gradients that a node receives."""
        sizes = self.nodes[node].sizes
        return (self.device_indices.get(sizes[slot][0], -1), sizes[slot][1]) if slot < len(sizes) else (-1, 0)

    def _allocate(self, device: int, nbytes: int) -> _Gradient:
        self.live_bytes[device] += nbytes
        return _Gradient(device, nbytes)

    def _release(self, gradient: _Gradient) -> None:
        gradient.user_count -= 1
        if not gradient.user_count:
            self.live_bytes[gradient.device] -= gradient.nbytes

    def _add_event(self, number: int, device: int, estimated_bytes: int, start_bytes: list[int]) -> None:
        self.events += (number, device, estimated_bytes, *start_bytes, *self.live_bytes, *self.parameter_bytes)

    def _visit(self, index: int) -> None:
        node, start_bytes, inputs = self.nodes[index], self.live_bytes[:], [*self.input_buffers.pop(index, {}).values()]
        name, is_expanded = node.name, any([gradient.is_expanded for gradient in inputs])
        reshapes = name in _SAME_SIZE_VIEWS and len(node.sizes) == 1 and (name == "Add" or not is_expanded)
        device, largest = 0, 0
        for input_device, nbytes in node.sizes:
            if nbytes > largest:
                device, largest = self.device_indices.get(input_device, -1), nbytes
        outputs, output_sizes = [], []
        for target, slot in node.edges:
            target_device, nbytes = self._get_size(target, slot)
            if inputs and (name in _VIEWS or (reshapes and nbytes == node.sizes[0][1])):
                inputs[0].user_count += 1
                inputs[0].is_expanded |= name == "Sum"
                outputs.append(inputs[0])
            else:
                outputs.append(self._allocate(target_device, nbytes))
            output_sizes.append(nbytes)
            if nbytes > largest:
                device, largest = target_device, nbytes
        if node.workspace is None:
            estimated_bytes = _estimate_temporaries(name, largest, output_sizes, is_expanded)
            if name in _BROADCASTING and node.sizes and node.sizes[0][0].type == "cuda":
                estimated_bytes += _estimate_staging_bytes(node.sizes[0][1], output_sizes)
            self._add_event(node.number, device, estimated_bytes, start_bytes)
        else:
            workspace = self._allocate(device, node.workspace)
            self._add_event(node.number, device, 0, start_bytes)
            self._release(workspace)
        for gradient in () if node.number in self.repeated else inputs:  # its second run needs them
            self._release(gradient)
        for (target, slot), gradient in zip(node.edges, outputs):
            self._accumulate(node.number, target, slot, gradient)

    def _accumulate(self, number: int, target: int, slot: int, gradient: _Gradient) -> None:
        input_buffers = self.input_buffers[target]
        if slot in input_buffers:  # the sum may or may not reuse one of its terms
            device, nbytes = self._get_size(target, slot)
            self._add_event(number, device, nbytes, self.live_bytes)
            self._release(input_buffers[slot])
            self._release(gradient)
            gradient = self._allocate(device, nbytes)
        input_buffers[slot] = gradient
        if self.nodes[target].accumulates:
            self.dependency_counts[target] -= 1
            if not self.dependency_counts[target]:
                device, nbytes = self._get_size(target, 0)
                is_copied = gradient.user_count > 1 or gradient.nbytes != nbytes  # or cast to `grad_dtype`
                self._add_event(number, device, nbytes * is_copied, self.live_bytes)
                self._release(gradient)
                self.parameter_bytes[device] += nbytes
