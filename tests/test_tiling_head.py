"""The loss head: when it is tiled by choice, and both schedules of its cross-entropy."""

import copy
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import MIB, allocated, assert_identical, measure_allocator_peak, observe
from torch import nn

import lowtide
from lowtide import _torch
from lowtide.attach import get_attachment
from lowtide.tiling import cross_entropy, softmax, tiler

CLASS_COUNT, DEPTH = 1000, 16


class LanguageModel(nn.Module):
    def __init__(self, layer_count=0, transposed=False, **loss_options):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASS_COUNT, DEPTH), nn.Linear(DEPTH, CLASS_COUNT)
        self.layers = nn.Sequential(*(nn.Tanh() for _ in range(layer_count)))
        self.transposed_weight = nn.Parameter(self.head.weight.detach().T.contiguous()) if transposed else None
        self.loss_options = loss_options

    def forward(self, ids, targets):
        hidden = self.layers(self.embed(ids))
        logits = self.head(hidden) if self.transposed_weight is None else hidden @ self.transposed_weight
        logits = logits[:, 1:].to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits.flatten(0, 1), targets[:, 1:].flatten(), **self.loss_options)


def make_batch(device="cpu", length=129):
    ids = torch.randint(CLASS_COUNT, (4, length), generator=torch.Generator().manual_seed(1))
    return ids.to(device), ids.roll(1).masked_fill(ids % 3 == 0, -100).to(device)


def get_tiling(model):
    return get_attachment(model).last_result.profile.tiling


def fit_with_schedule(model, is_eager, monkeypatch):
    """A fitted copy that tiles its head with the given schedule, whatever the sizes are."""

    def select_schedule(self, node, related, key):
        return tiler.CrossEntropyCost(node, cross_entropy.match_head(node), is_eager)

    monkeypatch.setattr(tiler.Tiler, "_select_schedule", select_schedule)
    return lowtide.fit(copy.deepcopy(model), "min")


def compute_gradients(model, run_backward):
    model.zero_grad()
    run_backward(loss := model(*make_batch()))
    return [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


def run_backward_twice(loss):
    (loss * -3).backward(retain_graph=True)
    (loss / 7).backward()


@pytest.mark.parametrize("is_eager", [False, True])
@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"transposed": True}], ids=str)
def test_schedules_scale_gradients_and_retain_graphs(is_eager, options, monkeypatch):
    model = LanguageModel(**options).double()
    fitted = fit_with_schedule(model, is_eager, monkeypatch)
    actual, expected = (compute_gradients(each, run_backward_twice) for each in (fitted, model))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
    assert get_tiling(fitted).tiles and bool(get_tiling(fitted).eager_gradients) == is_eager


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_batch_without_targets_has_zero_gradients(is_eager, monkeypatch):
    fitted, (ids, targets) = fit_with_schedule(LanguageModel(), is_eager, monkeypatch), make_batch()
    (loss := fitted(ids, targets.fill_(-100))).backward()
    assert loss.isnan() and not any(parameter.grad.any() for parameter in fitted.parameters())


def assert_error_is_bounded(fitted, model, gradient):
    """Over several loss scales: the rounding error of a target's gradient depends on the scale's mantissa."""

    def compute_all_gradients(model):
        steps = [lambda loss, scale=scale: loss.backward(gradient.to(loss) * scale) for scale in (1, 1 / 3, 0.7)]
        return map(torch.stack, list(zip(*(compute_gradients(model, step) for step in steps)))[1:])

    results = map(compute_all_gradients, (fitted, model, copy.deepcopy(model).double()))
    for tiled, plain, expected in zip(*results, strict=True):
        assert (tiled - expected).norm() <= 1.1 * (plain - expected).norm()


@pytest.mark.parametrize("is_eager", [False, True])
def test_schedules_round_no_more_than_plain_pytorch(is_eager, monkeypatch):
    model = LanguageModel().bfloat16()
    assert_error_is_bounded(fit_with_schedule(model, is_eager, monkeypatch), model, torch.ones(()))


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_row_gradients_and_loss_scales_choose_a_valid_schedule(is_frozen, dtype):
    model = LanguageModel(reduction="none").to(dtype)
    model.head.requires_grad_(not is_frozen)
    fitted = lowtide.fit(copy.deepcopy(model), "min")
    assert_error_is_bounded(fitted, model, torch.linspace(-64, 64, 512))
    assert get_tiling(fitted).tiles
    assert bool(get_tiling(fitted).eager_gradients) == (is_frozen and dtype == torch.bfloat16)


