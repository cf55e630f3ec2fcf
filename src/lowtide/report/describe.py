"""Fills a report's fields from a step's result."""

from __future__ import annotations

import linecache
import re
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import psutil

from .. import devices
from ..fitting.model_state import ModelState
from ..fitting.result import StepResult
from ..optim.registry import get_controllers
from ..planner.graph import Placement
from ..sizes import format_size
from .facts import DeviceReport, Facts, Point, Saved, Tensors, Timeline

_DISPOSITIONS = {Placement.KEEP: "kept", Placement.OFFLOAD: "offloaded", None: "recomputed"}
_MAX_TENSOR_GROUPS = 12
_MAX_DISTINCT_SIBLINGS = 8
# Fractions of the range from the lowest peak to plain's; the curve bends near the lowest.
_SHARES = (0.05, 0.12, 0.25, 0.4, 0.6, 0.8)


def _fold_module_names(modules: Collection[str]) -> dict[str, str]:
    """Maps each module to a name shared by repeated layers. The leaves of a short `Sequential` keep their own."""
    parents = {name[: dot.start()] for name in modules for dot in re.finditer(r"\.", name)}
    siblings = Counter(name.rpartition(".")[0] for name in modules)
    folded = {}
    for name in modules:
        repeats = name in parents or siblings[name.rpartition(".")[0]] > _MAX_DISTINCT_SIBLINGS
        folded[name] = re.sub(rf"(?<![^.])\d+(?=\.{'|$' * repeats})", "*", name) or "(model)"
    return folded


def fill_facts(result: StepResult, facts: Facts) -> None:
    graph, solution = result.plan_entry.solver.graph, result.plan_entry.solution
    placements = solution.plan.placements
    facts.devices = [
        _create_device_report(result, device_index, facts.estimated)
        for device_index in range(len(result.profile.devices))
    ]
    facts.folded = _fold_module_names(dict.fromkeys(module or "" for module in result.profile.modules))
    values = sorted(
        {*placements, *(value for backward_node in graph.backward_nodes for value in backward_node)} - graph.streamed
    )
    dispositions = {value: _DISPOSITIONS[placements.get(value)] for value in values if graph.size[value]}
    for value, disposition in dispositions.items():
        module, saved = (
            result.profile.modules[_get_producer_index(result, value)] or "",
            Saved(**{disposition: graph.size[value]}),
        )
        facts.modules[module] = facts.modules.get(module, Saved()) + saved
        facts.total += saved
    facts.streamed = sum(result.profile.nbytes[value] for value in graph.streamed)
    tiles, tiling = _find_tiled_operators(result), result.profile.tiling
    facts.tiled, facts.tiling = tiling.tiles, list(tiling.notes)
    for op in (*solution.replayed, *tiles):
        module = result.profile.modules[op] or ""
        facts.module_seconds[module] = facts.module_seconds.get(module, 0.0) + graph.seconds[op]
    facts.replayed_operators = len(solution.replayed) + len(tiles)
    facts.extra_seconds = solution.seconds + sum(graph.seconds[op] for op in tiles)
    # Backward takes one forward's time for the inputs' gradients, and one for those of the weights that train.
    trained = int(result.profile.gradients.parameter_bytes[:, -1].sum()) / max(
        int(result.persistent_bytes["weights"].sum()), 1
    )
    facts.plain_seconds = sum(graph.forward_seconds) * (2 + min(trained, 1))
    facts.largest = _group_tensors(result, facts, dispositions)[:_MAX_TENSOR_GROUPS]
    unreleasable = result.profile.origins.unreleasable
    facts.unfreed = _group_tensors(
        result, facts, {v: reason for v, reason in unreleasable.items() if placements.get(v) is not Placement.OFFLOAD}
    )
    facts.notes = _create_notes(result, facts)


def fill_optimizer_facts(model_state: ModelState, facts: Facts) -> None:
    controllers = get_controllers(model_state.state_planner)
    for part in facts.devices:
        part.optimizer_step = model_state.optimizer_monitor.peaks.get(part.device)
        part.offloaded_state = sum(controller.count_bytes(part.device, offloaded=True) for _, controller in controllers)
        if part.offloaded_state:
            part.offloaded_state_seconds = sum(controller.step_seconds for _, controller in controllers) or None
    for optimizer, controller in controllers if facts.devices else ():
        if restriction := controller.restriction:
            facts.notes.append(
                f"{type(optimizer).__name__} is left as it is, because {restriction}. Its state counts against the "
                "budget, but the temporaries of its step may exceed that."
            )


def solve_tradeoff(result: StepResult) -> list[Point]:
    """Plans from the lowest peak up to plain PyTorch's, with this step's tiling. Dominated plans are omitted."""
    solver, chosen = result.plan_entry.solver, result.plan_entry.solution
    lowest, plain = solver.solve_lowest_peak().peak, solver.plain.peak
    limits = [lowest + ((plain - lowest) * share).astype(np.int64) for share in (0, *_SHARES, 1)]
    solutions = [chosen, *map(solver.solve_fastest, limits)]
    tiling = sum(solver.graph.seconds[op] for op in _find_tiled_operators(result))
    points = [
        Point(int((result.external_bytes + s.peak).max()), s.seconds + tiling, not i) for i, s in enumerate(solutions)
    ]
    frontier: list[Point] = []
    for point in sorted(points, key=lambda point: (point.peak, point.extra_seconds)):
        if point.chosen or all(point.extra_seconds < other.extra_seconds for other in frontier):
            frontier.append(point)
    return frontier


