"""Experts, state spaces, recurrences, graphs and diffusion transformers, trained for a few steps."""

import contextlib
import copy
import functools
import gc

import pytest
import torch
from architectures import ARCHITECTURES
from helpers import assert_identical, measure_allocator_peak, saved

import lowtide
from lowtide.bench.contenders import checkpoint_blocks
from lowtide.bench.flops import counting_flops

pytestmark = pytest.mark.filterwarnings("error:lowtide")


@pytest.fixture(autouse=True)
def integer_histograms(monkeypatch):
    """Routers count their tokens with a kernel that CUDA has and the simulated device lacks."""
    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda tensor, **options: histc(tensor.float(), **options))


class ArchitectureRunner:
    def __init__(self, name, device):
        self.model, self._block, self._loss = ARCHITECTURES[name]()
        self._device = device

    def get_blocks(self, model):
        return [module for module in model.modules() if type(module).__name__.endswith(self._block)]

    def train(self, prepare=None, create_context=contextlib.nullcontext, steps=3):
        """The losses and gradients of a copy, and the last step's FLOPs."""
        model, results = copy.deepcopy(self.model).to(self._device), []
        if prepare:
            prepare(model)
        for step in range(steps):
            torch.manual_seed(step)
            with counting_flops() as flops:
                with create_context():
                    loss = self._loss(model, step, self._device)
                loss.backward()
            trained = [p for p in model.parameters() if p.grad is not None]
            results += [t.detach().to("cpu", copy=True) for t in (loss, *(p.grad for p in trained))]
            torch.optim.SGD(trained, 0.05).step()
            model.zero_grad()
        return results, sum(flops)


@pytest.mark.parametrize(
    "name", ["qwen-moe", "mixtral, looped", "mamba2", "jamba", "rwkv", "lstm", "sparse coo", "sparse csr", "flux"]
)
def test_the_same_bits_through_each_entry(name):
    runner = ArchitectureRunner(name, torch.device("cpu"))
    train = functools.partial(runner.train, steps=2)
    expected, _ = train()
    for actual, _ in (
        train(lambda model: lowtide.fit(model, "min", exact=True)),
        train(lambda model: checkpoint_blocks(runner.get_blocks(model), lowtide.checkpoint)),
        train(create_context=lambda: lowtide.OffloadActivations(offload="disk")),
    ):
        assert_identical(actual, expected)


@pytest.mark.usefixtures("torchs_default_device")
@pytest.mark.parametrize("name", ["mixtral", "mamba", "graph attention", "messages, changing", "dit"])
def test_checkpointings_peak_is_met_and_a_larger_budget_saves_replay(accelerator, name):
    runner, runs = ArchitectureRunner(name, accelerator), []

    def measure_peak(prepare=None):
        gc.collect()  # the last run's model
        return measure_allocator_peak(accelerator, lambda: runs.append(runner.train(prepare)))

    plain, checkpointed_peak = measure_peak(), measure_peak(lambda model: checkpoint_blocks(runner.get_blocks(model)))
    for budget in (checkpointed_peak, (checkpointed_peak + plain) // 2):
        assert measure_peak(functools.partial(lowtide.fit, budget=budget, offload=None, exact=True)) <= budget
        assert_identical(runs[-1][0], runs[0][0])
    plain_flops, checkpointed, _, halfway = (flops for _, flops in runs)
    assert halfway - plain_flops <= (checkpointed - plain_flops) / 2


@pytest.mark.parametrize("prepare", [lowtide.checkpoint_wrapper, functools.partial(lowtide.fit, budget="min")])
def test_in_place_gates_are_not_replayed_for_each_time_step(prepare):
    """On the CPU a GRU multiplies in place, and such an operator saves a clone of its target."""
    model, x = torch.nn.GRU(32, 32), torch.randn(24, 16, 32)
    prepare(model)
    for _ in range(2):
        with counting_flops() as counts:
            model(x)[0].sum().backward()
        assert counts.count(2 * x.numel() * 96) <= 4  # the product of all inputs: forward, replays and one gradient


class Reorder(torch.nn.Linear):
    def __init__(self, write):
        super().__init__(64, 64)
        self.write = write

    def forward(self, x, index):
        return self.write(super().forward(x), index).sin().sum()


@pytest.mark.parametrize(
    ("write", "index", "replayed"),
    [
        (lambda x, i: torch.empty_like(x).index_copy_(0, i, x), torch.randperm(1024), True),
        (lambda x, i: torch.zeros_like(x).index_copy_(0, i, x), torch.arange(1024) // 2, False),
        (lambda x, i: torch.zeros_like(x).index_copy_(0, i, x[:512]), torch.arange(512) * 2, True),
        (lambda x, i: x.index_put((i,), x[:2] * 2), torch.tensor([0, 1023]), True),
        (lambda x, i: x.index_put((i,), x[:2] * 2), torch.tensor([-1, 1023]), False),
        (lambda x, i: x.index_put((i,), x[:512] * 2), torch.arange(1024) % 2 == 0, True),
    ],
)
def test_an_indexed_write_is_replayed_only_without_duplicate_indices(device, write, index, replayed):
    model, x = lowtide.fit(Reorder(write).to(device), "min", offload=None, exact=True), torch.randn(1024, 64).to(device)
    lowtide.verify(model, lambda: model(x, index.to(device)).backward())
    assert (saved(model).kept < x.nbytes) == replayed
