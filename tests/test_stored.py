"""Files that the first release wrote still load, and train with plain PyTorch's bits."""

import functools
import json
import pickle
import sys

import pytest
import torch
from helpers import assert_identical, observe
from stored_models import DIRECTORY, build_model, run_step

import lowtide
from lowtide.serialization import pickles

pytestmark = pytest.mark.filterwarnings("error:lowtide")


def load_model(name):
    return torch.load(DIRECTORY / f"{name}-v1.pt", weights_only=False)


def build_plain_copy(model):
    plain = build_model()
    plain.load_state_dict(dict(zip(plain.state_dict(), model.state_dict().values(), strict=True)))
    return plain


def test_plan():
    model = build_model()
    expected = observe(build_plain_copy(model), run_step)
    assert_identical(observe(lowtide.fit(model, plan=DIRECTORY / "plan-v1-exact.json"), run_step), expected)
    assert lowtide.report(model).budget == "min"


def test_pickled_plan_writes_the_same_content(tmp_path):
    model = lowtide.fit(build_model(), "min")
    for _ in range(2):
        run_step(model)
    plan = lowtide.report(model).plan
    plan.save(tmp_path / "original.json")
    pickle.loads(pickle.dumps(plan)).save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads((tmp_path / "original.json").read_text())


def test_pickled_names_resolve_to_their_targets(monkeypatch):
    monkeypatch.setitem(pickles.PICKLED_NAMES, ("lowtide.removed.module", "OldName"), lowtide.OffloadModel)
    pickles.register_pickled_names()
    try:
        for (module_name, attribute_name), target in pickles.PICKLED_NAMES.items():
            assert pickle.loads(f"c{module_name}\n{attribute_name}\n.".encode()) is target
    finally:
        del sys.modules["lowtide.removed.module"], sys.modules["lowtide.removed"]


def test_fitted_model():
    model = load_model("fitted")
    expected = observe(build_plain_copy(model), run_step)
    assert_identical(observe(model, run_step), expected)
    assert lowtide.report(model).budget == "min"


def test_checkpointed_model():
    model, saved = load_model("checkpointed"), []
    expected = observe(build_plain_copy(model), run_step)
    assert_identical(observe(model, run_step), expected)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        model[0](torch.randn(16, 8))
    assert len(saved) == 1  # the block's input


@pytest.mark.parametrize("name", ["streamed", "offload-model"])
def test_streamed_model(accelerator, name):
    if accelerator.type != "sim":
        pytest.skip("the file names the simulated device")
    model, step = load_model(name), functools.partial(run_step, device=accelerator)
    results = []
    for each in (build_plain_copy(model).to(accelerator), model.to(accelerator)):
        torch.manual_seed(0)
        results.append([step(each), step(each), *(weight.grad for weight in each.parameters()), *each.buffers()])
    assert_identical(results[1], results[0])
    assert all(weight.is_cpu for weight in model.parameters())


def test_lightning_model():
    pytest.importorskip("lightning")

    def run_training_step(module):
        module.zero_grad()
        (loss := module.training_step(torch.randn(16, 8), 0)).backward()
        return loss

    model = load_model("lightning")
    expected = observe(build_plain_copy(model), run_step)
    assert_identical(observe(model, run_training_step), expected)
    assert len(lowtide.report(model).devices) == 1
