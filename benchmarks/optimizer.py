"""Full fine-tuning of Llama-3-8B's shapes in bfloat16 under a memory cap, with AdamW, clipping and accumulation.

python -m benchmarks.optimizer step       optimizer.step() with all state offloaded, against the link's rate
python -m benchmarks.optimizer state      4,096 tokens a forward under 40 GiB
python -m benchmarks.optimizer stream     16,384 tokens a forward under 24 GiB, with stream_to

It needs a CUDA GPU and downloads nothing. Started through `python tests/drycuda -m ...`, its times are modelled.
The host needs 32 GiB for `step` and `state`, and about 80 GiB for `stream` and for the peers.
Uncapped checkpointing needs 67 GiB of the GPU for `state`, and more than 80 GiB for `stream` (DRYCUDA_GIB=140).
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import lowtide

from .streaming import GIB, LLAMA_3_8B, create_llama

IS_MODELLED = "DRYCUDA_BUILD_DIRECTORY" in os.environ
#: By target: tokens a forward, the cap in GiB, forwards per optimizer step, and contenders.
TARGETS = {
    "step": (512, 40, 1, ("lowtide", "torchao", "FSDP2")),
    "state": (4096, 40, 8, ("checkpointing", "lowtide", "torchao", "FSDP2")),
    "stream": (16384, 24, 8, ("checkpointing", "lowtide", "torchao", "FSDP2")),
}
DEVICE = torch.device("cuda", 0)


def create_model(options: argparse.Namespace, is_on_host: bool) -> Any:
    shape = LLAMA_3_8B | {"num_hidden_layers": options.layers, "vocab_size": options.vocabulary}
    if is_on_host:
        return create_llama(shape, lora=False, dtype=torch.bfloat16)
    with DEVICE:
        return AutoModelForCausalLM.from_config(LlamaConfig(**shape, use_cache=False), dtype=torch.bfloat16).train()


def create_training(name: str, options: argparse.Namespace) -> tuple[Any, Any]:
    """The model and its optimizer. Every contender but lowtide uses per-layer checkpointing."""
    is_streamed = name == "lowtide" and options.target == "stream"
    model = create_model(options, is_on_host=is_streamed or name == "FSDP2")
    adamw_options = {"lr": 1e-5, "fused": options.fused or None}
    if name == "lowtide":
        budget, stream_to = "min" if options.target == "step" else "auto", DEVICE if is_streamed else None
        lowtide.fit(model, budget, stream_to=stream_to, host_limit="128GiB" if IS_MODELLED else None)
        return model, torch.optim.AdamW(model.parameters(), **adamw_options)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if name == "torchao":
        from torchao.optim import CPUOffloadOptimizer

        return model, CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-5, fused=True)
    if name == "FSDP2":
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

        store = torch.distributed.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)
        backend = "gloo" if IS_MODELLED else "cuda:nccl,cpu:gloo"  # one rank does not communicate
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        model.model.rotary_emb.to(DEVICE)
        for module in (model.model.embed_tokens, *model.model.layers, model):
            fully_shard(module, offload_policy=CPUOffloadPolicy())
    # Both are faster when fused, and foreach temporaries would not fit beside uncapped checkpointing on 80 GiB.
    return model, torch.optim.AdamW(model.parameters(), **adamw_options | {"fused": True})


def read_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def measure_link_rate() -> float:
    """Bytes per second between pinned memory and the device, in the slower direction and with the other idle."""
    host, device = (torch.empty(GIB // 4, dtype=torch.uint8, **kind) for kind in ({"pin_memory": True}, {"device": 0}))
    rates = []
    for target, source in ((host, device), (device, host)):
        target.copy_(source)
        start = read_clock()
        for _ in range(8):
            target.copy_(source, non_blocking=True)
        rates.append(8 * host.nbytes / (read_clock() - start))
    return min(rates)


def time_contender(name: str, options: argparse.Namespace) -> dict[str, float]:
    token_count, _, forward_count, _ = TARGETS[options.target]
    link_rate = measure_link_rate()
    torch.cuda.empty_cache()
    if name != "checkpointing":
        torch.cuda.set_per_process_memory_fraction(min(options.cap * GIB / torch.cuda.mem_get_info()[1], 1.0))
    model, optimizer = create_training(name, options)
    ids = torch.randint(options.vocabulary, (max(token_count // 4096, 1), min(token_count, 4096))).to(DEVICE)
    rounds = []
    for _ in range(2 + options.rounds):
        start = read_clock()
        for _ in range(forward_count):
            (model(input_ids=ids, labels=ids).loss / forward_count).backward()
        if name != "torchao":  # it has copied the gradients to the host by now, so clipping would have no effect
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        step_start = read_clock()
        optimizer.step()
        end = read_clock()
        optimizer.zero_grad()
        rounds.append((end - start, end - step_start))
    seconds, step_seconds = map(statistics.median, zip(*rounds[2:]))
    return {
        "peak": torch.cuda.max_memory_allocated() / GIB,
        "offloaded": lowtide.report(model).devices[0].offloaded_state / GIB if name == "lowtide" else float("nan"),
        "step_seconds": step_seconds,
        "link_seconds": 2 * sum(weight.nbytes for weight in model.parameters()) / link_rate,
        "token_rate": token_count * forward_count / seconds,
    }


def print_table(options: argparse.Namespace) -> None:
    hardware = "A modelled H100" if IS_MODELLED else torch.cuda.get_device_name()
    print(f"{hardware}: {options.layers} layers, a vocabulary of {options.vocabulary}, a cap of {options.cap} GiB.\n")
    print("| | Peak, GiB | Offloaded state, GiB | optimizer.step(), s | / link time | Tokens/s | / checkpointing |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    reference_rate = float("nan")
    for name in options.contenders or TARGETS[options.target][3]:
        command = [sys.executable, "-m", "benchmarks.optimizer", *sys.argv[1:], "--one", name]
        process = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
        if process.returncode:
            is_out_of_memory = "OutOfMemory" in process.stderr
            print(process.stderr[-400 if is_out_of_memory else 0 :], file=sys.stderr)
            print(f"| {name} | {'out of memory' if is_out_of_memory else 'failed'} | | | | | |", flush=True)
            continue
        result = json.loads(next(line for line in process.stdout.splitlines() if line.startswith("{")))
        step_seconds, rate = result["step_seconds"], result["token_rate"]
        reference_rate = rate if name == "checkpointing" else reference_rate
        cells = [f"{result['peak']:.1f}", f"{result['offloaded']:.1f}", f"{step_seconds:.3f}"]
        cells += [f"{step_seconds / result['link_seconds']:.2f}", f"{rate:,.0f}", f"{rate / reference_rate:.0%}"]
        print(f"| {name} | {' | '.join('' if 'nan' in cell else cell for cell in cells)} |", flush=True)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks.optimizer", description=__doc__, formatter_class=formatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--contenders", nargs="+", choices=TARGETS["state"][3])
    parser.add_argument("--layers", type=int, default=LLAMA_3_8B["num_hidden_layers"])
    parser.add_argument("--vocabulary", type=int, default=LLAMA_3_8B["vocab_size"])
    parser.add_argument("--cap", type=float, help="GiB of the GPU that may be used (default: the target's)")
    parser.add_argument("--fused", action="store_true", help="give lowtide fused AdamW, as the others have")
    parser.add_argument("--rounds", type=int, default=2, help="timed optimizer steps, after two others")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.cap = options.cap or TARGETS[options.target][1]
    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU. For modelled times, run: python tests/drycuda -m benchmarks.optimizer ...")
    if options.one:
        print(json.dumps(time_contender(options.one, options)))
    else:
        print_table(options)


if __name__ == "__main__":
    main()