def create_plain_timeline(result: StepResult, device_index: int) -> Timeline:
    solver, label = result.plan_entry.solver, "with tiling alone" if result.profile.tiling.tiles else "without lowtide"
    return Timeline(
        (result.external_bytes[device_index] + solver.plain.curve[device_index]).tolist(),
        solver.graph.timeline.loss_index,
        label,
    )


def _find_tiled_operators(result: StepResult) -> list[int]:
    """The tiled operators that backward recomputes under any plan."""
    return [op for op, func in enumerate(result.profile.op_kinds) if _get_operator_name(func) == "tiles"]


def _get_operator_name(func: object) -> str:
    return str(getattr(func, "__name__", func)).partition(".")[0]


def _create_device_report(result: StepResult, device_index: int, estimated: bool) -> DeviceReport:
    planned, device, external_bytes = (
        result.plan_entry,
        result.profile.devices[device_index],
        result.external_bytes[device_index],
    )
    solver, timeline = planned.solver, planned.solver.graph.timeline
    curve = planned.solution.curve[device_index].copy()
    if _was_planned_in_backward(result):  # draw the forward as if it had kept only what backward started with
        forward = slice(timeline.backward_start)
        curve[forward] = solver.evaluate(dict(planned.solution.plan.placements), None).curve[device_index, forward]
    part = DeviceReport(
        device,
        budget=None if result.budget.form == "min" else int(result.budgets[device_index]),
        plain=int(
            external_bytes
            + planned.plain[device_index]
            + result.profile.tiling.peak_reduction_bytes // len(result.external_bytes)
        ),
        predicted=int(result.predicted[device_index]),
        measured=None if result.measured is None else int(result.measured[device_index]),
        moment=result.describe_peak_location(device_index),
        at_peak=result.get_peak_breakdown(device_index),
        timeline=Timeline(
            (result.get_external_curve()[device_index] + curve).tolist(), timeline.loss_index, "with lowtide"
        ),
        plain_timeline=create_plain_timeline(result, device_index),
    )
    if not estimated and (counters := devices.get_allocator_counters(device)):
        part.allocated, part.reserved = counters.current, counters.reserved
    elif not estimated and device == devices.CPU:
        part.reserved = psutil.Process().memory_info().rss
    return part


def _was_planned_in_backward(result: StepResult) -> bool:
    return not result.plan_entry.solution.curve[:, : result.plan_entry.solver.graph.timeline.backward_start].any()


def _get_producer_index(result: StepResult, value: int) -> int:
    graph = result.profile.graph
    return min(graph.creation_index[value], graph.loss_index - 1)


def _group_tensors(result: StepResult, facts: Facts, dispositions: Mapping[int, str]) -> list[Tensors]:
    """The values in `dispositions`, grouped by equal fields, with the largest group first."""
    profile = result.profile
    groups: dict[tuple[object, ...], Tensors] = {}
    for value, disposition in dispositions.items():
        op = _get_producer_index(result, value)
        func, line = profile.op_kinds[op], profile.origins.lines[op]
        tensors = Tensors(
            facts.folded[profile.modules[op] or ""],
            _get_operator_name(func),
            profile.origins.types.get(value),
            profile.nbytes[value],
            disposition,
            source=f"{line[0]}:{line[1]}" if line else None,
            code=(linecache.getline(*line).strip() or None) if line else None,
            count=0,
        )
        groups.setdefault(tuple(vars(tensors).values()), tensors).count += 1
    return sorted(groups.values(), key=lambda tensors: -tensors.nbytes * tensors.count)


def _create_notes(result: StepResult, facts: Facts) -> list[str]:
    """Explanations for a peak that may be unexpected."""
    notes, part = [], max(facts.devices, key=lambda part: part.predicted)
    fixed = sum(part.at_peak.get(name, 0) for name in ("weights", "gradients", "optimizer state"))
    plain_fits = all(p.budget and p.plain <= p.budget for p in facts.devices)
    if facts.tiled:
        notes.append(
            "This step was tiled, so results may round differently from plain PyTorch's; exact=True forbids it. "
            "Other budgets are shown with the same tiles."
        )
    elif plain_fits:
        notes.append('Plain training fits this budget, so lowtide need not free anything. Try a lower one, or "min".')
    elif fixed > part.plain * 0.8:
        notes.append(
            f"Weights, gradients and optimizer state take {format_size(fixed)}, which leaves little to recompute. "
            "LoRA, a smaller dtype or an optimizer with less state would save more."
        )
    if not plain_fits and (cache_bytes := sum(map(result.get_cache_bytes, range(len(facts.devices))))):
        notes.append(
            f"The forward creates a key-value cache of {format_size(cache_bytes)}, which lowtide cannot free. "
            "If nothing reads it, pass use_cache=False to the model."
        )
    if _was_planned_in_backward(result):
        notes.append(
            "This step was being measured, or had less memory available than its plan expected, so it may have "
            "kept fewer activations than it could. Report again after the next step."
        )
    return notes
