"""The longest sequence that trains under a cap on a GPU's memory, with its time per token and its host memory.

Without a GPU, `python tests/drycuda -m benchmarks.longest` has torch's real allocator and modelled times.
"""

from __future__ import annotations

import argparse
import gc
import logging
import time
from typing import NamedTuple

import torch
from torch import nn

import lowtide
from lowtide import _torch
from lowtide.bench.contenders import Contender
from lowtide.bench.worker import prepare
from lowtide.bench.workload import Workload
from lowtide.sizes import format_size, parse_size

from .contenders import set_up
from .gpu.workloads import build_workload

_RESOLUTION = 1024  # tokens
_PEER = ["stack", ["checkpoint + Liger loss"], ["save_on_cpu"]]
_PEER_NAME = "checkpointing with Liger's loss and save_on_cpu"


class Run(NamedTuple):
    length: int
    seconds: float  # of the last step
    peak_bytes: int
    pinned_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.length:,} tokens, {self.seconds / self.length * 1e6:.0f} µs per token, "
            f"{format_size(self.peak_bytes)} allocated, {format_size(self.pinned_bytes)} pinned"
        )


def quantize_base_layers(model: nn.Module) -> None:
    """Replace the frozen layers under PEFT's adapters with bitsandbytes' NF4 layers, as in QLoRA."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    for module in list(model.modules()):
        if isinstance(base := getattr(module, "base_layer", None), nn.Linear):
            module.base_layer = Linear4bit(base.in_features, base.out_features, False, base.weight.dtype, device="meta")
            weight = Params4bit(base.weight.data, requires_grad=False, quant_type="nf4", module=module.base_layer)
            module.base_layer.weight = weight.to(base.weight.device)


def train(workload: Workload, contender: Contender, length: int, step_count: int = 3) -> Run | None:
    """Returns None if it runs out of memory. lowtide's first step measures, and the second has optimizer state."""
    gc.collect()
    # lowtide enables expandable segments itself, and the peer should not lose to fragmentation.
    _torch.set_allocator_settings(f"expandable_segments:{contender is _PEER}")
    _torch.set_allocator_settings("")  # the option stays, but lowtide no longer takes it for the user's choice
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    torch.cuda.reset_peak_memory_stats()
    model = prepare(workload, contender, set_up)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.randint(model.config.vocab_size, (1, length), device=workload.device)
    workload.batch |= {"input_ids": ids, "labels": ids}
    try:
        for _ in range(step_count):
            torch.cuda.synchronize()
            start = time.perf_counter()
            workload.step(model)
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
        seconds, pinned_bytes = time.perf_counter() - start, torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return Run(length, seconds, torch.cuda.max_memory_allocated(), pinned_bytes)
    except (torch.OutOfMemoryError, lowtide.BudgetError):
        return None
    finally:
        optimizer.zero_grad()
        lowtide.remove(model)


def find_longest_run(workload: Workload, contender: Contender, max_length: int) -> Run | None:
    """To within a sixteenth: by doubling, and then by bisection."""
    low, high, longest = 0, max_length + 1, None
    while high - low > max(_RESOLUTION, low // 16):
        length = min(max(2 * low, 8 * _RESOLUTION), max_length) if high > max_length else (low + high) // 2
        run = train(workload, contender, length)
        low, high, longest = (length, high, run) if run else (low, length, longest)
    return longest


def _print_run(name: str, run: Run | None) -> None:
    print(f"{name}: {run or 'out of memory'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.longest", description=__doc__)
    parser.add_argument("model", nargs="?", default="1b", help="a Llama of the GPU suite, such as 8b+lora")
    parser.add_argument("--nf4", action="store_true", help="quantize the weights under the adapters")
    parser.add_argument("--cap", default="12GiB", help="the device memory that the process may use")
    parser.add_argument("--host-limit", help="lowtide's host_limit (default: half of the available memory)")
    parser.add_argument("--max-length", type=int, default=256 * 1024, help="the longest sequence to try")
    parser.add_argument("--length", type=int, help="try only this length")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    logging.getLogger("lowtide").setLevel(logging.ERROR)  # each run would repeat its notices
    workload = build_workload(f"{options.model}@{_RESOLUTION}")
    if options.nf4:
        quantize_base_layers(workload.model)
    torch.cuda.set_per_process_memory_fraction(parse_size(options.cap, "--cap") / torch.cuda.mem_get_info()[1])
    fitted = ["lowtide", "auto", "auto", False, options.host_limit]
    if options.length:
        _print_run("lowtide", train(workload, fitted, options.length))
        _print_run(_PEER_NAME, train(workload, _PEER, options.length))
        return
    _print_run(_PEER_NAME, peer_run := find_longest_run(workload, _PEER, options.max_length))
    for length in (peer_run.length, 2 * peer_run.length) if peer_run else ():
        _print_run(f"lowtide at {length:,} tokens", train(workload, fitted, length))
    _print_run("lowtide", find_longest_run(workload, fitted, options.max_length))


if __name__ == "__main__":
    main()
