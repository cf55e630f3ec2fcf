"""The forward writes state, draws random numbers, or reads something that has changed by backward."""

import contextlib
import itertools
import random

import torch
import torch.nn.functional as F
from scenario_runner import ROWS, WIDTH, Block, compute_loss, create_block_around, exact
from torch import nn

# ---- state that a replay must not write again

STATEFUL = {
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "instance_norm": lambda: nn.Sequential(
        nn.Unflatten(0, (8, -1)), nn.InstanceNorm1d(ROWS // 8, affine=True, track_running_stats=True), nn.Flatten(0, 1)
    ),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "spectral_norm_hook": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
}


@exact(cases=STATEFUL)
def test_stateful_layer_with_one_and_two_forwards(runner, layer):
    model = runner.wrap(create_block_around(layer()))
    runner.repeat(lambda: runner.backward(sum(model(runner.input()) for _ in range(1 + runner.step % 2))))


@exact
def test_statistics_advance_without_backward(runner):
    model = runner.wrap(create_block_around(nn.BatchNorm1d(WIDTH)))
    runner.repeat(lambda: (model(runner.input()), torch.no_grad()(model)(runner.input())))


@exact
def test_counters_and_hooks_fire_once(runner):
    def body(s, x):
        h = s.a(x)
        s.load += torch.bincount(h.argmax(-1), minlength=WIDTH)
        s.calls += 1
        return s.b(h.tanh())

    block = Block(body, load=torch.zeros(WIDTH), calls=0)
    block.a.register_forward_hook(lambda module, args, output: runner.record_values(output))
    runner.train(block)
    runner.record_values(block.calls)


@exact
def test_arguments_are_consumed_and_appended_to(runner):
    def body(s, container, cache):
        x = container.pop()
        cache["keys"] = keys = torch.cat([cache["keys"], s.a(x)])
        return s.b((x @ keys.T).softmax(-1) @ keys)

    def step():
        cache = {"keys": runner.input(2, WIDTH)}
        runner.backward(model([runner.input()], cache))
        runner.record_values(cache["keys"])

    model = runner.wrap(Block(body))
    runner.repeat(step)


@exact(cases={"cloned": lambda queue: queue.clone().detach(), "transposed": lambda queue: queue.T.clone().T * 2})
def test_queue_of_negatives(runner, read):
    def body(s, x):
        logits = s.a(x) @ read(s.queue).T
        with torch.no_grad():
            s.b.weight.lerp_(s.a.weight, 0.1)
            s.queue[runner.step * 64 :][:64] = s.b(x)[:64]
        return logits.softmax(-1)

    runner.train(Block(body, queue=torch.randn(ROWS, WIDTH)))


@exact(cases={"max_norm": {"max_norm": 1.0}, "sparse": {"sparse": True}}, cpu_only=True)
def test_embedding(runner, options):
    table = nn.Embedding(4 * ROWS, WIDTH, **options)
    model = runner.wrap(Block(lambda s, ids: s.b(s.table(ids).sin() * s.table(ids + 1).cos()), table=table))
    runner.repeat(
        lambda: (runner.backward(model(torch.randint(3 * ROWS, (ROWS,)))), runner.record_values(table.weight))
    )


# ---- randomness

RANDOM = {
    "dropout": lambda h: F.dropout(h, 0.5),
    "in_place": lambda h: F.dropout(h, 0.5, inplace=True) + torch.empty_like(h).normal_(),
    "host_and_device": lambda h: h[torch.randperm(ROWS).to(h.device)] * torch.rand_like(h),
    "python": lambda h: h * random.random(),
}


@exact(cases=RANDOM)
def test_random_draws(runner, layer):
    runner.train(create_block_around(layer), between=lambda: torch.rand(3, device=runner.device))


@exact
def test_explicit_generator(runner):
    generator = torch.Generator().manual_seed(1)
    runner.train(create_block_around(lambda h: h * torch.rand(h.shape, generator=generator).to(h.device)))
    runner.record_values(generator.get_state())


@exact(cpu_only=True)
def test_rrelu_saves_its_noise_before_filling_it(runner):
    runner.train(create_block_around(nn.RReLU()))


@exact
def test_routing_never_repeats(runner):
    cuts = itertools.count(ROWS // 2)
    runner.train(Block(lambda s, x: torch.cat([s.a(x[: (cut := next(cuts))]).tanh(), s.b(x[cut:]).tanh()])))


# ---- what the forward read has changed by backward


@exact
def test_settings_last_for_the_forward_only(runner):
    @contextlib.contextmanager
    def settings():
        block.train().a.requires_grad_(False)
        block.scale = 0.3
        with block.a.register_forward_hook(lambda module, args, output: output + 1):
            yield
        block.eval().requires_grad_(True)
        block.scale = 1.0

    block = Block(lambda s, x: s.b((s.drop(s.a(x)) * s.scale).tanh()), drop=nn.Dropout(0.5))
    runner.train(block, during=settings)


@exact
def test_adapter_switch(runner):
    def forward(adapter):
        block.active = adapter
        return model(runner.input())

    block = Block(lambda s, x: getattr(s, s.active)(x).sin().tanh())
    model = runner.wrap(block)
    runner.repeat(lambda: runner.backward(forward("a") + forward("b")))


@exact
def test_torch_function_mode(runner):
    class SineForTanh(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.sin if func is torch.Tensor.tanh else func)(*args, **(kwargs or {}))

    runner.train(Block(), during=SineForTanh)


@exact
def test_autocast_with_a_cache_from_earlier_calls(runner):
    def step():
        x = runner.input()
        with torch.autocast(runner.device.type, torch.bfloat16):
            with torch.set_grad_enabled(runner.step != 1):
                first = model(x)
            y = model(x + first)
        runner.backward(y)

    model = runner.wrap(Block())
    runner.repeat(step)


@exact(cpu_only=True)
def test_default_dtype_lasts_for_the_forward_only(runner):
    @contextlib.contextmanager
    def in_bfloat16():
        torch.set_default_dtype(torch.bfloat16)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)

    block = Block(lambda s, x: s.b((s.a(x.float()) * torch.rand(x.shape) * (torch.arange(WIDTH) / 7)).sin()))
    runner.train(block, during=in_bfloat16)


EDITS = {
    "scaled": lambda layer: layer.weight.data.mul_(0.5),
    "negated": lambda layer: layer.weight.data.neg_(),
    "one_element": lambda layer: layer.weight.data[3, 5].add_(1),
    "one_sign": lambda layer: layer.weight.data[0, 3].neg_(),
    "row_negated": lambda layer: layer.weight.data[1].neg_(),
    "columns_swapped": lambda layer: layer.weight.data.copy_(layer.weight.data.flip(1)),
    "bias": lambda layer: layer.bias.data.add_(1),
}


@exact(cases=EDITS, may_raise=True)
def test_weight_edited_through_data_before_backward(runner, edit):
    block = create_block_around(torch.tanh)
    runner.train(block, between=lambda: edit(block.a))


@exact(may_raise=True)
def test_weight_replaced_through_data_before_backward(runner):
    block = create_block_around(torch.tanh)
    runner.train(block, between=lambda: setattr(block.a.weight, "data", block.a.weight.data * 0.5))


@exact(may_raise=True)
def test_argument_overwritten_before_backward(runner):
    def step():
        mask = runner.input(grad=False)
        loss = compute_loss(model(runner.input(), mask=mask))
        mask.zero_()
        loss.backward()

    model = runner.wrap(Block(lambda s, x, mask: s.b((s.a(x) + mask).tanh())))
    runner.repeat(step)


@exact
def test_default_dtype_changed_in_the_forward(runner):
    def body(s, x):
        torch.set_default_dtype(torch.float64)
        try:
            scale = torch.ones(ROWS, WIDTH, device=x.device) / 3 * (torch.arange(WIDTH, device=x.device) / 7)
        finally:
            torch.set_default_dtype(torch.float32)
        return s.b((s.a(x) * scale).sin().float())

    runner.train(Block(body))


@exact
def test_devices_spelled_with_and_without_an_index(runner):
    def body(s, x):
        noise = torch.rand(ROWS, WIDTH, device=x.device.type) + torch.rand(WIDTH, device="cpu:0").to(x.device)
        return s.b((s.a(x) * noise).sin())

    runner.train(Block(body))


@exact
def test_python_writes_each_element(runner):
    runner.train(Block(lambda s, x: s.b((s.a(x) * torch.ones(WIDTH).apply_(lambda v: v * 2).to(x.device)).sin())))


@exact
def test_an_opaque_function_gets_its_tuples_and_lists_as_they_were(runner):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, key, factors):
            x.data_ptr()
            return x * {(1.0, 2.0): 3}[key] * factors[0]

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None, None

    def body(s, x):
        factors = [3]
        y = Scale.apply(s.a(x), (1.0, 2.0), factors)
        factors[0] = 4
        return s.b(y.sin())

    runner.train(Block(body))
