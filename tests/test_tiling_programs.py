"""Random programs on wide tensors, with views, writes and real operands, against plain PyTorch in float64."""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowtide

SEEDS = range(*map(int, os.environ.get("LOWTIDE_SEEDS", "0:60").split(":")))
NARROW, WIDE = 8, 512


def rows_like(x, width=1):
    return torch.linspace(0.5, 2, x.shape[:-1].numel() * width, dtype=x.dtype).view(*x.shape[:-1], width)


def without_grad(x, y, m):
    with torch.no_grad():
        scale = x.abs().amax(-1, keepdim=True) + 1
    return x / scale


def set_column(x, y, m):
    x[..., 3] = 0.5
    return x


STEPS = [
    lambda x, y, m: x.tanh(),
    lambda x, y, m: F.gelu(x),
    lambda x, y, m: 2 - x,
    lambda x, y, m: x * y,
    lambda x, y, m: x + y.detach(),
    lambda x, y, m: torch.where(x > 0, x, y / 3),
    lambda x, y, m: x * m.scale[: x.shape[-1]],
    lambda x, y, m: x * m.scale[0],
    lambda x, y, m: x / rows_like(x),
    lambda x, y, m: rows_like(x[0]) * x,
    lambda x, y, m: x.masked_fill(rows_like(x) > 1.5, 0.1),
    lambda x, y, m: x - x.mean(-1, keepdim=True),
    lambda x, y, m: x - x.mean(0, keepdim=True),
    lambda x, y, m: x * y.logsumexp(-1, keepdim=True).tanh(),
    lambda x, y, m: F.normalize(x, dim=-1),
    lambda x, y, m: F.layer_norm(x, x.shape[-1:], m.scale[: x.shape[-1]]),
    lambda x, y, m: x.softmax(-1),
    lambda x, y, m: x.softmax(-2),
    lambda x, y, m: F.dropout(x, 0.1),
    lambda x, y, m: x.clone(),
    lambda x, y, m: x.mul_(1.5),
    lambda x, y, m: x.add_(y.detach().tanh()),
    lambda x, y, m: x[1:],
    lambda x, y, m: x[..., ::2, :],
    lambda x, y, m: x[..., 2:],
    lambda x, y, m: x.chunk(2, -1)[1],
    lambda x, y, m: x.unbind(0)[-1] if x.dim() > 2 else x[None],
    lambda x, y, m: x.transpose(0, -2),
    lambda x, y, m: x.mT.contiguous().mT,
    lambda x, y, m: x.flatten(0, -2),
    lambda x, y, m: x.contiguous(),
    lambda x, y, m: x[rows_like(x)[..., 0] < 1.7],
    lambda x, y, m: F.linear(F.linear(x, m.down.weight[:, : x.shape[-1]]), m.up.weight),
    without_grad,
    set_column,
]
ENDS = [
    lambda x, m: F.cross_entropy(x.movedim(-1, 1), (rows_like(x)[..., 0] * 3).long(), ignore_index=2, reduction="sum"),
    lambda x, m: (x @ m.down.weight[:, : x.shape[-1]].T).square().sum(),
    lambda x, m: x.square().sum(-1).sqrt().sum() if x.abs().sum(-1).min() > 0 else x.sum(),
    lambda x, m: x.gather(-1, (rows_like(x, 2) * 2).long()).sum(),
    lambda x, m: x.topk(2)[0].sum(),
]


class Program(nn.Module):
    """Its first steps run in the forward, and the rest in `finish`."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.first, self.up, self.other = nn.Linear(NARROW, NARROW), nn.Linear(NARROW, WIDE), nn.Linear(NARROW, WIDE)
        self.down, self.scale = nn.Linear(WIDE, NARROW, bias=False), nn.Parameter(torch.rand(WIDE) + 0.5)

    def forward(self, x):
        hidden = self.first(x)
        return self.advance([self.up(hidden), self.other(hidden)], random.Random(self.seed))

    def advance(self, values, rng):
        for _ in range(rng.randrange(5)):
            x = rng.choice(values[-2:])
            y = rng.choice([value for value in values if value.shape == x.shape])
            values = [value for value in values if rng.random() < 0.6] + [rng.choice(STEPS)(x, y, self)]
        return values

    def finish(self, values):
        rng = random.Random(-self.seed)
        return sum(rng.choice(ENDS)(value, self) for value in self.advance(values, rng)[-2:])


def compute_results(model, x):
    model.zero_grad()
    torch.manual_seed(0)
    values = model(x)
    (loss := model.finish(values)).backward()
    return [loss, *(value.detach().clone() * 1 for value in values), *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("seed", [*SEEDS, 103256])  # that one writes to a view with gaps, and then to its copy
def test_random_programs(seed):
    model, x = Program(seed).double(), torch.randn(6, 33, NARROW, dtype=torch.float64)
    try:
        expected = compute_results(model, x)
    except RuntimeError:
        return pytest.skip("plain PyTorch raises for this program")
    fitted = lowtide.fit(copy.deepcopy(model), "min")
    for _ in range(2):
        torch.testing.assert_close(compute_results(fitted, x), expected, rtol=1e-8, atol=1e-10)
