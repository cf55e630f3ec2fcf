"""Runs a scenario on plain PyTorch and through each of lowtide's entry points, and compares the bits."""

import contextlib
import gc
import random

import pytest
import torch
from helpers import assert_identical
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import lowtide

ROWS, WIDTH = 512, 64  # 128 KiB an activation: well over any size that lowtide ignores
STEPS = 3  # the first step measures, and later ones follow a plan


class Offloaded(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        with lowtide.OffloadActivations(offload="disk"):
            return self.inner(*args, **kwargs)


ENTRY_POINTS = {
    "wrapper": lowtide.checkpoint_wrapper,
    "fit": lambda module: lowtide.fit(module, "min", exact=True),
    "disk": lambda module: lowtide.fit(module, "min", offload="disk", exact=True),
    "offload": Offloaded,
}


class Block(nn.Module):
    """Two linear layers. The forward is `body(self, ...)`, by default b(tanh(a(x)))."""

    def __init__(self, body=None, **extras):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), body
        for name, value in extras.items():
            if type(value) is torch.Tensor:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs) if self.body else self.b(self.a(*args).tanh())


def create_block_around(layer, **extras):
    """A block with `layer` in the middle, between operators that save their inputs."""
    return Block(lambda s, x: s.b(s.layer(s.a(x)).sin()), layer=layer, **extras)


def compute_loss(y):
    return y.float().square().mean()


class ScenarioRunner:
    """One run of a scenario. `observed` has what a user could observe, step by step."""

    def __init__(self, prepare, device, tolerated=()):
        self.device, self.observed, self.step = device, [[]], 0
        self._prepare, self._tolerated, self._modules, self._inputs, self._storage_refs = prepare, tolerated, [], [], []
        torch.manual_seed(0)

    def wrap(self, module):
        self._modules.append(module.to(self.device))
        return self._prepare(module)

    def input(self, *shape, grad=True):
        self._inputs.append(torch.randn(shape or (ROWS, WIDTH)).to(self.device).requires_grad_(grad))
        return self._inputs[-1]

    def record_values(self, *values):
        for value in values:
            if torch.is_tensor(value):
                value = value.detach().to("cpu", copy=True).to_dense()
            self.observed[-1].append(value)

    def backward(self, output, **options):
        loss = compute_loss(output)
        loss.backward(**options)
        self.record_values(loss)

    def repeat(self, action):
        """After each step, record gradients, buffers and random states. A step that raises is recorded as None."""
        for self.step in range(STEPS):
            torch.manual_seed(self.step), random.seed(self.step)
            self.observed.append([])
            try:
                action()
            except self._tolerated:
                self.observed[-1] = None
            else:
                self.record_values(*(x.grad for x in self._inputs), torch.rand(2, device=self.device), random.random())
                for module in self._modules:
                    self.record_values(*(p.grad for p in module.parameters()), *module.buffers())
            self._inputs.clear()
            for module in self._modules:
                module.zero_grad()
        self.observed.append([])

    def train(self, block, during=contextlib.nullcontext, between=lambda: None, shape=()):
        """Steps of a forward under `during()`, then `between()`, then backward."""
        model = self.wrap(block)

        def step():
            with during():
                loss = compute_loss(model(self.input(*shape)))
            between()
            loss.backward()
            self.record_values(loss)

        self.repeat(step)

    def track_storage(self, tensor):
        with torch._C.DisableTorchFunction():  # this must not count as an address escape
            self._storage_refs.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def count_live_storages(self):
        if not all(reference.expired() for reference in self._storage_refs):
            gc.collect()
        return sum(not reference.expired() for reference in self._storage_refs)


def compare(scenario, entry_points, device, may_raise):
    """Runs every entry point before it fails, since the set that fails locates the fault."""
    plain, failures = ScenarioRunner(lambda module: module, device), {}
    scenario(plain)
    for entry_point in entry_points:
        with_lowtide = ScenarioRunner(ENTRY_POINTS[entry_point], device, lowtide.LowtideError if may_raise else ())
        try:
            scenario(with_lowtide)
            for step, (actual, expected) in enumerate(zip(with_lowtide.observed, plain.observed, strict=True)):
                if actual is not None:
                    try:
                        assert_identical(actual, expected)
                    except AssertionError as error:
                        raise AssertionError(f"other bits in step {step}, at value {error}") from None
        except (Exception, pytest.fail.Exception) as error:
            failures[entry_point] = error
    if failures:
        summary = "\n".join(f"{entry_point}: {error!r}" for entry_point, error in failures.items())
        raise AssertionError(summary) from next(iter(failures.values()))


def exact(scenario=None, /, *, cases=None, cpu_only=False, may_raise=False, entry_points=tuple(ENTRY_POINTS)):
    """Makes a test of `scenario(rig)`, or of `scenario(rig, case)` for each value of the dict `cases`.

    With `may_raise`, a step may raise LowtideError instead of matching plain PyTorch.
    """

    def decorate(scenario):
        def with_case(device, case):
            compare(lambda runner: scenario(runner, cases[case]), entry_points, device, may_raise)

        def without_case(device):
            compare(scenario, entry_points, device, may_raise)

        test = pytest.mark.parametrize("case", cases)(with_case) if cases else without_case
        return pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)(test) if cpu_only else test

    return decorate(scenario) if scenario else decorate


def function(forward, backward=lambda ctx, grad: grad):
    """A new autograd Function, for which lowtide has no recorded traits."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": __name__}
    return type("Kernel", (torch.autograd.Function,), methods).apply


@contextlib.contextmanager
def one_rank_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def launch(kernel, *tensors):
    """As an extension does on any device: outside the dispatcher, and with no change of version."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        kernel(*(tensor.data for tensor in tensors))
