"""Models that run some of their work on a side stream, as mixtures of experts do."""

import contextlib
import threading

import pytest
import torch
from helpers import assert_identical, observe
from torch import nn

import lowtide
from lowtide import _torch


class Branched(nn.Module):
    """The side stream branches off early, so it is not ordered after the main stream's latest work."""

    def __init__(self, side, first):
        super().__init__()
        self.main, self.branch, self.side, self.first = nn.Linear(64, 64), nn.Linear(64, 64), side, first

    def forward(self, x):
        main_stream = _torch.get_current_stream(x.device)
        self.side.wait_stream(main_stream)
        y = x if self.first else self.main(x).sin().tanh().cos()
        with _torch.on_stream(self.side):
            z = self.branch(x).sin()
        y = self.main(y).sin().tanh()
        main_stream.wait_stream(self.side)
        for tensor, stream in ((x, self.side), (z, main_stream)):
            tensor.record_stream(stream)
        return y + z


@pytest.mark.parametrize("entry", ["recompute", "host", "OffloadActivations", "checkpoint_wrapper", "stream_to"])
@pytest.mark.parametrize("first", [False, True])
def test_a_model_with_a_side_stream(accelerator, entry, first):
    side, context = _torch.create_stream(accelerator), contextlib.nullcontext()
    model = nn.Sequential(*(Branched(side, first) for _ in range(4))).to(accelerator)
    x = torch.randn(512, 64).to(accelerator)

    def step(model):
        model.zero_grad()
        with context:
            loss = model(x).square().mean()
        loss.backward()
        return loss

    expected = observe(model, step)
    if accelerator.type == "sim":
        assert torch.sim.races() == []
    if entry == "OffloadActivations":
        context = lowtide.OffloadActivations()
    elif entry == "stream_to":
        lowtide.fit(model.cpu(), stream_to=accelerator, exact=True)
    elif entry == "checkpoint_wrapper":
        for block in model:
            lowtide.checkpoint_wrapper(block, offload_to_cpu=True)
    else:
        lowtide.fit(model, "min", offload="host" if entry == "host" else None, exact=True)
    assert_identical(observe(model, step), expected)


def test_two_threads_can_be_on_one_stream(accelerator):
    side, main_stream, streams = _torch.create_stream(accelerator), _torch.get_current_stream(accelerator), []

    def use_side_stream():
        with _torch.on_stream(side):
            streams.append(_torch.get_current_stream(accelerator))
        streams.append(_torch.get_current_stream(accelerator))

    with _torch.on_stream(side):
        thread = threading.Thread(target=use_side_stream)
        thread.start(), thread.join()
    assert streams == [side, main_stream] and _torch.get_current_stream(accelerator) == main_stream
