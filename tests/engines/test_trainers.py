"""transformers' Trainer, PEFT, TRL, accelerate, Lightning and diffusers."""

import contextlib
import copy
import functools
import gc
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from engine_rig import assert_fits_with_same_bits, run_training
from helpers import Transformer, assert_identical, cross_entropy, tokens
from torch import nn

import lowtide
from lowtide.integrations import huggingface


def build_llama(**more):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(attention_dropout=0.1, **{"vocab_size": 256, **sizes, **more})
    )


def build_tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(256)}, unk_token="2"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def build_dataset():
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 256, (length,), generator=generator).tolist() for length in range(64, 128, 2)]
    return pytest.importorskip("datasets").Dataset.from_dict({"input_ids": rows})


def create_settings(directory, **more):
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 3}
    return {"output_dir": str(directory), "report_to": [], "disable_tqdm": True, "use_cpu": True, **batches, **more}


def track_training_steps(run, trainer):
    step = trainer.training_step

    def training_step(*args, **kwargs):
        with run.track_memory():
            return step(*args, **kwargs)

    trainer.training_step = training_step
    return trainer


# ---- transformers, PEFT and TRL


def create_trainer(model, directory, **more):
    import transformers

    return transformers.Trainer(
        model,
        transformers.TrainingArguments(**create_settings(directory, **more)),
        data_collator=transformers.DataCollatorForLanguageModeling(build_tokenizer(), mlm=False),
        train_dataset=build_dataset(),
        eval_dataset=build_dataset().select(range(4)),
    )


def test_trainer_with_padding_accumulation_evaluation_and_resuming(tmp_path):
    def train(run, resume=None):
        options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2}
        trainer = track_training_steps(run, create_trainer(run.fit(build_llama()), tmp_path, **options))
        trainer.train(resume)
        return trainer.model.parameters()

    plain, fitted = assert_fits_with_same_bits(train, 0.5)
    resumed = run_training(functools.partial(train, resume=str(tmp_path / "checkpoint-2")), fitted.budget)
    assert_identical(resumed.weights, plain.weights)
    assert resumed.peak <= fitted.budget * 1.03


@pytest.mark.parametrize("fit_first", [False, True])
def test_lora(tmp_path, fit_first):
    peft = pytest.importorskip("peft")

    def train(run):
        adapt = functools.partial(peft.get_peft_model, peft_config=peft.LoraConfig("CAUSAL_LM", lora_dropout=0.1))
        model = adapt(run.fit(build_llama())) if fit_first else run.fit(adapt(build_llama()))
        track_training_steps(run, create_trainer(model, tmp_path)).train()
        return model.parameters()

    assert_fits_with_same_bits(train, 0.5)


@pytest.mark.parametrize("lora", [False, True])
def test_sft_trainers_default_checkpointing_is_disabled(tmp_path, monkeypatch, lora):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    # Its loss has a buffer for this many tokens, forward and backward. The default would dominate this small model.
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 4096, raising=False)

    def train(run, **more):
        trainer = trl.SFTTrainer(
            run.fit(build_llama()),
            trl.SFTConfig(**create_settings(tmp_path, bf16=False, **more)),
            train_dataset=build_dataset(),
            processing_class=build_tokenizer(),
            peft_config=peft.LoraConfig() if lora else None,
        )
        track_training_steps(run, trainer).train()
        return trainer.model.parameters()

    plain, checkpointed = run_training(functools.partial(train, gradient_checkpointing=False)), run_training(train)
    _, fitted = assert_fits_with_same_bits(train, 0.7, plain)
    assert fitted.count_messages("takes over") == 1
    assert fitted.product_count < checkpointed.product_count


def test_the_models_own_checkpointing_costs_nothing_where_all_fits():
    def train(run, checkpointing):
        model, ids = run.fit(build_llama()), tokens("cpu", 2, 64)
        if checkpointing:
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        for _ in range(3):
            with run.track_memory():
                model(ids, labels=ids).loss.backward()
        return [p.grad for p in model.parameters()]

    plain = run_training(functools.partial(train, checkpointing=False))
    fitted = run_training(functools.partial(train, checkpointing=True), "1GiB")
    assert_identical(fitted.weights, plain.weights)
    assert (fitted.product_count, fitted.count_messages("takes over")) == (plain.product_count, 1)


