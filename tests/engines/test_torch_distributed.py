"""DDP, FSDP2, tensor parallelism and torch's pipelines, on two ranks."""

import contextlib
import functools

import pytest
import torch
from engine_rig import assert_fits_with_same_bits, run_training
from helpers import Block, Transformer, assert_identical, cross_entropy, tokens
from torch import nn

import lowtide

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="these engines need a newer torch on the CPU")


def run_training_loop(run, model, rank, no_sync=None, uneven=False):
    """Three optimizer steps. With `no_sync`, each has two batches, and the first runs inside `no_sync()`."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for step in range(3):
        ids = tokens("cpu", 8, 128 - (32 * rank + 8 * step) * uneven).roll(rank + step)
        with run.track_memory():
            for context in (no_sync, contextlib.nullcontext) if no_sync else (contextlib.nullcontext,):
                with context():
                    model(ids, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]


def create_mesh():
    return torch.distributed.init_device_mesh("cpu", (2,))


# ---- DDP


def check_ddp(rank, wrapper_first):
    def train(run):
        model = Transformer()
        model.head.weight, model.unused = model.embed.weight, nn.Linear(4, 4)
        wrap = functools.partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
        model = run.fit(wrap(model)) if wrapper_first else wrap(run.fit(model))
        return run_training_loop(run, model, rank, model.no_sync, uneven=True)

    assert_fits_with_same_bits(train, (0.4, 0.7)[rank])


@pytest.mark.parametrize("wrapper_first", [True, False])
def test_ddp_with_shared_and_unused_weights_no_sync_and_unequal_ranks(rank_pair, wrapper_first):
    rank_pair.run(check_ddp, wrapper_first)


def check_compiled_ddp(rank):
    model = lowtide.fit(Transformer(depth=2), "5MiB")
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="aot_eager")
    with pytest.raises(lowtide.BudgetError):
        compiled(ids := tokens("cpu"), ids).backward()


def test_the_budget_is_not_lost_under_compiled_ddp(rank_pair):
    rank_pair.run(check_compiled_ddp)


# ---- FSDP2


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks.children(), model):
        fully_shard(module, mesh=create_mesh(), **options)
    return model


@contextlib.contextmanager
def without_reduction(model):
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)


def check_fsdp(rank, variant):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    options = {
        "mixed precision": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
        "stays gathered": {"reshard_after_forward": False},
    }.get(variant, {})

    def train(run):
        model = Transformer()
        if variant == "frozen":
            for block in model.blocks:
                block.up.requires_grad_(False)
            model.embed.requires_grad_(False)
        if variant == "repeated":
            model.blocks[3] = model.blocks[1]
        model = shard(run.fit(model), **options) if variant == "fit first" else run.fit(shard(model, **options))
        no_sync = functools.partial(without_reduction, model) if variant == "accumulating" else None
        return run_training_loop(run, model, rank, no_sync, uneven=variant == "fit first")

    assert_fits_with_same_bits(train, (0.4, 0.7)[rank])


@pytest.mark.parametrize(
    "variant", ["fit first", "frozen", "mixed precision", "stays gathered", "accumulating", "repeated"]
)
def test_fsdp2(rank_pair, variant):
    rank_pair.run(check_fsdp, variant)


def check_fsdp_with_large_weights(rank):
    """The full weights and gradients would not fit, and no gathered weight outlasts its unit's forward."""

    def train(run):
        model, gathered = Transformer(depth=16, width=128), []
        run.fit(shard(model))
        for block in model.blocks:
            block.up.register_forward_hook(lambda up, *_: gathered.append(up.weight.untyped_storage()))
        model.head.register_forward_hook(
            lambda *_: assert_identical([s.nbytes() for s in gathered], [0] * len(gathered))
        )
        for _ in range(3):
            model.zero_grad()
            with run.track_memory():
                model(ids := tokens("cpu", 2, 128), ids).backward()
        return [p.grad.to_local() for p in model.parameters()]

    assert_fits_with_same_bits(train, 0.45)


def test_fsdp2_counts_shards_and_keeps_no_gathered_weight(rank_pair):
    rank_pair.run(check_fsdp_with_large_weights)


class Routed(Block):
    def forward(self, x):
        x = super().forward(x)
        self.auxiliary = self.out(x).tanh().square().mean()
        return x


def check_fsdp1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    def train(run):
        policy, ids = wrap.ModuleWrapPolicy({Block}), tokens("cpu", 2, 32).roll(rank)
        model = run.fit(
            FullyShardedDataParallel(Transformer(2), auto_wrap_policy=policy, device_id=torch.device("cpu"))
        )
        for _ in range(3):
            model(ids, ids).backward()
        return [p.grad for p in model.parameters()]

    assert_identical(run_training(train, "min").weights, run_training(train).weights)


def test_fsdp1_gives_the_same_bits(rank_pair):
    rank_pair.run(check_fsdp1)


def verify_shards(rank):
    model, ids = lowtide.fit(shard(Transformer(2)), "min", exact=True), tokens("cpu", 2, 32).roll(rank)
    assert not lowtide.verify(model, lambda: model(ids, ids).backward()).unrepeatable


def test_verify_under_fsdp2(rank_pair):
    rank_pair.run(verify_shards)


