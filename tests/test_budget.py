"""The budget holds, as the allocator counts it."""

import functools
import re

import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_identical,
    assert_same_as_plain,
    cross_entropy,
    interpolate_budget,
    measure_allocator_peak,
    observe,
    saved,
    tokens,
    train_step,
)
from torch import nn

import lowtide

pytestmark = pytest.mark.filterwarnings("error:lowtide")
OFFLOADS = pytest.mark.parametrize("offload", [None, "host", "disk"])


def fit_model(device, offload, share=0.4, action=None, model=None):
    model, ids = (model or Transformer()).to(device), tokens(device)
    budget = interpolate_budget(model, lambda: (action or train_step)(model, ids), share)
    host_limit = 0 if offload == "disk" else None
    return lowtide.fit(model, budget, offload=offload, host_limit=host_limit), ids, budget


@OFFLOADS
@pytest.mark.parametrize("share", [0.3, 0.5, 0.8, 1.0])
def test_from_the_first_step(accelerator, offload, share):
    model, ids, budget = fit_model(accelerator, offload, share)
    peaks = [measure_allocator_peak(accelerator, lambda: train_step(model, ids)) for _ in range(4)]
    assert max(peaks) <= budget
    assert peaks[-1] > 0.85 * budget  # the budget is used
    assert lowtide.report(model).devices[0].predicted == pytest.approx(peaks[-1], rel=0.1)


@OFFLOADS
def test_as_shapes_change(accelerator, offload):
    model, _, budget = fit_model(accelerator, offload, 0.6)
    for rows, length in [(2, 32), (8, 64), (8, 128), (8, 120), (4, 250), (1, 8), (8, 160), (8, 128), (30, 40)]:
        ids = tokens(accelerator, rows, length)
        assert measure_allocator_peak(accelerator, lambda ids=ids: train_step(model, ids)) <= budget, (rows, length)


@OFFLOADS
def test_with_gradient_accumulation_and_an_optimizer(accelerator, offload):
    model, ids, budget = fit_model(accelerator, offload, 0.5)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(7):
        assert measure_allocator_peak(accelerator, lambda: model(ids, ids).backward()) <= budget, step
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def test_when_gradients_are_cleared_after_the_forward(accelerator):
    def step(model, ids):
        loss = model(ids, ids)
        model.zero_grad()
        loss.backward()

    model, ids, budget = fit_model(accelerator, None, action=step)
    assert max(measure_allocator_peak(accelerator, lambda: step(model, ids)) for _ in range(4)) <= budget


@OFFLOADS
@pytest.mark.parametrize("resets", [True, False])
def test_with_the_loss_outside_the_model(accelerator, offload, resets):
    def step(model, ids):
        model.zero_grad()
        logits = model(ids)
        (cross_entropy(logits * 2, ids) + logits.exp().mean()).backward()

    model, ids, budget = fit_model(accelerator, offload, 0.7, step, Transformer(vocabulary=2048))
    if resets:
        assert max(measure_allocator_peak(accelerator, lambda: step(model, ids)) for _ in range(4)) <= budget
    else:
        assert measure_allocator_peak(accelerator, lambda: [step(model, ids) for _ in range(4)]) <= budget
    assert saved(model).kept > MIB


@OFFLOADS
@pytest.mark.parametrize("together", [True, False])
def test_with_several_pending_forwards(accelerator, offload, together):
    def step(model, ids):
        model.zero_grad()
        losses = [model(ids, ids) for _ in range(3)]
        for loss in [sum(losses)] if together else losses:
            loss.backward()

    model, ids, budget = fit_model(accelerator, offload, 0.25, step)
    for index in range(4):
        assert measure_allocator_peak(accelerator, lambda: step(model, ids)) <= budget, index


def test_when_layers_are_skipped_at_random(accelerator):
    class Skipping(nn.Sequential):
        rate = 0.0

        def forward(self, x):
            for block in self:
                x = x if torch.rand(()) < self.rate else block(x)
            return x

    model = Transformer(depth=8)
    model.blocks = Skipping(*model.blocks)
    model, ids, budget = fit_model(accelerator, None, 0.5, model=model)
    for rate in (0.6, 0.3, 0.0, 0.3, 0.3, 0.0):
        model.blocks.rate = rate
        assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= budget