def test_a_cache_argument_is_returned():
    transformers = pytest.importorskip("transformers")
    model = lowtide.fit(transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2)))
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = transformers.DynamicCache()
    assert any(item is cache for item in model(tokens("cpu", 2, 16), **{keyword: cache}).values())


def test_overlapping_forwards_leave_the_models_own_checkpointing_as_it_was():
    model = build_llama(num_hidden_layers=1)
    model.gradient_checkpointing_enable()
    before = [dict(vars(module)) for module in model.modules()]
    threads = [huggingface.bypass_checkpoint_functions(list(model.modules())) for _ in range(2)]
    for forward in threads:
        forward.__enter__()
    for forward in threads:
        forward.__exit__(None, None, None)
    assert [vars(module) for module in model.modules()] == before


def train_on_simulated_device(directory):
    import simdev  # noqa: F401

    def train(budget):
        torch.manual_seed(0)
        trainer = create_trainer(build_llama(), directory, use_cpu=False, save_strategy="no")
        assert trainer.model.device == torch.device("sim:0")
        if budget:
            lowtide.fit(trainer.model, budget, exact=True)
        with lowtide.measure("sim:0") as measured:
            trainer.train()
        return [p.detach().cpu() for p in trainer.model.parameters()], measured.peak

    expected, plain = train(None)
    gc.collect()
    actual, peak = train(budget := plain * 6 // 10)
    assert_identical(actual, expected)
    assert peak <= budget
    assert torch.sim.races() == []


def run_on_simulated_device(script, directory):
    if torch.cuda.is_available():
        pytest.skip("a process can have only one kind of accelerator")
    path = os.pathsep.join([str(Path(lowtide.__file__).parents[1]), str(Path(__file__).parents[1])])
    env = {**os.environ, "ACCELERATE_TORCH_DEVICE": "sim:0", "PYTHONPATH": path}
    subprocess.run([sys.executable, script, directory], env=env, check=True, timeout=110)


def test_trainer_on_the_simulated_device(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("datasets")
    run_on_simulated_device(__file__, tmp_path)


# ---- accelerate


@pytest.mark.parametrize(("precision", "fit_first"), [("bf16", True), ("fp16", False)])
def test_accelerate_with_mixed_precision(precision, fit_first):
    accelerate = pytest.importorskip("accelerate")

    def train(run):
        accelerator, model = accelerate.Accelerator(cpu=True, mixed_precision=precision), Transformer(depth=4)
        if precision == "fp16":  # accelerate turns these on by itself only for an accelerator
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 2.0**20)
        model, optimizer = accelerator.prepare(
            run.fit(model) if fit_first else model, torch.optim.AdamW(model.parameters())
        )
        model = model if fit_first else run.fit(model)
        for _ in range(4):
            with run.track_memory():
                accelerator.backward(model(ids := tokens("cpu"), ids))
            optimizer.step()
            optimizer.zero_grad()
        return [*model.parameters(), torch.tensor(accelerator.scaler.get_scale() if accelerator.scaler else 0)]

    assert_fits_with_same_bits(train)


# ---- Lightning


@functools.cache
def get_lightning_module_class():
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        """It has no forward."""

        def __init__(self, automatic):
            super().__init__()
            self.net, self.automatic_optimization = Transformer(), automatic

        def training_step(self, batch, batch_idx):
            net = self.net
            loss = cross_entropy(net.head(net.blocks(net.embed(batch))), batch)
            self.log("loss", loss, on_epoch=True)
            if not self.automatic_optimization:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    return Lit


def lightning_case(rank, automatic, **options):
    import lightning

    def train(run):
        class MemoryCallback(lightning.Callback):
            def on_train_batch_start(self, *_):
                self.stack = contextlib.ExitStack()
                self.stack.enter_context(run.track_memory())

            def on_train_batch_end(self, *_):
                self.stack.close()

        model = run.fit(get_lightning_module_class()(automatic))
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[MemoryCallback()], **quiet, **options)
        trainer.fit(model, (tokens("cpu").roll(step + rank) for step in range(4)))
        return model.parameters()

    assert_fits_with_same_bits(train)


@pytest.mark.parametrize("automatic", [True, False])
def test_lightning_when_training_step_calls_submodules_only(automatic):
    get_lightning_module_class()
    lightning_case(0, automatic)


