"""LoRA over the quantized weights of bitsandbytes and torchao."""

import pytest
import torch
from helpers import assert_identical, observe
from torch import nn

import lowtide

WIDTH, DEPTH, ROWS = 128, 4, 512


def create_4bit_linear(linear, **options):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(linear.in_features, linear.out_features, False, quant_type="nf4", **options)
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu")


def create_8bit_linear(linear, training):
    """Outside training mode the CPU runs the Function that GPUs always do, which modifies its state object."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear8bitLt(linear.in_features, linear.out_features, False, False, threshold=2.0)
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu").train(training)


def create_torchao_nf4_linear(linear):
    nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    linear.weight = nn.Parameter(nf4.to_nf4(linear.weight.detach()), requires_grad=False)
    return linear


def create_torchao_int8_linear(linear):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(linear, quantization.Int8WeightOnlyConfig())
    return linear


QUANTIZERS = {
    "nf4": lambda linear: create_4bit_linear(linear, compress_statistics=False),
    "nf4_double": create_4bit_linear,
    "int8": lambda linear: create_8bit_linear(linear, training=True),
    "int8_outliers": lambda linear: create_8bit_linear(linear, training=False),
    "torchao_nf4": create_torchao_nf4_linear,
    "torchao_int8": create_torchao_int8_linear,
}


class Block(nn.Module):
    def __init__(self, quantize):
        super().__init__()
        self.up = quantize(nn.Linear(WIDTH, 4 * WIDTH, bias=False).requires_grad_(False))
        self.down = quantize(nn.Linear(4 * WIDTH, WIDTH, bias=False).requires_grad_(False))
        self.adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, 4), nn.Linear(4, 4 * WIDTH))

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x) + self.adapter(x)))


def create_model(kind):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(QUANTIZERS[kind]) for _ in range(DEPTH)))


def train_step(model):
    model.zero_grad()
    loss = model(torch.randn(ROWS, WIDTH)).square().mean()
    loss.backward()
    return loss


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantized_products_are_replayed_with_the_same_bits(kind):
    model = lowtide.fit(create_model(kind), "min", exact=True)
    assert_identical(observe(model, train_step, 4), observe(create_model(kind), train_step, 4))
    total = lowtide.report(model).total
    assert total.recomputed >= (DEPTH - 1) * ROWS * 4 * WIDTH * 4  # the input of each GELU


def test_autocast_applies_to_a_4bit_product_that_computes_in_float32():
    def step(model):
        with torch.autocast("cpu"):
            loss = model(torch.randn(16, WIDTH)).float().square().mean()
        loss.backward()
        return loss

    assert_identical(
        observe(lowtide.fit(create_model("nf4"), "min", exact=True), step), observe(create_model("nf4"), step)
    )
