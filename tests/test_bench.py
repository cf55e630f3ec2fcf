"""How the benchmark parses, counts and searches. test_cli.py and test_drycuda.py run whole comparisons."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Transformer, assert_identical, observe, tokens, train_step

import lowtide
from benchmarks.gpu.jobs import DEFAULT_JOBS, Setup, WorkloadSpec, parse_jobs, parse_workload
from benchmarks.gpu.runner import WorkloadResults
from benchmarks.summary import format_summary
from lowtide.bench.flops import counting_flops
from lowtide.bench.worker import _find_lowest_count


def test_flops_include_attention_and_convolution_with_their_backward():
    q, image, kernel = (torch.randn(*size, requires_grad=True) for size in ((2, 3, 16, 8), (1, 2, 5, 5), (4, 2, 3, 3)))
    with counting_flops() as counts:
        F.scaled_dot_product_attention(q, q, q).sum().backward()
        F.conv2d(image, kernel).sum().backward()
    product, convolution = 2 * 6 * 16 * 16 * 8, 2 * 4 * 9 * 18
    assert counts == [2 * product, 5 * product, convolution, 2 * convolution]
    F.conv2d(image, kernel)
    assert len(counts) == 4


def test_flops_include_replay_and_counting_changes_no_bit():
    model, ids = Transformer(depth=2), tokens("cpu", 2, 32)
    expected = observe(model, lambda model: train_step(model, ids), 2)
    with counting_flops() as plain:
        observe(model, lambda model: train_step(model, ids), 2)
    with counting_flops() as fitted:
        actual = observe(lowtide.fit(model, "min", exact=True), lambda model: train_step(model, ids), 2)
    assert_identical(actual, expected)
    assert 1.15 * sum(plain) < sum(fitted) < 2 * sum(plain)


@pytest.mark.parametrize(
    ("peak", "most_tries"),
    [(lambda n: 400 - 10 * n, 2), (lambda n: 100 + 300 * 0.8**n, 7), (lambda n: max(400 - 20 * n, 100), 7)],
)
def test_the_fewest_blocks_are_found_in_few_tries(peak, most_tries):
    for budget in (peak(30), 195, 305):
        peaks = {0: peak(0), 30: peak(30)}
        assert _find_lowest_count(peaks, budget, peak) == min(n for n in range(31) if peak(n) <= budget)
        assert len(peaks) - 2 <= most_tries


def test_a_peer_may_use_as_much_as_lowtide_did():
    def row(contender, peak, extra):
        budget = contender[1] if contender[0] == "lowtide" else None
        return {"contender": contender, "budget": budget, "peak": peak, "extra_time": extra, "replayed_flops": None}

    rows = [row(["plain"], 300, 0), row(["checkpoint"], 100, 0.3), row(["selective"], 105, 0.2)]
    rows += [row(["lowtide", 100, None], 106, 0.1), row(["lowtide", 100, "disk"], 100, 0.01)]
    assert format_summary([rows]).endswith("extra time +10.0% against +20.0%")


def test_default_gpu_jobs_are_valid():
    assert [job.workload for job in parse_jobs(DEFAULT_JOBS)][:2] == ["8b@4096", "1b@4x4096"]


def test_workload_names_give_sizes():
    assert parse_workload("8B+lora@8192") == WorkloadSpec("8b", True, 1, 8192)
    assert parse_workload("bert@32x512") == WorkloadSpec("bert", False, 32, 512)
    assert parse_workload("vit@128") == WorkloadSpec("vit", False, 128, None)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fit", ["lowtide", "auto", "auto", False]),
        ("fit:exact", ["lowtide", "auto", "auto", True]),
        ("fit:min:none", ["lowtide", "min", None, False]),
        ("fit:20GiB:disk", ["lowtide", "20GiB", "disk", False]),
        ("fit:ckpt:0.5:none:exact", ["lowtide", 7, None, True]),
        ("fit:ckpt+trl", ["lowtide", 5, "auto", False]),
        ("sac:0.5+cpu", ["stack", ["share", 0.5, ["selective"]], ["save_on_cpu"]]),
    ],
)
def test_setup_names_give_contenders(name, expected):
    assert Setup(name).create_contender({"ckpt:0.5": 7, "ckpt+trl": 5}) == expected


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("70b@4096", "unknown workload '70b@4096'"),
        ("vit@2x128", "unknown workload"),
        ("1b@4096=plain,chkpt", "unknown setup 'chkpt'"),
        ("1b@4096=fit:ckpt,ckpt", "already run"),
        ("1b@4096=dropin,fit:same", "already run"),
        ("vit@128=plain~", "vit@128 has none"),
    ],
)
def test_invalid_jobs_are_rejected(job, message):
    with pytest.raises(ValueError, match=message):
        parse_jobs([job])


def test_rows_are_compared_with_plain_once_it_has_run():
    results, rows = WorkloadResults(), {}
    for name, peak, step_ms, gradient in [("ckpt", 5, 130, 4.0), ("plain", 9, 100, 5.0), ("fit", 6, 110, 5.5)]:
        rows[name] = {"peak": peak, "step_ms": step_ms, "gradient_sample": np.full(3, gradient)}
        results.add_row(Setup(name), rows[name])
    assert rows["ckpt"]["extra_time"] is None
    assert rows["plain"]["gradient_error"] == 0
    assert rows["fit"]["gradient_reference"] == "plain"
    assert (rows["fit"]["extra_time"], rows["fit"]["gradient_error"]) == pytest.approx((0.1, 0.1))
    assert results.peaks == {"ckpt": 5, "plain": 9, "fit": 6, "same": 9}
    results.add_row(Setup("liger"), {"error": "ImportError"})
    assert "same" not in results.peaks  # or the next fit would be labelled with the wrong peer
