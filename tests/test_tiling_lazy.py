"""Deferred calls give the same results as immediate ones, and leave no global state behind."""

import copy
import gc
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, observe
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import lowtide
from lowtide.tiling.lazy import Lazy

CLASS_COUNT = 1024
IDS = torch.arange(128) * 7


def make_model():
    return nn.Sequential(nn.Embedding(CLASS_COUNT, 16), nn.Linear(16, CLASS_COUNT))


def compute_lazy_logits(model, ids=IDS):
    logits = lowtide.fit(model, "min")(ids)
    assert type(logits) is Lazy
    return logits


def slice_by_tensor(logits):
    start = torch.tensor(8)
    return logits[start : start + 16, : start + 900], lambda: start.add_(8)


def slice_by_array(logits):
    stop = np.array(16)
    return logits[:stop], lambda: stop.fill(8)


def mask_and_slice(logits):
    stop, mask = torch.tensor(4), torch.arange(16) % 3 == 0
    return logits.view(16, 8, -1)[mask, :stop], lambda: (stop.add_(2), mask.fill_(True))


def view_by_list(logits):
    shape = [8, 16, CLASS_COUNT]
    return logits.view(shape), shape.reverse


def narrow_by_array(logits):
    start = np.array(3)
    return logits.narrow(0, start, 8), lambda: start.fill(9)


def multiply_by_tensor(logits):
    scale = torch.tensor(2.0)
    return logits * scale, scale.zero_


@pytest.mark.parametrize(
    "defer", [slice_by_tensor, slice_by_array, mask_and_slice, view_by_list, narrow_by_array, multiply_by_tensor]
)
def test_arguments_are_captured_by_value(defer):
    model = make_model()
    expected = defer(model(IDS))[0]
    actual, mutate_argument = defer(compute_lazy_logits(model))
    mutate_argument()
    assert torch.equal(actual, expected)


def test_a_loss_option_is_captured_by_value():
    def run_step(model):
        model.zero_grad()
        loss = F.cross_entropy(model(IDS), IDS, ignore_index=(ignore_index := torch.tensor(7)))
        ignore_index.add_(7)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = make_model()
    torch.testing.assert_close(run_step(lowtide.fit(copy.deepcopy(model), "min")), run_step(model))


def test_a_product_runs_with_the_kernel_flags_of_its_call(monkeypatch):
    logits, flags, linear = compute_lazy_logits(make_model()), [], F.linear
    logits.node.call.func = lambda *args: flags.append(torch.backends.mkldnn.enabled) or linear(*args)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    logits.tolist()
    assert flags == [True] and not torch.backends.mkldnn.enabled


class SharedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = make_model()

    def forward(self, ids):
        hidden = self.embed(ids)
        return self.head(hidden), self.head(hidden[:3])


def test_a_gradient_from_cpp_is_summed_in_autocasts_copy_of_the_weight():
    model, gradients = SharedHead(), [torch.randn(count, CLASS_COUNT).bfloat16() for count in (128, 3)]

    def run_step(model):
        model.zero_grad()
        with torch.autocast("cpu"):
            outputs = model(IDS)
        torch.autograd.backward(outputs, gradients)
        return model.head.weight.grad

    assert_identical(observe(lowtide.fit(copy.deepcopy(model), "min"), run_step), observe(model, run_step))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_logits_survive_load_state_dict(device, is_frozen):
    model, ids = make_model().to(device), IDS.to(device)
    model[1].requires_grad_(not is_frozen)
    expected, logits = model(ids).detach(), compute_lazy_logits(model, ids).detach()
    model.load_state_dict({name: value * 0 for name, value in model.state_dict().items()})
    assert torch.equal(logits, expected)


def test_held_logits_survive_an_update_after_backward(accelerator):
    model, ids = make_model().to(accelerator), IDS.to(accelerator)
    expected, logits = model(ids).detach(), compute_lazy_logits(model, ids)
    F.cross_entropy(logits, ids).backward()
    model[1].weight.data.zero_()
    assert torch.equal(logits, expected)


def test_logits_can_become_a_parameter():
    parameter = nn.Parameter(compute_lazy_logits(make_model()).detach())
    parameter.square().sum().backward()
    assert torch.equal(parameter.grad, 2 * parameter)


def test_a_gradient_that_cpp_would_drop_is_an_error():
    detached = compute_lazy_logits(make_model()).detach()
    detached.requires_grad = True
    with torch._C.DisableTorchFunction():
        loss = detached.sum()
    with pytest.raises(lowtide.LowtideError, match="exact=True"):
        loss.backward()


def test_global_hooks_are_removed_with_the_last_lazy_tensor():
    def list_hooks():
        gc.collect()
        sink = vars(torch.nn.parallel.distributed._DDPSink).get("apply")
        hook_count = len(_global_optimizer_pre_hooks)
        return [hook_count, torch._functorch.utils.unwrap_dead_wrappers, sink, nn.Module.load_state_dict]

    expected, model = list_hooks(), make_model()
    F.cross_entropy(logits := compute_lazy_logits(model), IDS).backward()
    lowtide.remove(model)
    assert all(hook != original for hook, original in zip(list_hooks(), expected))
    del logits
    assert list_hooks() == expected


@pytest.mark.parametrize(("budget", "record_count"), [("min", 1), ("100GiB", 0)])
def test_the_first_tiling_is_logged_once(caplog, budget, record_count):
    model = lowtide.fit(make_model(), budget)
    with caplog.at_level(logging.WARNING, "lowtide"):
        for _ in range(3):
            F.cross_entropy(model(IDS), IDS).backward()
    assert sum("exact=True" in record.getMessage() for record in caplog.records) == record_count


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("is_cpp_first", [True, False])
def test_gradients_from_both_cpp_and_python_are_an_error(is_cpp_first):
    readers = [torch.jit.CompilationUnit("def square(x):\n    return x * x\n").square, lambda x: x.cumsum(0)]
    logits = compute_lazy_logits(make_model())
    loss = sum(read(logits).sum() for read in (readers if is_cpp_first else readers[::-1]))
    with pytest.raises(lowtide.LowtideError, match="two paths"):
        loss.backward()
