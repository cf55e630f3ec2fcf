"""One report for several models that share a budget."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from ..fitting.model_state import ModelState
from .document import Report


def create_group_report(model_states: Sequence[ModelState]) -> Report:
    """Each device is described at the highest of the models' peaks. Module names start with their model's class."""
    reports = [Report.from_model_state(state) for state in model_states]
    classes = [type(state.module).__name__ for state in model_states]
    names = [f"{name}[{index}]" if Counter(classes)[name] > 1 else name for index, name in enumerate(classes)]
    peaks = [max((part.predicted for part in report.devices), default=0) for report in reports]
    merged = Report(reports[0].budget, None)
    merged.tradeoff = reports[peaks.index(max(peaks))].tradeoff
    parts = sorted((part for report in reports for part in report.devices), key=lambda part: part.predicted)
    merged.devices = list({part.device: part for part in parts}.values())
    for name, report in zip(names, reports):
        qualified = {module: f"{name}.{module}".rstrip(".") for module in report.folded}
        merged.modules |= {qualified[module]: saved for module, saved in report.modules.items()}
        merged.module_seconds |= {qualified[module]: seconds for module, seconds in report.module_seconds.items()}
        merged.folded |= {qualified[module]: f"{name}.{folded}" for module, folded in report.folded.items()}
        for field in ("largest", "unfreed"):
            tensors = (dataclasses.replace(each, module=f"{name}.{each.module}") for each in getattr(report, field))
            setattr(merged, field, sorted([*getattr(merged, field), *tensors], key=lambda t: -t.nbytes * t.count))
        for field in ("total", "streamed", "replayed_operators", "extra_seconds", "plain_seconds"):
            setattr(merged, field, getattr(merged, field) + getattr(report, field))
        merged.tiled |= report.tiled
        merged.tiling += [f"{name}.{note}" for note in report.tiling]
        merged.notes += [note for note in report.notes if note not in merged.notes]
    return merged
