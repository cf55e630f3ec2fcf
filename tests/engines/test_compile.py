"""torch.compile: blocks, whole models, and flex_attention."""

import pytest
import torch
from engine_rig import assert_fits_with_same_bits, run_training
from helpers import Transformer, assert_identical, tokens
from torch import nn

import lowtide

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="older compilers fail under a dispatch mode")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class CountingBackend:
    """A backend that partitions as inductor does, and counts its graphs and their calls."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)
        self.graphs += 1

        def run(*args):
            self.calls += 1
            return compiled(*args)

        return run


def run_steps(run, model):
    ids = tokens("cpu")
    for _ in range(3):
        model.zero_grad()
        with run.track_memory():
            model(ids, ids).backward()
    return [p.grad for p in model.parameters()]


def test_blocks_with_dynamic_shapes_are_recomputed():
    def train(prepare):
        torch.manual_seed(0)
        model = Transformer(depth=3, dropout=0)
        for block in model.blocks:
            block.compile(backend="aot_eager", dynamic=True)
        prepare(model)
        for length in (48, 80):
            model(ids := tokens("cpu", 4, length), ids).backward()
        return model, [parameter.grad for parameter in model.parameters()]

    model, gradients = train(lambda model: lowtide.fit(model, "min", exact=True))
    assert_identical(gradients, train(lambda model: None)[1])
    total = lowtide.report(model).total
    assert total.recomputed > 5 * total.kept


@pytest.mark.parametrize("order", ["compile first", "fit first", "wrapped"])
def test_compiled_blocks_stay_compiled(order):
    def train(run):
        torch.compiler.reset()
        model, backend = Transformer(depth=10), CountingBackend()
        if order != "compile first":
            run.fit(model)
        for index, block in enumerate(model.blocks):
            if order == "wrapped":
                model.blocks[index] = torch.compile(block, backend=backend)
            else:
                block.compile(backend=backend)
        weights = run_steps(run, run.fit(model) if order == "compile first" else model)
        assert (backend.graphs, backend.calls) == (1, 30)
        return weights

    assert_fits_with_same_bits(train, 0.5)


def test_blocks_compiled_by_inductor():
    def train(run):
        model = Transformer()
        for block in model.blocks:
            block.compile()
        return run_steps(run, run.fit(model))

    assert_fits_with_same_bits(train, 0.6)


def compile_and_fit(model, how, fit, backend):
    options = {"backend": backend, "fullgraph": True}
    if how == "compile(fit)":
        return torch.compile(fit(model), **options)
    if how == "fit(compile)":
        return fit(torch.compile(model, **options))
    if how == "fit, .compile()":
        fit(model).compile(**options)
        return model
    model.compile(**options)
    return fit(model)


@pytest.mark.parametrize("how", ["compile(fit)", "fit(compile)", "fit, .compile()", ".compile(), fit"])
def test_a_model_compiled_whole(how):
    def train(run):
        torch.compiler.reset()
        backend = CountingBackend()
        weights = run_steps(run, compile_and_fit(Transformer(depth=2), how, run.fit, backend))
        assert (backend.graphs, backend.calls) == (1, 3)
        return weights

    plain = run_training(train)
    assert_identical(run_training(train, 2 * plain.peak).weights, plain.weights)
    with pytest.raises(lowtide.BudgetError, match="compile its blocks"):
        run_training(train, plain.peak // 2)


def test_min_warns_for_a_fully_compiled_model():
    run = run_training(
        lambda run: run_steps(run, torch.compile(run.fit(Transformer(depth=2)), backend="aot_eager")), "min"
    )
    assert run.count_messages("compile its blocks") == 1


def test_a_fitted_model_inside_compiled_code_warns():
    model = lowtide.fit(Transformer(depth=1), "20MiB")
    with pytest.warns(UserWarning, match="called from compiled code"):
        torch.compile(lambda ids: model(ids, ids) * 2, backend="aot_eager")(tokens("cpu")).backward()


class Flex(nn.Module):
    """On the CPU flex_attention has no backward, so it works on inputs that need none."""

    def __init__(self):
        super().__init__()
        self.inner = Transformer()

    def forward(self, ids, labels):
        from torch.nn.attention.flex_attention import flex_attention

        q = torch.randn(8, 1, 128, 64)
        mixed = flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (i - j) / 64)
        logits = self.inner.head(self.inner.blocks(self.inner.embed(ids) * mixed[:, 0]))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_flex_attention():
    assert_fits_with_same_bits(lambda run: run_steps(run, run.fit(Flex())))
