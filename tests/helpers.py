"""Small models, and helpers that compare results bit for bit and measure peaks."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide import devices

MIB = 1 << 20


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm1, self.norm2, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + self.out((q @ k.mT / 8).softmax(-1) @ v)
        return x + self.dropout(self.down(F.gelu(self.up(self.norm2(x)))))


class Transformer(nn.Module):
    def __init__(self, depth=6, width=64, vocabulary=256, dropout=0.1):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))

    def forward(self, ids, labels=None):
        logits = self.head(self.blocks(self.embed(ids)))
        return logits if labels is None else cross_entropy(logits, labels)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(device, rows=8, length=128):
    return torch.randint(256, (rows, length), generator=torch.Generator().manual_seed(length)).to(device)


def train_step(model, ids):
    model.zero_grad()
    loss = model(ids, ids)
    loss.backward()
    return loss.detach()


def observe(model, step, steps=3):
    """The result, gradients, buffers and an RNG sample of each seeded step, copied to the host."""
    seen, device = [], next(model.parameters()).device
    for index in range(steps):
        torch.manual_seed(index)
        result = step(model)
        tensors = [result, *(p.grad for p in model.parameters()), *model.buffers(), torch.rand(2, device=device)]
        seen += [None if t is None else t.detach().to("cpu", copy=True) for t in tensors]
    return seen


def assert_identical(actual, expected):
    assert len(actual) == len(expected)
    for index, (a, b) in enumerate(zip(actual, expected)):
        if torch.is_tensor(b):
            assert (a.dtype, a.shape) == (b.dtype, b.shape), index
            assert torch.equal(*(t.detach().cpu().reshape(-1).contiguous().view(torch.uint8) for t in (a, b))), index
        else:
            assert a == b, index


def assert_same_as_plain(model, step, prepare, steps=3):
    """Returns the prepared model."""
    fitted = prepare(copy.deepcopy(model))
    assert_identical(observe(fitted, step, steps), observe(model, step, steps))
    return fitted


def allocated(device):
    gc.collect()
    return torch.get_device_module(device).memory_allocated(device)


def measure_allocator_peak(device, action):
    """The allocator's peak bytes during `action()`."""
    if devices.get_allocator_counters(device) is None:
        pytest.skip("this version of torch does not pass on the simulated device's statistics")
    backend = torch.get_device_module(device)
    backend.reset_peak_memory_stats(device)
    action()
    return backend.max_memory_allocated(device)


def interpolate_budget(model, action, share):
    """The budget at `share` of the range from the bytes allocated after backward to plain PyTorch's peak."""
    device = next(model.parameters()).device
    plain = measure_allocator_peak(device, action)
    floor = allocated(device)
    model.zero_grad()
    return int(floor + (plain - floor) * share)


def saved(model):
    return lowtide.report(model).total
