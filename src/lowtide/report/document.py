"""A report and its output formats. The renderers are imported on first use."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from typing import TYPE_CHECKING, Any

from ..errors import LowtideError
from ..files import write_text
from ..fitting.model_state import ModelState
from ..fitting.result import StepResult
from . import layout
from .describe import fill_facts, fill_optimizer_facts, solve_tradeoff
from .facts import Facts, Point

if TYPE_CHECKING:
    from ..serialization.saved_plan import SavedPlan

FORMAT = 1  # of the JSON. Fields may be added without a change to it.


class Report(Facts):
    """A model's latest step. It is empty until a backward has finished."""

    _model_state: ModelState | None = None

    def __init__(self, budget: str, result: StepResult | None, estimated: bool = False) -> None:
        super().__init__(budget, estimated=estimated)
        self._result = result
        if result:
            fill_facts(result, self)

    @classmethod
    def from_model_state(cls, model_state: ModelState) -> Report:
        report = cls(str(model_state.budget), model_state.last_result)
        report._model_state = model_state
        fill_optimizer_facts(model_state, report)
        return report

    @property
    def plan(self) -> SavedPlan:
        """What lowtide has measured and planned for the model so far, to `save` or to give to `fit`."""
        from ..serialization.saved_plan import SavedPlan

        if self._model_state is None:
            raise LowtideError("A copied report, or one of several models, has no plan. Call lowtide.report(model).")
        return SavedPlan.of(self._model_state)

    @functools.cached_property
    def tradeoff(self) -> list[Point]:
        """The plans that other budgets would give, lowest peak first. Solving them may take a few seconds."""
        return solve_tradeoff(self._result) if self._result else []

    def to_dict(self) -> dict[str, Any]:
        """Every field, and `tradeoff`, as JSON types."""
        fields = dataclasses.asdict(self) | {"tradeoff": [dataclasses.asdict(point) for point in self.tradeoff]}
        for part in fields["devices"]:
            part["device"] = str(part["device"])
        return {"format": FORMAT, **fields}

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns the JSON, and writes it to `path` if there is one."""
        return _write_optionally(json.dumps(self.to_dict()), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns one page that works offline, and writes it to `path` if there is one."""
        from . import page

        return _write_optionally(page.render(self, self.tradeoff, (), is_document=True), path)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled report, such as one sent between ranks, has the fields but not the model."""
        return vars(self) | {"tradeoff": self.tradeoff, "_result": None, "_model_state": None}

    def _repr_html_(self) -> str:
        from . import page

        return page.render(self, self.tradeoff, (), is_document=False)

    def __repr__(self) -> str:
        from . import text

        return text.render(text.create_blocks(self)) if self.devices else layout.format_empty(self)


def _write_optionally(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_text(path, text)
    return text
