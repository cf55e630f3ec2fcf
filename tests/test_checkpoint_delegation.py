"""Which keywords `checkpoint` consumes, and when it delegates to torch's."""

import pytest
import torch
from helpers import assert_identical
from torch import nn

import lowtide

KEYWORDS = ("function", "use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")


@pytest.fixture
def graph_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


def assert_passes_keywords(wrap=lambda function: function):
    @lowtide.checkpoint(use_reentrant=False)
    def compute_output(x, **keywords):
        return x.sin() * sum(keywords.values())

    x = torch.ones(2, requires_grad=True)
    wrap(lambda x: compute_output(x, **dict.fromkeys(KEYWORDS, 2)))(x).sum().backward()
    assert_identical([x.grad], [x.cos() * 2 * len(KEYWORDS)])


def test_the_decorator_passes_every_keyword_to_the_function():
    assert_passes_keywords()


def test_the_decorator_passes_every_keyword_during_capture(graph_capture):
    assert_passes_keywords()


def test_the_decorator_passes_every_keyword_under_the_compiler():
    assert_passes_keywords(torch.compile(backend="aot_eager", fullgraph=True))


def test_a_keyword_without_a_function_raises():
    with pytest.raises(lowtide.LowtideError, match="scale but no function"):
        lowtide.checkpoint(scale=2)


@pytest.mark.parametrize("wrap", [lowtide.checkpoint(), lowtide.checkpoint_wrapper])
def test_torch_recomputes_during_capture(graph_capture, wrap):
    model, x, calls = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()), torch.randn(2, 4), []
    torch.manual_seed(0)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    model[0].register_forward_pre_hook(lambda *_: calls.append(None))
    torch.manual_seed(0)
    assert_identical(torch.autograd.grad(wrap(model)(x).sum(), model.parameters()), expected)
    assert len(calls) == 2  # lowtide's replay runs no Python


def test_a_compiled_wrapper_compiles_only_the_module():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model, x, graphs = Model(4, 4), torch.randn(2, 4), []
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    lowtide.checkpoint_wrapper(model).compile(backend=lambda graph, _: graphs.append(graph) or graph)
    assert_identical(torch.autograd.grad(model(x).sum(), model.parameters()), expected)
    assert len(graphs) == 1
