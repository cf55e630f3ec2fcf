"""A streamed model sees, and makes, the same writes as a model on the device: to kept views, inputs and weights."""

import dataclasses
import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import Transformer, assert_identical, tokens
from test_streaming import Fused, assert_same_as_resident, copy_to_device, create_mlp, create_step
from torch import nn
from torch.optim import optimizer as optimizer_module

import lowtide
from lowtide.attach import get_attachment

pytestmark = pytest.mark.filterwarnings("error:lowtide")


class StoreOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.data.mul_(0.5)
        return gradient * 2, None


class CachingModel(nn.Module):
    def __init__(self, make_view, writes=False):
        super().__init__()
        self.linear, self.make_view, self.writes, self.cache = nn.Linear(16, 16), make_view, writes, {}
        self.frozen = nn.Parameter(torch.randn(16, 16), requires_grad=False)
        self.register_buffer("table", torch.randn(16, 16))

    def forward(self, x):
        if not self.cache:
            self.cache["view"] = self.make_view(self)
        if self.writes:
            self.cache["view"].mul_(0.9)
        return (self.linear(x @ self.frozen @ self.table).tanh() @ self.cache["view"].clone()).tanh()


VIEWS = {
    "detached": lambda model: model.linear.weight.detach().T,
    "data": lambda model: model.linear.weight.data,
    "chunk": lambda model: model.frozen.chunk(2, 1)[1],
    "buffer": lambda model: model.table.detach().T,
}


def scale_state(model):
    for tensor in (model.frozen, model.table):
        tensor.data.mul_(0.9)


@pytest.mark.parametrize("budget", ["auto", "min"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_cached_view_follows_updates(accelerator, name, budget):
    step = create_step(torch.randn(4, 16).to(accelerator))
    assert_same_as_resident(CachingModel(VIEWS[name]), accelerator, step, budget, between=scale_state)


def test_a_cached_view_passes_gradients_in_every_step(accelerator):
    model = CachingModel(lambda model: model.linear.weight.T)
    assert_same_as_resident(model, accelerator, create_step(torch.randn(4, 16).to(accelerator)))


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_through_a_cached_view_reaches_the_host(accelerator, name):
    assert_same_as_resident(
        CachingModel(VIEWS[name], writes=True), accelerator, create_step(torch.randn(4, 16).to(accelerator))
    )


def test_a_write_to_a_weight_in_backward_reaches_the_host(accelerator):
    class Model(CachingModel):
        def forward(self, x):
            return StoreOnContext.apply(self.linear(x), self.frozen)

    assert_same_as_resident(Model(None), accelerator, create_step(torch.randn(4, 16).to(accelerator)))


def test_a_returned_weight_follows_the_optimizer(accelerator):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.bias

    hook_count = len(optimizer_module._global_optimizer_post_hooks)
    model = lowtide.fit(Model(8, 8), stream_to=accelerator)
    output, bias = model(torch.randn(2, 8))
    output.sum().backward()
    expected = model.bias.detach() - 2
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert_identical([bias], [expected])
    lowtide.remove(model)
    assert len(optimizer_module._global_optimizer_post_hooks) == hook_count


def test_writes_to_a_weight_and_its_view_between_calls_raise(accelerator):
    model, x = lowtide.fit(CachingModel(VIEWS["data"]), stream_to=accelerator), torch.randn(4, 16)
    model(x).sum().backward()
    model.cache["view"].add_(1)
    model.linear.weight.data.mul_(2)
    with pytest.raises(lowtide.LowtideError, match=r"linear\.weight was modified in place both"):
        model(x)


def test_deferred_logits_keep_the_forwards_values(accelerator):
    model, ids = Transformer(depth=1, width=32, vocabulary=4096, dropout=0), tokens(accelerator, 4, 64)
    expected = copy_to_device(model, accelerator)(ids).detach().cpu()
    logits = lowtide.fit(model, "min", stream_to=accelerator)(ids)
    F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert lowtide.report(model).tiled and not get_attachment(model).aliases._aliases
    torch.testing.assert_close(logits.detach().cpu(), expected)


# ---- inputs


@dataclasses.dataclass
class Batch:
    features: dict
    history: list
    loss: torch.Tensor | None = None


class BatchWriter(nn.Linear):
    def forward(self, batch):
        batch.features["renamed"] = batch.features.pop("input")
        batch.features["hidden"] = hidden = super().forward(batch.features["renamed"])
        batch.history.append(hidden)
        batch.loss = batch.extra = hidden.sum()
        return batch


def test_writes_to_input_containers_reach_the_caller(accelerator):
    x = torch.randn(2, 8)
    batch = Batch({"input": x}, [x])
    result = lowtide.fit(BatchWriter(8, 8), stream_to=accelerator)(batch)
    assert list(batch.features) == ["renamed", "hidden"] and batch.features["renamed"] is x
    assert batch.history[0] is x and batch.history[1] is batch.features["hidden"] is result.features["hidden"]
    assert batch.loss is batch.extra is result.loss and result.features["renamed"].device == accelerator


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda x: x.relu_(), lambda x: x.data.clamp_(min=0)])
def test_a_write_to_an_input_tensor_reaches_the_caller(accelerator, mode, write):
    model, x = lowtide.fit(nn.Linear(8, 8), stream_to=accelerator), torch.randn(2, 8)
    model.register_forward_pre_hook(lambda _, args: (write(args[0]), None)[1])
    expected = x.relu()
    with mode():
        model(x)
    assert_identical([x], [expected])


