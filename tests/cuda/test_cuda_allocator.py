"""Budgets by the caching allocator's own count, which includes rounding and library workspaces."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from cuda_comparison import (
    HALF,
    SCALE,
    WIDTH,
    assert_matches_plain,
    assert_within_budget,
    make_batch,
    make_stack,
    requires_cuda,
    run_in_subprocess,
    run_step,
)
from torch import nn

import lowtide


def check_budget_with_unsplit_blocks():
    """A block can be 1 MiB larger than requested, and a bias gradient's `sum(0)` allocates a reduction buffer."""
    model = make_stack(F.gelu, "cuda", depth=16, width=512, dtype=HALF)
    assert_within_budget(model, make_batch("cuda", 9360, 512, dtype=HALF), 0.5)


@requires_cuda
def test_budget_with_unsplit_blocks():
    check_budget_with_unsplit_blocks()


@requires_cuda
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_budget_with_other_allocator_settings(monkeypatch, setting):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    run_in_subprocess(check_budget_with_unsplit_blocks)


@requires_cuda
def test_budget_with_cudnn_workspaces(accelerator):
    def make_convolution_block(input_channels, output_channels, stride):
        convolution = nn.Conv2d(input_channels, output_channels, 3, stride, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))

    shapes = [(3, 64, 2), *[(64, 64, 1)] * 5, (64, 128, 2), *[(128, 128, 1)] * 3, (128, 256, 2), (256, 256, 1)]
    model = nn.Sequential(*(make_convolution_block(*shape) for shape in shapes)).to(accelerator)
    assert_within_budget(model, make_batch(accelerator, 64, 3, 96, 96), 0.75, offload=None)


@contextlib.contextmanager
def use_new_stream():
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        yield
    torch.cuda.synchronize()


@requires_cuda
def test_budget_on_a_stream_without_cublas_workspaces(accelerator):
    """cuBLAS allocates a workspace for each pair of a thread and a stream."""
    model, batch = make_stack(F.gelu, accelerator, depth=16), make_batch(accelerator, 16384, 256)
    run_step(lowtide.fit(copy.deepcopy(model), "min"), batch)
    assert_within_budget(model, batch, 0.4, use_new_stream)


def test_disk_offload_through_pinned_memory(accelerator, tmp_path):
    model, batch = make_stack(F.gelu, accelerator), make_batch(accelerator, 512 * SCALE + 3, WIDTH)
    assert_matches_plain(model, batch, "min", offload="disk", offload_dir=tmp_path, host_limit=0)
