"""Offloaded optimizer state under Trainer, Lightning, DDP and FSDP2, on an accelerator."""

import pytest
import torch
from helpers import Transformer, allocated, assert_identical, measure_allocator_peak, tokens
from test_optimizer import WIDTH, copy_training_state, count_offloaded_bytes, count_weight_bytes, create_mlp
from test_trainers import build_llama, create_trainer
from torch.utils.data import DataLoader

import lowtide
from lowtide import _torch


def test_trainer_with_offloaded_state_and_with_streaming(accelerator, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(accelerator))

    def train(checkpoint=None, **options):
        torch.manual_seed(0)
        # Streamed gradients are clipped on the host, with its rounding.
        settings = {"use_cpu": False, "save_steps": 2, "dataloader_pin_memory": False, "max_grad_norm": 0}
        trainer = create_trainer(build_llama(num_hidden_layers=1), tmp_path, **settings)
        trainer.model.model.layers[0].self_attn.attention_dropout = 0.0
        if options:
            lowtide.fit(trainer.model, exact=True, **options)
        trainer.train(checkpoint)
        assert bool(count_offloaded_bytes(trainer.optimizer)) == bool(options)
        return copy_training_state(trainer.model, trainer.optimizer)

    expected = train()
    for options in ({"budget": "min"}, {"stream_to": accelerator}):
        assert_identical(train(**options), expected)
        assert_identical(train(str(tmp_path / "checkpoint-2"), **options), expected)


def test_lightning_resumes_without_a_spike(accelerator, tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class AnyAccelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = create_mlp(accelerator, 8)

        def training_step(self, batch):
            return self.layers(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), foreach=True)

    def train(model, epoch_count, checkpoint=None):
        strategy = SingleDeviceStrategy(accelerator, AnyAccelerator())
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(strategy=strategy, max_epochs=epoch_count, gradient_clip_val=0.01, **quiet)
        trainer.fit(model, DataLoader(torch.linspace(0, 1, 8 * WIDTH).view(8, WIDTH), 4), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    train(plain := Module(), 2)
    train(lowtide.fit(Module(), "min"), 1)
    model = Module()
    lowtide.fit(model, f"{(budget := allocated(accelerator) + int(1.6 * count_weight_bytes(model)))}B")
    assert measure_allocator_peak(accelerator, lambda: train(model, 2, tmp_path / "last.ckpt")) <= budget
    assert_identical(list(model.parameters()), list(plain.parameters()))


@pytest.fixture
def process_group(accelerator, monkeypatch):
    """Its collectives do nothing, so with one rank they are right."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    if accelerator.type == "sim":  # FSDP2 expects the interface of torch.cuda
        interface = {"Stream": lambda **_: torch.Stream(accelerator), "Event": lambda: torch.Event(accelerator)}
        interface |= {"current_stream": torch.accelerator.current_stream, "stream": _torch.on_stream}
        for name, function in interface.items():
            monkeypatch.setattr(torch.sim, name, function, raising=False)
    torch.distributed.init_process_group(
        f"cpu:fake,{accelerator.type}:fake", rank=0, world_size=1, store=fake.FakeStore()
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="fully_shard needs a newer torch on the simulated device")
@pytest.mark.parametrize("engine", ["DDP", "FSDP2"])
def test_distributed_training_and_checkpoints(accelerator, process_group, engine, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard

    def train(is_fitted):
        torch.manual_seed(0)
        model = Transformer(depth=2).to(accelerator)
        if engine == "DDP":
            model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
            model.register_comm_hook(None, noop_hook)
        else:
            mesh = torch.distributed.init_device_mesh(accelerator.type, (1,))
            for module in (*model.blocks, model):
                fully_shard(module, mesh=mesh)
        if is_fitted:
            lowtide.fit(model, "min", exact=True)
        snapshots = []
        for index in range(2):
            optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
            if index:
                dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path, no_dist=True)
                set_optimizer_state_dict(model, optimizer, state)
            for _ in range(2):
                model(ids := tokens(accelerator, 2, 16), ids).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                if not index and not snapshots:
                    snapshots.append(next(iter(optimizer.state.values()))["exp_avg"].cpu())
            dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path, no_dist=True)
        assert (count_offloaded_bytes(optimizer) > count_weight_bytes(model)) == is_fitted
        tensors = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
        return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in (*tensors, *snapshots)]

    assert_identical(train(is_fitted=True), train(is_fitted=False))
