"""Converts a profile's dataclasses to and from their `plan_v1` structs. All arguments are positional."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from ..memory.step import LossMemory
from ..planner.graph import Bytes, Flow, Graph, Placement, Plan, TransferCost
from ..planner.solve import Solution
from ..profiling.gradients import Gradients
from ..profiling.origins import Origins
from ..profiling.profile import Conditions
from ..profiling.topology import Node
from ..tiling.tiler import Tiling
from . import plan_v1


def _decode_array(items: plan_v1.Vector | plan_v1.Matrix) -> Bytes:
    return np.array(items, np.int64)


def encode_flow(flow: Flow) -> plan_v1.Flow:
    return plan_v1.Flow(flow.producer, flow.reads, flow.writes)


def decode_flow(stored: plan_v1.Flow) -> Flow:
    return Flow(stored.producer, stored.reads, stored.writes)


def encode_graph(graph: Graph) -> plan_v1.Graph:
    return plan_v1.Graph(
        encode_flow(graph.flow),
        graph.backward_nodes,
        graph.node_op_index,
        graph.size,
        graph.device,
        graph.creation_index,
        graph.release_index,
        graph.overwritten,
        graph.is_replay_input,
        graph.seconds,
        graph.workspace,
        graph.load.tolist(),
        graph.estimated_bytes.tolist(),
        graph.streamed,
        graph.functions,
        graph.kernel_seconds,
    )


def decode_graph(stored: plan_v1.Graph) -> Graph:
    return Graph(
        decode_flow(stored.flow),
        stored.stages,
        stored.stage_op,
        stored.size,
        stored.device,
        stored.born,
        stored.died,
        stored.overwritten,
        stored.pinned,
        stored.seconds,
        stored.workspace,
        _decode_array(stored.load),
        _decode_array(stored.doubt),
        stored.fetched,
        stored.functions,
        stored.kernel_seconds,
    )


def encode_gradients(gradients: Gradients) -> plan_v1.Gradients:
    return plan_v1.Gradients(
        gradients.live_outputs,
        gradients.skipped_nodes,
        gradients.node_sequence_numbers,
        gradients.event_sequence_numbers.tolist(),
        gradients.start_bytes.tolist(),
        gradients.peak_bytes.tolist(),
        gradients.estimated_bytes.tolist(),
        gradients.parameter_bytes.tolist(),
        gradients.incoming_bytes.tolist(),
        gradients.repeated_nodes,
        gradients.pending_bytes.tolist(),
        gradients.measured_events,
    )


def decode_gradients(stored: plan_v1.Gradients) -> Gradients:
    return Gradients(
        stored.live,
        stored.skipped,
        stored.stages,
        _decode_array(stored.numbers),
        _decode_array(stored.before),
        _decode_array(stored.during),
        _decode_array(stored.doubt),
        _decode_array(stored.gained),
        _decode_array(stored.seeds),
        stored.again,
        _decode_array(stored.left),
        stored.measured_events,
    )


def encode_loss_memory(loss_memory: LossMemory) -> plan_v1.Turn:
    return plan_v1.Turn(
        loss_memory.peak.tolist(), loss_memory.retained_bytes.tolist(), loss_memory.estimated_bytes.tolist()
    )


def decode_loss_memory(stored: plan_v1.Turn) -> LossMemory:
    return LossMemory(_decode_array(stored.peak), _decode_array(stored.residue), _decode_array(stored.doubt))


def encode_origins(origins: Origins) -> plan_v1.Origins:
    return plan_v1.Origins(origins.lines, origins.types, origins.unreleasable)


def decode_origins(stored: plan_v1.Origins) -> Origins:
    return Origins(stored.lines, stored.types, stored.stuck)


def encode_tiling(tiling: Tiling) -> plan_v1.Tiling:
    return plan_v1.Tiling(
        tiling.deferred,
        tiling.choices,
        tiling.eager_gradients,
        tiling.saved_per_row,
        tiling.head_module,
        tiling.notes,
        tiling.peak_reduction_bytes,
        tiling.all_forced,
    )


def decode_tiling(stored: plan_v1.Tiling) -> Tiling:
    return Tiling(
        stored.deferred,
        stored.choices,
        stored.eager_gradients,
        stored.saved_per_row,
        stored.head_module,
        stored.notes,
        stored.spared,
        stored.all_forced,
    )


def encode_transfer_cost(link: TransferCost) -> plan_v1.Link:
    return plan_v1.Link(link.rate, link.cost, link.capacity, link.is_fallback)


def decode_transfer_cost(stored: plan_v1.Link) -> TransferCost:
    return TransferCost(stored.rate, stored.cost, stored.capacity, stored.scarce)


def encode_conditions(conditions: Conditions) -> plan_v1.Conditions:
    return plan_v1.Conditions(
        None if conditions.limit is None else conditions.limit.tolist(),
        conditions.unallocated_grad_bytes.tolist(),
        conditions.margin_bytes.tolist(),
        conditions.tolerance_bytes.tolist(),
        conditions.later_forward_count,
        conditions.gathered,
        conditions.reducing,
    )


def decode_conditions(stored: plan_v1.Conditions) -> Conditions:
    return Conditions(
        None if stored.limit is None else _decode_array(stored.limit),
        _decode_array(stored.absent),
        _decode_array(stored.slack),
        _decode_array(stored.pardon),
        stored.followers,
        stored.gathered,
        stored.reducing,
    )


def encode_plan(plan: Plan) -> plan_v1.Plan:
    return plan_v1.Plan(
        {value: placement.value for value, placement in plan.placements.items()},
        plan.resident_from,
        plan.fetches,
        plan.repeated_nodes,
        plan.retained_nodes,
    )


def decode_plan(stored: plan_v1.Plan) -> Plan:
    return Plan(
        {value: Placement(placement) for value, placement in stored.holds.items()},
        stored.due,
        stored.fetches,
        stored.again,
        stored.lasting,
    )


def encode_solution(solution: Solution) -> plan_v1.Solution:
    return plan_v1.Solution(encode_plan(solution.plan), solution.curve.tolist(), solution.replayed, solution.seconds)


def decode_solution(stored: plan_v1.Solution) -> Solution:
    return Solution(decode_plan(stored.plan), _decode_array(stored.curve), stored.replayed, stored.seconds)


def encode_node(node: Node) -> plan_v1.Node:
    sizes = [(str(device), nbytes) for device, nbytes in node.sizes]
    return plan_v1.Node(node.name, node.number, sizes, node.accumulates, node.workspace, node.edges)


def decode_node(stored: plan_v1.Node, device_map: Mapping[str, torch.device]) -> Node:
    sizes = [(device_map.get(device) or torch.device(device), nbytes) for device, nbytes in stored.sizes]
    return Node(stored.name, stored.number, sizes, stored.accumulates, stored.workspace, stored.edges)