def check_auxiliary_loss(rank):
    """Backward reaches this loss before FSDP has gathered the block's weights. Plain PyTorch fails as well."""
    model = Transformer(depth=1)
    model.blocks[0] = Routed(64, 0.1)
    loss = lowtide.fit(shard(model), "min", exact=True)(ids := tokens("cpu"), ids)
    with pytest.raises(lowtide.LowtideError, match="not gathered at this point"):
        (loss + model.blocks[0].auxiliary).backward()


def test_fsdp2_raises_when_a_weight_is_not_gathered(rank_pair):
    rank_pair.run(check_auxiliary_loss)


# ---- tensor parallelism


def split_blocks(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model.blocks:
        parallelize_module(block, create_mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def check_tensor_parallel(rank):
    assert_fits_with_same_bits(
        lambda run: run_training_loop(run, run.fit(split_blocks(Transformer())), 0), (0.4, 0.7)[rank]
    )


def test_tensor_parallelism(rank_pair):
    rank_pair.run(check_tensor_parallel)


def check_sharded_gradients(rank):
    """Autograd knows only their global shapes, which would not fit."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def train(run):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))
        run.fit(parallelize_module(model, create_mesh(), {"*": ColwiseParallel(output_layouts=Replicate())}))
        with run.track_memory():
            model(torch.randn(8, 512)).sum().backward()
        return [p.grad.to_local() for p in model.parameters()]

    plain = run_training(train)
    assert_identical(run_training(train, plain.peak * 5 // 4).weights, plain.weights)


def test_tensor_parallel_gradients_count_by_their_shards(rank_pair):
    rank_pair.run(check_sharded_gradients)


class Elementwise(nn.Module):
    def __init__(self, overwrite=False):
        super().__init__()
        weight = torch.distributed.tensor.distribute_tensor(torch.randn(512), create_mesh())
        self.weight, self.overwrite = nn.Parameter(weight), overwrite

    def forward(self, x):
        for _ in range(12):
            x = (x * self.weight).tanh()
            x = x.add_(1) if self.overwrite else x
        return x.to_local().sum()


def check_dtensor_activations(rank):
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    def train(run):
        model, x = run.fit(Elementwise()), DTensor.from_local(torch.randn(512, 512), create_mesh(), [Shard(0)])
        for _ in range(3):
            with run.track_memory():
                model(x).backward()
        return [model.weight.grad.to_local()]

    assert_fits_with_same_bits(train, 0.6)
    loss = lowtide.fit(Elementwise(overwrite=True), "min")(
        distribute_tensor(torch.randn(64, 512), create_mesh(), [Shard(0)])
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_saved_dtensors_are_recomputed_and_writes_are_detected(rank_pair):
    rank_pair.stop()  # memory left by earlier engines would count against this small budget
    rank_pair.run(check_dtensor_activations)


# ---- pipelines


def check_pipeline(rank, name):
    from torch.distributed import pipelining

    def train(run, name=name):
        blocks = [Block(64, 0.1) for _ in range(4)]
        model = nn.Sequential(*([nn.Embedding(256, 64), *blocks], [*blocks, nn.Linear(64, 256)])[rank])
        stage = pipelining.PipelineStage(run.fit(model), rank, 2, torch.device("cpu"))
        stages = [stage] if "ZeroBubble" in name else stage
        schedule = getattr(pipelining, name)(stages, 4, loss_fn=cross_entropy)
        optimizer, ids = torch.optim.AdamW(model.parameters()), tokens("cpu", 16, 128)
        for _ in range(3):
            with run.track_memory():
                schedule.step(target=ids) if rank else schedule.step(ids)
            optimizer.step()
            optimizer.zero_grad()
        return model.parameters()

    assert_fits_with_same_bits(train, 0.7)
    if "ZeroBubble" in name:
        split, whole = run_training(train, "min"), run_training(functools.partial(train, name="Schedule1F1B"), "min")
        assert split.product_count <= whole.product_count, "the second part of backward replayed again"


@pytest.mark.parametrize("name", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleavedZeroBubble"])
def test_pipeline_schedules(rank_pair, name):
    rank_pair.run(check_pipeline, name)


def test_a_split_backward_does_not_replay_twice():
    """A stage's two passes replay no more than a single pass, and still work after their tensors are evicted."""
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    def train(run, split=True, pending_count=1):
        model = run.fit(nn.Sequential(*(Block(64, 0.1) for _ in range(4))))
        for _ in range(3):
            with run.track_memory():
                groups = []
                for _ in range(pending_count):
                    x = torch.randn(4, 128, 64, requires_grad=True)
                    if split:
                        groups.append(stage_backward_input([model(x).sum()], None, [x], model.parameters())[1])
                    else:
                        model(x).sum().backward()
                while groups:
                    stage_backward_weight(model.parameters(), groups.pop(0))
        return [p.grad for p in model.parameters()]

    plain, split, whole = (
        run_training(train),
        run_training(train, "min"),
        run_training(functools.partial(train, split=False), "min"),
    )
    assert_identical(split.weights, plain.weights)
    assert plain.product_count < split.product_count <= whole.product_count, (
        plain.product_count,
        split.product_count,
        whole.product_count,
    )
    assert_fits_with_same_bits(functools.partial(train, pending_count=3), 0.55)
