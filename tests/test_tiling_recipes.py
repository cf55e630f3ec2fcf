"""Tiling of distillation losses, dropout, adapters and quantized layers, and its recovery from allocation failures."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import MIB, assert_identical, measure_allocator_peak, observe
from test_tiling import (
    VOCABULARY,
    Head,
    assert_close_to_plain,
    backward,
    compute_loss,
    compute_results,
    get_notes,
    is_tiled,
    make_batch,
)
from torch import nn

import lowtide
from lowtide.tiling import tiles


def compute_jsd(student, teacher):
    student, teacher = student.log_softmax(-1), teacher.log_softmax(-1)
    mixture = torch.logsumexp(torch.stack([student + math.log(0.3), teacher + math.log(0.7)]), dim=0)
    return sum(F.kl_div(mixture, side, reduction="sum", log_target=True) for side in (student, teacher))


DISTILLATION_LOSSES = {
    "kl": lambda s, t: F.kl_div(F.log_softmax(s / 2, -1), F.softmax(t / 2, -1), reduction="batchmean"),
    "masked kl": lambda s, t: F.kl_div(s.log_softmax(-1), t.softmax(-1), reduction="none")[make_batch() % 3 > 0].sum(),
    "reverse kl": lambda s, t: nn.KLDivLoss(reduction="sum", log_target=True)(t.log_softmax(-1), s.log_softmax(-1)),
    "jsd": compute_jsd,
    "soft targets": lambda s, t: F.cross_entropy(s.flatten(0, 1), t.softmax(-1).flatten(0, 1), label_smoothing=0.1),
    "transposed": lambda s, t: F.cross_entropy(s.mT, t.softmax(-1).mT, reduction="none"),
    "by hand": lambda s, t: -(t.softmax(-1)[:, :-1] * s[:, :-1].log_softmax(-1)).sum(-1),
    "mse": lambda s, t: F.mse_loss(s[:, 1:], t[:, 1:]),
}


@pytest.mark.parametrize("name", DISTILLATION_LOSSES)
def test_a_loss_against_a_teachers_logits_is_tiled(name):
    ids = make_batch()
    with torch.no_grad():
        target = Head().double()(ids)
    fitted = assert_close_to_plain(Head(), lambda m: backward(DISTILLATION_LOSSES[name](m(ids), target)), steps=2)
    assert is_tiled(fitted) and all("not tiled" not in note for note in get_notes(fitted))


@pytest.mark.parametrize("is_before_loss", [True, False])
def test_a_write_to_a_wide_operand_raises(is_before_loss):
    target = torch.rand(4, 65, VOCABULARY)
    product = lowtide.fit(Head(), "min")(make_batch()) * target
    with pytest.raises(lowtide.LowtideError, match="operand"):
        loss = None if is_before_loss else product.sum()
        target.data.zero_()
        product.sum() if is_before_loss else loss.backward()


class Adapter(nn.Module):
    def __init__(self, base, p):
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(p)
        self.down, self.up = nn.Linear(base.in_features, 4, bias=False), nn.Linear(4, base.out_features, bias=False)

    def forward(self, x):
        result = self.base(x)
        result += self.up(self.down(self.dropout(x))) * 0.5
        return result


class AdaptedMlp(nn.Module):
    def __init__(self, p=0.0, create_linear=nn.Linear, activation=F.silu):
        super().__init__()
        self.gate, self.up = (Adapter(create_linear(64, 512), p) for _ in range(2))
        self.down, self.activation = Adapter(create_linear(512, 64), p), activation

    def forward(self, x):
        return x + self.down(self.activation(self.gate(x)) * self.up(x))


def build_mlps(**options):
    return nn.Sequential(nn.Linear(64, 64), *(AdaptedMlp(**options) for _ in range(3)))


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_an_adapters_projections_share_their_tiles(device, p, monkeypatch):
    x, programs, run_forward = torch.randn(2, 200, 64).double().to(device), set(), tiles.Program.run_forward
    monkeypatch.setattr(tiles.Program, "run_forward", lambda *args: programs.add(args[0]) or run_forward(*args))
    fitted = assert_close_to_plain(build_mlps(p=p).to(device), lambda m: backward(m(x).square().mean()), steps=2)
    assert all("not tiled" not in note for note in get_notes(fitted))
    assert len(programs) == 2 * 3  # one for each step and layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deferred_dropout_that_is_not_tiled_is_exact(device, dtype):
    model, ids = Head(lambda z, ids: F.dropout(z, 0.1).cumsum(1)).to(device, dtype), make_batch(device)

    def step(model):
        model.zero_grad()
        return backward(model(ids))

    assert_identical(observe(lowtide.fit(copy.deepcopy(model), "min"), step), observe(model, step))


def create_quantized_linear(kind):
    def create_linear(in_features, out_features):
        if kind == "torchao":
            quantization = pytest.importorskip("torchao.quantization")
            quantization.quantize_(layer := nn.Linear(in_features, out_features), quantization.Int8WeightOnlyConfig())
            return layer
        layers = pytest.importorskip("bitsandbytes").nn
        if kind == "nf4":
            return layers.Linear4bit(in_features, out_features, quant_type="nf4").to("cpu")
        return layers.Linear8bitLt(in_features, out_features, has_fp16_weights=False).to("cpu")

    return create_linear


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
def test_quantized_layers_are_tiled(kind):
    create_linear, x, targets = create_quantized_linear(kind), torch.randn(400, 64), torch.arange(400)
    model = build_mlps(create_linear=create_linear).append(create_linear(64, 1024).requires_grad_(False))

    def step(model):
        return backward(F.cross_entropy(model(x), targets))

    expected = compute_results(model, step)
    lowtide.fit(model, "min")
    for _ in range(2):
        torch.testing.assert_close(compute_results(model, step), expected)
    assert len(get_notes(model)) >= 2 and all("not tiled" not in note for note in get_notes(model))


class ScaledByInput(nn.Linear):
    """Quantizes its input with one scale for all rows."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.weight = nn.Parameter(torch.randint(-9, 9, self.weight.shape, dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        scale = x.detach().abs().max() / 127
        return (x + ((x / scale).round() * scale - x).detach()) @ (self.weight.T / 100)


