"""`report`, `measure` and `verify`."""

import collections
import dataclasses
import inspect
import io
import json
import pickle
import re
import time

import pytest
import torch
from browser import render_page
from helpers import MIB, Transformer, assert_identical, measure_allocator_peak, tokens, train_step
from torch import nn

import lowtide


def test_the_report_adds_up_and_prints():
    model = Transformer()
    model.blocks = nn.Sequential(*model.blocks)
    model.blocks.add_module("[bold]last", model.blocks.pop(5))
    lowtide.fit(model, "20MiB")
    assert "No step has run" in str(lowtide.report(model))
    for _ in range(3):
        train_step(model, tokens("cpu"))
    report = lowtide.report(nn.Sequential(model))
    (part,) = report.devices
    assert sum(part.at_peak.values()) == part.predicted <= part.budget == 20 * MIB < part.plain
    assert report.total.recomputed == sum(saved.recomputed for saved in report.modules.values()) > 0
    assert sum(vars(report.modules["blocks.2.up"]).values()) == 8 * 128 * 256 * 4
    for words in ("budget 20.0 MiB", "predicted", "measured", "weights", "blocks.*.up", "blocks.[bold]last.up"):
        assert words in str(report)


def train_and_report(model, budget="20MiB", steps=2, device="cpu"):
    lowtide.fit(model.to(device), budget)
    for _ in range(steps):
        train_step(model, tokens(device))
    return lowtide.report(model)


def test_the_largest_tensors_name_their_line():
    report = train_and_report(Transformer())
    tensors = next(tensors for tensors in report.largest if tensors.module == "blocks.*.up")
    file, line = tensors.source.rsplit(":", 1)
    assert (tensors.operator, tensors.type, tensors.nbytes) == ("addmm", "float32[8, 128, 256]", MIB)
    assert file == inspect.getfile(Transformer) and "self.up(" in tensors.code
    assert f"addmm at helpers.py:{line}" in str(report)
    assert sum(report.module_seconds.values()) == pytest.approx(report.extra_seconds)


def test_tiling_and_what_prevented_it_are_shown():
    class NotRowWise(Transformer):
        def forward(self, ids, labels):
            return super().forward(ids).cumsum(1).mean()

    plain = train_and_report(Transformer(depth=1, vocabulary=8192), "auto")
    tiled, forced = (train_and_report(kind(depth=1, vocabulary=8192), "min") for kind in (Transformer, NotRowWise))
    assert tiled.tiled and not plain.tiled and tiled.to_dict()["tiling"] == tiled.tiling
    assert tiled.devices[0].plain == pytest.approx(plain.devices[0].plain, rel=0.15)
    for form in (str, lambda report: report.to_html()):
        assert "rows at a time" in form(tiled) and "may round differently" in form(tiled)
        assert "not tiled, as cumsum" in form(forced)
    with pytest.raises(lowtide.BudgetError, match="At head: not tiled, as cumsum"):
        train_and_report(NotRowWise(depth=1, vocabulary=8192), "20MiB")


def test_only_repeated_layers_are_folded():
    model = lowtide.fit(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))), "min")
    model(torch.ones(8)).sum().backward()
    assert set(lowtide.report(model).folded.values()) == {"*.0", "*.1"}


def test_each_unfreed_tensor_has_its_reason():
    class StoresOnCtx(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.x * gradient

    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).cos()
            scattered = hidden.index_put((torch.tensor([0, 0]),), torch.zeros(256))
            return StoresOnCtx.apply(scattered.sin().tanh()).sum(), hidden

    model = lowtide.fit(Model(256, 256), "min")
    for _ in range(2):
        loss, _hidden = model(torch.ones(256, 256))
        loss.backward()
    report = lowtide.report(model)
    reasons = {tensors.operator: tensors.fate for tensors in report.unfreed if tensors.nbytes > 1024}
    assert reasons == {"cos": "held by the caller", "tanh": "stored on ctx", "index_put": "not replayable"}
    assert "use ctx.save_for_backward" in " ".join(str(report).split())  # lines wrap at the terminal's width


def test_the_report_says_why_nothing_changed_and_when_a_step_was_measuring():
    assert "Plain training fits this budget" in str(train_and_report(Transformer(depth=1), "auto"))
    first = train_and_report(Transformer(), steps=1)
    timeline = first.devices[0].timeline
    assert "was being measured" in str(first) and min(timeline.levels) >= first.devices[0].at_peak["weights"]
    assert "was being measured" not in str(train_and_report(Transformer()))


