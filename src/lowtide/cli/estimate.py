"""Records one shape-only forward, and plans it with the same trace and planner that `fit` uses."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _torch, devices
from ..bench.workload import Workload
from ..fitting.budget import Budget
from ..fitting.outputs import find_outputs
from ..fitting.result import StepResult
from ..fitting.tiling import RETRY_DIVISOR, create_tiler
from ..integrations import adapt_forward
from ..integrations.checkpoints import suppress_notice
from ..memory.step import LossMemory
from ..memory.tracker import STORAGE_TRACKER
from ..offload.manager import OffloadSettings
from ..optim.planner import get_activation_bytes
from ..planner.graph import Bytes, Placement
from ..profiling.builder import Forward, create_profile
from ..profiling.gradients import trace_gradients
from ..profiling.layout import ModelLayout
from ..profiling.origins import get_calling_line
from ..profiling.profile import Conditions, Profile
from ..profiling.timings import Timings
from ..profiling.topology import create_topology
from ..runtime.policy import Policy
from ..runtime.step import Step
from ..runtime.store import ValueStore
from ..sizes import MIB
from ..tiling.tiler import Tiler, Tiling
from ..tiling.tiles import Program
from ..trace.builder import TraceBuilder
from ..trace.operator_info import OPERATOR_INFOS
from ..trace.values import Op, Value
from .baselines import estimate_checkpointing_peak
from .cost_model import NominalOffloadManager, Rates
from .footprint import Footprint, compute_footprint, compute_streamed_footprint, count_tensor_bytes
from .job import Job
from .quantization import count_parameters
from .shape_only import AsOnAccelerator, ShapeOnlyMode
from .sources import open_source

CPU = devices.CPU
VARIANTS = ("plain", "checkpointing", "lowtide")
_CUBLAS_WORKSPACE_BYTES = 32 * MIB  # on recent GPUs


class Estimator:
    """Estimates a job's step at any size. The optimizer state is allocated, as in every step after the first."""

    def __init__(self, job: Job, offload: OffloadSettings, exact: bool) -> None:
        self._job, self._exact, self._shape_only = job, exact, ShapeOnlyMode()
        self.rates, self.offload_manager = Rates.for_device(job.target), NominalOffloadManager(offload, job.target)
        self._trace_cached = functools.cache(self._trace_step)
        with self._shape_only:
            self.source = open_source(job, CPU)
            workload = self.source.create_workload(self.source.batch, self.source.seq)
            model, blocks = workload.model, workload.blocks(workload.model)
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            with _track_peak() as increase:
                optimizer = job.make_optimizer(trained)
        self.architecture, self.parameters = type(model).__name__, count_parameters(model)
        self.trained = sum(parameter.numel() for parameter in trained)
        self._block_names = {name for name, module in model.named_modules() if module in blocks}
        state_bytes = count_tensor_bytes([*optimizer.state.values()]) if optimizer else 0
        if job.optimizer == "adamw-8bit":
            state_bytes = sum(map(_count_8bit_state_bytes, trained))
        #: Without lowtide.
        self.baseline = baseline = compute_footprint(job, model, blocks, state_bytes)
        self._footprint = compute_streamed_footprint(model) if job.stream else baseline
        update_bytes = increase[0] // (job.fsdp or 1) if optimizer else baseline.gradients + baseline.state
        #: The peak of `optimizer.step()` without lowtide, which divides it to fit the budget.
        self.optimizer_peak = None if job.optimizer == "none" else baseline.weights + update_bytes
        self._min_footprint = self._footprint
        if optimizer and offload.backend and devices.has_dedicated_memory(job.target):
            limit = offload.host_limit if offload.backend != "disk" else None
            resident_bytes = 0 if limit is None else max(self._footprint.state - limit, 0)
            self._min_footprint = dataclasses.replace(self._footprint, state=resident_bytes)

    def estimate_step(self, batch: int | None, seq: int | None, budget: Budget, nbytes: int) -> StepResult:
        """The step planned within `nbytes`, or for its lowest peak if it cannot fit."""
        if budget.form == "min":
            return self._plan_lowest(self._trace_tiled(batch, seq, None))
        # As in `fit`: the first step has no optimizer state, and if its tiles do not fit the next has smaller ones.
        available_bytes = nbytes - self._footprint.weights - self._trace_cached(batch, seq, False, None).input_bytes
        for tiler_bytes in (available_bytes, (available_bytes - self._min_footprint.state) // RETRY_DIVISOR, 0):
            result = self._plan_step(self._trace_tiled(batch, seq, tiler_bytes), nbytes)
            if result.predicted[0] <= nbytes:
                break
        else:
            result = self._plan_lowest(self._trace_tiled(batch, seq, 0))
        return dataclasses.replace(result, budget=budget, budgets=_to_array(nbytes))

    def estimate_plain_step(self, batch: int | None, seq: int | None) -> StepResult:
        return self._create_result(self._trace_cached(batch, seq, False, None), self.baseline)

    def estimate_peak(self, batch: int | None, seq: int | None, variant: str) -> int:
        """The step's peak for one of `VARIANTS`. For lowtide, the lowest that it can reach."""
        if variant == "lowtide":
            step = self._trace_tiled(batch, seq, 0)
            return int(self._create_result(step, self._min_footprint).predicted[0])
        result = self.estimate_plain_step(batch, seq)
        if variant == "checkpointing":
            return estimate_checkpointing_peak(result, self._block_names)
        return int((result.external_bytes + result.plan_entry.plain)[0])

    def get_offloaded_state_bytes(self, result: StepResult) -> int:
        return self._footprint.state - int(result.persistent_bytes["optimizer state"][0])

    def _plan_lowest(self, step: _TracedStep) -> StepResult:
        """The fastest of the plans that have the lowest peak."""
        lowest = self._create_result(step, self._min_footprint)
        fastest = self._create_result(step, self._min_footprint, int(lowest.predicted[0]))
        return min((lowest, fastest), key=lambda result: (result.predicted[0], result.plan_entry.solution.seconds))

    def _plan_step(self, step: _TracedStep, nbytes: int) -> StepResult:
        """Optimizer state stays on the device as far as `fit` would leave it there."""
        footprint = self._min_footprint
        if footprint.state < self._footprint.state:
            entry = self._create_result(step, footprint).plan_entry
            activation_bytes = int(get_activation_bytes(entry, self._job.accumulate)[0])
            spare_bytes = nbytes - footprint.weights - footprint.gradients - step.input_bytes - activation_bytes
            state_bytes = max(min(spare_bytes, self._footprint.state), footprint.state)
            footprint = dataclasses.replace(footprint, state=state_bytes)
        return self._create_result(step, footprint, nbytes)

    def _create_result(self, step: _TracedStep, footprint: Footprint, nbytes: int | None = None) -> StepResult:
        """With the fastest plan within `nbytes`, or the lowest if that is None."""
        profile = footprint.adjust_profile(step.profile)
        persistent_bytes = {
            "weights": _to_array(footprint.weights),
            "gradients": _to_array(footprint.gradients * footprint.accumulates),
            "optimizer state": _to_array(footprint.state),
        }
        external_bytes = _to_array(step.input_bytes) + sum(persistent_bytes.values())
        conditions = Conditions(
            None if nbytes is None else nbytes - external_bytes,
            unallocated_grad_bytes=footprint.gradients - persistent_bytes["gradients"],
            margin_bytes=_to_array(0),
            tolerance_bytes=_to_array(0),
            later_forward_count=0,
            gathered=footprint.gathered + _CUBLAS_WORKSPACE_BYTES * (self._job.target.type == "cuda"),
        )
        plan = profile.plan_lowest if nbytes is None else profile.plan
        entry = plan(conditions, Timings(), self.offload_manager)
        settings = Budget("min"), self.offload_manager.settings, _to_array(0)
        return StepResult(*settings, persistent_bytes, external_bytes, profile, entry, exact=self._exact)

    def _trace_tiled(self, batch: int | None, seq: int | None, available_bytes: int | None) -> _TracedStep:
        if not self._exact and (step := self._trace_cached(batch, seq, True, available_bytes)).profile.tiling.deferred:
            return step
        return self._trace_cached(batch, seq, False, None)

    def _trace_step(self, batch: int | None, seq: int | None, tiled: bool, available_bytes: int | None) -> _TracedStep:
        """If `tiled`, the step is tiled for `available_bytes`; None means "min"."""
        target, footprint = self._job.target, self._footprint
        with self._shape_only:
            workload = self.source.create_workload(batch, seq)
            model, tiler, input_bytes = workload.model, None, count_tensor_bytes(workload.args, workload.batch)
            names = {id(module): name for name, module in model.named_modules()}
            if tiled:
                tiler = create_tiler(
                    ModelLayout.inspect(list(model.modules()), [CPU]),
                    [CPU],
                    _to_array(footprint.weights + input_bytes),
                    _to_array(footprint.gradients),
                    None if available_bytes is None else _to_array(available_bytes),
                    weight_storage_ids={id(t.untyped_storage()) for t in (*model.parameters(), *model.buffers())},
                )
            with AsOnAccelerator() if target != CPU else contextlib.nullcontext():
                profile = _trace(workload, _KeepAll(names, self.rates, self._shape_only), tiler, target != CPU)
        profile.devices = [target]
        return _TracedStep(profile, input_bytes)


class _TracedStep(NamedTuple):
    profile: Profile
    input_bytes: int


class _KeepAll(Policy):
    def __init__(self, names: Mapping[int, str], rates: Rates, shape_only: ShapeOnlyMode) -> None:
        self._names, self._rates, self._shape_only = names, rates, shape_only

    def keeps_output(self, store: ValueStore, value: Value) -> bool:
        return False

    def execute(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(program := args[0], Program):  # tiles bypass dispatch modes, so they must not run
            result = self._shape_only.create_outputs(program.allocate_outputs, args[1:])
            op.seconds = self._rates.estimate_tiled_seconds(program.row_count, args[1:])
        else:
            result = op.func(*args, **kwargs)
            op.seconds = self._rates.estimate_seconds(OPERATOR_INFOS[id(op.kind)], args, result)
        op.module, op.line = self._names.get(id(_torch.get_calling_module())), get_calling_line()
        return result

    def choose_placement(self, value: Value, source: bool) -> Placement | None:
        return Placement.KEEP if value.saves else None


def _trace(workload: Workload, policy: Policy, tiler: Tiler | None, is_accelerator: bool) -> Profile:
    def forward() -> Any:
        suppress_notice(workload.model)  # a function's model is a new one in every trace
        with adapt_forward(modules):  # as in `fit`, this disables the model's checkpointing
            return workload.forward(workload.model)

    usage, first_node = STORAGE_TRACKER[CPU], _torch.get_next_sequence_number()
    step, start = Step(TraceBuilder(), None, policy), usage.live
    # A deferred head runs in the loss, so with a tiler that is recorded too.
    modules = list(workload.model.modules())
    output = step.record((lambda: tiler.run(lambda: workload.loss(forward()), None, modules)) if tiler else forward)
    outputs = find_outputs(output, (), first_node)
    before_loss = usage.live - start - step.store.get_resident_bytes(CPU)
    with _track_peak() as in_loss:
        loss = output if tiler else workload.loss(output)
        if any(loss is output for output in outputs):  # the model computed the loss
            outputs = [loss]
        else:  # the backward of the caller's loss needs memory too
            seeds = torch.autograd.grad(loss, outputs, allow_unused=True)
            outputs = [output for output, seed in zip(outputs, seeds) if seed is not None]
            del seeds
    topology = create_topology(outputs, first_node, step.trace)
    for node in topology.nodes if is_accelerator else ():
        node.name = node.name.removesuffix("ForCpu")  # an accelerator's attention has other temporaries
    gradients = trace_gradients(topology, [True] * len(outputs), step.node_sequence_numbers, [CPU])
    # `fit` reserves memory for each sum of gradients, but the engine usually adds them in place.
    gradients.estimated_bytes[:, 1:] *= np.diff(gradients.event_sequence_numbers) != 0
    del output, outputs  # `loss` keeps the graph
    retained_bytes = _to_array(usage.live - start - step.store.get_resident_bytes(CPU)) + gradients.incoming_bytes
    loss_memory = LossMemory(np.maximum(before_loss + in_loss[0], retained_bytes), retained_bytes, _to_array(0))
    tiling = tiler.tiling if tiler else Tiling()
    return create_profile(
        step, [CPU], Forward((), {}, step.get_saved_values(), topology, tiling), gradients, loss_memory
    )


@contextlib.contextmanager
def _track_peak() -> Iterator[list[int]]:
    """Yields a list, to which it appends the block's peak increase in tracked bytes."""
    usage, increase = STORAGE_TRACKER[CPU], list[int]()
    start = usage.peak_bytes = usage.live
    yield increase
    increase.append(usage.peak_bytes - start)


def _count_8bit_state_bytes(parameter: torch.Tensor) -> int:
    """bitsandbytes' two moments, with a float32 scale per 256 elements. Those of a small parameter are float32."""
    count = parameter.numel()
    return 2 * (count + 4 * -(-count // 256)) if count >= 4096 else 8 * count


def _to_array(nbytes: int) -> Bytes:
    return np.array([nbytes], np.int64)