def test_gradients_flow_through_a_write_to_an_input(accelerator):
    model = lowtide.fit(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8)), stream_to=accelerator)
    leaf = torch.randn(2, 8, requires_grad=True)
    model(x := leaf * 2)
    x.sum().backward()
    assert_identical([x, leaf.grad], [(leaf * 2).relu(), (leaf > 0) * 2.0])


# ---- weights that change between a use and its backward


def run_two_forwards(x):
    def step(model):
        (loss := (model(x) * model(x + 1)).float().sum()).backward()
        return loss

    return step


def scale_in_place(module, _):
    module.weight.data.mul_(0.9)


def assign_scaled(module, _):
    module.weight.data = module.weight.data * 0.9


def clamp_in_place(module, _):
    module.weight.data.clamp_(-0.1, 0.1)


@pytest.mark.parametrize(("layer", "hook"), [(nn.Linear(8, 8), scale_in_place), (nn.LayerNorm(8), assign_scaled)])
def test_a_change_that_plain_backward_would_see_raises(accelerator, layer, hook):
    model = nn.Sequential(nn.Linear(8, 8), layer)
    with layer.register_forward_pre_hook(hook), pytest.raises(lowtide.LowtideError, match=r"1\.weight was modified"):
        run_two_forwards(torch.randn(2, 8))(lowtide.fit(model, stream_to=accelerator))


@pytest.mark.parametrize("hook", [assign_scaled, clamp_in_place])
def test_a_change_that_plain_backward_would_not_see_is_allowed(accelerator, hook):
    model = create_mlp(2, 8)
    model[2].register_forward_pre_hook(hook)
    assert_same_as_resident(model, accelerator, run_two_forwards(torch.randn(2, 8).to(accelerator)), steps=2)


# ---- the order in which gradients are added


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_recurrent_layer_with_several_calls_in_one_backward(accelerator):
    step = run_two_forwards(torch.randn(5, 2, 16).to(accelerator))
    model = assert_same_as_resident(Recurrent(16, 16), accelerator, step, steps=3)
    loss = step(model)
    assert loss.grad_fn and not get_attachment(model)._recurrent_uses._tails


@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_unrolled_recurrent_layer_under_autocast(accelerator, cached_casts):
    x = torch.randn(5, 2, 16).to(accelerator)

    def step(model, cache_enabled=False):
        with torch.autocast(accelerator.type, torch.bfloat16, cache_enabled=cache_enabled):
            loss = (model(x)[0] * model(x + 1)[0]).float().sum()
        loss.backward()
        return loss

    with torch.backends.cudnn.flags(enabled=False):
        model = assert_same_as_resident(nn.RNN(16, 16), accelerator, step, steps=2)
        with pytest.raises(lowtide.LowtideError, match="cache_enabled=False"):
            step(model, cache_enabled=True)


def test_custom_function_between_cached_casts(accelerator, cached_casts):
    class Float32(Fused):
        @staticmethod
        def forward(ctx, x, weight):
            with torch.autocast(accelerator.type, enabled=False):
                return Fused.forward(ctx, x, weight)

    class Model(nn.Linear):
        def forward(self, x):
            for _ in range(3):
                x = Float32.apply(super().forward(x).float(), self.weight)
            return x

    def step(model):
        with torch.autocast(accelerator.type, torch.bfloat16):
            loss = model(torch.randn(4, 16).to(accelerator)).square().mean()
        loss.backward()
        return loss

    assert_same_as_resident(Model(16, 16), accelerator, step, steps=2)


# ---- process state


def test_graph_capture_raises(accelerator, monkeypatch):
    model = lowtide.fit(create_mlp(1, 8), stream_to=accelerator)
    monkeypatch.setattr("lowtide.streaming.model_state.is_capturing", lambda: True)
    with pytest.raises(lowtide.LowtideError, match="CUDA graph"):
        model(torch.randn(2, 8))


def test_grad_scaler_is_restored_after_the_last_streamed_model(accelerator):
    def is_patched():
        return hasattr(torch.amp.GradScaler.step, "__wrapped__")

    first, second = (lowtide.fit(create_mlp(1, 8), stream_to=accelerator) for _ in range(2))
    second(torch.randn(2, 8)).sum().backward()
    lowtide.remove(first)
    assert is_patched()
    del second
    gc.collect()
    assert not is_patched()
