"""DeepSpeed's pipelines and ZeRO, on two ranks. Only they import it, as that changes the whole process."""

import functools
import importlib.util
import itertools
import sys
import types

import pytest
import torch
from engine_rig import assert_fits_with_same_bits, run_training
from helpers import Block, Transformer, allocated, assert_identical, cross_entropy, measure_allocator_peak, tokens
from torch import nn

import lowtide
from lowtide.integrations.deepspeed import is_cpu_checkpointing_enabled

pytestmark = needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


def initialize(model, optimizer=None, **config):
    import deepspeed

    deepspeed.utils.groups.mpu = None  # left set by an earlier pipeline
    config = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True, **config}
    optimizer = optimizer or torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


# ---- pipelines


def build_pipeline_module(first, block=Block, **options):
    import deepspeed

    deepspeed.init_distributed("gloo")
    layers = [first, *(block(64, 0.1) for _ in range(8)), nn.Linear(64, 16)]
    return deepspeed.PipelineModule(layers, num_stages=2, loss_fn=cross_entropy, partition_method="uniform", **options)


def train_pipeline(run, images=False, interval=0, fit_first=False, block=Block, **config):
    first, seen = nn.Linear(16, 64) if images else nn.Embedding(256, 64), []
    first.register_forward_pre_hook(lambda _, args: seen.append(args[0].requires_grad))
    model = build_pipeline_module(first, block)
    # Without lowtide the reference does not checkpoint, as DeepSpeed's own fails on an embedding.
    options = {"activation_checkpoint_interval": interval if run.budget else 0, **config.pop("pipeline", {})}
    engine = initialize(
        run.fit(model) if fit_first else model, gradient_accumulation_steps=4, pipeline=options, **config
    )
    if not fit_first:
        assert run.fit(engine) is engine
    ids = tokens("cpu", 4, 128)
    batches = itertools.repeat((torch.randn(4, 128, 16) if images else ids, ids % 16))
    for _ in range(3):
        with run.track_memory():
            engine.train_batch(batches)
            engine.eval_batch(batches)
    assert not any(seen[fit_first:]), "a gradient was made for the input"
    lowtide.remove(engine)
    assert model.activation_checkpoint_interval == options["activation_checkpoint_interval"]
    return model.parameters()


def check_pipeline(rank, options):
    _, fitted = assert_fits_with_same_bits(functools.partial(train_pipeline, **options), 0.7)
    assert fitted.count_messages("takes over") == bool(options.get("interval"))
    assert not fitted.count_messages("not a leaf")


@pytest.mark.parametrize(
    "options",
    [
        {"interval": 1},
        {"interval": 2, "images": True, "pipeline": {"use_reentrant": False}},
        {"interval": 1, "images": True, "fit_first": True},
    ],
    ids=str,
)
def test_pipeline(rank_pair, options):
    rank_pair.run(check_pipeline, options)


def check_interval_without_a_budget(rank):
    train = functools.partial(train_pipeline, interval=1, activation_checkpointing={"cpu_checkpointing": True})
    plain, fitted = run_training(train), run_training(train, "auto")
    assert_identical(fitted.weights, plain.weights)
    assert fitted.peak - fitted.baseline < (plain.peak - plain.baseline) * 0.6


def test_an_interval_saves_memory_without_a_budget(rank_pair):
    rank_pair.run(check_interval_without_a_budget)


class Forked(Block):
    """As in Megatron: dropout draws from the model-parallel generator, inside DeepSpeed's checkpoint."""

    def forward(self, x):
        from deepspeed import checkpointing

        def forked(x):
            with checkpointing.get_cuda_rng_tracker().fork():
                return Block.forward(self, x)

        return checkpointing.checkpoint(forked, x) if self.checkpointed else forked(x)


