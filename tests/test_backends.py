"""Every entry point on a backend with few features, and on one that is first initialised inside the region.

A process registers its device once, so the tests run this file as a script.
"""

import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import MIB, allocated, assert_identical
from torch import nn

import lowtide

ENTRY_POINTS = ["fit", "checkpoint", "checkpoint_wrapper", "OffloadActivations"]
SIM = "sim:0"

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a process can have only one kind of accelerator")


class Noisy(nn.Module):
    """Its weight may be on the host, so that the forward is the first to touch the device."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 512))

    def forward(self, x):
        x, weight = x.to(SIM), self.weight.to(SIM)
        for _ in range(4):
            x = nn.functional.dropout((x * weight).sin() + torch.rand_like(x))
        return x.sum()


def train(entry, model_device):
    """The results of three steps, and the most bytes left on the device by a forward after the first."""
    model, context, outputs, retained_bytes = Noisy().to(model_device), contextlib.nullcontext(), [], []
    if entry == "fit":
        lowtide.fit(model, "min")
    elif entry == "checkpoint_wrapper":
        lowtide.checkpoint_wrapper(model, offload_to_cpu=True)
    elif entry == "OffloadActivations":
        context = lowtide.OffloadActivations()
    torch.manual_seed(0)
    assert model_device == SIM or entry is None or not torch.sim.is_initialized()
    for _ in range(3):
        model.zero_grad()
        with context:
            x = torch.randn(512, 512, device=model_device)
            loss = lowtide.checkpoint(model, x) if entry == "checkpoint" else model(x)
            del x
        retained_bytes.append(allocated(torch.device(SIM)))
        loss.backward()
        outputs += [loss.detach().cpu(), model.weight.grad.cpu(), torch.rand(2, device=SIM).cpu()]
    return outputs, max(retained_bytes[1:])


def check_entry_points(entries, model_device):
    results = {entry: train(entry, model_device) for entry in entries}
    expected, plain = train(None, model_device)
    for actual, _ in results.values():
        assert_identical(actual, expected)
    # fit's budget is for the model's own device
    limits = {"fit": plain / 2 if model_device == SIM else plain + MIB / 2, "checkpoint": 1.5 * MIB}
    excess = {
        entry: retained_bytes
        for entry, (_, retained_bytes) in results.items()
        if retained_bytes > limits.get(entry, MIB / 2)
    }
    assert not excess, f"bytes left on the device: {excess}"
    assert torch.sim.races() == []


def run_script(variant, *args):
    tests = Path(__file__).parent
    env = {**os.environ, "SIMDEV_MINIMAL": "0", "SIMDEV_LAZY": "0", variant: "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(lowtide.__file__).parents[1]), str(tests)])
    subprocess.run([sys.executable, __file__, *args], env=env, check=True, timeout=110)


def test_a_minimal_backend():
    run_script("SIMDEV_MINIMAL", SIM, *ENTRY_POINTS)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_device_first_initialised_inside_the_region(entry):
    run_script("SIMDEV_LAZY", "cpu", entry)


if __name__ == "__main__":
    import simdev  # noqa: F401

    gc.freeze()
    check_entry_points(sys.argv[2:], model_device=sys.argv[1])
