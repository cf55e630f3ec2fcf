"""Liger's kernels, bitsandbytes and FSDP2 on torch's real CUDA allocator. See drycuda/README.md."""

import json
import subprocess
import sys
from pathlib import Path

import drycuda
import pytest

SCRIPT = """
import json, sys
from benchmarks import plan_accuracy as cases

cases.CONFIGS["test"] = "llama", {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}
results = {name: cases.compare_case("test", options) for name, options in json.loads(sys.argv[1]).items()}

from liger_kernel.transformers import apply_liger_kernel_to_llama

apply_liger_kernel_to_llama()
config, options = cases.create_config("test"), cases.parse_options("--seq 8192 --optimizer adamw-fused")
options.budget = cases.measure_peak(config, options, "checkpointing")
results["liger"] = options.budget, cases.measure_peak(config, options, "lowtide")
print(json.dumps(results))
"""
CASES = {"4bit": "--seq 4096 --lora --quantize 4bit --budget 2GiB", "fsdp": "--seq 4096 --fsdp 8 --budget 3GiB"}

pytestmark = pytest.mark.skipif(not drycuda.is_supported(), reason="torch is not a CUDA 13 build for Linux")


@pytest.fixture(scope="module")
def peaks():
    for name in ("bitsandbytes", "liger_kernel", "peft"):
        pytest.importorskip(name)
    command, root = [sys.executable, "-c", SCRIPT, json.dumps(CASES)], Path(__file__).parents[1]
    process = subprocess.run(command, cwd=root, env=drycuda.create_environment(), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_baselines_are_estimated_within_three_percent(peaks, case):
    for actual, estimate in peaks[case][:2]:
        assert estimate == pytest.approx(actual, rel=0.03)


@pytest.mark.parametrize(("case", "budget"), [("4bit", 2 << 30), ("fsdp", 3 << 30)])
def test_budget_holds_below_the_plain_peak(peaks, case, budget):
    (plain, _), _, (fitted, estimate) = peaks[case]
    assert max(fitted, estimate) <= budget < plain


def test_liger_model_fits_the_peak_of_checkpointing(peaks):
    checkpointed, fitted = peaks["liger"]
    assert fitted <= checkpointed
