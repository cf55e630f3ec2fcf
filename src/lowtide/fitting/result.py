"""The result of a step, from which the report and `BudgetError` are created."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .. import devices
from ..errors import BudgetError
from ..integrations.huggingface import is_cache_source
from ..offload.manager import OffloadSettings
from ..planner.graph import Bytes
from ..profiling.profile import PlanEntry, Profile
from ..sizes import KIB, MIB, format_size
from .budget import Budget


@dataclass
class StepResult:
    """Arrays are by device."""

    budget: Budget
    offload: OffloadSettings
    budgets: Bytes
    persistent_bytes: dict[str, Bytes]  # weights, gradients and optimizer state
    external_bytes: Bytes  # everything that is on the device besides the step
    profile: Profile
    plan_entry: PlanEntry
    measured: Bytes | None = None
    exact: bool = False  # tiling was forbidden
    #: The part of `external_bytes` that was allocated after the forward, such as another backward's gradients.
    later_external_bytes: Bytes | None = None

    def get_external_curve(self) -> Bytes:
        """`external_bytes`, as [device, slot]."""
        curve = np.repeat(self.external_bytes[:, None], self.plan_entry.solution.curve.shape[1], 1)
        if self.later_external_bytes is not None:
            curve[:, : self.plan_entry.solver.graph.timeline.backward_start] -= self.later_external_bytes[:, None]
        return curve

    def _get_total_curve(self) -> Bytes:
        entry, curve = self.plan_entry, self.get_external_curve() + self.plan_entry.solution.curve
        if entry.conditions.later_forward_count and entry.conditions.limit is not None:
            # The reserve for later forwards is no prediction: they plan for what remains of the budget.
            loss_index = entry.solver.graph.loss_index
            excess = curve[:, loss_index] - self.budgets
            curve[:, loss_index] -= np.clip(excess, 0, entry.solver.graph.estimated_bytes[:, loss_index])
        return curve

    @property
    def predicted(self) -> Bytes:
        return np.asarray(self._get_total_curve().max(1))

    def _find_peak_slot(self, device_index: int) -> int:
        return int(self._get_total_curve()[device_index].argmax())

    def get_peak_breakdown(self, device_index: int) -> dict[str, int]:
        """The bytes on a device, by category, at the predicted peak."""
        plan_entry = self.plan_entry
        curve, load = plan_entry.solution.curve[device_index], plan_entry.solver.graph.load[device_index]
        slot = self._find_peak_slot(device_index)
        parts = {name: int(amount[device_index]) for name, amount in self.persistent_bytes.items()}
        other, gradient_bytes = (
            int(self.get_external_curve()[device_index, slot]) - sum(parts.values()),
            int(plan_entry.gradient_bytes[device_index, slot]),
        )
        parts["gradients"] = max(parts["gradients"] + min(other, 0), 0) + gradient_bytes
        parts["activations"] = int(curve[slot] - load[slot])
        parts["temporaries"] = int(load[slot]) - gradient_bytes
        parts["other tensors"] = max(other, 0)
        return parts

    def describe_peak_location(self, device_index: int) -> str:
        """The phase and the module at which the predicted peak occurs."""
        graph, modules = self.plan_entry.solver.graph, self.profile.modules
        slot = self._find_peak_slot(device_index)
        if slot == graph.loss_index:
            return "in the loss, after the forward"
        phase, op = "the forward", slot
        if slot > graph.loss_index:
            node = graph.timeline.get_node(slot)
            phase, op = "backward", min(graph.node_op_index[node], graph.loss_index - 1) if node >= 0 else -1
        return f"in {phase}, at {modules[op]}" if op >= 0 and modules[op] else f"in {phase}"

    def get_cache_bytes(self, device_index: int) -> int:
        """The size of the key-value cache that the forward creates, or 0 if that is an insignificant part of the peak.

        The cache references its tensors, so they can be neither dropped nor offloaded while it exists.
        """
        graph, lines, parts = self.profile.graph, self.profile.origins.lines, self.get_peak_breakdown(device_index)
        cache_ops = {op for op, line in enumerate(lines) if line and is_cache_source(line[0])}
        values = zip(self.profile.nbytes, graph.creation_index, graph.device)
        total = sum(nbytes for nbytes, op, value_device in values if op in cache_ops and value_device == device_index)
        return total if total > (parts["activations"] + parts["temporaries"]) // 20 else 0

    def create_budget_error(self, min_peak: Bytes, advice: Sequence[str] = ()) -> BudgetError:
        """The error for a budget that even this result's plan, the lowest, exceeds."""
        lowest = np.maximum(self.predicted, min_peak)
        device_index = int((lowest - self.budgets).argmax())
        device, parts = self.profile.devices[device_index], self.get_peak_breakdown(device_index)
        # With a slightly larger budget the step might not be tiled, and then take more than this one.
        suggested_bytes, suggested_text = _suggest_budget(
            lowest[device_index] * 104 // 100 if self.profile.tiling.tiles else lowest[device_index]
        )
        changes = [f'raise the budget to "{suggested_text}"']
        if cache_bytes := self.get_cache_bytes(device_index):
            changes.append(
                f"pass use_cache=False to the model, if nothing reads its key-value cache ({format_size(cache_bytes)})"
            )
        if parts["activations"] + parts["temporaries"] > lowest[device_index] // 10:
            changes.append("use a smaller batch with gradient accumulation, or shorter inputs")
            if self.offload.backend != "disk" and (
                self.offload.backend is None or not devices.has_dedicated_memory(device)
            ):
                changes.append(f'pass offload="{"host" if devices.has_dedicated_memory(device) else "disk"}"')
            if self.exact:
                changes.append("leave out exact=True, so that wide results such as logits can be tiled")
        if parts["weights"] + parts["gradients"] + parts["optimizer state"] > lowest[device_index] // 2:
            changes.append("train fewer parameters (LoRA), or use a smaller dtype or an optimizer with less state")
        is_streamable = devices.has_dedicated_memory(device) and not self.plan_entry.solver.graph.streamed
        if is_streamable and parts["weights"] + parts["gradients"] > lowest[device_index] // 2:
            changes.append(f'load the model on the CPU and pass stream_to="{device}"')
        if parts["other tensors"] > lowest[device_index] // 10:
            changes.append(
                "free other tensors on the device, such as the last step's outputs; "
                "or if another model in this step holds them, fit both with lowtide.fit([model, other_model])"
            )
        breakdown = ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in parts.items() if nbytes > 0)
        budget_text = str(self.budget) + (
            f" ({format_size(self.budgets[device_index])})" if self.budget.form == "share" else ""
        )
        untiled = "".join(f" At {note}." for note in self.profile.tiling.notes if "not tiled" in note)
        return BudgetError(
            f"This step cannot fit a budget of {budget_text} on {device}. The lowest peak it can reach is "
            f"{format_size(lowest[device_index])}, {self.describe_peak_location(device_index)}: {breakdown}.{untiled} "
            f"To fit, {'; or '.join(changes)}.{''.join(f' {sentence}' for sentence in advice)}",
            suggested_bytes,
        )


def create_loss_budget_error(
    budget: Budget, device_list: Sequence[torch.device], budgets: Bytes, peak: Bytes
) -> BudgetError:
    device_index = int((peak - budgets).argmax())
    suggested_bytes, suggested_text = _suggest_budget(peak[device_index])
    return BudgetError(
        f"This step cannot fit a budget of {budget} on {device_list[device_index]}. A second forward ran before the "
        "backward of the first one's loss, which then runs with all gradients allocated and would reach "
        f"{format_size(peak[device_index])}. To fit, call backward after each loss; or raise the budget to "
        f'"{suggested_text}"; or run a forward that needs no backward under torch.no_grad().',
        suggested_bytes,
    )


def _suggest_budget(peak: int) -> tuple[int, str]:
    """A sufficient budget and its text: `peak` rounded up, plus the margin that a plan adds."""
    unit, name = (MIB, "MiB") if peak > 20 * MIB else (KIB, "KiB")
    count = -(-int(peak * 1.011) // unit)
    return count * unit, f"{count}{name}"
