"""Wrapping leaves a module as it was, and works with torch's own layers and compilers."""

import copy
import pickle

import pytest
import torch
from scenario_runner import WIDTH, Block, create_block_around, exact
from torch import nn

IN_PLACE = ("wrapper", "fit", "disk")

# ---- the module is unchanged


@exact(cases={"deepcopy": copy.deepcopy, "pickle": lambda m: pickle.loads(pickle.dumps(m))}, entry_points=IN_PLACE)
def test_copy_uses_its_own_weights(runner, duplicate):
    model = runner.wrap(Block())
    runner.repeat(lambda: runner.backward(model(runner.input())))
    twin = duplicate(model)
    for p in twin.parameters():
        p.detach().mul_(0.5)
    runner.repeat(lambda: runner.backward(twin(runner.input())))
    runner.record_values(*(p.grad for p in twin.parameters()), type(model), list(model.state_dict()))


# ---- layers with kernels of their own


def experts(s, x):
    weights, chosen = s.a(x)[:, :2].softmax(-1).max(-1)
    out = torch.zeros_like(x)
    for index, expert in enumerate((s.a, s.b)):
        (rows,) = torch.where(chosen == index)
        out.index_add_(0, rows, expert(x[rows]).sin() * weights[rows, None])
    return out.sin()


@exact
def test_mixture_of_experts(runner):
    runner.train(Block(experts))


def first_output(layer, arguments=1):
    return Block(lambda s, x: s.b(s.layer(*[s.a(x)] * arguments)[0].sin()), layer=layer)


def encoder(dropout):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


SEQUENCE_MODELS = {
    "lstm": lambda: first_output(nn.LSTM(WIDTH, WIDTH, 2, dropout=0.2)),
    "gru": lambda: first_output(nn.GRU(WIDTH, WIDTH)),
    "attention": lambda: first_output(nn.MultiheadAttention(WIDTH, 4, dropout=0.1), arguments=3),
    "encoder": lambda: encoder(0.1),
    "encoder_with_fused_attention": lambda: encoder(0.0),
}


@exact(cases=SEQUENCE_MODELS, cpu_only=True)
def test_sequence_model(runner, build):
    runner.train(build(), shape=(4, 128, WIDTH))


# ---- compilers


def chain(h):
    return (h.sin() * h).tanh().exp()


@exact(cpu_only=True)
def test_compiled_inner_block(runner):
    torch.compiler.reset()
    runner.train(create_block_around(torch.compile(create_block_around(nn.Dropout(0.5)), backend="aot_eager")))


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch.compiler.set_stance")
@exact(cpu_only=True)
def test_compiled_inner_function_falls_back_before_backward(runner):
    def step():
        y = model(runner.input())
        with torch.compiler.set_stance("force_eager"):
            runner.backward(y)

    torch.compiler.reset()
    model = runner.wrap(create_block_around(torch.compile(chain, backend="aot_eager_decomp_partition")))
    runner.repeat(step)


@pytest.mark.skipif(torch.__version__ < "2.5", reason="the compiler cannot set a module's attribute")
@exact(cpu_only=True, entry_points=IN_PLACE)
def test_one_graph_around_a_block_with_a_side_effect(runner):
    def body(s, x):
        h = s.a(x).tanh()
        s.peak = h.detach().max()
        return s.b(h)

    torch.compiler.reset()
    block = Block(body)
    model = torch.compile(nn.Sequential(runner.wrap(block)), backend="aot_eager", fullgraph=True)
    runner.repeat(lambda: (runner.backward(model(runner.input())), runner.record_values(block.peak)))
