"""Weight streaming: the bytes that it moves, and its speed beside FairScale's OffloadModel and FSDP2.

python -m benchmarks.streaming traffic    on the simulated device of the tests
python -m benchmarks.streaming speed      on a CUDA GPU; downloads nothing
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowtide
from lowtide.streaming.transfers import StagedCopier

MIB, GIB = 1 << 20, 1 << 30
SMALL = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 16, "vocab_size": 512}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, dtype=base.weight.dtype)
        self.up = nn.Linear(rank, base.out_features, bias=False, dtype=base.weight.dtype)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def create_llama(shape: dict[str, Any], lora: bool, dtype: torch.dtype = torch.float32) -> Any:
    """In host memory, with random weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape, use_cache=False), dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    noise = torch.randn(1 << 20).mul(0.02).to(dtype)  # drawing billions of numbers would take minutes
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise) // 2):
            start = int(torch.randint(len(noise) // 2, ()))
            part.copy_(noise[start : start + len(part)] + (weight.dim() == 1))
    if lora:
        model.requires_grad_(False)
        for attention in (layer.self_attn for layer in model.model.layers):
            attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
    return model.train()


def create_train_step(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)

    def step() -> float:
        optimizer.zero_grad()
        (result := loss()).backward()
        optimizer.step()
        return result.item()

    return step


# ---- bytes moved


class Traffic(NamedTuple):
    weights: int
    peak: int
    uploaded: int  # weights
    downloaded: int  # gradients
    other: int  # both ways: offloaded activations, inputs and small buffers
    minimum: int  # each weight in twice, and each gradient out once


@contextlib.contextmanager
def _count_copied_bytes(name: str) -> Iterator[list[int]]:
    """The bytes that the device copies during each call of the `StagedCopier` method `name`."""
    method, sizes = getattr(StagedCopier, name), []

    def wrapper(*args: Any) -> Any:
        before = sum(torch.sim.bytes_copied())
        result = method(*args)
        sizes.append(sum(torch.sim.bytes_copied()) - before)
        return result

    with mock.patch.object(StagedCopier, name, wrapper):
        yield sizes


def count_traffic(model: nn.Module, ids: torch.Tensor, fraction: float, steps: int = 3) -> Traffic:
    """The last of a few steps, on a device that holds `fraction` of the weights."""
    weights = sum(weight.nbytes for weight in model.parameters())
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    lowtide.fit(model, torch.sim.memory_allocated() + int(weights * fraction), stream_to="sim")
    step = create_train_step(model, lambda: model(input_ids=ids, labels=ids).loss)
    for _ in range(steps):
        torch.sim.reset_peak_memory_stats()
        before = torch.sim.bytes_copied()
        with _count_copied_bytes("upload") as uploaded, _count_copied_bytes("download") as downloaded:
            step()
    other = sum(torch.sim.bytes_copied()) - sum(before) - sum(uploaded) - sum(downloaded)
    peak = torch.sim.max_memory_allocated()
    lowtide.remove(model)
    return Traffic(weights, peak, sum(uploaded), sum(downloaded), other, 2 * weights + gradients)


def report_traffic(_: argparse.Namespace) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    import simdev  # noqa: F401

    print("| Training | Tokens | Weights | Budget | Peak | Weights in | Gradients out | Other | Minimum | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name, lora, tied in (("full", False, False), ("full, tied head", False, True), ("LoRA", True, False)):
        for tokens, fraction in ((16, 0.25), (128, 0.25), (16, 0.75)):
            torch.manual_seed(0)
            model = create_llama(SMALL | {"tie_word_embeddings": tied}, lora)
            result = count_traffic(model, torch.randint(512, (1, tokens)), fraction)
            sizes = " | ".join(f"{size / MIB:.1f}" for size in (result.weights, result.weights * fraction, *result[1:]))
            ratio = (result.uploaded + result.downloaded) / result.minimum
            print(f"| {name} | {tokens} | {sizes} | {ratio:.2f} |", flush=True)
    assert not torch.sim.races()


# ---- speed


class _Layer(nn.Module):
    """FairScale takes a chain of modules that pass on one tensor."""

    def __init__(self, layer: nn.Module, rotation: tuple[torch.Tensor, ...]) -> None:
        super().__init__()
        self.layer, self.rotation = layer, rotation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x, position_embeddings=self.rotation, attention_mask=None)


def _compute_loss(head: nn.Module, hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """In checkpointed chunks, as whole logits would not fit under the cap. Every contender uses it."""

    def compute_chunk_loss(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(rows).float(), labels, reduction="sum")

    chunks = zip(hidden.flatten(0, 1).split(1024), ids.roll(-1, 1).flatten().split(1024))
    return sum(checkpoint(compute_chunk_loss, *pair, use_reentrant=False) for pair in chunks) / ids.numel()


def create_contender(
    name: str, model: Any, ids: torch.Tensor, cap: int
) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    """The head stays on the device for all of them, as FairScale cannot offload what returns a scalar."""
    device, body = ids.device, model.model
    head = model.lm_head.to(device)
    if name == "lowtide":
        lowtide.fit(body, int(cap * 0.9), stream_to=device)  # the cap counts fragmentation, and a budget does not
    elif name == "FairScale":
        from fairscale.experimental.nn.offload import OffloadModel

        positions = torch.arange(ids.shape[1], device=device)[None]
        rotation = body.rotary_emb.to(device)(head.weight, positions)
        layers = [_Layer(layer, rotation) for layer in body.layers]
        # Its backward fails on a slice with nothing to train, so the embedding shares one.
        slices = [nn.Sequential(body.embed_tokens, layers[0]), *layers[1:-1], nn.Sequential(layers[-1], body.norm)]
        for weight in body.parameters():
            weight.data = weight.data.pin_memory()
        chain = OffloadModel(slices, device, checkpoint_activation=True)
        return chain, lambda: _compute_loss(head, chain(ids), ids)
    else:
        body.gradient_checkpointing_enable({"use_reentrant": False})
        if name == "resident":
            body.to(device)
        else:
            from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

            store = torch.distributed.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)
            torch.distributed.init_process_group("cuda:nccl,cpu:gloo", store=store, rank=0, world_size=1)
            body.rotary_emb.to(device)
            for module in (body.embed_tokens, *body.layers, body):
                fully_shard(module, offload_policy=CPUOffloadPolicy())
    return body, lambda: _compute_loss(head, body(input_ids=ids).last_hidden_state, ids)


def _time_contender(name: str, tokens: int, options: argparse.Namespace) -> dict[str, Any]:
    device, cap = torch.device("cuda", 0), int(options.cap * GIB)
    torch.cuda.set_device(device)
    if name != "resident":
        torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], 1.0))
    torch.manual_seed(0)
    model = create_llama(LLAMA_3_8B | {"num_hidden_layers": options.layers}, lora=True, dtype=torch.bfloat16)
    ids = torch.randint(model.config.vocab_size, (max(tokens // 4096, 1), min(tokens, 4096))).to(device)
    step, seconds = create_train_step(*create_contender(name, model, ids, cap)), []
    for _ in range(2 + options.rounds):
        start = time.perf_counter()
        loss = step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds[2:]), "peak": torch.cuda.max_memory_allocated(), "loss": loss}


def report_speed(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        sys.exit("This comparison needs a CUDA GPU. `traffic` runs without one.")
    if options.one:
        print(json.dumps(_time_contender(options.one, options.tokens[0], options)))
        return
    print(f"| {torch.cuda.get_device_name()} | Tokens | Peak, GiB | Step, s | Tokens/s | Step / resident | Loss |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "HF_HUB_OFFLINE": "1"}
    for tokens in options.tokens:
        resident = float("nan")
        for name in ("resident", "lowtide", "FairScale", "FSDP2"):
            command = [sys.executable, "-m", "benchmarks.streaming", *sys.argv[1:], "--one", name]
            process = subprocess.run(
                [*command, "--tokens", str(tokens)], env=environment, capture_output=True, text=True
            )
            if process.returncode:
                print(process.stderr, file=sys.stderr)
                outcome = "out of memory" if "OutOfMemory" in process.stderr else "failed"
                print(f"| {name} | {tokens} | {outcome} | | | | |")
                continue
            result = json.loads(next(line for line in process.stdout.splitlines() if line.startswith("{")))
            step = result["seconds"]
            resident = step if name == "resident" else resident
            figures = f"{result['peak'] / GIB:.1f} | {step:.2f} | {tokens / step:,.0f} | {step / resident:.2f}"
            print(f"| {name} | {tokens} | {figures} | {result['loss']:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streaming", description="Measures weight streaming.")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("traffic", help="bytes moved per step, on the simulated device").set_defaults(
        run=report_traffic
    )
    timed = commands.add_parser("speed", help="Llama-3-8B's shapes with LoRA, on a CUDA GPU")
    timed.add_argument("--tokens", type=int, nargs="+", default=[4096, 16384], help="per step")
    timed.add_argument("--cap", type=float, default=12, help="GiB of the GPU that may be used")
    timed.add_argument("--layers", type=int, default=32)
    timed.add_argument("--rounds", type=int, default=3, help="timed steps per contender")
    timed.add_argument("--one", help=argparse.SUPPRESS)
    timed.set_defaults(run=report_speed)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
