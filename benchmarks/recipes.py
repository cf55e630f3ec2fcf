"""The figures of docs/recipes.md: each recipe with gradient checkpointing, with Liger as well, and with lowtide.

Without a GPU, `python tests/drycuda -m benchmarks.recipes [NAME...]` has torch's real allocator and modelled times.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import lowtide
from lowtide.bench.contenders import checkpoint_blocks

from .plan_accuracy import HOST_LIMIT, build_model, create_config, create_optimizer, parse_options


class Recipe(NamedTuple):
    model: str
    options: str  # as for `lowtide plan`
    variants: tuple[str, ...]  # a variant joins "liger", "checkpointing" and a budget with "+"
    has_teacher: bool = False


_BASELINES = ("checkpointing", "liger+checkpointing")
RECIPES = {
    "qlora": Recipe("llama-8b", "--seq 8192 --lora --quantize 4bit", (*_BASELINES, "9GiB", "22GiB")),
    "liger": Recipe("llama-1b", "--seq 8192 --lora", ("liger", "liger+checkpointing", "liger+4GiB", "liger+8GiB")),
    "distillation": Recipe("llama-1b", "--seq 4096 --optimizer adamw-fused", ("checkpointing", "14GiB", "19GiB"), True),
    "long": Recipe("llama-8b", "--seq 65536 --lora --quantize 4bit", ("liger+checkpointing", "22GiB")),
    "full": Recipe("llama-1b", "--batch 2 --seq 2048 --optimizer adamw-fused", (*_BASELINES, "7GiB")),
}


def create_loss(model: nn.Module, teacher: nn.Module | None, input_ids: torch.Tensor) -> Callable[[], torch.Tensor]:
    def compute_divergence() -> torch.Tensor:
        with torch.no_grad():
            target = F.log_softmax(teacher(input_ids=input_ids).logits.float(), -1)
        prediction = F.log_softmax(model(input_ids=input_ids).logits.float(), -1)
        return F.kl_div(prediction, target, log_target=True, reduction="batchmean")

    return compute_divergence if teacher else lambda: model(input_ids=input_ids, labels=input_ids).loss


def measure_variant(recipe: Recipe, variant: str) -> tuple[int, float]:
    """The highest peak of all steps including the optimizer's, and the seconds of the last."""
    options, config, parts = parse_options(recipe.options), create_config(recipe.model), variant.split("+")
    model = build_model(config, options, is_streamed=False)
    teacher = build_model(config, options, is_streamed=False).requires_grad_(False) if recipe.has_teacher else None
    base_model = model.get_base_model() if options.lora else model
    if "liger" in parts:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=base_model)
    if "checkpointing" in parts:
        checkpoint_blocks(base_model.model.layers)
    if is_fitted := parts[-1].endswith("GiB"):
        lowtide.fit([model, teacher] if teacher else model, parts[-1], host_limit=HOST_LIMIT)
    optimizer = create_optimizer(model, options.optimizer)
    input_ids = torch.zeros(options.batch or 1, options.seq, dtype=torch.long, device="cuda")
    compute_loss = create_loss(model, teacher, input_ids)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(4 if is_fitted else 2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated(), time.perf_counter() - start


def measure_trainer(budget: str | None, length: int = 256) -> int:
    """The peak of TRL's SFT loop with its default settings, on the CPU: its loss reads values, which drycuda lacks."""
    import datasets
    import transformers
    import trl

    from examples.tiny import build_tokenizer

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, **sizes))
    dataset = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 256, (24, length)).tolist()})
    with tempfile.TemporaryDirectory() as directory:
        settings = trl.SFTConfig(directory, max_steps=3, bf16=False, use_cpu=True, save_strategy="no", report_to=[])
        trainer = trl.SFTTrainer(model, settings, train_dataset=dataset, processing_class=build_tokenizer())
        if budget:
            lowtide.fit(trainer.model, budget)
        with lowtide.measure("cpu") as measured:
            trainer.train()
    return measured.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=RECIPES, help="(default: all)")
    parser.add_argument("--trl", metavar="BUDGET", help="instead run TRL on the CPU, with a budget or with 'none'")
    if (options := parser.parse_args()).trl:
        budget = None if options.trl == "none" else options.trl
        measure_trainer(budget, length=8)  # the first run imports libraries
        print(f"| trl | {options.trl} | {measure_trainer(budget) >> 20} MiB |")
        return
    rows = [(name, variant) for name in options.names or RECIPES for variant in RECIPES[name].variants]
    # Liger patches the model's classes for the rest of the process.
    for name, variant in sorted(rows, key=lambda row: "liger" in row[1]):
        gc.collect()
        peak, seconds = measure_variant(RECIPES[name], variant)
        print(f"| {name} | {variant} | {peak / 2**30:.1f} GiB | {seconds * 1e3:,.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
