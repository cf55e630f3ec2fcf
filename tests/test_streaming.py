"""`fit(stream_to=)` gives the bits of a model that is on the device, inside its budget, with little traffic."""

import contextlib
import copy
import dataclasses
import io
import threading
import time

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint as stock
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_identical,
    cross_entropy,
    measure_allocator_peak,
    tokens,
    train_step,
)
from torch import nn

import lowtide
from benchmarks.streaming import SMALL, count_traffic, create_contender, create_llama
from lowtide import devices
from lowtide.streaming.casts import AutocastCacheMirror, CastCandidate
from lowtide.streaming.weights import Weight

pytestmark = pytest.mark.filterwarnings("error:lowtide")


@pytest.fixture
def sim(accelerator):
    if accelerator.type != "sim" or devices.get_allocator_counters(accelerator) is None:
        pytest.skip("needs the simulated device's counters")
    yield torch.sim
    torch.sim.set_capacity(0, 0)


def count_weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def train(model, step, steps=4, between=lambda model: None):
    """The losses, gradients and state of a few steps. The update runs on the host, so it always rounds the same."""
    results = []
    for index in range(steps):
        torch.manual_seed(index)
        model.zero_grad()
        results.append(step(model).detach().cpu())
        for weight in model.parameters():
            if weight.grad is not None:
                results.append(weight.grad.cpu().to_dense())
                weight.data.copy_(weight.detach().cpu() - 0.01 * results[-1])
        between(model)
        results += [tensor.to("cpu", copy=True) for tensor in model.state_dict().values()]
    return results


def copy_to_device(model, device):
    """`to` would untie weights on the simulated device."""
    device_parameters = {
        id(old): nn.Parameter(old.detach().to(device), old.requires_grad) for old in model.parameters()
    }
    return copy.deepcopy(model, device_parameters).to(device)


def assert_same_as_resident(model, device, step, budget="auto", **options):
    """Returns the streamed model."""
    expected = train(copy_to_device(model, device), step, **options)
    lowtide.fit(model, budget if isinstance(budget, str) else allocated(device) + budget, stream_to=device, exact=True)
    assert_identical(train(model, step, **options), expected)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {"cpu"}
    return model


def create_step(*inputs, **keywords):
    def step(model):
        (loss := model(*inputs, **keywords).float().square().mean()).backward()
        return loss

    return step


def create_mlp(depth=16, width=256):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


# ---- a model of four times the device


