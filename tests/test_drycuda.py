"""Budgets on a Llama-3-8B-shaped model, as counted by torch's real CUDA allocator. See drycuda/README.md."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import drycuda
import pytest

from benchmarks.plot import draw, load_gpu_figures

ROOT = Path(__file__).parents[1]
MIB, GIB = 2**20, 2**30
HOST_LIMIT = "64GiB"  # the default depends on the machine's RAM

pytestmark = pytest.mark.skipif(
    not drycuda.is_supported() and not os.environ.get("LOWTIDE_CI"), reason="torch is not a CUDA 13 build for Linux"
)


@pytest.fixture(scope="module")
def request_scenario():
    """Calls a function of drycuda/llama_scenarios.py. One process serves the whole module."""
    command, pipe = [sys.executable, "-m", "drycuda.llama_scenarios"], subprocess.PIPE
    environment = drycuda.create_environment()
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe, text=True) as process:

        def request(function_name, **arguments):
            print(json.dumps([function_name, arguments]), file=process.stdin, flush=True)
            response = process.stdout.readline()
            assert response, f"the scenario process exited with status {process.wait()}"
            return json.loads(response)

        yield request
        process.kill()


@pytest.fixture(scope="module")
def run_scenario(request_scenario):
    def run(function_name, **arguments):
        result = request_scenario(function_name, **arguments)
        assert "error" not in result, result["error"]
        return result

    return run


@pytest.fixture(scope="module")
def checkpointed(run_scenario):
    return run_scenario("train_contender", contender=["checkpoint"], step_count=1)


@pytest.fixture
def run_fitted(run_scenario):
    def run(budget, offload, exact=False, **arguments):
        contender = ["lowtide", budget, offload, exact, HOST_LIMIT]
        result = run_scenario("train_contender", contender=contender, step_count=3, **arguments)
        if offload is None:
            assert result["bytes_to_host"] < 64 * MIB
        return result

    return run


@pytest.mark.parametrize("offload", [None, "host"])
def test_fit_holds_the_peak_of_checkpointing(run_fitted, checkpointed, offload):
    result = run_fitted(checkpointed["peak"], offload, exact=True)
    assert result["peak"] <= checkpointed["peak"]
    assert not result["tiled"]
    assert (result["bytes_to_host"] > GIB) == (offload == "host")


@pytest.mark.parametrize("offload", [None, "host"])
def test_min_needs_far_less_than_checkpointing(run_fitted, checkpointed, offload):
    result = run_fitted("min", offload)
    assert result["peak"] - result["start"] < 0.55 * (checkpointed["peak"] - checkpointed["start"])


@pytest.mark.parametrize("offload", [None, "host"])
def test_auto_completes_where_plain_training_runs_out_of_memory(request_scenario, run_fitted, offload):
    capacity = 42 * GIB
    plain = request_scenario("train_contender", contender=["plain"], step_count=1, capacity=capacity)
    assert "OutOfMemoryError" in plain["error"]
    assert run_fitted("auto", offload, capacity=capacity)["peak"] <= capacity


@pytest.mark.parametrize("seed", range(3))
def test_auto_finishes_wherever_min_does(run_scenario, seed):
    """Varying lengths fragment the allocator's segments."""
    generator = random.Random(seed)
    name, max_length = generator.choice([("135m@16x2048", 2048), ("1b@4x4096", 4096), ("1b+lora@2x16384", 16384)])
    lengths = [generator.randint(max_length // 4, max_length) for _ in range(6)]
    arguments = {"name": name, "lengths": lengths}
    lowest = run_scenario(
        "train_with_optimizer", budget="min", capacity=79 * GIB, **arguments | {"lengths": [max(lengths)] * 2}
    )
    capacity = int(lowest["peak"] * generator.uniform(1.1, 2))
    result = run_scenario("train_with_optimizer", budget="auto", capacity=capacity, **arguments)
    assert result["reserved"] <= capacity
    assert result["allocator_settings"] == ""


def test_tiling_holds_a_budget_that_the_logits_exceed(run_fitted, checkpointed):
    budget = checkpointed["start"] + 5 * GIB  # the loss's backward takes three float32 logits tensors, or 5.9 GiB
    result = run_fitted(budget, "host")
    assert result["tiled"]
    assert result["peak"] <= budget


@pytest.mark.parametrize(
    ("dropin", "original"),
    [
        (["lowtide.checkpoint"], ["checkpoint"]),
        (["checkpoint_wrapper", "lowtide", False], ["checkpoint"]),
        (["checkpoint_wrapper", "lowtide", True], ["stack", ["checkpoint"], ["save_on_cpu"]]),
        (["OffloadActivations", "host", HOST_LIMIT], ["save_on_cpu"]),
    ],
    ids=["checkpoint", "checkpoint_wrapper", "checkpoint_wrapper with offload", "OffloadActivations"],
)
def test_dropin_matches_the_peak_of_torchs_tool(run_scenario, dropin, original):
    expected = run_scenario("train_contender", contender=original, step_count=1)
    result = run_scenario("train_contender", contender=dropin, step_count=3)
    assert result["peak"] - result["start"] <= 1.05 * (expected["peak"] - expected["start"])


def test_checkpoint_sequential_matches_the_peak_of_torchs(run_scenario):
    expected, result = (run_scenario("train_sequential", library=library) for library in ("torch", "lowtide"))
    assert result["peak"] - result["start"] <= 1.05 * (expected["peak"] - expected["start"])


def test_offload_model_trains_layers_that_exceed_the_device(run_scenario):
    result = run_scenario("train_offload_model", layer_count=8, capacity=3 * GIB)  # the weights take 3.25 GiB
    assert result["peak"] <= 3 * GIB < result["bytes_to_device"]
    assert result["missing_gradient_count"] == 0


def test_streaming_holds_a_budget_below_the_weights(run_scenario):
    result = run_scenario("train_streamed", budget=8 * GIB)  # the weights take 15 GiB
    assert result["peak"] <= 8 * GIB
    assert result["bytes_to_device"] > 15 * GIB
    assert result["missing_gradient_count"] == 0


def test_modelled_benchmark_continues_after_a_failing_row(tmp_path):
    output_path, job = tmp_path / "results.jsonl", "135m@1024=plain,fit:2MiB,ckpt,ckpt~,fit:ckpt"
    command = [sys.executable, "-m", "benchmarks", "--modelled", "--rounds", "1", "--json", output_path, job]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.startswith("Modelled, not measured")
    plain, refused, checkpoint, varying, fitted = map(json.loads, output_path.read_text().splitlines())
    assert refused["error"].startswith("BudgetError")
    assert "Traceback" in refused["traceback"]
    assert fitted["peak"] <= fitted["contender"][1] == checkpoint["peak"] < plain["peak"]
    assert checkpoint["launch_count"] > plain["launch_count"]
    assert varying["steady_peak"] < checkpoint["steady_peak"]
    assert "135m@1024 (modelled)" in draw(load_gpu_figures(output_path))
