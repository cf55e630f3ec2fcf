"""The memory that custom Functions and custom operators allocate for themselves enters the plan."""

import pytest
import torch
from helpers import MIB, allocated, measure_allocator_peak
from torch import nn

import lowtide

WORKSPACE_BYTES, WIDTH, ROWS = 6 * MIB, 128, 2048  # an activation takes 1 MiB


def allocate_workspace(tensor):
    return torch.zeros(WORKSPACE_BYTES // 4, device=tensor.device)[0]


class SavingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return tensor.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * (gradient + allocate_workspace(gradient))


class StatelessFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * (gradient + allocate_workspace(gradient))


@torch.library.custom_op("lowtide_memory::shift", mutates_args=())
def shift(tensor: torch.Tensor) -> torch.Tensor:
    return tensor + allocate_workspace(tensor)


shift.register_autograd(lambda ctx, gradient: gradient)


class Model(nn.Sequential):
    def __init__(self, kernel):
        super().__init__(*(layer for _ in range(12) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())))
        self.kernel = kernel

    def forward(self, batch):
        return self.kernel(super().forward(batch)).sum()


@pytest.mark.parametrize(
    "kernel", [SavingFunction.apply, StatelessFunction.apply, shift], ids=["saving", "stateless", "operator"]
)
def test_budget_holds_with_a_workspace(accelerator, kernel):
    model, batch = Model(kernel).to(accelerator), torch.randn(ROWS, WIDTH).to(accelerator)
    model(batch).backward()  # allocates the gradients, and cuBLAS's workspaces
    budget = allocated(accelerator) + 20 * MIB
    lowtide.fit(model, budget, offload=None, exact=True)
    for row_count in (ROWS, ROWS, ROWS, ROWS * 3 // 4, ROWS * 3 // 4):
        peak = measure_allocator_peak(accelerator, lambda: model(batch[:row_count]).backward())  # noqa: B023
        assert peak <= budget
    assert lowtide.report(model).total.kept > 4 * MIB


class PrecomputedLoss(torch.autograd.Function):
    """As a fused head does, it computes its gradients in the forward, and its backward allocates nothing."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(torch.ones_like(hidden), torch.ones_like(weight))
        return hidden.sum() + weight.sum()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors


def test_a_large_estimate_neither_raises_nor_remains(accelerator):
    model = Model(lambda hidden: PrecomputedLoss.apply(hidden, model.head))
    model.head = nn.Parameter(torch.randn(8 * ROWS, WIDTH))
    batch = torch.randn(ROWS, WIDTH).to(accelerator)
    model.to(accelerator)(batch).backward()
    budget = allocated(accelerator) + 22 * MIB
    lowtide.fit(model, budget, offload=None, exact=True)
    for _ in range(3):
        assert measure_allocator_peak(accelerator, lambda: model(batch).backward()) <= budget
    report = lowtide.report(model)
    assert report.devices[0].predicted <= budget
    assert report.total.kept > 12 * MIB
