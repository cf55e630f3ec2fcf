"""Backward sees a write through `.data` to an offloaded tensor, as it does in plain PyTorch."""

import pytest
import torch
from helpers import assert_identical
from torch import nn

import lowtide


def run_plain(module, x):
    return module(x)


def run_offloaded(module, x):
    with lowtide.OffloadActivations():
        return module(x)


def run_wrapped(module, x):
    return lowtide.checkpoint_wrapper(module, offload_to_cpu=True)(x)


def run_checkpoint_offloaded(module, x):
    with lowtide.OffloadActivations():
        return lowtide.checkpoint(module, x)


def compute_gradients(run, device, successor, is_alias):
    torch.manual_seed(0)
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(2))).to(device)
    hidden = run(blocks[0], torch.randn(64, 32).to(device))
    alias = hidden.data  # Tanh saved it
    if not is_alias:
        alias.clamp_(-0.2, 0.2)
        alias = None
    hidden = {"none": lambda x: x, "block": lambda x: run(blocks[1], x), "unsaved": lambda x: x + 1}[successor](hidden)
    if is_alias:
        alias.clamp_(-0.2, 0.2)
        del alias
    hidden.sum().backward()
    return [parameter.grad for parameter in blocks.parameters()]


@pytest.mark.parametrize("is_alias", [False, True], ids=["before its release", "through an alias that outlives it"])
@pytest.mark.parametrize("successor", ["none", "block", "unsaved"])
@pytest.mark.parametrize("run", [run_offloaded, run_wrapped, run_checkpoint_offloaded])
def test_a_write_to_a_saved_output(accelerator, run, successor, is_alias):
    expected = compute_gradients(run_plain, accelerator, successor, is_alias)
    assert_identical(compute_gradients(run, accelerator, successor, is_alias), expected)