def test_when_other_tensors_are_allocated(accelerator):
    model, ids, budget = fit_model(accelerator, None, 0.8)
    for _ in range(2):
        train_step(model, ids)
    other_tensor = torch.empty(budget // 3, dtype=torch.uint8, device=accelerator)
    assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= budget
    del other_tensor


def test_on_each_device_of_a_split_model(accelerator):
    if torch.get_device_module(accelerator).device_count() < 2:
        pytest.skip("needs two devices")
    second = torch.device(accelerator.type, 1)

    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rest = Transformer(vocabulary=256).to(accelerator), Transformer(3).blocks.to(second)

        def forward(self, ids, _):
            return self.rest(self.first(ids)[..., :64].to(second)).square().mean()

    model, ids = Split(), tokens(accelerator)
    budget = measure_allocator_peak(second, lambda: train_step(model, ids)) * 3 // 4
    assert_same_as_plain(model, lambda m: train_step(m, ids), lambda m: lowtide.fit(m, "min", exact=True))
    lowtide.fit(model, budget)
    for device in (accelerator, second) * 2:
        assert measure_allocator_peak(device, lambda: train_step(model, ids)) <= budget


@OFFLOADS
def test_min_is_below_checkpointing(accelerator, offload):
    model, ids = Transformer(depth=8, dropout=0).to(accelerator), tokens(accelerator)

    def run_checkpointed_step():
        model.zero_grad()
        x = model.embed(ids)
        for block in model.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
        cross_entropy(model.head(x), ids).backward()

    checkpointed_peak = measure_allocator_peak(accelerator, run_checkpointed_step)
    for budget in ("min", checkpointed_peak):
        lowtide.fit(model, budget, offload=offload)
        assert (
            max(measure_allocator_peak(accelerator, lambda: train_step(model, ids)) for _ in range(3))
            <= checkpointed_peak
        )


def test_auto_trains_where_plain_runs_out_of_memory(accelerator):
    if accelerator.type != "sim":
        pytest.skip("needs a device whose size can be set")
    model, ids = Transformer().to(accelerator), tokens(accelerator)
    capacities = [interpolate_budget(model, lambda: train_step(model, ids), share) for share in (0.6, 0.6, 0.4, 0.4)]
    try:
        torch.sim.set_capacity(0, capacities[0])
        with pytest.raises(torch.cuda.OutOfMemoryError):
            train_step(model, ids)
        lowtide.fit(model)
        for capacity in capacities:
            torch.sim.set_capacity(0, capacity)
            assert train_step(model, ids).isfinite()
        lowtide.fit(model, "90%")
        assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= 0.9 * capacities[-1]
    finally:
        torch.sim.set_capacity(0, 0)


@pytest.mark.parametrize("offload", [None, "disk"])
def test_a_budget_error_suggests_a_sufficient_budget(device, offload):
    model, ids = Transformer().to(device), tokens(device)
    lowtide.fit(model, "2MiB", offload=offload)
    with pytest.raises(lowtide.BudgetError) as caught:
        train_step(model, ids)
    message, suggested_bytes = str(caught.value), caught.value.lowest
    assert re.search(r"budget of 2\.0 MiB .* lowest peak it can reach is .* weights .* raise the budget", message)
    del caught

    lowtide.fit(model, re.search(r'"(\d+\wiB)"', message)[1], offload=offload)
    for _ in range(3):
        if device.type == "cpu":
            assert train_step(model, ids).isfinite()
        else:
            assert measure_allocator_peak(device, lambda: train_step(model, ids)) <= suggested_bytes


def test_a_budget_error_leaves_the_model_usable(accelerator):
    model, ids, budget = fit_model(accelerator, None)
    before = allocated(accelerator)
    with pytest.raises(lowtide.BudgetError):
        train_step(model, tokens(accelerator, 8, 1024))
    assert allocated(accelerator) == before
    assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= budget


def test_the_cpu_counts_optimizer_state_that_was_loaded_before_any_step():
    model, ids = Transformer(), tokens("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    train_step(lowtide.fit(model, "20MiB"), ids)
    parts = lowtide.report(model).devices[0].at_peak
    assert parts["optimizer state"] == parts["weights"] == sum(p.nbytes for p in model.parameters())


def test_the_host_limit_holds(accelerator):
    model, ids, budget = fit_model(accelerator, None)
    lowtide.fit(model, budget, host_limit="2 MiB")
    for _ in range(3):
        train_step(model, ids)
    assert 0 < saved(model).offloaded <= 2 * MIB
    assert model._call_impl.offload_manager._host_backends[accelerator].size <= 2 * MIB


class TwoOutputs(Transformer):
    """Gives a second result, by return or on an attribute."""

    def __init__(self, returned):
        super().__init__()
        self.returned, self.extra = returned, nn.Linear(64, 1024)

    def forward(self, ids, labels):
        hidden = self.blocks(self.embed(ids))
        loss, extra = cross_entropy(self.head(hidden), labels), self.extra(hidden)
        self.auxiliary_loss = None if self.returned else extra.tanh().mean()
        return (loss, extra) if self.returned else loss


class Looping(Transformer):
    def forward(self, ids, labels, iteration_count):
        x = self.embed(ids)
        for _ in range(iteration_count):
            x = self.blocks(x)
        return cross_entropy(self.head(x), labels)


def step_with_unused_output(model, ids):
    model.zero_grad()
    model(ids, ids)[0].backward()


def step_with_attribute_loss(model, ids):
    model.zero_grad()
    (model(ids, ids) + model.auxiliary_loss).backward()


def run_backward_twice(model, ids):
    model.zero_grad()
    loss = model(ids, ids)
    loss.backward(retain_graph=True)
    loss.backward()


def step_with_modified_output(model, ids):
    model.zero_grad()
    cross_entropy(model(ids).mul_(2), ids).backward()


@pytest.mark.parametrize(
    ("step", "create_model"),
    [
        (step_with_unused_output, lambda: TwoOutputs(True)),
        (step_with_attribute_loss, lambda: TwoOutputs(False)),
        (run_backward_twice, Transformer),
        (step_with_modified_output, Transformer),
    ],
)
def test_with_each_way_to_start_backward(accelerator, step, create_model):
    model, ids, budget = fit_model(accelerator, None, 0.45, step, create_model())
    peaks = [measure_allocator_peak(accelerator, lambda: step(model, ids)) for _ in range(4)]
    assert 0.7 * budget < peaks[-1] <= max(peaks) <= budget


def test_when_an_integer_argument_sets_the_work(accelerator):
    model, ids = Looping(depth=2).to(accelerator), tokens(accelerator)
    budget = interpolate_budget(model, lambda: model(ids, ids, 1).backward(), 1.5)
    lowtide.fit(model, budget, offload=None)
    for iteration_count in (1, 1, 1, 4, 4, 1):
        assert (
            measure_allocator_peak(
                accelerator, lambda iteration_count=iteration_count: model(ids, ids, iteration_count).backward()
            )
            <= budget
        )


@pytest.mark.parametrize("offload", [None, "host"])
def test_checkpointings_peak_is_accepted_for_a_model_with_one_large_stem(accelerator, offload):
    """As in speech encoders, the second layer's backward has the peak while the first layer's results could wait."""
    stem = nn.Sequential(nn.Conv1d(1, 32, 10, 5), nn.GroupNorm(32, 32), nn.GELU())
    layers = (nn.Sequential(nn.Conv1d(32, 32, 3, 2), nn.GELU()) for _ in range(4))
    model, batch = nn.Sequential(stem, *layers).to(accelerator), torch.randn(2, 1, 16000).to(accelerator)

    def step(run=lambda layer, x: layer(x)):
        model.zero_grad()
        functools.reduce(lambda x, layer: run(layer, x), model, batch).square().mean().backward()

    checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    budget = measure_allocator_peak(accelerator, lambda: step(checkpoint)) * 101 // 100
    lowtide.fit(model, budget, offload=offload).zero_grad()
    assert (
        measure_allocator_peak(accelerator, lambda: [model(batch).square().mean().backward() for _ in range(3)])
        <= budget
    )


def test_an_unrecorded_step_that_grows_outside_its_layers_warns_and_is_then_recorded(accelerator):
    model, ids = Transformer(depth=2).to(accelerator), tokens(accelerator)
    budget = interpolate_budget(model, lambda: train_step(model, ids), 1.5)
    lowtide.fit(model, budget, offload=None)
    for _ in range(2):
        train_step(model, ids)
    model.blocks.register_forward_hook(lambda _, __, x: functools.reduce(lambda y, _: y.sin(), range(60), x))
    with pytest.warns(UserWarning, match="Later steps are recorded"):
        measure_allocator_peak(accelerator, lambda: train_step(model, ids))
    assert max(measure_allocator_peak(accelerator, lambda: train_step(model, ids)) for _ in range(3)) <= budget


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_torchs_checkpoint_inside(accelerator, reentrant):
    model, ids, budget = fit_model(accelerator, None, 0.3)
    expected = observe(lowtide.remove(model), lambda m: train_step(m, ids))
    for block in model.blocks[::2]:
        block.forward = functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=reentrant)
    lowtide.fit(model, budget, offload=None)
    assert max(measure_allocator_peak(accelerator, lambda: train_step(model, ids)) for _ in range(3)) <= budget
    assert_identical(observe(model, lambda m: train_step(m, ids)), expected)