def test_a_quantized_layer_whose_rows_interact_is_not_tiled():
    model, x = build_mlps(create_linear=ScaledByInput), torch.randn(400, 64)
    expected = compute_results(model, lambda m: backward(m(x)))
    torch.testing.assert_close(compute_results(lowtide.fit(model, "min"), lambda m: backward(m(x))), expected)


def test_replacing_a_quantized_weight_before_backward_raises():
    create_linear = create_quantized_linear("nf4")
    model = nn.Sequential(nn.Linear(64, 64), create_linear(64, 1024).requires_grad_(False))
    loss = F.cross_entropy(lowtide.fit(model, "min")(torch.randn(400, 64)), torch.arange(400))
    model[1].weight = create_linear(64, 1024).weight
    with pytest.raises(lowtide.LowtideError, match="Linear4bit changed"):
        loss.backward()


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=["explicit derivative", "autograd"])
def test_an_allocation_failure_in_a_tile_shrinks_the_tiles(accelerator, phase, options):
    if accelerator.type != "sim":
        pytest.skip("needs the simulated device's exact capacity")
    model, ids = Head().double().to(accelerator), make_batch(accelerator, 8, 256)
    expected = compute_results(model, lambda m: backward(compute_loss(m(ids), ids, **options)))
    lowtide.fit(model, torch.sim.memory_allocated(0) + 48 * MIB)

    def limit_capacity(current_phase):
        torch.sim.set_capacity(0, torch.sim.memory_allocated(0) + 5 * MIB if current_phase == phase else 0)

    def step(model):
        logits = model(ids)
        limit_capacity("forward")
        loss = compute_loss(logits, ids, **options)
        limit_capacity("backward")
        return backward(loss)

    try:
        assert measure_allocator_peak(accelerator, lambda: backward(compute_loss(model(ids), ids, **options))) > 8 * MIB
        torch.testing.assert_close(compute_results(model, step), expected)
    finally:
        limit_capacity(None)
