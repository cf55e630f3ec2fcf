"""Trainers hold the budget over their whole loop: training, generation, reference passes and evaluation."""

import gc
import sys

import pytest
import torch
from test_trainers import build_llama, build_tokenizer, create_settings, run_on_simulated_device

import lowtide

SIMULATED_SETTINGS = {"use_cpu": False, "dataloader_pin_memory": False, "optim": "adamw_torch", "save_strategy": "no"}


def create_trl_trainer(kind, directory):
    """With TRL's default checkpointing and chunked loss."""
    import datasets
    import peft
    import tokenizers
    import trl

    def create_rows(length):
        return torch.randint(3, 256, (8, length)).tolist()

    def create_texts(length):
        return ["".join(f" {token} " for token in row) for row in create_rows(length)]

    sizes = {"num_hidden_layers": 3, "pad_token_id": 0, "eos_token_id": 1}
    settings = create_settings(directory, max_steps=2, gradient_accumulation_steps=1, eval_strategy="steps")
    settings |= {"eval_steps": 2, "per_device_eval_batch_size": 4, "bf16": False, **SIMULATED_SETTINGS}
    columns, options = {"prompt": create_texts(96)}, {}
    match kind:
        case "SFT":
            columns = {"input_ids": create_rows(96)}
        case "DPO":  # the reference is the model without its adapters
            columns = {name: create_texts(32) for name in ("prompt", "chosen", "rejected")}
            options["peft_config"] = peft.LoraConfig(target_modules="all-linear")
        case "GRPO":
            settings |= {"max_completion_length": 2, "num_generations": 4}
            options["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
        case "Distillation":
            settings["max_completion_length"], options["teacher_model"] = 2, build_llama(**sizes)
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    dataset = datasets.Dataset.from_dict(columns)
    return getattr(trl, f"{kind}Trainer")(
        build_llama(**sizes),
        args=getattr(trl, f"{kind}Config")(**settings),
        train_dataset=dataset,
        eval_dataset=dataset.select(range(2)),
        processing_class=tokenizer,
        **options,
    )


def check_trl_trainer(kind, directory):
    def train(budget):
        gc.collect()
        torch.manual_seed(0)
        trainer = create_trl_trainer(kind, directory)
        if budget:
            lowtide.fit(trainer.model, budget)
        with lowtide.measure("sim:0") as measured:
            trainer.train()
        return [parameter.detach().cpu() for parameter in trainer.model.parameters()], measured.peak

    expected, own_peak = train(None)
    actual, peak = train(own_peak)
    torch.testing.assert_close(actual, expected, msg=kind)
    assert peak <= own_peak, kind


def check_trainer_evaluation(directory):
    import transformers

    rows = torch.randint(3, 256, (8, 128)).tolist()
    trainer = transformers.Trainer(
        build_llama(num_hidden_layers=1, vocab_size=4096),
        transformers.TrainingArguments(**create_settings(directory, **SIMULATED_SETTINGS)),
        eval_dataset=[{"input_ids": row, "labels": row} for row in rows],
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=lambda prediction: {"sum": prediction.predictions.sum()},
    )
    gc.collect()
    with lowtide.measure("sim:0") as plain:
        expected = trainer.evaluate()
    lowtide.fit(trainer.model, plain.peak // 3)
    with lowtide.measure("sim:0") as measured:
        actual = trainer.evaluate()
    assert measured.peak <= plain.peak // 3
    assert actual["eval_loss"] == pytest.approx(expected["eval_loss"]) and actual["eval_sum"] == expected["eval_sum"]


def test_trainers_hold_the_budget_on_the_simulated_device(tmp_path):
    pytest.importorskip("trl"), pytest.importorskip("peft")
    run_on_simulated_device(__file__, tmp_path)


if __name__ == "__main__":  # accelerate selects its device once for each process
    import simdev  # noqa: F401
    import trl.trainer.utils

    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = 256  # the default's buffer would dominate these small models
    check_trainer_evaluation(sys.argv[1])
    for trainer_kind in ("SFT", "DPO", "GRPO", "Distillation"):
        check_trl_trainer(trainer_kind, sys.argv[1])