def test_the_json_has_the_curves(tmp_path):
    report = train_and_report(Transformer())
    report.to_json(tmp_path / "report.json")
    fields = json.loads((tmp_path / "report.json").read_text())
    assert fields == report.to_dict() and fields["modules"] == dataclasses.asdict(report)["modules"]
    assert pickle.loads(pickle.dumps(report)).to_dict() == fields
    (part,), points = fields["devices"], fields["tradeoff"]
    assert (max(part["timeline"]["levels"]), max(part["plain_timeline"]["levels"])) == (
        part["predicted"],
        part["plain"],
    )
    assert [point["peak"] for point in points if point["chosen"]] == [part["predicted"]]
    assert points[0]["peak"] < part["predicted"] < points[-1]["peak"] == part["plain"]
    assert points[0]["extra_seconds"] > report.extra_seconds > points[-1]["extra_seconds"] == 0


def test_an_empty_report_takes_every_form(tmp_path):
    report = lowtide.report(lowtide.fit(nn.Linear(2, 2)))
    assert "No step has run" in report.to_html() and report.to_dict()["devices"] == []
    with pytest.raises(lowtide.LowtideError, match="Cannot write"):
        report.to_html(tmp_path)


def test_the_page_shows_in_a_browser_and_names_stay_text():
    pillow = pytest.importorskip("PIL.Image")
    name = "<img src=x onerror='alert(1)'>&amp;\x1b[31m{{7*7}}"
    model = Transformer()
    model.blocks.add_module(name, model.blocks.pop(5))
    report = train_and_report(model)
    assert "\x1b" not in str(report) and str(report).isascii() and "<img" not in report._repr_html_()

    dom, screenshot = render_page(report.to_html())
    assert "&lt;img src=x onerror='alert(1)'&gt;&amp;amp;\\x1b[31m{{7*7}}" in dom
    assert not re.search(r"<(img|script|link|iframe)|url\(|@import", dom)
    assert dom.count("<svg") == 2 and "helpers.py:" in dom
    pixels = pillow.open(io.BytesIO(screenshot)).convert("RGB")
    counts = {colour: count for count, colour in pixels.getcolors(1 << 24)}
    assert counts[0x2B, 0x7B, 0xD6] > 1000 and counts[0xE0, 0x70, 0x0B] > 100  # the plan's blue, the budget's orange


def test_reserved_and_allocated_memory_are_shown(accelerator):
    measure_allocator_peak(accelerator, lambda: None)
    report = train_and_report(Transformer(depth=2), "min", device=accelerator)
    assert report.devices[0].reserved >= report.devices[0].allocated > 0 and "reserved" in str(report)


def test_the_optimizers_peak_is_shown(accelerator):
    model = lowtide.fit(nn.Sequential(nn.Linear(512, 512), nn.GELU()).to(accelerator), "1GiB")
    optimizer, unrelated = torch.optim.AdamW(model.parameters()), torch.optim.SGD([torch.ones(1, requires_grad=True)])
    model(torch.ones(512, device=accelerator)).sum().backward()
    unrelated.step()
    assert lowtide.report(model).devices[0].optimizer_step is None
    peak = measure_allocator_peak(accelerator, optimizer.step)
    assert lowtide.report(model).devices[0].optimizer_step == peak > 4 * MIB
    assert "optimizer.step()" in str(lowtide.report(model))


def test_the_measured_peak_is_the_allocators(accelerator):
    model, ids = lowtide.fit(Transformer().to(accelerator), "min"), tokens(accelerator)
    assert (
        measure_allocator_peak(accelerator, lambda: train_step(model, ids)) == lowtide.report(model).devices[0].measured
    )


def test_measure_sees_a_tensor_that_is_gone_by_the_end(device):
    if device.type != "cpu":
        measure_allocator_peak(device, lambda: None)
    persistent = torch.ones(8 * MIB, dtype=torch.uint8, device=device)
    with lowtide.measure() as outer:
        temporary = torch.ones(64 * MIB, dtype=torch.uint8, device=device)
        time.sleep(0.05)
        del temporary
        with lowtide.measure() as inner:
            persistent.clone()
    assert outer.device == device and outer.start >= persistent.nbytes and outer.seconds >= 0.05
    assert outer.peak - outer.start == pytest.approx(64 * MIB, rel=0.05)
    assert inner.peak - inner.start <= 9 * MIB


