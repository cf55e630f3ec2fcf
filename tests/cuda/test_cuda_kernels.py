"""Kernels with special requirements: FP8, unaligned views, asynchronous copies and Triton."""

import pytest
import torch
import torch.nn.functional as F
from cuda_comparison import (
    HALF,
    SCALE,
    WIDTH,
    assert_matches_plain,
    in_each_mode,
    make_batch,
    make_stack,
    requires_cuda,
)

from lowtide import devices


@requires_cuda
@in_each_mode
def test_scaled_mm(accelerator, mode):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 requires compute capability 8.9")
    weight, scale = make_batch(accelerator, 256, 256).to(torch.float8_e4m3fn).T, torch.ones((), device=accelerator)

    def multiply(x):
        return x * torch._scaled_mm(x.detach().to(weight.dtype), weight, scale, scale, out_dtype=x.dtype) / 16

    model = make_stack(multiply, accelerator, dtype=HALF)
    assert_matches_plain(model, make_batch(accelerator, 4096, 256, dtype=HALF), mode)


@in_each_mode
def test_product_of_unaligned_views(accelerator, mode):
    """cuBLAS selects its kernel by the alignment of the operands."""
    model = make_stack(lambda x: F.pad(x[:, 1:-2] @ x[3:WIDTH, 1:] / 16, (0, 1)), accelerator, dtype=HALF)
    assert_matches_plain(model, make_batch(accelerator, 512 * SCALE, WIDTH, dtype=HALF), mode)


@in_each_mode
def test_non_blocking_copy_to_the_host(accelerator, mode):
    """The model's synchronization is not an operator, so a replayed copy would be read before it completes."""

    def scale_by_host_statistic(x):
        mean = (x.detach().T @ x.detach()).mean(0) / len(x)
        statistic = mean.to("cpu", non_blocking=True)
        devices.synchronize(accelerator)
        return x * torch.tanh(statistic).to(accelerator) * mean

    model = make_stack(scale_by_host_statistic, accelerator, width=WIDTH * SCALE)
    assert_matches_plain(model, make_batch(accelerator, 1024 * SCALE, WIDTH * SCALE), mode)


@requires_cuda
@in_each_mode
def test_triton_kernel_inside_and_outside_a_function(accelerator, mode):
    pytest.importorskip("triton")
    from triton_multiply import launch_multiply

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return launch_multiply(x, x, torch.zeros_like(x))

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            return 2 * launch_multiply(x, gradient.contiguous(), x)  # overwrites the saved tensor, as Liger does

    def apply_kernels(x):
        factor = x.detach().cos()
        return Square.apply(x + 0) * launch_multiply(factor, factor, factor)

    assert_matches_plain(make_stack(apply_kernels, accelerator), make_batch(accelerator, 4096, 256), mode)