@pytest.mark.parametrize("lora", [False, True])
def test_llama_trains_on_a_quarter_of_its_size(sim, accelerator, lora):
    pytest.importorskip("transformers")
    model, ids = create_llama(SMALL, lora), torch.randint(512, (1, 48))

    def step(model, ids=ids):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        return loss

    expected = train(copy.deepcopy(model).to(accelerator), lambda model: step(model, ids.to(accelerator)))
    sim.set_capacity(0, allocated(accelerator) + count_weight_bytes(model) // 4)
    assert_identical(train(lowtide.fit(model, stream_to="sim"), step), expected)


@pytest.mark.parametrize(
    ("lora", "length", "fraction", "max_ratio"), [(False, 128, 0.25, 1.1), (True, 64, 0.25, 1.1), (True, 8, 0.75, 0.6)]
)
def test_traffic(sim, lora, length, fraction, max_ratio):
    pytest.importorskip("transformers")
    start = allocated(torch.device("sim", 0))
    results = count_traffic(create_llama(SMALL, lora), torch.randint(512, (1, length)), fraction)
    assert 0.4 * results.minimum <= results.uploaded + results.downloaded <= max_ratio * results.minimum
    assert results.peak - start <= fraction * results.weights


@pytest.mark.parametrize("offload", [None, "auto", "host"])
def test_budget_holds_as_batches_change(accelerator, offload):
    model, budget = Transformer(depth=8, width=128), allocated(accelerator) + 5 * MIB
    lowtide.fit(model, budget, stream_to=accelerator, offload=offload)
    for length in (8, 8, 8, 64, 64, 64, 8, 60):
        ids = tokens("cpu", 2, length)
        assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= budget  # noqa: B023


@pytest.mark.parametrize("loss_inside", [False, True])
def test_with_a_tiled_head(accelerator, loss_inside):
    model, ids = Transformer(depth=1, width=32, vocabulary=4096), tokens(accelerator, 4, 64)
    model.head.weight = model.embed.weight

    def step(model):
        (loss := model(ids, ids) if loss_inside else cross_entropy(model(ids), ids)).backward()
        return loss

    expected, actual = train(copy_to_device(model, accelerator), step), []
    lowtide.fit(model, budget := allocated(accelerator) + 4 * MIB, stream_to=accelerator)  # the logits' size
    assert measure_allocator_peak(accelerator, lambda: actual.extend(train(model, step))) <= budget
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_budget_holds_when_layers_are_skipped(accelerator):
    class Skipping(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = block(x) if torch.rand(()) > 0.3 else x
            return x

    model, budget = Transformer(depth=8, width=128), allocated(accelerator) + 2 * MIB
    model.blocks = Skipping(*model.blocks)
    lowtide.fit(model, budget, stream_to=accelerator)
    for ids in [tokens("cpu", 2, 16)] * 4 + [tokens("cpu", 2, 48)] * 4:
        assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= budget  # noqa: B023


def test_weights_are_prefetched(sim, accelerator):
    model = lowtide.OffloadModel(layers := create_mlp(), accelerator)  # it keeps no residents
    layer, marks = layers[0].weight.nbytes, []

    def mark(*_):
        marks.append(sim.bytes_copied()[0])

    layers[0].register_forward_pre_hook(mark)
    for _ in range(2):
        mark()
        result = model(torch.randn(4, 256))
        mark()
        result.grad_fn.register_hook(mark)  # the last Tanh's, which needs no weight
        result.sum().backward()
    start, first_layer, loss_phase, first_node = marks[-4:]
    assert first_layer - start >= 2 * layer and first_node - loss_phase >= layer


def test_a_loop_shares_transfers(sim, accelerator):
    layer, x = nn.Linear(256, 256), torch.randn(1, 256)
    model = lowtide.OffloadModel(nn.Sequential(*[layer] * 12, create_mlp()), accelerator, num_slices=1)
    train(model, create_step(x), steps=2)
    before = sim.bytes_copied()[0]
    create_step(x)(model)
    assert sim.bytes_copied()[0] - before < 2.1 * count_weight_bytes(model)


def test_the_gradient_backlog_is_bounded_on_a_slow_host(sim, accelerator):
    model, backlog = lowtide.fit(create_mlp(), stream_to=accelerator), []
    layer, start = model[0].weight.nbytes, sim.bytes_copied()[1]

    def delay(_):
        time.sleep(0.03)
        backlog.append((sim.bytes_copied()[1] - start) / layer - len(backlog))

    for linear in model[::2]:
        linear.weight.register_hook(delay)
    model(torch.randn(4, 256)).sum().backward()
    assert len(backlog) == 16 and max(backlog) < 5


def test_frozen_weights_stay_resident(sim, accelerator):
    model, x = create_mlp(8), torch.randn(4, 256)
    model[2:].requires_grad_(False)
    lowtide.fit(model, stream_to=accelerator)
    train(model, create_step(x), steps=2)
    before = sim.bytes_copied()
    train(model, create_step(x), steps=1)
    uploaded, downloaded = (now - then for now, then in zip(sim.bytes_copied(), before))
    assert uploaded < 1.1 * count_weight_bytes(model[0]) and downloaded < 1.5 * count_weight_bytes(
        model[0]
    )  # with checksums


def test_the_host_holds_no_second_copy(accelerator):
    model, x, heap_bytes = create_mlp(32, 512), torch.randn(4, 512), []
    model[2:].requires_grad_(False)
    lowtide.fit(model, allocated(accelerator) + 6 * MIB, stream_to=accelerator, offload="host")
    model[-1].register_forward_hook(lambda *_: heap_bytes.append(devices.get_heap_bytes()))
    start = devices.get_heap_bytes()  # which counts the simulated device's memory too
    for _ in range(3):
        create_step(x)(model)
    assert max(heap_bytes) - start < count_weight_bytes(model) / 2


def test_a_saved_plan_keeps_residents(sim, accelerator, tmp_path):
    model, step = create_mlp(8), create_step(torch.randn(4, 256))
    model[2:].requires_grad_(False)
    train(lowtide.fit(model, stream_to=accelerator), step, steps=2)
    lowtide.report(model).plan.save(tmp_path / "plan.json")
    train(lowtide.fit(lowtide.remove(model), stream_to=accelerator, plan=tmp_path / "plan.json"), step, steps=2)
    before = sim.bytes_copied()[0]
    step(model)
    assert sim.bytes_copied()[0] - before < 1.1 * count_weight_bytes(model[0])


# ---- any module


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        assert weight.data_ptr() and weight.device == x.device
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


class OverwritesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, bias):
        weight.data.clamp_(-0.05, 0.05)
        bias.data = bias.data * 0.5
        return weight.sign() + bias

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.sum(0)


class AccumulatesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.data.add_(gradient.abs().max())
        return gradient * 2, None


def _through_a_view(self, x):
    self.a.weight[0].data.zero_()
    return self.a(x)


def _replaced_queue(self, x):
    self.queue = self.queue * 0.5
    return sum([self.a(x) + index for index in range(50)])  # one of them would get the old queue's id


def _mixed(self, x):
    x = self.a(x + self.a.weight[:8]) * self.a.weight.to(torch.bfloat16)[8:16]
    return self.attention(x, self.a(self.a(x)), x)[0] + self.a.weight[16:24]


def _clamped(self, x):
    self.a.weight.data.clamp_(-0.05, 0.05)
    with torch.no_grad():
        self.b.weight[0].mul_(0.5)
        self.b.bias += 1
    return self.b(self.a(x).tanh())


def _reassigned(self, x):
    self.a.weight.data = self.a.weight.data * 0.9
    self.count = self.count + 1
    return self.a(x) * self.count


def _queued(self, x):
    result = self.a(x) @ (self.queue * 2).T
    self.queue[: len(x)] = self.a(x).detach()
    return result


PROGRAMS = {
    "tied and transposed": lambda self, x: self.a(self.a(x).tanh()).tanh() @ self.a.weight.T,
    "in a loop": lambda self, x: [x := self.a(x).tanh() for _ in range(5)][-1],
    "in a list": lambda self, x: F.linear(x, torch.cat(self.listed), bias=torch.cat([self.a.bias, self.b.bias])),
    "queries its device": lambda self, x: (
        self.a(x.to(self.a.weight.device)) + torch.ones(64, device=next(self.parameters()).device)
    ),
    "makes tensors like a weight": lambda self, x: self.a(x.type_as(self.a.weight)) + self.a.weight.new_ones(64),
    "custom Function": lambda self, x: Fused.apply(self.a(x).tanh(), self.b.weight),
    "overwrites a shared gradient": lambda self, x: (
        OverwritesGradient.apply(self.a(x.repeat(8, 1))) + self.b.weight
    ).sin(),
    "torch's checkpoint": lambda self, x: stock.checkpoint(self.b, self.a(x), use_reentrant=False),
    "lowtide's checkpoint": lambda self, x: lowtide.checkpoint(self.b, self.a(x)),
    "skips layers": lambda self, x: (self.a if torch.rand(()) < 0.45 else self.b)(x),
    "batch norm": lambda self, x: self.norm(self.b(self.norm(self.a(x)))),
    "spectral norm": lambda self, x: self.spectral(self.a(x)),
    "attention": lambda self, x: self.attention(x, x, x)[0],
    "renormed embedding": lambda self, x: self.embed(x.argmax(1)) * self.a(x),
    "writes to weights": _clamped,
    "writes through a view's data": _through_a_view,
    "writes in a custom Function": lambda self, x: x @ Binarised.apply(self.a.weight, self.a.bias),
    "writes to a buffer in backward": lambda self, x: AccumulatesInBackward.apply(self.a(x), self.count),
    "replaces a large buffer": _replaced_queue,
    "passes a weight twice": lambda self, x: self.a(x @ F.linear(self.a.weight, self.a.weight)),
    "cast and not cast": _mixed,
    "reassigns": _reassigned,
    "writes to a large buffer": _queued,
}


class Program(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.a, self.b, self.norm = name, nn.Linear(64, 64), nn.Linear(64, 64), nn.BatchNorm1d(64)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(64, 64))
        self.attention, self.embed = nn.MultiheadAttention(64, 2), nn.Embedding(64, 64, max_norm=1)
        self.listed = [self.a.weight, self.b.weight]
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("queue", torch.randn(2048, 64))

    def forward(self, x):
        return PROGRAMS[self.name](self, x)


@pytest.mark.parametrize("budget", ["auto", "min"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(accelerator, torchs_default_device, name, budget):
    assert_same_as_resident(Program(name), accelerator, create_step(x=torch.randn(8, 64).to(accelerator)), budget)


def test_backwards_accumulate_in_a_buffer(accelerator):
    x = torch.randn(8, 64).to(accelerator)

    def step(model):
        (loss := (model(x) * model(x + 1)).sum()).backward()
        return loss

    assert_same_as_resident(Program("writes to a buffer in backward"), accelerator, step)


def test_statistics_that_are_large_enough_to_stream(accelerator):
    model = nn.Sequential(nn.Linear(2, 70_000), nn.BatchNorm1d(70_000))
    assert_same_as_resident(model, accelerator, create_step(torch.randn(4, 2).to(accelerator)), steps=2)


def test_a_returned_weight_is_on_the_device(accelerator):
    class Model(nn.Linear):
        def forward(self, x):
            return {"mean": super().forward(x), "spread": self.bias}

    def step(model):
        result = model(torch.randn(2, 8).to(accelerator))
        (loss := (result["mean"] * result["spread"].exp()).sum()).backward()
        return loss

    assert_same_as_resident(Model(8, 8), accelerator, step)


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaler(accelerator, fused):
    plain, batches = create_mlp(3, 64), torch.randn(4, 4, 64)
    batches[1] = torch.inf  # this step must be skipped
    streamed = lowtide.fit(copy.deepcopy(plain), stream_to=accelerator)
    for model, kind in ((plain, "cpu"), (streamed, accelerator.type)):
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused), torch.amp.GradScaler(kind)
        for x in batches:
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**15
    torch.testing.assert_close(list(streamed.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_recurrent_layers(accelerator, kind):
    class Model(kind):
        def forward(self, x):
            for _ in range(3):  # gradients of all its time steps, and of another use, add up in one order
                x = super().forward(x)[0][..., :16] @ self.weight_hh_l0[:16]
            return x

    assert_same_as_resident(
        Model(16, 16, 2, bidirectional=True), accelerator, create_step(torch.randn(5, 2, 16).to(accelerator))
    )


def test_convolutions_in_channels_last(accelerator):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Conv2d(8, 8, 3))
    step = create_step(torch.randn(2, 3, 12, 12).to(accelerator))
    assert_same_as_resident(model.to(memory_format=torch.channels_last), accelerator, step)
    assert model[0].weight.grad.stride() == model[0].weight.stride()


def test_autocast_holds_no_casts(accelerator, cached_casts):
    model, x = create_mlp(), torch.randn(4, 256).to(accelerator)

    def step(model):
        with torch.autocast(accelerator.type, torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        return loss

    assert_same_as_resident(model, accelerator, step, 3 * MIB // 2)


@pytest.mark.parametrize("regions", [1, 2])
@pytest.mark.parametrize("name", ["in a loop", "tied and transposed", "cast and not cast"])
def test_autocasts_cache(accelerator, cached_casts, name, regions):
    """Gradients of a weight that is cast once for several uses add up in low precision."""
    x = torch.randn(8, 64).to(accelerator)

    def step(model):
        with torch.autocast(accelerator.type, torch.bfloat16) if regions == 1 else contextlib.nullcontext():
            loss = 0
            for batch in (x, x + 1):
                with torch.autocast(accelerator.type, torch.bfloat16):
                    loss = loss + model(batch).float().square().mean()
        loss.backward()
        return loss

    assert_same_as_resident(Program(name), accelerator, step, steps=3)


def test_the_end_of_a_region_is_seen_in_torchs_own_cache():
    casts, tensor = AutocastCacheMirror(), nn.Parameter(torch.ones(2, 2))
    weight = Weight("weight", tensor)
    for _ in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            for is_later_use in (False, True):
                source, cast = casts.merge(weight, tensor, casts.get_cached_dtype(tensor, devices.CPU))
                casts.record_casts([CastCandidate(weight, cast, source.grad_fn)], torch.ones(2, 2) @ source)
                assert cast.grad_fn.adds_to_cached_cast == is_later_use


def test_two_forwards_and_accumulation(accelerator):
    model, batches = Transformer(depth=2), [tokens(accelerator, 2, length) for length in (8, 9, 10)]
    model.head.weight = model.embed.weight

    def step(model):
        (model(batches[0], batches[0]) - model(batches[1], batches[1]) / 3).backward()
        (loss := model(batches[2], batches[2])).backward(retain_graph=True)
        loss.backward()
        return loss

    assert_same_as_resident(model, accelerator, step)


def test_gradient_penalty(accelerator):
    x = torch.randn(4, 32).to(accelerator).requires_grad_()

    def step(model):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (loss := gradient.square().sum()).backward()
        return loss

    assert_same_as_resident(create_mlp(3, 32), accelerator, step)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_sees_no_unfinished_gradient(accelerator, monkeypatch):
    empty = torch.empty_strided
    monkeypatch.setattr(torch, "empty_strided", lambda *args, **kwargs: empty(*args, **kwargs).fill_(torch.nan))
    with torch.autograd.detect_anomaly():
        assert_same_as_resident(
            create_mlp(2, 32), accelerator, create_step(torch.randn(4, 32).to(accelerator)), steps=2
        )


def test_hooks_see_finished_gradients(accelerator):
    model, results = lowtide.fit(create_mlp(4), stream_to=accelerator), {}
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda weight: results.update({weight: weight.grad.clone()}))
    train(model, create_step(torch.randn(4, 256)), steps=2)
    assert_identical([results[weight] for weight in model.parameters()], [weight.grad for weight in model.parameters()])


@dataclasses.dataclass(frozen=True)
class Batch:
    parts: dict


def test_inputs_on_the_host(accelerator):
    class Model(nn.Linear):
        def forward(self, batch):
            first, (second, third) = batch.parts["first"], batch.parts["rest"]
            assert first is second
            return super().forward(first + third)

    model, x, y = Model(8, 8), torch.randn(2, 8, requires_grad=True), torch.randn(2, 8)
    batch = Batch({"first": x, "rest": [x, y.to(accelerator)]})
    result = lowtide.fit(model, stream_to=accelerator)(batch)
    result.sum().backward()
    assert result.device == accelerator and batch.parts["first"] is x
    torch.testing.assert_close(x.grad, model.weight.sum(0).expand(2, 8))


def test_pinned_weights(accelerator):
    if accelerator.type == "sim" and torch.__version__ < (2, 5):
        pytest.skip("this version of torch pins for CUDA only")
    model = create_mlp(6)
    for weight in model.parameters():
        weight.data = weight.data.pin_memory()
    assert_same_as_resident(model, accelerator, create_step(torch.randn(4, 256).to(accelerator)), 2 * MIB)


# ---- between steps


def _fused_step(model):
    weight = model[2].weight
    host = nn.Parameter(weight.detach().cpu())  # the weight's own memory, if that is on the host
    host.grad = torch.ones_like(host)
    torch.optim.AdamW([host], fused=True).step()
    weight.data.copy_(host)


EDITS = {
    "data": lambda model: model[2].weight.data[3, 5].add_(1),
    "new data": lambda model: setattr(model[2].weight, "data", model[2].weight.data.flip(0)),
    "new parameter": lambda model: setattr(model[2], "weight", nn.Parameter(model[2].weight * 2, False)),
    "load_state_dict": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "fused optimizer": _fused_step,
    "unfreezing": lambda model: model[2].weight.requires_grad_(not model[2].weight.requires_grad),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_reach_resident_weights(accelerator, edit):
    model = create_mlp(3, 64)
    model[2:].requires_grad_(False)
    assert_same_as_resident(
        model, accelerator, create_step(torch.randn(4, 64).to(accelerator)), between=EDITS[edit], steps=5
    )


@pytest.mark.parametrize("get_target", [lambda weight: weight, lambda weight: weight.data])
def test_edit_before_backward_is_an_error(accelerator, get_target):
    model = lowtide.fit(create_mlp(3, 64), stream_to=accelerator)
    loss = model(torch.randn(4, 64)).sum()
    with torch.no_grad():
        get_target(model[2].weight).add_(1)
    with pytest.raises(lowtide.LowtideError, match=r"2\.weight"):
        loss.backward()


def test_moving_the_model_changes_only_its_dtype(accelerator):
    model = lowtide.fit(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), stream_to=accelerator.type)
    before = allocated(accelerator)
    nn.Sequential(model).to(accelerator)
    model.to(accelerator, torch.float64, memory_format=torch.channels_last)
    assert allocated(accelerator) == before
    assert model[0].weight.dtype == torch.float64 and model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert model(torch.randn(2, 3, 5, 5).double()).device == accelerator
    assert lowtide.remove(model).to(accelerator)[0].weight.device == accelerator


def test_remove_leaves_nothing(accelerator):
    model, before = create_mlp(3), allocated(accelerator)
    attributes = [set(vars(module)) for module in model.modules()]
    train(lowtide.fit(model, stream_to=accelerator), create_step(torch.randn(4, 256)))
    assert allocated(accelerator) > before
    lowtide.remove(model)
    assert allocated(accelerator) == before
    assert [set(vars(module)) for module in model.modules()] == attributes


def _pickle_round_trip(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _pickle_round_trip])
def test_copies(accelerator, duplicate):
    model, x = lowtide.fit(create_mlp(2, 32), stream_to=accelerator), torch.randn(4, 32)
    train(model, create_step(x), steps=2)
    model_copy = duplicate(model).to(accelerator)
    assert model_copy[0].weight.device.type == "cpu" and model_copy[0](x).device == accelerator
    assert_identical(train(model_copy, create_step(x)), train(model, create_step(x)))
    assert duplicate(model[0])(x).device.type == "cpu"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(accelerator, mode):
    model, x = nn.Sequential(create_mlp(), nn.BatchNorm1d(256)), torch.randn(4, 256)
    expected = copy.deepcopy(model).to(accelerator)(x.to(accelerator)).detach().cpu()
    lowtide.fit(model, budget := allocated(accelerator) + 2 * MIB, stream_to=accelerator)
    for _ in range(2):
        with mode():
            assert measure_allocator_peak(accelerator, lambda: assert_identical([model(x)], [expected])) <= budget
        train_step = create_step(x)
        assert measure_allocator_peak(accelerator, lambda: train_step(model)) <= budget  # noqa: B023


def test_evaluation_takes_the_same_kernels(accelerator):
    model, x = nn.Linear(300, 200, bias=False), torch.randn(300, 3, 5).to(accelerator).permute(2, 1, 0)
    resident = copy.deepcopy(model).to(accelerator)
    lowtide.fit(model, stream_to=accelerator)
    with torch.no_grad():
        assert_identical([model(x)], [resident(x)])


def test_a_buffer_made_in_inference_mode(accelerator):
    model, x = lowtide.fit(Program("reassigns"), stream_to=accelerator), torch.randn(2, 64)
    with torch.inference_mode():
        model(x)
    create_step(x)(model)
    assert model.count.item() == 2 and model.count.device.type == "cpu"


def test_peft_trains_generates_and_merges(accelerator):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(create_llama(SMALL | {"num_hidden_layers": 2}, lora=False), config)
    resident, ids = copy.deepcopy(model).to(accelerator), torch.randint(512, (1, 8)).to(accelerator)

    def step(model):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        return loss

    assert_identical(train(lowtide.fit(model, stream_to=accelerator), step), train(resident, step))
    with pytest.warns(UserWarning, match="device"):  # transformers sees that the weights are on the host
        actual = model.generate(input_ids=ids, max_new_tokens=3, use_cache=True)
    assert_identical([actual], [resident.generate(input_ids=ids, max_new_tokens=3, use_cache=True)])
    with torch.no_grad():
        torch.testing.assert_close(model.merge_and_unload()(ids).logits.cpu(), resident(ids).logits.cpu())


def test_the_benchmarks_contenders_agree(accelerator):
    pytest.importorskip("transformers")
    model, ids = create_llama(SMALL | {"num_hidden_layers": 2}, lora=True), torch.randint(512, (2, 8)).to(accelerator)
    losses = [create_contender(name, copy.deepcopy(model), ids, 1 << 30)[1]() for name in ("resident", "lowtide")]
    assert_identical(losses[:1], losses[1:])


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="its compiler bypasses the calls of torch's own modules")
def test_compiled_whole(accelerator):
    model, step = create_mlp(2, 32), create_step(torch.randn(4, 32).to(accelerator))
    expected = train(copy.deepcopy(model).to(accelerator), step)
    assert_identical(train(torch.compile(lowtide.fit(model, stream_to=accelerator), backend="eager"), step), expected)


def test_verify_and_report(accelerator):
    model, ids = lowtide.fit(Transformer(depth=2), stream_to=accelerator), tokens("cpu", 2, 8)
    assert lowtide.verify(model, lambda: train_step(model, ids)).compared
    assert [part.device for part in lowtide.report(model).devices] == [accelerator]


def test_a_failed_step_leaves_the_model_usable(accelerator):
    model, x = nn.Sequential(nn.BatchNorm1d(256), create_mlp(4)), torch.randn(4, 256).to(accelerator)

    def step(model):
        with contextlib.suppress(ZeroDivisionError), model[1][4].register_forward_hook(lambda *_: 1 / 0):
            model(x)
        with contextlib.suppress(ZeroDivisionError), model[1][4].weight.register_hook(lambda _: 1 / 0):
            model(x).sum().backward()
        model.zero_grad()
        return create_step(x)(model)

    assert_same_as_resident(model, accelerator, step)


# ---- errors


def test_layer_larger_than_the_device(sim, accelerator):
    model = lowtide.fit(create_mlp(2, 1024), stream_to=accelerator)
    sim.set_capacity(0, allocated(accelerator) + 3 * MIB)
    with pytest.raises(lowtide.BudgetError, match=r"0\.weight alone takes 4\.0 MiB.* leaves 2\.\d MiB on sim:0"):
        model(torch.randn(1, 1024))


def test_too_little_host_memory(accelerator, monkeypatch):
    model = lowtide.fit(create_mlp(2, 1024), stream_to=accelerator)
    monkeypatch.setattr(devices, "_get_cgroup_limits", lambda: [(MIB, 64 * MIB)])
    with pytest.raises(lowtide.LowtideError, match=r"host memory.*8\.0 MiB for gradients.*1\.0 MiB of 64\.0 MiB"):
        model(torch.randn(1, 1024))


def test_bad_arguments(accelerator):
    for target, message in (
        ("gpu", "not a device"),
        (True, "not a device"),
        (f"{accelerator.type}:99", "numbered 0 to"),
    ):
        with pytest.raises(lowtide.LowtideError, match=message):
            lowtide.fit(create_mlp(1), stream_to=target)
    with pytest.raises(lowtide.LowtideError, match=r"0\.weight has no values"):
        lowtide.fit(create_mlp(1).to("meta"), stream_to=accelerator)


def test_one_thread_at_a_time(accelerator):
    model, errors = lowtide.fit(create_mlp(1, 8), stream_to=accelerator), []

    def call_from_other_thread():
        with pytest.raises(lowtide.LowtideError, match="one thread") as error:
            model(torch.randn(1, 8))
        errors.append(error)

    thread = threading.Thread(target=call_from_other_thread)
    model[0].register_forward_hook(lambda *_: (thread.start(), thread.join())[0])
    model(torch.randn(1, 8))
    assert errors
