"""In-place writes, saved tensors that must be unpacked unchanged, and parameters that are freed and gathered."""

import pytest
import torch
import torch.nn.functional as F
from scenario_runner import ROWS, WIDTH, Block, create_block_around, exact, function, one_rank_group
from torch import nn
from torch.utils._pytree import tree_map

# ---- in-place writes


@exact
def test_overwriting_a_saved_tensor_raises(runner):
    model = runner.wrap(create_block_around(lambda h: h.sigmoid().add_(1)))
    for _ in range(3):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            runner.backward(model(runner.input()))


@exact
def test_overwriting_a_saved_tensor_in_backward_raises(runner):
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t.sin()

    kernel = function(forward, lambda ctx, grad: ctx.saved_tensors[0].cos_() * grad)
    model = runner.wrap(create_block_around(lambda h: h.cos() + kernel(h)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        runner.backward(model(runner.input()))


def write_views(h):
    before = (h + 1).sin()
    h[::2, 3:9] = 0
    h.T[5].mul_(2)
    return h.mul_(2).relu_() + before


def write_data(h):
    y = h.sin()
    h.data.clamp_(-0.5, 0.5)  # a straight-through estimator: backward sees the clamped values
    return y + h


def replace_data(h):
    y = h.sin()
    h.data = h.data.round()
    return y + h.cos()


def write_storage(h):
    y = (h + 1).sin()
    h.untyped_storage().copy_(y.detach().untyped_storage())
    return y + h.cos()


@exact(cases={write.__name__: write for write in (write_views, write_data, replace_data, write_storage)})
def test_in_place_on_an_activation(runner, layer):
    runner.train(create_block_around(layer))


@exact
def test_in_place_on_the_input_and_the_output(runner):
    model = runner.wrap(Block(lambda s, x: s.b(s.a(x.mul_(2).relu_()).sin())))
    runner.repeat(lambda: runner.backward(model(runner.input() + 1).relu_()))


# ---- kinds of saved tensor


@exact
def test_strides_and_offsets(runner):
    def forward(ctx, t):
        ctx.save_for_backward(t)
        return t.square().sum()

    def backward(ctx, grad):
        (t,) = ctx.saved_tensors
        runner.record_values(t.stride())
        return 2 * grad * t

    norm = function(forward, backward)
    runner.train(create_block_around(lambda h: h * sum(map(norm, (h[:1].expand(ROWS, WIDTH), h[1:], h[:, 1::3], h.T)))))


def conjugates(h):
    z = torch.complex(h, h.cos())
    return (z * z.conj()).real + z.conj().imag.sin() + torch.view_as_real(z.exp())[..., 0]


def conjugate_written_in_place(h):
    z = torch.complex(h, h.cos()).conj()
    return z.mul_(2j).sin().real


KINDS = {
    "sparse": lambda h: torch.sparse.mm(torch.eye(ROWS).to_sparse(), h),
    "sparse_activation": lambda h: torch.sparse.mm(h.relu().to_sparse(), h[:WIDTH]),
    "bool_and_empty": lambda h: torch.where(h > 0, h.sin(), h) + h[:0].sin().sum(),
    "conjugates": conjugates,
    "conjugate_written_in_place": conjugate_written_in_place,
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h).square()),
}


@exact(cases=KINDS, cpu_only=True)
def test_unusual_kinds_of_tensor(runner, layer):
    runner.train(create_block_around(layer))


@exact
def test_saved_parameter_keeps_its_attributes(runner):
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.side_grad += grad.T @ x
        return grad @ weight, None

    fused = function(forward, backward)
    block = Block(lambda s, x: fused(s.b(x), s.a.weight).tanh()).to(runner.device)
    block.a.weight.side_grad = torch.zeros(WIDTH, WIDTH, device=runner.device)
    runner.train(block)
    runner.record_values(block.a.weight.side_grad)


class Int8(torch.Tensor):
    """A quantised weight: a subclass with no storage of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].codes)
        args, kwargs = tree_map(lambda t: t.codes * 0.05 if isinstance(t, cls) else t, (args, kwargs or {}))
        return func(*args, **kwargs)


@exact(cpu_only=True)
def test_saved_subclass_is_unpacked_as_that_class(runner):
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    product = function(forward, lambda ctx, grad: (grad @ (ctx.saved_tensors[0].codes * 0.05).T, None))
    weight = Int8(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8))
    runner.train(create_block_around(lambda h: product(h, weight)))


# ---- parameters that are freed and gathered


@exact
def test_frozen_weight_released_after_use(runner):
    def fetch(*_):
        norm.weight.data = full

    def release(module, args, output):
        norm.weight.data = full.new_empty(0)
        output.register_hook(fetch)

    norm, full = nn.LayerNorm(WIDTH).requires_grad_(False), torch.rand(WIDTH).to(runner.device)
    norm.register_forward_pre_hook(fetch)
    norm.register_forward_hook(release)
    runner.train(create_block_around(norm))


@exact
def test_tied_weight_edited_between_steps(runner):
    def step():
        runner.backward(F.linear(model(runner.input()), block.a.weight))
        optimizer.step()
        runner.record_values(block.b.weight.detach().mul_(0.9))

    model = runner.wrap(block := Block())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    runner.repeat(step)


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="lazy buffers fail under any dispatch mode")
@exact(cpu_only=True)
def test_lazy_modules(runner):
    runner.train(create_block_around(nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d())))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 on the CPU needs a newer torch")
@exact(cpu_only=True)
def test_fsdp2_unit_inside_the_block(runner):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import init_device_mesh

    def step():
        runner.backward(root(runner.input()))
        runner.record_values(*(p.grad.to_local() for p in root.parameters()))
        root.zero_grad()

    with one_rank_group():
        mesh, policy = init_device_mesh("cpu", (1,)), MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
        inner = fully_shard(Block(), mesh=mesh, mp_policy=policy)
        root = fully_shard(nn.Sequential(runner.wrap(nn.Sequential(inner, nn.Tanh())), nn.Linear(WIDTH, 1)), mesh=mesh)
        runner.repeat(step)
