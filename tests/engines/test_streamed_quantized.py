"""`stream_to` with the frozen, quantized weights of bitsandbytes and torchao."""

import pytest
import torch
from helpers import allocated, assert_identical, measure_allocator_peak
from test_quantized import QUANTIZERS, WIDTH, Block
from torch import nn

import lowtide
from lowtide.memory.model import count_bytes


@pytest.fixture(autouse=True)
def disable_compiler():
    """bitsandbytes compiles its generic kernels, which the simulated device does not support."""
    pytest.importorskip("bitsandbytes")
    with torch.compiler.set_stance("force_eager"):
        yield


def create_model(kind, depth):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(QUANTIZERS[kind]) for _ in range(depth)))


def move_model(model, device):
    """`to` cannot move bitsandbytes' parameters to the simulated device."""
    for name, weight in model.named_parameters():
        if type(weight).__module__.startswith("bitsandbytes"):
            moved = weight.to(device)
            model.get_submodule(name.removesuffix(".weight")).weight = moved
    for module in model.modules():
        if not type(module).__module__.startswith("bitsandbytes") and not list(module.children()):
            module.to(device)
    return model


def train(model, device, row_count=2):
    results = []
    for index in range(2):
        torch.manual_seed(index)
        model.zero_grad()
        (loss := model(inputs := torch.randn(row_count, WIDTH).to(device)).square().mean()).backward()
        results += [loss, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]
        results = [result.detach().cpu() for result in results]
    with torch.no_grad():
        return [*results, model(inputs).cpu()]


@pytest.mark.parametrize("kind", ["nf4_double", "int8_outliers", "torchao_nf4", "torchao_int8"])
def test_streaming_gives_the_same_bits_and_holds_no_weights(accelerator, kind):
    expected = train(move_model(create_model(kind, 24), accelerator), accelerator)
    start_bytes, model, actual = allocated(accelerator), create_model(kind, 24), []
    weight_bytes = count_bytes(model.parameters(), {}).total()
    lowtide.fit(model, "min", stream_to=accelerator, exact=True).to(accelerator)
    peak = measure_allocator_peak(accelerator, lambda: actual.extend(train(model, accelerator)))
    assert_identical(actual, expected)
    assert accelerator.type == "cuda" or peak - start_bytes < weight_bytes  # CUDA's workspaces exceed these weights
    assert lowtide.remove(model)(torch.ones(2, WIDTH)).is_cpu


@pytest.mark.parametrize("kind", ["nf4_double", "torchao_int8"])
def test_streaming_with_tiling_allowed(accelerator, kind):
    expected = train(move_model(create_model(kind, 2).eval(), accelerator), accelerator, 1024)
    model = lowtide.fit(create_model(kind, 2).eval(), "min", stream_to=accelerator)
    torch.testing.assert_close(train(model, accelerator, 1024), expected)