def check_model_parallel_randomness(rank):
    from deepspeed import checkpointing

    def train(run):
        tracker, Forked.checkpointed = checkpointing.get_cuda_rng_tracker(), bool(run.budget)
        tracker.reset()
        tracker.set_states({"model-parallel-rng": torch.Generator().manual_seed(7 + rank).get_state()})
        weights = list(train_pipeline(run, block=Forked))
        return [*weights, *tracker.get_states().values(), torch.get_rng_state()]

    assert assert_fits_with_same_bits(train, 0.7)[1].count_messages("takes over") == 1


def test_model_parallel_randomness_and_deepspeeds_own_checkpoint(rank_pair):
    rank_pair.run(check_model_parallel_randomness)


# ---- ZeRO


def check_zero(rank, stage, fit_first, extra):
    import deepspeed

    def train(run):
        model = Transformer()
        for block in model.blocks:
            block.up.requires_grad_(False)
        small = {"reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
        if stage == 3:  # so that weights as small as these are partitioned and released
            small |= {f"stage3_{key}": 0 for key in ("param_persistence_threshold", "max_reuse_distance")}
            small |= {"stage3_prefetch_bucket_size": 20_000}
        config = {"zero_optimization": {"stage": stage, **small}, "gradient_accumulation_steps": 2, **extra}
        engine = initialize(run.fit(model), **config) if fit_first else run.fit(initialize(model, **config))
        gathered = []
        if stage == 3:
            create_weak_reference = torch.multiprocessing.reductions.StorageWeakRef
            model.blocks[0].up.register_forward_pre_hook(
                lambda up, _: gathered.append(create_weak_reference(up.weight.untyped_storage()))
            )
            model.head.register_forward_hook(lambda *_: assert_identical([gathered.pop().expired()], [True]))
        for step in range(6):
            ids = tokens("cpu", 8, 128 - 32 * rank).roll(step)
            with run.track_memory():
                engine.backward(engine(ids, ids))
            engine.step()
        lowtide.remove(engine)
        engine.backward(engine(ids, ids))
        assert not any(getattr(block, "_external_params", None) for block in model.blocks)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return [p.detach().clone() for p in model.parameters()]

    assert_fits_with_same_bits(train, (0.35, 0.7)[rank])


@pytest.mark.parametrize(
    ("stage", "fit_first", "extra"), [(2, False, {}), (3, False, {}), (3, True, {"bf16": {"enabled": True}})]
)
def test_zero_with_frozen_weights_and_unequal_ranks(rank_pair, stage, fit_first, extra):
    rank_pair.run(check_zero, stage, fit_first, extra)


# ---- lowtide.checkpoint as a replacement for DeepSpeed's


def test_checkpoint_offloads_its_inputs_under_cpu_checkpointing(accelerator, monkeypatch):
    """The flag is set as `configure` sets it, which the test below checks where DeepSpeed may be imported."""
    blocks = nn.Sequential(*(Block(64, 0.1) for _ in range(6))).to(accelerator)

    def run():
        torch.manual_seed(0)
        blocks.zero_grad()
        x, start = torch.ones(8, 128, 64, device=accelerator), allocated(accelerator)
        for block in blocks:
            x = lowtide.checkpoint(block, x)
        retained = allocated(accelerator) - start
        x.sum().backward()
        return retained / x.nbytes, [p.grad.cpu() for p in blocks.parameters()]

    measure_allocator_peak(accelerator, lambda: None)
    kept, expected = run()
    name = "deepspeed.runtime.activation_checkpointing.checkpointing"
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(CPU_CHECKPOINT=True))
    remaining, actual = run()
    assert remaining < 1 and kept >= 6
    assert_identical(actual, expected)


def check_cpu_checkpointing_flag(rank):
    from deepspeed import checkpointing, init_distributed

    init_distributed("gloo")
    for is_enabled in (True, False):
        config = {"train_batch_size": 2, "activation_checkpointing": {"cpu_checkpointing": is_enabled}}
        checkpointing.configure(None, deepspeed_config=config)
        assert is_cpu_checkpointing_enabled() is is_enabled


def test_cpu_checkpointing_is_read_from_deepspeeds_configuration(rank_pair):
    rank_pair.run(check_cpu_checkpointing_flag)
