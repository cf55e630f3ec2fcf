"""A forward without gradients stays within the budget, and is plain PyTorch's wherever that fits."""

import copy

import pytest
import torch
from helpers import MIB, measure_allocator_peak
from test_tiling import Head, assert_close_to_plain, backward, compute_loss, get_notes, make_batch
from test_tiling_recipes import DISTILLATION_LOSSES, build_mlps
from torch import nn

import lowtide


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["loss in the model", "loss in the loop", "mlps"])
def test_evaluation_is_tiled_only_if_it_would_exceed_the_budget(accelerator, mode, kind, caplog):
    model = build_mlps() if kind == "mlps" else Head(compute_loss if kind == "loss in the model" else None)
    x = torch.randn(2048, 64).to(accelerator) if kind == "mlps" else make_batch(accelerator, 8, 128)
    model.to(accelerator)
    results = []

    def evaluate(batch=x):
        with mode():
            output = model(batch)
            results.append((compute_loss(output, batch) if kind == "loss in the loop" else output).cpu())

    plain_peak = measure_allocator_peak(accelerator, evaluate)
    lowtide.fit(model, plain_peak * 5 // 4)
    evaluate()
    assert torch.equal(results[1], results[0]) and not caplog.records
    for share in (0.95, 0.5):
        lowtide.fit(model, budget := int(plain_peak * share))
        evaluate(x[:1])  # a small batch must not hide the growth of the next
        assert measure_allocator_peak(accelerator, lambda: [evaluate() for _ in range(2)]) <= budget
        torch.testing.assert_close(results[-1], results[0])


def test_a_repeated_evaluation_that_fits_has_no_function_mode():
    mode_counts, model = [], lowtide.fit(Head(), "1GiB")
    model.body.register_forward_hook(lambda *_: mode_counts.append(torch._C._len_torch_function_stack()))
    with torch.no_grad():
        outputs = [model(make_batch(length=length)) for length in (64, 65, 66)]
    assert mode_counts == [1, 0, 0] and {type(output) for output in outputs} == {torch.Tensor}


def test_exact_forbids_tiling_in_evaluation():
    with torch.no_grad():
        assert type(lowtide.fit(Head(), "min", exact=True)(make_batch())) is torch.Tensor


@pytest.mark.parametrize("name", DISTILLATION_LOSSES)
def test_a_loss_on_two_lazy_logits(name):
    ids, teacher = make_batch(), Head().double()
    teachers = [teacher, *[lowtide.fit(copy.deepcopy(teacher), "min")] * 2]

    def step(student):
        with torch.no_grad():
            target = teachers.pop(0)(ids)
        return backward(DISTILLATION_LOSSES[name](student(ids), target))

    assert all("not tiled" not in note for note in get_notes(assert_close_to_plain(Head(), step, steps=2)))


@pytest.mark.parametrize("is_one_model", [True, False])
def test_neither_models_logits_are_materialized(accelerator, is_one_model):
    class Distillation(nn.ModuleList):
        def forward(self, ids):
            with torch.no_grad():
                target = self[1](ids)
            return DISTILLATION_LOSSES["kl"](self[0](ids), target)

    model, ids = Distillation([Head(), Head()]).to(accelerator), make_batch(accelerator, 16, 256)
    for part in [model] if is_one_model else model:
        lowtide.fit(part, "min")
    assert measure_allocator_peak(accelerator, lambda: [model(ids).backward() for _ in range(2)]) < 16 * MIB
    assert all(parameter.grad is None for parameter in model[1].parameters())
