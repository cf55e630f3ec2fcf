"""One measurement, in its own process. Takes a job as JSON and prints the result as JSON."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import gc
import hashlib
import json
import math
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _torch, devices
from ..errors import BudgetError
from ..measure import measure
from ..memory.model import count_bytes
from ..report import report
from .contenders import Contender, SetUp
from .flops import counting_flops
from .workload import Workload

BUDGET_TOLERANCE = 1.005  # a peak up to this multiple of a budget meets it


def serve(load: Callable[[Any], Workload], set_up: SetUp) -> None:
    """Run the job in `sys.argv[1]`, on the workload that `load` creates from the job's source."""
    task, source, *arguments = json.loads(sys.argv[1])
    worker = _Worker(load(source), set_up)
    if worker.workload.device == devices.CPU:  # page in the kernels' code, which is no part of a step's memory
        worker.workload.step(worker.prepare(["checkpoint"]), slice(1) if worker.workload.divisible else slice(None))
    job: Any = {"peak": worker.measure_peak, "fewest_blocks": worker.find_fewest_blocks, "times": worker.measure_times}[
        task
    ]
    print(f"\n{json.dumps(_run_or_report_error(lambda: job(*arguments)))}")


def prepare(workload: Workload, contender: Contender, set_up: SetUp) -> nn.Module:
    """A copy of the workload's model, on the same weights, set up for `contender`."""
    model = copy.deepcopy(workload.model, {id(p): p for p in workload.model.parameters()})
    set_up(model, workload.blocks(model), contender)
    return model


class _Worker:
    def __init__(self, workload: Workload, set_up: SetUp) -> None:
        self.workload, self.prepare = workload, functools.partial(prepare, workload, set_up=set_up)

    def measure_peak(self, contender: Contender, steps: int, accumulate: bool = False) -> dict[str, Any]:
        """The highest peak of `steps` steps, a hash of each one's results, and the last one's FLOPs.

        With `accumulate`, one more step adds to the gradients. Its "own" peak excludes them and the weights.
        """
        model, result = self.prepare(contender), dict[str, Any](hashes=[])
        model.zero_grad()
        with counting_flops() as flops, _record_peak(result, self.workload):
            for step in range(steps):
                flops.clear()
                model.zero_grad()
                torch.manual_seed(step)
                result["hashes"].append(_hash_results(model, self.workload.step(model)))
        result["flops"] = sum(flops)
        if accumulate:
            with _record_peak(accumulated := dict[str, Any](), self.workload):
                self.workload.step(model)
            result["own"] = accumulated["peak"] - accumulated["start"]
        return result | {"tiled": contender[0] == "lowtide" and report(model).tiled}

    def find_fewest_blocks(self, budgets: list[int], plain: int, full_peaks: dict[str, int]) -> list[dict[str, Any]]:
        """Each checkpointing method, on as few blocks as meet each budget. `full_peaks` has its peak on all blocks.

        The contenders share this process. Warm caches can only favour them.
        """
        return [
            found
            for method, full_peak in full_peaks.items()
            for found in self._find_fewest_blocks_for(method, budgets, plain, full_peak)
        ]

    def _find_fewest_blocks_for(
        self, method: str, budgets: list[int], plain: int, full_peak: int
    ) -> list[dict[str, Any]]:
        total, results = len(self.workload.blocks(self.workload.model)), {}

        def measure_peak_with(count: int) -> float:
            results[count] = _run_or_report_error(lambda: self.measure_peak([method, count], 1)) | {
                "contender": [method, count]
            }
            return float(results[count].get("peak", math.inf))

        peaks: dict[int, float] = {0: plain, total: full_peak}
        limits = [
            budget * BUDGET_TOLERANCE
            for budget in sorted(budgets, reverse=True)
            if full_peak <= budget * BUDGET_TOLERANCE < plain
        ]
        counts = {_find_lowest_count(peaks, limit, measure_peak_with) for limit in limits}
        return [results[count] for count in sorted(counts - {total}, reverse=True)]

    def measure_times(self, contenders: list[Contender], rounds: int) -> list[list[float]]:
        """Seconds per step. The contenders are interleaved, so that drift affects them equally."""
        models = [self.prepare(contender) for contender in contenders]
        seconds: list[list[float]] = [[] for _ in models]
        for round_index in range(-2, rounds):
            order = list(zip(contenders, models, seconds))
            for contender, model, samples in order if round_index % 2 else reversed(order):
                if round_index < 0 and contender[0] not in ("lowtide", "plain"):
                    continue  # plain warms the kernels for all; lowtide measures and plans
                model.zero_grad()
                start = time.perf_counter()
                self.workload.step(model).item()
                devices.synchronize(self.workload.device)
                if round_index >= 0:
                    samples.append(time.perf_counter() - start)
        return seconds


def _find_lowest_count(peaks: dict[int, float], budget: float, measure_peak_with: Callable[[int], float]) -> int:
    """The lowest count whose peak is within `budget`. `peaks` must bracket it, and is updated with new samples.

    The peak is almost linear in the count, so interpolation usually takes two samples.
    """
    tries = 0
    while True:
        high = min(count for count, peak in peaks.items() if peak <= budget)
        low = max(count for count in peaks if count < high)
        if high - low == 1:
            return high
        share = (budget - peaks[high]) / (peaks[low] - peaks[high]) if tries < 2 else 0.5
        count = min(max(high - int(share * (high - low)), low + 1), high - 1)
        peaks[count], tries = measure_peak_with(count), tries + 1


@contextlib.contextmanager
def _record_peak(result: dict[str, Any], workload: Workload) -> Iterator[None]:
    """With glibc, a CPU peak is the current tensor bytes plus the increase of the resident set."""
    model = workload.model
    gc.collect()
    if workload.device != devices.CPU or platform.libc_ver()[0] != "glibc":
        with measure(workload.device) as measured:
            yield
        result["start"], result["peak"] = measured.start, measured.peak
        return
    state = [*workload.optimizer.state.values()] if workload.optimizer else []
    tensors = [*model.parameters(), *model.buffers(), *_torch.find_tensors((workload.args, workload.batch, state))]
    persistent_bytes = count_bytes(tensors, {})[devices.CPU]
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_process_status("VmRSS")
    yield
    result["start"], result["peak"] = persistent_bytes, persistent_bytes + _read_process_status("VmHWM") - before


def _read_process_status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _hash_results(model: nn.Module, loss: torch.Tensor) -> str:
    digest = hashlib.sha256()
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    for tensor in (loss, *gradients, *model.buffers(), torch.rand(1, device=loss.device)):
        digest.update(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _run_or_report_error(job: Callable[[], Any]) -> Any:
    try:
        return job()
    except (torch.cuda.OutOfMemoryError, BudgetError, ImportError) as error:
        return {"error": type(error).__name__}
