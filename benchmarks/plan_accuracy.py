"""Compares `lowtide plan`'s peaks with the CUDA allocator's, for training loops that use the real libraries.

Run it on a GPU, or without one: `python tests/drycuda -m benchmarks.plan_accuracy [INDEX...]`.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import json
import shlex
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import nn

import lowtide
from _lowtide_command import _create_parser, main
from lowtide.bench.contenders import checkpoint_blocks
from lowtide.cli.estimate import VARIANTS
from lowtide.cli.job import find_block_names

from .gpu.workloads import _LLAMA_FIELDS, _LLAMA_SIZES

HOST_LIMIT = "128GiB"  # the default depends on the machine's RAM
CONFIGS = {
    **{f"llama-{size}": ("llama", dict(zip(_LLAMA_FIELDS, values))) for size, values in _LLAMA_SIZES.items()},
    "gpt2": ("gpt2", {}),
    "bert-base": ("bert", {}),
}
CASES = [
    ("llama-1b", "--batch 4 --seq 2048 --budget 16GiB --optimizer adamw-fused"),
    ("llama-1b", "--batch 2 --seq 2048 --budget 8GiB"),
    ("llama-1b", "--batch 2 --seq 2048 --budget 12GiB --optimizer adamw-8bit"),
    ("llama-1b", "--batch 2 --seq 4096 --budget 14GiB --accumulate 4"),
    ("llama-8b", "--seq 4096 --budget 22GiB --lora"),
    ("llama-8b", "--seq 8192 --budget 12GiB --lora --quantize 4bit"),
    ("llama-1b", "--seq 4096 --budget 6GiB --lora --quantize 8bit"),
    ("llama-8b", "--seq 4096 --budget 24GiB --fsdp 8"),
    ("llama-1b", "--seq 4096 --budget 2GiB --lora --stream"),
    ("llama-135m", "--batch 8 --seq 2048 --budget 12GiB --exact"),
    ("gpt2", "--batch 16 --seq 1024 --budget 8GiB --dtype float32 --autocast bfloat16"),
    ("bert-base", "--batch 64 --seq 512 --budget 6GiB"),
]


def create_config(name: str) -> Any:
    model_type, fields = CONFIGS[name]
    return transformers.AutoConfig.for_model(model_type, **fields, dtype="bfloat16", use_cache=False)


def parse_options(arguments: str) -> argparse.Namespace:
    return _create_parser().parse_args(["plan", "MODEL", *shlex.split(arguments)])


def quantize_linear(linear: nn.Linear, kind: str) -> nn.Module:
    import bitsandbytes as bnb

    sizes, weight = (linear.in_features, linear.out_features, False), linear.weight.data
    if kind == "4bit":
        layer = bnb.nn.Linear4bit(*sizes, compute_dtype=weight.dtype, quant_type="nf4", device="meta")
        layer.weight = bnb.nn.Params4bit(weight, quant_type="nf4", module=layer).to(weight.device)
    else:
        layer = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=6.0, device="meta")
        layer.weight = bnb.nn.Int8Params(weight, requires_grad=False)._quantize(weight.device)
    return layer


def build_model(config: Any, options: argparse.Namespace, is_streamed: bool) -> nn.Module:
    task = transformers.AutoModelForMaskedLM if config.model_type == "bert" else transformers.AutoModelForCausalLM
    with torch.device("meta" if is_streamed else "cuda"):
        model = task.from_config(config, dtype=getattr(torch, options.dtype or "bfloat16"))
    if is_streamed:
        model.to_empty(device="cpu").tie_weights()
    if options.quantize:
        setattr(model, f"is_loaded_in_{options.quantize}", True)  # peft selects its layers by this
        for name in [name for name, module in model.base_model.named_modules() if type(module) is nn.Linear]:
            model.base_model.set_submodule(
                name, quantize_linear(model.base_model.get_submodule(name), options.quantize)
            )
    if options.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=options.lora, target_modules="all-linear"))
    return model.train()


def create_optimizer(model: nn.Module, name: str) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if name == "adamw-8bit":
        import bitsandbytes

        return bitsandbytes.optim.AdamW8bit(trained)
    return torch.optim.AdamW(trained, fused=name == "adamw-fused" or None)


def measure_peak(config: Any, options: argparse.Namespace, variant: str) -> int:
    """The highest peak of the forwards and backwards in the last of four optimizer steps, or two without lowtide."""
    gc.collect()
    is_streamed = options.stream and variant == "lowtide"
    model = build_model(config, options, is_streamed)
    blocks = [module for module in model.modules() if type(module).__name__ in find_block_names(model)]
    if variant == "checkpointing":
        checkpoint_blocks(blocks)
    for module in (*blocks, model) if options.fsdp else ():
        torch.distributed.fsdp.fully_shard(module)
    if variant == "lowtide":
        settings = {"stream_to": "cuda"} if is_streamed else {}
        lowtide.fit(model, options.budget, exact=options.exact, host_limit=HOST_LIMIT, **settings)
    optimizer = create_optimizer(model, options.optimizer)
    input_ids = torch.zeros(options.batch or 1, options.seq, dtype=torch.long, device="cuda")
    for _ in range(4 if variant == "lowtide" else 2):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(options.accumulate):
            with torch.autocast("cuda", torch.bfloat16, enabled=bool(options.autocast)):
                loss = model(input_ids=input_ids, labels=input_ids).loss
            loss.backward()
            del loss  # its graph holds the tensors that Functions have stored on ctx
        peak = torch.cuda.max_memory_allocated()
        optimizer.step()
        optimizer.zero_grad()
    return peak


@contextlib.contextmanager
def use_process_group(world_size: int | None) -> Any:
    """One rank of a group whose collectives do nothing."""
    if world_size:
        import torch.distributed.fsdp
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    yield
    if world_size:
        torch.distributed.destroy_process_group()


def compare_case(name: str, arguments: str, variants: Sequence[str] = VARIANTS) -> list[tuple[int, int]]:
    """The allocator's and the estimated peak for each of `variants`."""
    config, output = create_config(name), io.StringIO()
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(output):
        config.save_pretrained(directory)
        command = ["plan", directory, *shlex.split(f"{arguments} --device cuda --host-limit {HOST_LIMIT}")]
        if main([*command, "--no-search", "--json"]):
            raise RuntimeError(f"lowtide plan {name} {arguments} failed.")
    estimate, options = json.loads(output.getvalue()), parse_options(arguments)
    pairs = []
    for variant in variants:
        key = "peak" if variant == "lowtide" else f"{variant}_peak"
        gc.collect()
        torch.cuda.empty_cache()
        start_bytes = torch.cuda.memory_allocated()
        with use_process_group(options.fsdp):
            pairs.append((measure_peak(config, options, variant) - start_bytes, estimate[key]))
    return pairs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("indices", nargs="*", type=int, help="of the cases to run (default: all)")
    indices = parser.parse_args().indices or range(len(CASES))
    print("| Model | Options | Plain | Checkpointing | lowtide | lowtide, `min` |\n|---|---|--:|--:|--:|--:|")
    for name, arguments in map(CASES.__getitem__, indices):
        pairs = [*compare_case(name, arguments), *compare_case(name, f"{arguments} --budget min", ["lowtide"])]
        cells = [f"{actual / 2**20:,.0f}, {estimate / actual - 1:+.1%}" for actual, estimate in pairs]
        print(f"| {name} | `{arguments}` | {' | '.join(cells)} |", flush=True)
