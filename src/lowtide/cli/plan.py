"""`lowtide plan`: whether a step would fit, at what cost, and how large it could be."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import devices
from ..bench.comparison import show_progress
from ..errors import LowtideError
from ..files import write_text
from ..fitting.budget import Budget
from ..fitting.result import StepResult
from ..offload.manager import OffloadSettings
from ..report import Report, layout, page, text
from ..report.describe import create_plain_timeline
from ..sizes import KIB, MIB, format_size
from .cost_model import HOST_RATE
from .estimate import VARIANTS, Estimator
from .job import Job

_MAX_BATCH, _MAX_LENGTH, _SEQ_STEP = 1 << 16, 1 << 20, 64


@dataclass
class Estimate:
    """In bytes, and estimated except `measured`. That is keyed by variant, and `largest` by size and variant."""

    model: str
    architecture: str
    device: str
    batch: int | None
    seq: int | None
    parameters: int
    trained_parameters: int
    budget: int | None
    fits: bool
    fits_plain: bool
    fits_checkpointing: bool
    peak: int
    plain_peak: int
    checkpointing_peak: int
    lowest_peak: int
    recommended_budget: int | None  # if it does not fit
    optimizer_peak: int | None  # of `optimizer.step()` without lowtide
    host_bytes: int  # what lowtide offloads or streams
    largest: dict[str, dict[str, int]] = field(default_factory=dict)
    measured: dict[str, int | str] = field(default_factory=dict)  # a peak, or why there is none
    estimated: bool = True


def run(options: argparse.Namespace) -> str:
    job, budget = Job.from_options(options), Budget.parse("auto" if options.budget is None else options.budget)
    offload = OffloadSettings.parse(options.offload, None, options.host_limit)
    if budget.form in ("auto", "share") and not job.is_device_available:
        raise LowtideError(f"This machine has no {job.device} to ask for its size. Give one, as in --budget 22GiB.")
    if job.stream and not devices.has_dedicated_memory(job.target):
        raise LowtideError(f"--stream needs a device with its own memory, but --device is {job.device}.")
    comparison = job.create_comparison() if options.measure else None
    nbytes = budget.get_bytes(job.target, 0)
    with show_progress(f"{job.model}: tracing a step"):
        estimator = Estimator(job, offload, options.exact)
        batch, seq = estimator.source.batch, estimator.source.seq
        step_result = estimator.estimate_step(batch, seq, budget, nbytes)
        report = Report(str(budget), step_result, estimated=True)
        points = report.tradeoff
    part = report.devices[0]
    part.plain, checkpointing_peak, lowest_peak = (estimator.estimate_peak(batch, seq, variant) for variant in VARIANTS)
    part.plain_timeline = create_plain_timeline(estimator.estimate_plain_step(batch, seq), 0)
    host_bytes = _add_transfers(report, estimator, step_result, job)
    optimizer_peak, fits = estimator.optimizer_peak or 0, part.budget is None or part.predicted <= nbytes
    estimate = Estimate(
        model=job.model,
        architecture=estimator.architecture,
        device=job.device,
        batch=batch,
        seq=seq,
        parameters=estimator.parameters,
        trained_parameters=estimator.trained,
        budget=part.budget,
        fits=fits,
        fits_plain=max(part.plain, optimizer_peak) <= nbytes,
        fits_checkpointing=max(checkpointing_peak, optimizer_peak) <= nbytes,
        peak=part.predicted,
        plain_peak=part.plain,
        checkpointing_peak=checkpointing_peak,
        lowest_peak=min(lowest_peak, part.predicted),
        recommended_budget=None if fits else step_result.create_budget_error(step_result.predicted).lowest,
        host_bytes=host_bytes,
        optimizer_peak=estimator.optimizer_peak,
    )
    if part.budget and not options.no_search:
        with show_progress(f"{job.model}: looking for the largest step that fits"):
            estimate.largest = _find_largest_sizes(estimator, nbytes)
    if comparison:
        comparison.add("plain", "plain", steps=2)
        comparison.add("checkpointing", "checkpoint", steps=2)
        settings = part.budget or "min", offload.backend, options.exact, offload.host_limit
        comparison.add("lowtide", "lowtide", *settings, steps=2)
        estimate.measured = {row.label: row.result.get("peak") or row.result["error"] for row in comparison.rows}
        part.measured = comparison.rows[-1].result.get("peak")
    report.notes.append(
        "These are estimates, from a forward that computes only shapes. "
        f"Times assume {estimator.rates}, with {estimator.offload_manager}."
    )
    preamble = _create_preamble(estimate, report, job, estimator.source.max_length)
    if options.html:
        write_text(options.html, page.render(report, points, preamble, is_document=True))
    if options.json:
        return json.dumps(dataclasses.asdict(estimate) | {"report": report.to_dict()})
    return text.render([*preamble, layout.create_budget_table(report, points), *text.create_blocks(report)])


def _add_transfers(report: Report, estimator: Estimator, step_result: StepResult, job: Job) -> int:
    """Add offloaded optimizer state and streamed weights to `report`. Returns all bytes that are not on the device."""
    part, baseline = report.devices[0], estimator.baseline
    part.offloaded_state = estimator.get_offloaded_state_bytes(step_result)
    if part.offloaded_state:  # its copies in the two directions overlap
        seconds = layout.format_seconds(part.offloaded_state / HOST_RATE)
        report.notes.append(f"Copying the offloaded state adds about {seconds} to each optimizer step.")
    if not job.stream:
        return part.offloaded_state + report.total.offloaded
    report.streamed = baseline.weights
    seconds = layout.format_seconds((2 + bool(report.replayed_operators)) * baseline.weights / HOST_RATE)
    report.notes.append(f"Copying the weights takes up to {seconds} in a step, and overlaps with its computation.")
    return baseline.weights + baseline.gradients + baseline.state + report.total.offloaded


def _find_largest_sizes(estimator: Estimator, budget: int) -> dict[str, dict[str, int]]:
    source, found = estimator.source, {}
    batch, seq, max_length = source.batch, source.seq, max(source.max_length or _MAX_LENGTH, source.seq or 0)

    def get_length(steps: int) -> int:
        return min(steps * _SEQ_STEP, max_length)

    def get_peak(size: str, variant: str, count: int) -> int:
        sizes: tuple[int | None, int | None] = (count, seq) if size == "batch" else (batch, get_length(count))
        peak = estimator.estimate_peak(*sizes, variant)
        if variant != "lowtide":
            return max(peak, estimator.optimizer_peak or 0)
        if budget < peak < budget * 3 // 2:  # for a budget, the planner goes further than it does for "min"
            return min(peak, int(estimator.estimate_step(*sizes, Budget("bytes", budget), budget).predicted[0]))
        return peak

    if batch:
        found["batch"] = {
            variant: find_largest_count(functools.partial(get_peak, "batch", variant), budget, batch, _MAX_BATCH)
            for variant in VARIANTS
        }
    if seq:
        start, cap = -(-seq // _SEQ_STEP), -(-max_length // _SEQ_STEP)
        found["seq"] = {
            variant: get_length(find_largest_count(functools.partial(get_peak, "seq", variant), budget, start, cap))
            for variant in VARIANTS
        }
    return found


def find_largest_count(get_peak: Callable[[int], int], budget: int, start: int, cap: int) -> int:
    """The largest count up to `cap` whose peak is within `budget`, or 0.

    Each evaluation takes a trace, and peaks are almost linear, so this uses the secant method before bisection.
    """
    low, high, count, samples = 0, max(cap, start) + 1, start, list[tuple[int, int]]()
    while high - low > 1:
        samples.append((count, peak := get_peak(count)))
        low, high = (count, high) if peak <= budget else (low, count)
        previous_count, previous_peak = samples[-2] if len(samples) > 1 else (0, 0)
        slope = (peak - previous_peak) / (count - previous_count)
        next_count = count + (budget - peak) / slope if slope > 0 else count * 8 if peak <= budget else 1
        count = int(min(next_count, count * 64)) if len(samples) < 8 else min((low + high) // 2, 2 * low + 1)
        count = max(low + 1, min(count, high - 1))
    return low


def _create_preamble(estimate: Estimate, report: Report, job: Job, max_length: int | None) -> list[text.Block]:
    sizes = [f"{name} {size:,}" for name, size in (("batch", estimate.batch), ("sequence", estimate.seq)) if size]
    trained = f" ({estimate.trained_parameters:,} trained)" * (estimate.trained_parameters != estimate.parameters)
    name = layout.escape_unprintable(estimate.model)
    model = f"{name}: {estimate.architecture} of {estimate.parameters:,} parameters{trained}"
    sizes += [f"on each of {job.fsdp:,} devices"] if job.fsdp else []
    lines = [", ".join([model, *sizes]), _format_summary_line(estimate, report, job)]

    def format_count(size: str, found: int) -> str:
        limit = (max_length or _MAX_LENGTH) if size == "seq" else _MAX_BATCH
        return f"{found:,}{' (the limit)' * (found == limit)}" if found else "none"

    rows = [["peak, estimated", *map(format_size, (estimate.plain_peak, estimate.checkpointing_peak, estimate.peak))]]
    if estimate.measured:
        rows.append(
            ["peak, measured", *(m if isinstance(m, str) else format_size(m) for m in estimate.measured.values())]
        )
    if estimate.optimizer_peak:
        rows.append(["optimizer.step(), estimated", *[format_size(estimate.optimizer_peak)] * 2, "within the peak"])
    if estimate.host_bytes:
        rows.append(["off the device, estimated", "-", "-", format_size(estimate.host_bytes)])
    for size, found in estimate.largest.items():
        label = "largest batch" if size == "batch" else "longest sequence"
        rows.append([f"{label}, estimated", *(format_count(size, found[variant]) for variant in VARIANTS)])
    headers = ("", "Plain PyTorch", "Checkpointing", "With lowtide")
    return ["\n".join(lines), layout.Table("Side by side", headers, "lrrr", rows)]


def _format_summary_line(estimate: Estimate, report: Report, job: Job) -> str:
    cost = f"about {layout.format_slowdown(report, report.extra_seconds)} on a step{', with tiling' * report.tiled}"
    if estimate.budget is None:
        return f"Estimate: the lowest peak is {format_size(estimate.peak)}. With that as the budget, it costs {cost}."
    if estimate.recommended_budget:
        unit, unit_name = (KIB, "KiB") if estimate.recommended_budget % MIB else (MIB, "MiB")
        changes = [
            f'raise the budget to "{estimate.recommended_budget // unit}{unit_name}"',
            *_list_changes(report, job),
        ]
        return (
            f"Estimate: it does not fit in {format_size(estimate.budget)}. The lowest peak is "
            f"{format_size(estimate.peak)}. To fit, {'; or '.join(changes)}."
        )
    how = "as it is, without lowtide" if estimate.fits_plain else f"with lowtide, at {cost}"
    alternative = " Gradient checkpointing fits too." * (estimate.fits_checkpointing and not estimate.fits_plain)
    return f"Estimate: it fits in {format_size(estimate.budget)} {how}.{alternative}"


def _list_changes(report: Report, job: Job) -> list[str]:
    """The options that would lower a large part of the peak."""
    part = report.devices[0]
    large = {name for name, nbytes in part.at_peak.items() if nbytes > part.predicted // 10}
    has_host = devices.has_dedicated_memory(job.target)
    conditions = {
        "lower --batch or --seq": bool({"activations", "temporaries"} & large),
        "add --lora": "gradients" in large and not job.lora,
        "add --quantize 4bit": "weights" in large and bool(job.lora) and job.quantize != "4bit",
        "add --stream": "weights" in large and has_host and not job.fsdp,
        "shard over more devices with --fsdp": "weights" in large and has_host,
        "use --optimizer adamw-8bit": "optimizer state" in large and job.optimizer in ("adamw", "adamw-fused"),
    }
    return [change for change, applies in conditions.items() if applies]
