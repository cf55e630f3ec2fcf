"""The examples run, and have to recompute something to meet their budgets."""

import functools
import importlib.util
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import lowtide

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="the examples need a newer torch")


def run_example(rank, name, *args):
    with mock.patch.object(sys, "argv", [name, *args]), mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        if deepspeed := sys.modules.get("deepspeed"):
            deepspeed.utils.groups.mpu = None  # left set by an earlier pipeline
        names = runpy.run_path(str(EXAMPLES / f"with_{name}.py"))
    model = next(names[key] for key in ("model", "unet", "part", "trainer") if key in names)
    report = lowtide.report(model if isinstance(model, torch.nn.Module) else model.model)
    assert rank or report.total.recomputed + report.total.offloaded > 0


def needs(*libraries):
    missing = [library for library in libraries if not importlib.util.find_spec(library)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("trainer", marks=needs("peft", "datasets")),
        pytest.param("trl", marks=needs("trl")),
        pytest.param("accelerate", marks=needs("accelerate", "diffusers")),
        pytest.param("lightning", marks=needs("lightning")),
        pytest.param("timm", marks=needs("timm")),
        "compile",
    ],
)
def test_example(name, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")  # it would find the simulated device
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # which is quick
    torch.compiler.reset()
    run_example(0, name)


@pytest.mark.parametrize(
    "command",
    [
        "parallelism fsdp",
        "pipelining gpipe",
        pytest.param("deepspeed pipeline", marks=needs("deepspeed")),
    ],
)
def test_example_on_two_ranks(rank_pair, command):
    rank_pair.run(run_example, *command.split())
