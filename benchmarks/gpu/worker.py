"""The process that holds one workload on the GPU, and measures each setup that the runner sends."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import importlib
import itertools
import statistics
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import nn

import lowtide
from lowtide.bench.contenders import Contender
from lowtide.bench.worker import prepare
from lowtide.bench.workload import Workload

from ..contenders import set_up
from .jobs import Job, Setup, parse_workload
from .workloads import build_workload, shorten_sequences

_DRYCUDA = sys.modules.get("drycuda.device")  # imported at startup under --modelled
_SLOW_ROW_SECONDS = 15  # a row that has run this long ends after its second step or its current one
_GRADIENT_SAMPLE_SIZE = 4096  # elements per parameter
_LAZY_IMPORTS = {
    **dict.fromkeys(("135m", "1b", "8b"), "transformers.models.llama.modeling_llama"),
    **{name: f"transformers.models.{name}.modeling_{name}" for name in ("bert", "vit", "resnet")},
    "moe": "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "unet": "diffusers.models.unets.unet_2d_condition",
    "lora": "peft",
    "liger": "liger_kernel.transformers",
    "trl": "trl.models.activation_offloading",
}
_KERNEL_GROUPS = {"attention": ("flash", "sdpa", "fmha"), "matmul": ("nvjet", "gemm", "cutlass", "xmma")}


def _import_dependencies(job: Job) -> None:
    """Imports now, in parallel with the other workers, what would otherwise be imported while this one has the GPU."""
    spec = parse_workload(job.workload)
    names = {spec.model, *["lora"] * spec.lora}.union(*(setup.kinds for setup in job.setups))
    for name in sorted(names & _LAZY_IMPORTS.keys()):
        with contextlib.suppress(Exception):  # the row that needs it raises the error again
            importlib.import_module(_LAZY_IMPORTS[name])
    gc.collect()
    gc.freeze()  # later collections skip the modules' objects


def _measure_step(workload: Workload, model: nn.Module) -> dict[str, float]:
    """A forward and a backward that accumulates into zeroed gradients."""
    model.zero_grad(set_to_none=False)
    torch.manual_seed(1)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    counters_before = _DRYCUDA and _DRYCUDA.get_counters()
    start = time.perf_counter()
    loss = workload.loss(workload.forward(model))
    forward_end = time.perf_counter()
    loss.backward()
    backward_end = time.perf_counter()
    counters_after = _DRYCUDA and _DRYCUDA.get_counters()
    torch.cuda.synchronize()
    step = {
        "step_ms": (time.perf_counter() - start) * 1e3,
        "forward_host_ms": (forward_end - start) * 1e3,
        "backward_host_ms": (backward_end - forward_end) * 1e3,
        "peak": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }
    if _DRYCUDA:
        names = ("launch_count", "host_wait_count", "bytes_to_host", "kernel_seconds")
        step |= {name: counters_after[name] - counters_before[name] for name in names}
    return step


def _sample_gradients(model: nn.Module) -> np.ndarray:
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad]
    # An odd stride, so that the samples do not all lie in one column.
    samples = [gradient[:: gradient.numel() // _GRADIENT_SAMPLE_SIZE | 1].float() for gradient in gradients]
    return torch.cat(samples).cpu().numpy()


def _profile_step(workload: Workload, model: nn.Module) -> dict[str, tuple[int, float]]:
    """The count and total milliseconds of the costliest kernels and CUDA calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
        workload.step(model)
        torch.cuda.synchronize()
    durations = collections.defaultdict(list)
    for event in profiler.events():
        groups = (group for group, words in _KERNEL_GROUPS.items() if any(word in event.name for word in words))
        name = event.name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
        durations[next(groups, name[:160])].append(event.time_range.elapsed_us() / 1e3)
    ranked = sorted(durations.items(), key=lambda item: -sum(item[1]))
    return {name: (len(times), round(sum(times), 1)) for name, times in ranked[:30]}


class _Worker:
    def __init__(self, workload_name: str) -> None:
        self._workload_name = workload_name
        # No two rows share a shortened length, so that none finds kernels that an earlier row has cached.
        self._removed_token_counts = itertools.count(1)

    @functools.cached_property
    def _workload(self) -> Workload:
        workload = build_workload(self._workload_name)
        for parameter in workload.model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        return workload

    def measure_row(self, setup: Setup, contender: Contender, timed_step_count: int) -> dict[str, Any]:
        row: dict[str, Any] = {}
        with warnings.catch_warnings(record=True) as caught:
            try:
                model = prepare(self._workload, contender, set_up)
                try:
                    row |= self._measure_steps(model, setup, timed_step_count)
                    if not _DRYCUDA:  # which computes no values, and runs no kernels
                        row["gradient_sample"] = _sample_gradients(model)
                    if contender[0] == "lowtide":
                        row["report"] = str(lowtide.report(model))
                    if setup.profile and not _DRYCUDA:
                        row["profile"] = _profile_step(self._workload, model)
                finally:
                    lowtide.remove(model)
            except Exception as error:
                row |= {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        return row | {"warnings": sorted({str(warning.message) for warning in caught})}

    def _measure_steps(self, model: nn.Module, setup: Setup, timed_step_count: int) -> dict[str, Any]:
        warmup_step_count = 3 if setup.uses_lowtide else 1  # lowtide profiles and plans in its first steps
        start, steps = time.perf_counter(), [_measure_step(self._workload, model)]
        while len(steps) < warmup_step_count + timed_step_count:
            workload = self._workload
            if setup.varying_length:
                workload = shorten_sequences(workload, next(self._removed_token_counts))
            steps.append(_measure_step(workload, model))
            if time.perf_counter() - start > _SLOW_ROW_SECONDS and not _DRYCUDA:
                break
        if setup.varying_length and not _DRYCUDA:  # the gradients must be those of the baseline's batch
            _measure_step(self._workload, model)
        timed_steps = steps[warmup_step_count:] or steps[-1:]
        medians = {name: statistics.median(step[name] for step in timed_steps) for name in steps[0]}
        return medians | {
            "peak": max(step["peak"] for step in steps),
            "reserved": max(step["reserved"] for step in steps),
            "steady_peak": steps[-1]["peak"],
            "first_step_ms": steps[0]["step_ms"],
            "all_step_ms": [round(step["step_ms"], 1) for step in steps],
        }


def _release_memory() -> None:
    gc.collect()
    torch.cuda.synchronize()  # raises if the row has left the CUDA context unusable
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


def serve_requests(connection: Connection) -> None:
    """Receives a job, then answers each request with a row. No CUDA context exists before the first request."""
    job = connection.recv()
    _import_dependencies(job)
    worker = _Worker(job.workload)
    while True:
        request = connection.recv()
        if not torch.cuda.is_available():
            connection.send({"fatal_error": "torch finds no CUDA device. Pass --modelled to run without one."})
            return
        row = worker.measure_row(*request)
        try:
            _release_memory()
        except RuntimeError:
            connection.send({"error": "the CUDA context is unusable"} | row | {"needs_restart": True})
            return
        environment = {"device": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
        connection.send(row | environment | {"modelled": bool(_DRYCUDA)})


if __name__ == "__main__":
    serve_requests(Connection(int(sys.argv[1])))
