"""A plan that is saved and given back to `fit`."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_identical,
    assert_same_as_plain,
    interpolate_budget,
    measure_allocator_peak,
    tokens,
    train_step,
)
from torch import nn

import lowtide
from lowtide.attach import get_attachment
from lowtide.profiling.timings import Timings
from lowtide.trace.recorder import get_current_trace


def step(model):
    return train_step(model, tokens(next(model.parameters()).device))


def save(path, model, *args, steps=2, **options):
    lowtide.fit(model, *args, **options)
    for _ in range(steps):
        step(model)
    report = lowtide.report(model)
    report.plan.save(path)
    lowtide.remove(model)
    return report


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plans" / "plan.json"


@pytest.fixture
def forbid_measuring(monkeypatch):
    def forbid():
        monkeypatch.setattr(Timings, "measure", lambda *_: pytest.fail("an operator was timed"))
        monkeypatch.setattr(
            "lowtide.offload.manager.OffloadManager.get_transfer_cost", lambda *_: pytest.fail("the link was timed")
        )

    return forbid


@pytest.mark.parametrize("budget", ["20MiB", "min"])
def test_the_first_step_follows_the_saved_plan(path, budget, forbid_measuring):
    first = save(path, Transformer(), budget, exact=True)
    forbid_measuring()
    again = assert_same_as_plain(Transformer(), step, lambda model: lowtide.fit(model, plan=str(path)), steps=1)
    report = lowtide.report(again)
    assert (report.budget, report.modules, report.largest) == (first.budget, first.modules, first.largest)
    assert report.extra_seconds == first.extra_seconds > 0


def test_the_budget_holds_from_the_first_step(path, accelerator, forbid_measuring):
    model = Transformer().to(accelerator)
    budget = interpolate_budget(model, lambda: step(model), 0.4)
    first = save(path, model, budget, steps=3)  # the first defers calls, so the second has a profile of its own
    model.zero_grad()
    forbid_measuring()
    lowtide.fit(model, plan=path)
    assert measure_allocator_peak(accelerator, lambda: step(model)) <= budget
    assert lowtide.report(model).total == first.total
    lowtide.fit(model, budget * 11 // 10, plan=path).zero_grad()  # another plan needs the link's saved rate
    step(model)


def test_another_process_repeats_the_plan_and_can_save_it_again(path):
    first = save(path, Transformer(), "20MiB")
    code = f"""
