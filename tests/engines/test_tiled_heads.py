"""A loss head that has to be tiled, inside the engines. Tiling changes rounding, so results are only close."""

import pytest
import torch
from engine_rig import run_training
from helpers import MIB, Transformer, assert_identical, cross_entropy, tokens
from test_deepspeed import initialize, needs_deepspeed
from test_torch_distributed import shard
from test_trainers import build_llama, create_trainer, track_training_steps
from torch import nn

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="these engines need a newer torch on the CPU")
VOCABULARY_SIZE = 8192  # so that the logits are 32 MiB


def assert_tiled_run_is_close(train, tolerance=1e-5, rank=0):
    """Rank 1 has no need to tile, and must still communicate as rank 0 does."""
    plain = run_training(train)
    # The small budget is less than the logits take.
    budget = 16 * plain.peak if rank else plain.baseline + (plain.peak - plain.baseline) // 4
    tiled = run_training(train, budget, exact=False)
    torch.testing.assert_close(tiled.weights, plain.weights, rtol=0, atol=tolerance)
    assert tiled.peak <= budget + 2 * MIB, (tiled.peak, budget)


class Model(Transformer):
    """With labels it returns its logits too, as those of transformers do."""

    def __init__(self):
        super().__init__(depth=2, width=32, vocabulary=VOCABULARY_SIZE)

    def forward(self, ids, labels=None):
        logits = super().forward(ids)
        return logits if labels is None else {"loss": cross_entropy(logits, labels), "logits": logits}


def compute_loss(model, rank, inside):
    ids = tokens("cpu").roll(rank)
    return model(ids, ids)["loss"] if inside else cross_entropy(model(ids), ids)


def check_torch_engine(rank, engine, inside):
    def train(run):
        model = Model()
        if engine.startswith("ddp"):
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters="unused" in engine)
        else:
            if "head" in engine:
                torch.distributed.fsdp.fully_shard(model.head, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
            shard(model)
        optimizer = torch.optim.SGD(run.fit(model).parameters(), 0.1)
        for _ in range(3):
            with run.track_memory():
                compute_loss(model, rank, inside).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]

    assert_tiled_run_is_close(train, rank=rank)


@pytest.mark.parametrize("inside", [True, False], ids=["own loss", "caller's loss"])
@pytest.mark.parametrize("engine", ["ddp", "ddp, finding unused weights", "fsdp", "fsdp, head apart"])
def test_torchs_engines(rank_pair, engine, inside):
    rank_pair.run(check_torch_engine, engine, inside)


def check_fsdp_lowest_peak(rank):
    def train(run):
        model = Transformer(depth=3)
        model.blocks[1].requires_grad_(False)
        run.fit(shard(model))
        for _ in range(2):
            with run.track_memory():
                model(ids := tokens("cpu", 16).roll(rank), ids).backward()
        return [p.grad.to_local() for p in model.parameters() if p.requires_grad]

    plain, tiled = run_training(train), run_training(train, "min", exact=False)
    torch.testing.assert_close(tiled.weights, plain.weights)
    assert tiled.peak < plain.peak / 2


def test_fsdp2_at_the_lowest_peak(rank_pair):
    rank_pair.run(check_fsdp_lowest_peak)


def check_zero(rank, stage, inside):
    import deepspeed

    def train(run):
        model = Model()
        config = {"stage": stage, "reduce_bucket_size": 50_000, "stage3_max_reuse_distance": 0}
        engine = run.fit(
            initialize(
                model, torch.optim.SGD(model.parameters(), 0.1), zero_optimization=config, gradient_accumulation_steps=2
            )
        )
        for _ in range(4):
            with run.track_memory():
                engine.backward(compute_loss(engine, rank, inside))
            engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return [p.detach().clone() for p in model.parameters()]

    if stage == 1:
        assert_tiled_run_is_close(train, rank=rank)
    else:  # gradients must arrive in the same order on all ranks, so nothing is tiled
        assert_identical(run_training(train, ("min", "4GiB")[rank], exact=False).weights, run_training(train).weights)


@needs_deepspeed
@pytest.mark.parametrize(("stage", "inside"), [(1, True), (1, False), (2, True), (3, True)])
def test_zero(rank_pair, stage, inside):
    rank_pair.run(check_zero, stage, inside)


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(tmp_path, bf16):
    def train(run):
        model = run.fit(build_llama(vocab_size=2 * VOCABULARY_SIZE, num_hidden_layers=1, hidden_size=32))
        track_training_steps(run, create_trainer(model, tmp_path, optim="sgd", learning_rate=0.1, bf16=bf16)).train()
        return model.parameters()

    assert_tiled_run_is_close(train, 1e-3 if bf16 else 1e-5)


def test_accelerate_converts_the_logits_before_the_callers_loss():
    accelerate = pytest.importorskip("accelerate")

    def train(run):
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
        model = run.fit(accelerator.prepare(Model()))
        for _ in range(2):
            with run.track_memory():
                accelerator.backward(compute_loss(model, 0, inside=False))
        return [p.grad for p in model.parameters()]

    assert_tiled_run_is_close(train, 1e-3)


def test_compiled_blocks():
    def train(run):
        model = run.fit(Model())
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
        for _ in range(2):
            with run.track_memory():
                compute_loss(model, 0, inside=True).backward()
        return [p.grad for p in model.parameters()]

    assert_tiled_run_is_close(train)
