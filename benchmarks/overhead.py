"""lowtide's overhead: planning, and Python per operator. The model is deep and tiny, so overhead dominates."""

from __future__ import annotations

import itertools
import time

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import lowtide
from lowtide.attach import get_attachment
from lowtide.bench.worker import prepare
from lowtide.bench.workload import Workload
from lowtide.planner.graph import Graph, TransferCost
from lowtide.planner.solve import Solver

from .contenders import set_up


def _build_llama(layers: int) -> Workload:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 100}
    ids = torch.randint(100, (4, 64))
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)).train()
    return Workload(model, {"input_ids": ids, "labels": ids, "use_cache": False}, ("LlamaDecoderLayer",))


class _OperatorCounter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def _time_step(workload: Workload, model: torch.nn.Module) -> tuple[float, float]:
    """Of the forward, and of the whole step."""
    model.zero_grad()
    start = time.perf_counter()
    loss = model(**workload.batch).loss
    forward = time.perf_counter() - start
    loss.backward()
    return forward, time.perf_counter() - start


def _time_slowest_planning(graph: Graph) -> float:
    probe, times = Solver(graph, lambda: None), []
    low, high = probe.solve_lowest_peak().peak, probe.plain.peak
    for share, link in itertools.product((0.05, 0.3, 0.7), (None, TransferCost(1e8, 1e-11, 1 << 40))):
        start = time.perf_counter()
        Solver(graph, lambda link=link: link).solve_fastest(low + ((high - low) * share).astype(int))
        times.append(time.perf_counter() - start)
    return max(times)


def _measure(layers: int, rounds: int) -> None:
    workload = _build_llama(layers)
    with _OperatorCounter() as count:
        workload.model(**workload.batch)
    minimal = prepare(workload, ["lowtide", "min", None], set_up)
    first = _time_step(workload, minimal)[1]
    graph = get_attachment(minimal).last_result.plan_entry.solver.graph
    print(f"{count.calls:,} operators, of which {graph.loss_index:,} are not views")
    planning = _time_slowest_planning(graph)
    print(f"  The first step takes {first:.2f} s. Planning, the slowest of six limits: {planning:.2f} s")

    budget = lowtide.report(minimal).devices[0].plain // 2
    contenders = (["plain"], ["checkpoint"], ["selective"], ["lowtide.checkpoint"], ["lowtide", budget, None])
    models = [prepare(workload, contender, set_up) for contender in contenders]
    # The contenders are interleaved. Two rounds are for warmup and planning.
    seconds = np.min([[_time_step(workload, model) for model in models] for _ in range(2 + rounds)][2:], axis=0)
    for contender, (forward, step) in zip(contenders[1:], (seconds[1:] - seconds[0]) / count.calls * 1e6):
        print(f"  {contender[0]}: {forward:.1f} microseconds per operator in the forward, {step:.1f} in the step")


def main() -> None:
    torch.set_num_threads(1)
    _measure(147, rounds=8)
    _measure(1470, rounds=2)


if __name__ == "__main__":
    main()