def lightning_ddp(rank, automatic):
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    os.environ["MASTER_PORT"] = "0"  # never used: the process group is already initialized
    lightning_case(rank, automatic, strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()])


@pytest.mark.parametrize("automatic", [True, False])
def test_lightning_with_ddp(rank_pair, automatic):
    get_lightning_module_class()
    rank_pair.run(lightning_ddp, automatic)


def test_a_copied_lightning_module_trains_and_remove_restores_its_attributes():
    model = get_lightning_module_class()(True)
    before = [set(vars(module)) for module in model.modules()]
    fitted = copy.deepcopy(lowtide.fit(model, "min"))
    fitted.log = lambda *args, **kwargs: None
    fitted.training_step(tokens("cpu", 2, 32), 0).backward()
    assert lowtide.report(fitted).total.recomputed > 0
    assert all(p.grad is None for p in model.parameters())
    assert [set(vars(module)) for module in lowtide.remove(model).modules()] == before


def test_a_compiled_lightning_module_raises():
    with pytest.raises(lowtide.LowtideError, match="compile its blocks"):
        lowtide.fit(torch.compile(get_lightning_module_class()(True)))
    model = lowtide.fit(get_lightning_module_class()(True), "20MiB")
    model.log = lambda *args, **kwargs: None
    with pytest.warns(UserWarning, match="called from compiled code"):
        torch.compile(model.training_step, backend="eager")(tokens("cpu", 2, 32), 0).backward()


# ---- other entry points


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_forward_called_directly(clone):
    def train(run):
        model = clone(run.fit(Transformer()))
        for _ in range(3):
            model.zero_grad()
            with run.track_memory():
                model.forward(tokens("cpu")).backward(torch.ones(()).expand(8, 128, 256))
        return [p.grad for p in model.parameters()]

    assert_fits_with_same_bits(train)


def test_blocks_called_one_by_one():
    def train(run):
        model = run.fit(nn.ModuleList(Transformer().blocks))
        for _ in range(3):
            model.zero_grad()
            with run.track_memory():
                functools.reduce(lambda x, block: block(x), model, torch.randn(8, 128, 64)).sum().backward()
        return [p.grad for p in model.parameters()]

    assert_fits_with_same_bits(train)


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older versions export through the compiler")
def test_tracers_see_the_model_as_it_was():
    model, ids = lowtide.fit(Transformer(depth=2), "min").eval(), tokens("cpu", 2, 32)
    traced = torch.fx.symbolic_trace(model.blocks), torch.export.export(model, (ids,)).module()
    assert_identical([model.head(traced[0](model.embed(ids))), traced[1](ids)], [model(ids)] * 2)


def test_a_trainer_is_not_a_model(tmp_path):
    with pytest.raises(lowtide.LowtideError, match=r"got Trainer\. Pass its \.model"):
        lowtide.fit(create_trainer(build_llama(), tmp_path))


# ---- image models


def train_on_images(run, model, loss):
    optimizer = torch.optim.AdamW(run.fit(model).parameters())
    for _ in range(3):
        with run.track_memory():
            loss(model, torch.randn(8, 3, 32, 32)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [*model.parameters(), *model.buffers()]


def test_a_diffusers_unet_with_its_own_checkpointing_on():
    diffusers = pytest.importorskip("diffusers")

    def train(run):
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        model = diffusers.UNet2DModel(block_out_channels=(32, 32), layers_per_block=1, dropout=0.1, **blocks)
        if run.budget:
            model.enable_gradient_checkpointing()
        return train_on_images(
            run, model, lambda unet, x: (unet(x, torch.randint(1000, (8,))).sample - x).square().mean()
        )

    assert assert_fits_with_same_bits(train)[1].count_messages("takes over") == 1


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timm(name):
    timm = pytest.importorskip("timm")

    def train(run):
        model = timm.create_model(name, drop_path_rate=0.1)
        if run.budget:
            model.set_grad_checkpointing()
        return train_on_images(run, model, lambda net, x: net(x.repeat(2, 1, 5, 5)).square().mean())

    assert assert_fits_with_same_bits(train, 0.7)[1].count_messages("takes over") == 1


if __name__ == "__main__":
    train_on_simulated_device(sys.argv[1])
