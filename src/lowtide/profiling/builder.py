"""Creates a profile from a recorded step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..memory.step import LossMemory
from ..memory.tracker import STORAGE_TRACKER
from ..planner.graph import Graph
from ..runtime.step import Step
from ..tiling.tiler import Tiling
from ..trace.trace import Trace
from .gradients import Gradients
from .origins import Origins
from .profile import Profile, Shapes
from .topology import Topology


class Forward(NamedTuple):
    """What is known as a forward returns."""

    shapes: Shapes
    parameter_positions: dict[int, tuple[int, int]]  # by id: the first operator that reads it, and its value
    backward_nodes: list[list[int]]
    topology: Topology
    tiling: Tiling
    input_counts: Mapping[int, float] | None = None


def create_profile(
    step: Step, device_list: Sequence[torch.device], forward: Forward, gradients: Gradients, loss_memory: LossMemory
) -> Profile:
    trace, origins = step.trace.build(), Origins.from_step(step, forward.topology.ctx_values)
    graph, operator_bytes = _create_graph(step, trace, device_list, gradients)
    return Profile(
        devices=device_list,
        shapes=forward.shapes,
        parameter_positions=forward.parameter_positions,
        op_kinds=[op.kind for op in trace.operators],
        modules=[op.module for op in trace.operators],
        nbytes=[value.nbytes for value in trace.values],
        operator_bytes=operator_bytes,
        dynamic=trace.dynamic,
        forward_nodes=forward.backward_nodes,
        graph=graph,
        topology=forward.topology,
        gradients=gradients,
        loss_memory=loss_memory,
        origins=origins,
        tiling=forward.tiling,
        input_counts=forward.input_counts,
        op_signatures=[op.get_signature() for op in step.trace.ops],
    )


def _create_graph(
    step: Step, trace: Trace, device_list: Sequence[torch.device], gradients: Gradients
) -> tuple[Graph, list[list[int]]]:
    """The forward's graph, and the bytes that each operator allocates."""
    builder, device_indices = step.trace, {device: index for index, device in enumerate(device_list)}
    end, values = len(trace.operators), builder.values
    aligned = [
        STORAGE_TRACKER[v.device].align_size(v.nbytes) if v.device in device_indices and not v.external else 0
        for v in values
    ]
    creation_index = [min(max(value.creation_index, 0), end) for value in values]
    release_index = [end if value.release_index is None else value.release_index for value in values]
    value_devices = [device_indices.get(value.device, 0) for value in values]
    # A source that the caller holds as well is in the loss's `retained_bytes`, as lowtide cannot free it.
    size = [
        0 if builder.is_source(v) and v.data is not None and not step.store.is_exclusively_held(v) else nbytes
        for v, nbytes in zip(values, aligned)
    ]
    overwritten = [value.overwritten for value in values]
    allocated, freed, reused = np.zeros((3, len(device_list), end + 1), np.int64)
    indices, creations, releases, amounts, reuses = np.array(
        [value_devices, creation_index, release_index, aligned, overwritten], np.int64
    )
    np.add.at(allocated, (indices, creations), amounts)
    np.add.at(freed, (indices, releases), amounts)
    np.add.at(reused, (indices, releases), amounts * reuses)
    workspace = np.zeros_like(allocated)
    for index, op in enumerate(trace.operators):
        if op.workspace:
            workspace[allocated[:, index].argmax(), index] = op.workspace
    graph = Graph(
        flow=trace.create_flow(),
        backward_nodes=[
            [] if node in gradients.skipped_nodes else saved for node, saved in enumerate(step.get_saved_values())
        ],
        node_op_index=step.node_op_index,
        size=size,
        device=value_devices,
        creation_index=creation_index,
        release_index=release_index,
        overwritten=overwritten,
        is_replay_input=[value.is_replay_input for value in values],
        seconds=[op.seconds for op in trace.operators],
        workspace=[op.workspace for op in trace.operators],
        load=((allocated - freed).cumsum(1) + workspace)[:, :end],
        estimated_bytes=workspace[:, :end],
        streamed=frozenset(value.index for value in values if value.streamed and not builder.is_source(value)),
        functions=dict(trace.functions),
    )
    return graph, np.maximum(allocated - reused + workspace, 0).T.tolist()