@pytest.fixture
def deep_model(accelerator, monkeypatch):
    """The model, its step, and plain PyTorch's peak. Activations take about as much as the untiled loss."""
    monkeypatch.setattr(tiler, "_MIN_OPTIONAL_HEAD", MIB)
    model, batch = LanguageModel(layer_count=200).to(accelerator), make_batch(accelerator)

    def run_step(model):
        model.zero_grad()
        (loss := model(*batch)).backward()
        return loss

    return model, run_step, measure_allocator_peak(accelerator, lambda: run_step(model))


def test_the_head_is_tiled_before_activations_are_recomputed(accelerator, deep_model):
    model, run_step, plain_peak = deep_model
    lowtide.fit(model, budget := int(plain_peak * 0.8), offload=None)
    for _ in range(2):
        assert measure_allocator_peak(accelerator, lambda: run_step(model)) <= budget
        assert get_tiling(model).eager_gradients
    assert lowtide.report(model).replayed_operators == 0


@pytest.mark.parametrize(("share", "exact"), [(1.02, False), (0.8, True)])
def test_the_head_is_untiled_if_plain_training_fits_or_exact_is_set(deep_model, share, exact):
    model, run_step, plain_peak = deep_model
    expected = observe(model, run_step, 2)
    assert_identical(observe(lowtide.fit(model, int(plain_peak * share), exact=exact), run_step, 2), expected)
    assert not get_tiling(model).tiles


def test_the_head_is_tiled_once_optimizer_state_leaves_too_little(accelerator, deep_model):
    model, run_step, plain_peak = deep_model
    lowtide.fit(model, plain_peak * 3)
    run_step(model)
    assert not get_tiling(model).tiles
    _state = torch.empty(int(plain_peak * 2.2) - allocated(accelerator), dtype=torch.uint8, device=accelerator)
    assert measure_allocator_peak(accelerator, lambda: run_step(model)) <= plain_peak * 3
    assert get_tiling(model).tiles


def test_a_repeated_step_has_no_function_mode_before_the_head():
    model, mode_counts = LanguageModel(layer_count=1), []
    model.layers.register_forward_hook(lambda *_: mode_counts.append(_torch.get_function_mode_count()))
    lowtide.fit(model, "min")
    losses = [compute_gradients(model, torch.Tensor.backward)[0] for _ in range(3)]
    assert mode_counts[0] == 1 and mode_counts[-1] == 0 and losses[0] == losses[-1]
    assert get_tiling(model).tiles and not _torch.get_pre_hooks(model.head) and not _torch.get_function_mode_count()


KERNEL_CHECK = """
import torch
from lowtide.tiling import kernels, softmax

fused = softmax.Implementation(kernels.compute_row_losses, kernels.scale_softmax)
softmax.check_implementation(fused, torch.device("cpu"), torch.float16)

logits = torch.randn(4, 9000).half()
logits[0, :8500], logits[1, 5], logits[2, 7] = -torch.inf, torch.nan, 60000
targets, losses = torch.tensor([8999, 0, 7, -100]), torch.empty(4)
expected = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
fused.compute_row_losses(logits, targets, -100, losses, None, False)
torch.testing.assert_close(losses, expected, equal_nan=True)
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_triton_kernels_in_its_interpreter():
    subprocess.run([sys.executable, "-c", KERNEL_CHECK], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_triton_kernels_are_selected_on_a_gpu(dtype):
    assert softmax.select_implementation(torch.device("cuda", 0), dtype) is not softmax.UNFUSED


def test_a_wrong_kernel_is_rejected():
    wrong = softmax.UNFUSED._replace(scale_softmax=lambda logits, logsumexp, scales: logits.mul_(scales))
    with pytest.raises(RuntimeError, match="wrong"):
        softmax.check_implementation(wrong, torch.device("cpu"), torch.bfloat16)


TRANSFORMS = {
    "soft cap": lambda logits: (torch.tanh(logits / 3) * 3).float(),
    "saved result": torch.tanh,
    "temperature after upcast": lambda logits: logits.float().div_(0.7),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_pointwise_transforms_need_no_float32_weight_gradient(accelerator, name):
    model = nn.Sequential(nn.Embedding(64, 256), nn.Linear(256, 8192, bias=False)).to(accelerator, torch.bfloat16)
    ids = torch.arange(80, device=accelerator) % 64

    def run_step(model):
        F.cross_entropy(TRANSFORMS[name](model(ids)), ids).backward()
        return model[1].weight.grad

    fitted = lowtide.fit(copy.deepcopy(model), "min")
    expected, start = run_step(model), allocated(accelerator)
    assert measure_allocator_peak(accelerator, lambda: run_step(fitted)) - start < 2 * expected.nbytes
    assert get_tiling(fitted).tiles and (fitted[1].weight.grad - expected).norm() < 0.01 * expected.norm()
