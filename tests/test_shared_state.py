"""A step shares the random generator, the cycle collector and its inputs with the rest of the program."""

import copy
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import MIB, allocated, assert_identical, measure_allocator_peak
from torch import nn

import lowtide


def test_another_thread_draws_no_repeated_numbers():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(128, 128), nn.GELU(), nn.Dropout(0.1))))
    lowtide.fit(model, "min", exact=True)
    stopped, samples = threading.Event(), []

    def draw_samples():
        while not stopped.wait(0.0002):
            samples.append(tuple(torch.rand(4).tolist()))

    thread = threading.Thread(target=draw_samples)
    thread.start()
    try:
        for _ in range(10):
            model(torch.ones(1024, 128)).square().mean().backward()  # replay's checksums must match
    finally:
        stopped.set()
        thread.join()
    assert len(set(samples)) == len(samples) > 10


def test_a_draw_by_another_thread_during_replay_raises(accelerator):
    call_counter = itertools.count()

    class AddNoise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            result = torch.empty_like(tensor).copy_(tensor + torch.rand_like(tensor))
            result.data_ptr()  # as a fused kernel's launcher does
            if next(call_counter):  # after the replay's own draw, so its checksum matches
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(torch.rand, 4, device=accelerator).result()
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    batch = torch.ones(64, 64, device=accelerator, requires_grad=True)
    loss = lowtide.checkpoint(lambda x: AddNoise.apply(x * 2).sin().sum(), batch)
    with pytest.raises(lowtide.LowtideError, match="Another thread drew"):
        loss.backward()


class Cycle:
    def __init__(self, tensor):
        self.tensor, self.parent, self.children = tensor, self, [[] for _ in range(1500)]


class LinearWithCycles(nn.Linear):
    def forward(self, batch):
        for _ in range(80):
            Cycle(batch + 1)
        return super().forward(batch)


@pytest.mark.parametrize("prepare", [lowtide.fit, lowtide.checkpoint_wrapper])
def test_cycles_of_a_forward_are_collected(accelerator, prepare):
    model, batch = prepare(LinearWithCycles(32, 32).to(accelerator)), torch.randn(8192, 32).to(accelerator)
    start = allocated(accelerator)
    assert (
        measure_allocator_peak(accelerator, lambda: model(batch).sum().backward()) - start < 30 * MIB
    )  # of 80 that are garbage
    assert gc.isenabled()


class Policy(nn.Sequential):
    def forward(self, state):
        return super().forward(state - 0.5)


def test_the_caller_may_update_an_input_before_backward(device):
    def run_rollout(model):
        state, loss = torch.zeros(2048, 64).to(device), 0
        for _ in range(3):
            loss = loss + model(state).square().mean()
            state += 1
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = Policy(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU()))).to(device)
    assert_identical(run_rollout(lowtide.fit(copy.deepcopy(model), "min", exact=True)), run_rollout(model))


@pytest.mark.parametrize("prepare", [lowtide.fit, lowtide.checkpoint_wrapper])
def test_mutation_of_saved_tensors_can_be_allowed(prepare):
    def compute_gradients(model):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            model(torch.ones(8, 8)).mul_(2).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    assert_identical(compute_gradients(prepare(copy.deepcopy(model))), compute_gradients(model))


def test_lazy_logits_can_be_assigned_to_data():
    model, ids, target = nn.Sequential(nn.Embedding(4096, 16), nn.Linear(16, 4096)), torch.arange(1024), torch.empty(0)
    expected = model(ids)
    target.data = lowtide.fit(model, "min")(ids).detach()
    assert torch.equal(target, expected)
