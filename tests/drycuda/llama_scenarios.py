"""Training runs of a Llama-3-8B-shaped model, which tests/test_drycuda.py requests from a process on drycuda.

Each line of standard input is `[function name, keyword arguments]` in JSON, and each line of output is the result.
"""

import functools
import gc
import json
import sys
import traceback

import torch
import torch.utils.checkpoint
from torch import nn

import lowtide
from benchmarks.contenders import set_up
from benchmarks.gpu.workloads import build_workload
from drycuda.device import get_counters, set_capacity
from lowtide import _torch

WORKLOAD = "8b@4096"
DEFAULT_CAPACITY = torch.cuda.mem_get_info()[1]


class DecoderStage(nn.Module):
    """A decoder layer that takes only the hidden states, as `nn.Sequential` requires."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden):
        rotation = hidden.new_ones(1, hidden.shape[1], self.layer.self_attn.head_dim)
        return self.layer(hidden, position_embeddings=(rotation, rotation))


def measure_steps(run_step, step_count):
    """Returns the allocator's highest peak over all steps, and the last step's copies."""
    torch.cuda.reset_peak_memory_stats()
    start_bytes = torch.cuda.memory_allocated()
    for _ in range(step_count):
        counters_before = get_counters()
        run_step()
    copied = {name: get_counters()[name] - counters_before[name] for name in ("bytes_to_host", "bytes_to_device")}
    return {"start": start_bytes, "peak": torch.cuda.max_memory_allocated(), **copied}


def allocate_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)


def move_to_host(model):
    """Moves a meta model to untouched host memory. Most weights are frozen, since host gradients take real memory."""
    model.to_empty(device="cpu").requires_grad_(False)
    first_layer = next(module for module in model.modules() if type(module).__name__ == "LlamaDecoderLayer")
    first_layer.requires_grad_(True)


def count_missing_gradients(model):
    return sum(parameter.grad is None for parameter in model.parameters() if parameter.requires_grad)


def train_contender(contender, step_count, capacity=DEFAULT_CAPACITY):
    set_capacity(capacity)
    workload = build_workload(WORKLOAD)
    model = workload.model
    allocate_gradients(model)
    set_up(model, workload.blocks(model), contender)
    result = measure_steps(functools.partial(workload.step, model), step_count)
    return result | {"tiled": contender[0] == "lowtide" and lowtide.report(model).tiled}


def train_with_optimizer(name, budget, capacity, lengths):
    """Full steps with fused AdamW, on batches of the given `lengths`, in a process that is capped at `capacity`."""
    torch.cuda.set_per_process_memory_fraction(capacity / DEFAULT_CAPACITY)
    workload = build_workload(name)
    model, tokens = workload.model, workload.batch["input_ids"]
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    lowtide.fit(model, budget, host_limit="64GiB")
    torch.cuda.reset_peak_memory_stats()
    try:
        for length in lengths:
            batch = tokens[:, :length].contiguous()
            model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        lowtide.remove(model)
        torch.cuda.set_per_process_memory_fraction(1.0)
    peaks = {"peak": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    return peaks | {"allocator_settings": _torch.get_allocator_settings()}


def train_sequential(library):
    model = nn.Sequential(*map(DecoderStage, build_workload(WORKLOAD).model.model.layers))
    allocate_gradients(model)
    hidden = torch.randn(1, 4096, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    run_segments = {"torch": torch.utils.checkpoint, "lowtide": lowtide}[library].checkpoint_sequential
    return measure_steps(lambda: run_segments(model, 8, hidden, use_reentrant=False).sum().backward(), 2)


def train_streamed(budget):
    workload = build_workload(WORKLOAD, device="meta")
    model = workload.model
    move_to_host(model)
    workload.batch |= dict.fromkeys(("input_ids", "labels"), torch.zeros(1, 4096, dtype=torch.long))
    lowtide.fit(model, budget, stream_to="cuda")
    result = measure_steps(lambda: model(**workload.batch).loss.backward(), 2)
    return result | {"missing_gradient_count": count_missing_gradients(model)}


def train_offload_model(layer_count, capacity):
    set_capacity(capacity)
    layers = nn.Sequential(*map(DecoderStage, build_workload(WORKLOAD, device="meta").model.model.layers[:layer_count]))
    move_to_host(layers)
    model = lowtide.OffloadModel(layers, "cuda", num_slices=layer_count, checkpoint_activation=True)
    hidden = torch.randn(1, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    result = measure_steps(lambda: model(hidden).sum().backward(), 2)
    return result | {"missing_gradient_count": count_missing_gradients(model)}


def serve_requests():
    gc.freeze()
    for line in sys.stdin:
        function_name, arguments = json.loads(line)
        try:
            result = globals()[function_name](**arguments)
        except Exception:
            result = {"error": traceback.format_exc()}
        print(json.dumps(result), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
        set_capacity(DEFAULT_CAPACITY)


if __name__ == "__main__":
    serve_requests()