@pytest.mark.parametrize("prepare", [lambda m: lowtide.fit(m, "min"), lambda m: lowtide.checkpoint_wrapper(m)])
def test_verify_passes_and_restores_state(device, prepare):
    model = prepare(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).to(device))
    before = [*(buffer.clone() for buffer in model.buffers()), torch.get_rng_state()]
    result = lowtide.verify(model, lambda: model(torch.randn(64, 8, device=device)).sum().backward())
    assert result and not result.unrepeatable and "bit-identical" in str(result)
    assert_identical([*model.buffers(), torch.get_rng_state()], before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_verify_names_what_differs():
    class ModeDependent(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if lowtide._torch.get_active_modes() else 1)

    model = lowtide.checkpoint_wrapper(ModeDependent(4, 4))
    with pytest.raises(lowtide.LowtideError, match="the gradient of weight differs"):
        lowtide.verify(model, lambda: model(torch.ones(4)).sum().backward())


def test_verify_raises_for_an_invalid_step():
    model, x = nn.Linear(4, 4), torch.ones(4)
    with pytest.raises(lowtide.LowtideError, match="did not go through lowtide"):
        lowtide.verify(model, lambda: model(x).sum().backward())
    lowtide.fit(model)
    with pytest.raises(lowtide.LowtideError, match="must call backward"):
        lowtide.verify(model, lambda: model(x))
    with pytest.raises(lowtide.LowtideError, match=r"must not call optimizer\.step"):
        lowtide.verify(model, lambda: (model(x).sum().backward(), torch.optim.SGD(model.parameters()).step()))
    with pytest.raises(lowtide.LowtideError, match="must be a function"):
        lowtide.verify(model, model(x).sum().backward())
    batches = iter(torch.randn(4, 4))
    with pytest.raises(lowtide.LowtideError, match="the same batch in every call"):
        lowtide.verify(model, lambda: model(next(batches)).sum().backward())
    with pytest.raises(lowtide.LowtideError, match="lazy layers"):
        lowtide.verify(lazy := lowtide.fit(nn.LazyLinear(4)), lambda: lazy(x).sum().backward())


def test_verify_compares_numbers_too():
    model, losses = lowtide.fit(nn.Linear(4, 4)), iter([1.0, 2.0, 2.0, 1.0])
    with pytest.raises(lowtide.LowtideError, match=r"result 0 of step\(\) differs"):
        lowtide.verify(model, lambda: model(torch.ones(4)).sum().backward() or {"loss": next(losses)})


def test_verify_restores_weights_that_the_forward_writes():
    model = lowtide.fit(nn.Sequential(nn.Embedding(9, 4, max_norm=0.1), nn.Linear(4, 4)), "min")
    model.register_buffer("expanded", torch.arange(4).expand(3, 4))
    before = model[0].weight.clone()
    assert not lowtide.verify(model, lambda: model(torch.arange(4)).sum().backward()).unrepeatable
    assert_identical([model[0].weight], [before])


def test_measure_counts_subclasses_and_names_a_missing_device():
    class Packed(nn.Parameter):
        pass

    with lowtide.measure("cpu") as before:
        weight = Packed(torch.ones(MIB))
    with lowtide.measure("cpu") as after:
        pass
    assert after.start - before.start == pytest.approx(weight.nbytes, rel=0.05)
    with pytest.raises(lowtide.LowtideError, match="Cannot measure on 'gpu'"):
        lowtide.measure("gpu")


def test_a_report_is_of_one_fitted_model():
    both = nn.ModuleDict({"generator": lowtide.fit(nn.Linear(2, 2), "min"), "critic": lowtide.fit(nn.Linear(2, 2))})
    with pytest.raises(lowtide.LowtideError, match="generator and critic"):
        lowtide.report(both)
    assert lowtide.report(lowtide.fit(both, "50%")).budget == "50%"


def test_a_narrow_terminal_breaks_names_only_at_dots_and_omits_small_rows(monkeypatch):
    def nest(module, names):
        return nest(torch.nn.Sequential(collections.OrderedDict({names[-1]: module})), names[:-1]) if names else module

    names = ["base_model", "language_model", "encoder_stack", "feed_forward", "projection_block"]
    wide = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1))
    model = torch.nn.Sequential(nest(wide, names), nest(torch.nn.Tanh(), ["negligible"]))
    lowtide.fit(model, "1GiB")(torch.randn(512, 64)).sum().backward()
    monkeypatch.setenv("COLUMNS", "70")
    output = str(lowtide.report(model))
    tables = output.partition("The plan for each module")[2]
    assert {tables.count(name) for name in names} == {tables.count(names[0])} != {0}
    assert "negligible" not in output and "optimizer state  " not in output
