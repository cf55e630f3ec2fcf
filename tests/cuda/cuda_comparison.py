"""Compares a model's gradients under `fit` and `checkpoint` with plain PyTorch's, on an accelerator."""

import contextlib
import copy
import gc
import os
import subprocess
import sys

import pytest
import torch
from helpers import allocated, assert_identical, measure_allocator_peak
from torch import nn

import lowtide

HAS_CUDA = torch.cuda.is_available()
HALF = torch.bfloat16 if HAS_CUDA else torch.float32
SCALE = 8 if HAS_CUDA else 1  # multiplies batch sizes, since races need many thread blocks
WIDTH = 256 if HAS_CUDA else 64
STEP_COUNT = 3  # the first step measures, and later ones follow a plan
requires_cuda = pytest.mark.skipif(not HAS_CUDA, reason="requires CUDA")
in_each_mode = pytest.mark.parametrize("mode", ["min", "checkpoint"])


class Block(nn.Module):
    """Computes `x + down(tanh(function(up(x))))`, so that autograd saves a tensor derived from `function`."""

    def __init__(self, function, width=WIDTH):
        super().__init__()
        self.function, self.up, self.down = function, nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.function(self.up(x))))


def make_stack(function, device, depth=3, width=WIDTH, dtype=torch.float32):
    return nn.Sequential(*(Block(function, width) for _ in range(depth))).to(device, dtype)


def make_batch(device, *shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def copy_model(template):
    model = copy.deepcopy(template)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return model


def run_step(model, batch, context=contextlib.nullcontext):
    """Returns all gradients as one host tensor."""
    with context():
        loss = model(batch).float().square().mean()
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    local_parts = [gradient.to_local() if hasattr(gradient, "to_local") else gradient for gradient in gradients]
    flattened = torch.cat([part.cpu().float().flatten() for part in local_parts])
    model.zero_grad()
    return flattened


def run_steps(model, batch, context=contextlib.nullcontext):
    torch.manual_seed(2)  # once, so that a disturbed generator shows in later steps
    return torch.stack([run_step(model, batch, context) for _ in range(STEP_COUNT)])


def apply_mode(model, mode, **options):
    """`mode` is "checkpoint" or a budget. By default nothing is offloaded, so that operators are replayed."""
    if mode == "checkpoint":
        return lowtide.checkpoint_wrapper(model)
    return lowtide.fit(model, mode, exact=True, **{"offload": None, **options})


def assert_matches_plain(
    template, batch, mode, context=contextlib.nullcontext, wrap=lambda model: model, repeatable=True, **options
):
    """Bit for bit, or within 8 times plain PyTorch's run-to-run difference if its kernels are not `repeatable`."""
    expected = run_steps(wrap(copy_model(template)), batch, context)
    assert expected.isfinite().all() and expected.any()
    model = apply_mode(wrap(copy_model(template)), mode, **options)
    actual = run_steps(model, batch, context)
    if repeatable or not HAS_CUDA:
        assert_identical([actual], [expected])
    else:
        noise = (run_steps(wrap(copy_model(template)), batch, context) - expected).abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=max(8 * noise, 1e-5 * expected.abs().max().item()))
    return model


def assert_within_budget(model, batch, fraction, context=contextlib.nullcontext, **options):
    """The budget leaves `fraction` of what a plain step allocates. Plain steps run outside `context`."""
    run_step(model, batch)  # allocates library workspaces
    start = allocated(batch.device)
    budget = start + int(fraction * (measure_allocator_peak(batch.device, lambda: run_step(model, batch)) - start))
    lowtide.fit(model, budget, exact=True, **options)
    gc.collect()
    with context():
        peaks = [measure_allocator_peak(batch.device, lambda: run_step(model, batch)) for _ in range(STEP_COUNT)]
    assert max(peaks) <= budget, f"bytes over the budget in each step: {[peak - budget for peak in peaks]}"


def run_in_subprocess(function, *args):
    """Calls a module-level function in a new process, for failures that can invalidate the CUDA context."""
    code = f"from {function.__module__} import {function.__name__} as function; function(*{args!r})"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