import lowtide, helpers
model = lowtide.fit(helpers.Transformer(), plan={str(path)!r})
helpers.train_step(model, helpers.tokens("cpu"))
lowtide.report(model).plan.save({str(path)!r})
print(lowtide.report(model).total)"""
    before = json.loads(path.read_text())["plan"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, "-Werror::UserWarning", "-c", code], env=environment, capture_output=True)
    assert process.stdout.decode().strip() == str(first.total), process.stderr
    assert json.loads(path.read_text())["plan"]["libraries"].keys() == before["libraries"].keys()


def test_measurements_from_one_step_are_reused_for_another_budget(path, forbid_measuring):
    first = save(path, Transformer(), "20MiB", steps=1)
    forbid_measuring()
    model = lowtide.fit(Transformer(), "30MiB", plan=path)
    step(model)
    report = lowtide.report(model)
    assert first.total.kept < report.total.kept and 20 * MIB < report.devices[0].predicted <= 30 * MIB


def test_other_shapes_and_other_calls_are_measured(path):
    save(path, Transformer(), "20MiB")

    def run_longer_step(model):
        return train_step(model, tokens("cpu", 6, 160))

    model = assert_same_as_plain(Transformer(), run_longer_step, lambda model: lowtide.fit(model, plan=path))
    with pytest.warns(UserWarning, match="no step like this one"):
        step(model.eval())


def test_a_plan_that_keeps_everything_is_checked_before_it_is_trusted(path, accelerator):
    class Looped(nn.Linear):
        def forward(self, ids, _):
            x, self.recorded = ids[..., None].expand(-1, -1, 256).float(), get_current_trace() is not None
            for _ in range(self.iteration_count):
                x = super().forward(x).tanh()
            return x.sum()

    model, budget = Looped(256, 256).to(accelerator), allocated(accelerator) + 20 * MIB
    model.iteration_count = 2
    assert not save(path, model, budget, offload=None).total.recomputed
    lowtide.fit(model, plan=path)
    assert [(step(model), model.recorded)[1] for _ in range(2)] == [True, False]
    model.iteration_count = 40
    lowtide.fit(model, plan=path)
    assert all(measure_allocator_peak(accelerator, lambda: step(model)) <= budget for _ in range(2))


def test_tiles_are_repeated_at_their_own_budget_only(path):
    def build():
        torch.manual_seed(0)
        return Transformer(depth=1, vocabulary=8192, dropout=0)

    first = save(path, model := build(), "40MiB")
    step(again := lowtide.fit(build(), plan=path))
    assert first.tiled and lowtide.report(again).tiling == first.tiling
    assert_identical([p.grad for p in again.parameters()], [p.grad for p in model.parameters()])
    for options in ({"budget": "1GiB"}, {"budget": "1GiB", "exact": True}):
        with pytest.warns(UserWarning, match="the plan tiles"):
            assert_same_as_plain(build(), step, functools.partial(lowtide.fit, plan=path, **options))


@pytest.mark.filterwarnings("error:lowtide")
def test_a_file_from_the_first_release_loads():
    model = Transformer(depth=1, vocabulary=8192, dropout=0)
    lowtide.fit(model, plan=Path(__file__).parent / "stored/plan-v1.json")
    assert lowtide.verify(model, lambda: step(model)).rounded
    assert lowtide.report(model).devices[0].predicted <= 40 * MIB


def test_the_saved_directory_replaces_the_default(path, tmp_path):
    save(path, Transformer(depth=1), "min", offload="disk", offload_dir=tmp_path / "fast")
    for offload, directory in (("auto", tmp_path / "fast"), ("disk", tmp_path / "fast"), (None, None)):
        assert (
            get_attachment(
                lowtide.fit(Transformer(depth=1), offload=offload, plan=path)
            ).offload_manager.settings.directory
            == directory
        )


def test_a_model_that_trains_through_its_submodules(path, forbid_measuring):
    def call_blocks(model):
        model.blocks(torch.ones(8, 128, 64)).sum().backward()
        return lowtide.report(model)

    first = lowtide.fit(Transformer(), "min", exact=True)
    call_blocks(first).plan.save(path)
    forbid_measuring()
    model = lowtide.fit(Transformer(), plan=path)
    assert call_blocks(model).total.recomputed and get_attachment(model).exact


def test_a_restored_profile_lacks_nothing(path):
    model = lowtide.fit(Transformer(), "min")
    step(model)
    fitted_copy = lowtide.fit(Transformer(), plan=lowtide.report(model).plan)
    step(fitted_copy)
    measured, restored = (get_attachment(each).last_result.profile for each in (model, fitted_copy))
    for name in ("shapes", "op_kinds", "modules", "nbytes", "operator_bytes", "forward_nodes", "origins", "tiling"):
        assert getattr(restored, name) == getattr(measured, name), name
    assert restored.graph.flow == measured.graph.flow and restored.topology == measured.topology


def test_a_file_survives_editors_and_formatters(path):
    save(path, Transformer(depth=1), "min")
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert lowtide.report(lowtide.fit(Transformer(depth=1), plan=path)).budget == "min"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: "[1, 2]", "not a lowtide plan"),
        (lambda text: text.replace('"version":1', '"version":2'), "format version 2"),
        (lambda text: text.replace('"nbytes":[', '"nbytes":[1'), "checksum"),
        (lambda text: text.replace('"needs"', '"kneads"'), "missing required field `needs`"),
        (lambda text: text.replace('"cpu"', '"cpv"'), "damaged"),
    ],
)
def test_a_damaged_file_raises(path, damage, cause):
    save(path, Transformer(depth=1), "min")
    path.write_text(damage(path.read_text()))
    model = Transformer(depth=1)
    with pytest.raises(lowtide.LowtideError, match=cause):
        lowtide.fit(model, plan=path)
    assert get_attachment(model) is None


def test_a_missing_or_foreign_plan_raises(path):
    with pytest.raises(lowtide.LowtideError, match="no plan yet"):
        lowtide.report(lowtide.fit(nn.Linear(2, 2))).plan.save(path)
    with pytest.raises(lowtide.LowtideError, match="No such file"):
        lowtide.fit(Transformer(), plan=path)
    save(path, Transformer(depth=1), "min")
    with pytest.raises(lowtide.LowtideError, match=r"another model: it has embed \(Embedding \[256, 64\]\).*32"):
        lowtide.fit(Transformer(depth=1, width=32), plan=path)
    with pytest.raises(lowtide.LowtideError, match=r"no more modules, where this one has blocks\.1"):
        lowtide.fit(Transformer(depth=2), plan=path)
    torch.save({"weight": torch.ones(2)}, path)
    with pytest.raises(lowtide.LowtideError, match="is no plan"):
        lowtide.fit(Transformer(depth=1), plan=path)


def test_a_large_file_of_another_kind_is_not_parsed(tmp_path, monkeypatch):
    dataset, weights = tmp_path / "dataset.json", tmp_path / "model.safetensors"
    dataset.write_text(json.dumps([{"a": 1.5}] * 100_000))
    weights.touch()
    os.truncate(weights, 257 * MIB)
    monkeypatch.setattr(json, "loads", lambda _: pytest.fail("the file was parsed"))
    for plan, cause in ((dataset, "not a lowtide plan"), (weights, "256 MiB"), ("~nouser/plan.json", "No such file")):
        with pytest.raises(lowtide.LowtideError, match=cause):
            lowtide.fit(nn.Linear(2, 2), plan=plan)
