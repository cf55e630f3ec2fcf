"""What `fit` adds to a step besides recording: when plain training fits, and when every step differs.

The architectures are real ones. On the CPU they are narrow, so that a run takes under three minutes.
That raises lowtide's share, since its own time does not depend on the width.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

import lowtide
from lowtide import devices
from lowtide.fitting.model_state import ModelState
from lowtide.fitting.recording import RecordingExecutor

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else devices.CPU
WIDTH, LENGTH = (256, 256) if DEVICE == devices.CPU else (1024, 2048)
VOCABULARY = 2048
#: The methods that run once per step, rather than for each operator.
PLANNING = {
    ModelState: [ModelState.select_executor],
    RecordingExecutor: [
        RecordingExecutor._inspect_modules,
        RecordingExecutor._end_forward,
        RecordingExecutor.plan,
        RecordingExecutor.on_backward_end,
    ],
}


def _build_language_model(kind: str, layers: int, width: int = WIDTH, **options: Any) -> nn.Module:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, **options}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), max(width // 64, 1))
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **heads, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


def _build_mixture() -> nn.Module:
    """A loop over the experts, whose tensors follow the routing."""
    return _build_language_model("mixtral", 4, num_local_experts=8, experts_implementation="eager")


def _build_layerdrop_model() -> nn.Module:
    return _build_language_model("opt", 12, ffn_dim=4 * WIDTH, word_embed_proj_dim=WIDTH, layerdrop=0.1)


def _build_perceptron() -> nn.Module:
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.ReLU()))).to(DEVICE)


def _create_batch(rows: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(VOCABULARY, (rows, length), device=DEVICE)
    return {"input_ids": ids, "labels": ids}


def _time_step(model: nn.Module, batch: dict[str, torch.Tensor]) -> float:
    model.zero_grad()
    devices.synchronize(DEVICE)
    start = time.perf_counter()
    result = model(**batch)
    (result.sum() if torch.is_tensor(result) else result.loss).backward()
    devices.synchronize(DEVICE)
    return time.perf_counter() - start


def measure_fitting_model(name: str, model: nn.Module, batch: dict[str, torch.Tensor], seconds: float) -> None:
    """Steps alternate between the model and a fitted copy, which shares its weights and so their cache lines."""
    fitted = lowtide.fit(copy.deepcopy(model, {id(weight): weight for weight in model.parameters()}))
    for each in (model, fitted) * 6:
        _time_step(each, batch)
    pairs, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        first, second, third, fourth = (_time_step(each, batch) for each in (model, fitted, fitted, model))
        pairs.append(((first + fourth) / 2, (second + third - first - fourth) / 2))
    plain, extras = statistics.median(pair[0] for pair in pairs), sorted(pair[1] for pair in pairs)
    middle = extras[len(extras) // 20 : len(extras) - len(extras) // 20]  # without outliers
    extra, error = statistics.mean(middle), statistics.stdev(middle) / len(middle) ** 0.5
    modules = sum(1 for _ in model.modules())
    print(
        f"| {name} | {modules:,} | {plain * 1e3:,.1f} | {extra * 1e3:.2f} ± {error * 1e3:.2f} | {extra / plain:.1%} |"
    )


@contextlib.contextmanager
def _record_planning_times() -> Iterator[list[float]]:
    times: list[float] = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            times.append(time.perf_counter() - start)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, methods in PLANNING.items():
            stack.enter_context(mock.patch.multiple(owner, **{method.__name__: timed(method) for method in methods}))
        yield times


def measure_varying_steps(name: str, model: nn.Module, vary: bool, is_tight: bool, steps: int) -> None:
    """The budget leaves the largest batch's activations half of what they take in plain training."""
    _time_step(lowtide.fit(model, "min", exact=True), _create_batch(4, LENGTH))
    peaks = lowtide.report(model).devices[0]
    budget = (peaks.plain + peaks.predicted) // 2 if is_tight else "auto"
    lowtide.fit(model, budget)
    rng, rounds = random.Random(0), []
    for _ in range(steps):
        shape = (rng.randint(2, 4), rng.randint(LENGTH // 2, LENGTH)) if vary else (4, LENGTH)
        with _record_planning_times() as times:
            rounds.append((_time_step(model, _create_batch(*shape)), sum(times)))
    halves = rounds[2 : steps // 2], rounds[steps // 2 :]  # the first two steps measure and plan for any model
    early, late = (sum(planning for _, planning in half) / sum(step for step, _ in half) for half in halves)
    step = statistics.mean(step for step, _ in halves[1])
    print(f"| {name} | {'half' if is_tight else 'auto'} | {step * 1e3:,.0f} | {early:.1%} | {late:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each model that fits")
    parser.add_argument("--steps", type=int, default=30, help="for each run of differing steps")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"On {DEVICE}, with torch {torch.__version__} and {torch.get_num_threads()} threads.\n")

    print("| Plain training fits | Modules | Step, ms | Extra, ms | Extra |\n|---|--:|--:|--:|--:|")
    measure_fitting_model(
        "Perceptron", _build_perceptron(), {"input": torch.randn(512, 512, device=DEVICE)}, options.seconds
    )
    measure_fitting_model(
        "Llama, 4 layers", _build_language_model("llama", 4), _create_batch(1, LENGTH // 4), options.seconds
    )
    measure_fitting_model(
        "Llama, 200 layers of width 64", _build_language_model("llama", 200, 64), _create_batch(1, 64), options.seconds
    )

    half = options.steps // 2
    print(f"\n| Steps differ | Budget | Step, ms | Planning, steps 3-{half} | Steps {half + 1}-{options.steps} |")
    print("|---|---|--:|--:|--:|")
    llama = _build_language_model("llama", 8)
    measure_varying_steps("Llama, random batch and length", llama, True, True, options.steps)
    measure_varying_steps("Llama, random batch and length", llama, True, False, options.steps)
    measure_varying_steps("Mixtral, new routing", _build_mixture(), False, True, options.steps)
    measure_varying_steps("OPT, layers dropped at random", _build_layerdrop_model(), False, True, options.steps)


if __name__ == "__main__":
    main()
