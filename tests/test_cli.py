"""`lowtide plan` and `lowtide bench`."""

import json
import os
import subprocess
import sys

import pytest
import torch
from helpers import MIB

from _lowtide_command import main
from lowtide.cli.plan import find_largest_count

SCRIPT = """
import functools
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

def build(batch=64):
    print("building")
    blocks = (nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(6))
    model = nn.Sequential(*blocks)
    model.register_forward_hook(lambda *_: print("building on it"))
    return model, torch.randn(batch, 128, 64), lambda output: output.square().mean()

def checkpointed():
    model, *rest = build()
    for block in model:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    return model, *rest

def nested():
    model, x, loss = build()
    model.register_forward_pre_hook(lambda _, args: args[0]["images"][0])
    return model, [{"images": [x]}], loss

def lossless():
    return build()[:2]
"""


@pytest.fixture(autouse=True)
def subprocess_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("LOWTIDE_TRACEBACK", raising=False)


@pytest.fixture
def script_path(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return f"{tmp_path}/script.py"


@pytest.fixture
def save_config(tmp_path):
    def save(kind="LlamaConfig", **sizes):
        small = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = getattr(pytest.importorskip("transformers"), kind)(**small | {"vocab_size": 512} | sizes)
        config.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.fixture
def plan(capsys):
    def run(model, options):
        assert main(["plan", model, "--json", *options.split()]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


def test_help_does_not_import_torch():
    code = "import sys, atexit, _lowtide_command as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    for arguments in (["--help"], ["plan", "--help"], ["bench", "-h"]):
        process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True)
        assert process.stdout.startswith("usage: lowtide") and process.stdout.endswith("False\n")


def test_importing_lowtide_leaves_out_what_only_reports_and_commands_need():
    code = "import sys, torch; known = set(sys.modules); import lowtide; print(*set(sys.modules) - known)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"rich", "jinja2", "msgspec", "transformers", "sympy", "torch._dynamo", "lowtide.cli"} & set(loaded)


def test_the_estimate_is_within_five_percent_of_a_measured_run(plan, save_config):
    estimate = plan(save_config(), "--batch 16 --seq 512 --budget 250MiB --device cpu --no-search --measure")
    assert estimate["fits"] and not estimate["fits_plain"] and estimate["estimated"]
    assert estimate["plain_peak"] == pytest.approx(estimate["measured"]["plain"], rel=0.05)
    assert estimate["checkpointing_peak"] == pytest.approx(estimate["measured"]["checkpointing"], rel=0.05)
    assert estimate["peak"] == pytest.approx(estimate["measured"]["lowtide"], rel=0.05)


def test_an_estimate_tiles_the_logits_unless_it_has_to_be_exact(plan, save_config):
    model, options = save_config(vocab_size=32768), "--batch 8 --seq 512 --budget 400MiB --device cpu --no-search"
    tiled, exact = plan(model, options), plan(model, f"{options} --exact")
    assert tiled["fits"] and tiled["report"]["tiled"] and not exact["fits"] and not exact["report"]["tiled"]
    assert tiled["plain_peak"] == exact["plain_peak"] > exact["lowest_peak"] > 3 * 8 * 512 * 32768 * 4


def test_an_estimate_includes_the_residuals_of_a_tiled_loss(plan, save_config):
    """The largest is the float32 gradient of the head's weight."""
    options = "--batch 4 --seq 512 --budget 250MiB --device cpu --no-search --optimizer none"
    report = plan(save_config(vocab_size=32768, num_hidden_layers=1), options)["report"]
    residuals = [tensors["nbytes"] for tensors in report["largest"] if tensors["operator"] == "tiles_with_gradients"]
    assert residuals[:1] == [32768 * 128 * 4]


def test_the_largest_sizes_fit_and_the_next_do_not(plan, save_config):
    model, options = save_config(num_hidden_layers=2, max_position_embeddings=1 << 16), "--budget 100MiB --device cpu"
    found = plan(model, f"{options} --batch 4 --seq 256")["largest"]
    for variant, key in (("plain", "fits_plain"), ("lowtide", "fits")):
        batch, seq = found["batch"][variant], found["seq"][variant]
        sizes = [(batch, 256), (batch + 1, 256), (4, seq), (4, seq + 64)]
        verdicts = [plan(model, f"{options} --no-search --batch {b} --seq {n}")[key] for b, n in sizes]
        assert verdicts == [True, False, True, False]
    assert found["batch"]["lowtide"] > found["batch"]["plain"]


@pytest.mark.parametrize("peak", [lambda n: 7 * n + 90, lambda n: n * n, lambda n: max(900, 3 * n), lambda n: 5000])
@pytest.mark.parametrize("start", [1, 40, 999])
def test_the_search_is_exact(peak, start):
    assert find_largest_count(peak, 1000, start, 2000) == max((n for n in range(1, 2001) if peak(n) <= 1000), default=0)


def test_a_model_larger_than_ram_for_a_gpu_that_is_not_here(save_config):
    model = save_config(hidden_size=32768, intermediate_size=131072, num_attention_heads=256, num_hidden_layers=8)
    code = (
        "import _lowtide_command as c; c.main(); print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    options = ["plan", model, "--device", "cuda", "--budget", "80GB", "--dtype", "bf16", "--seq", "4k", "--json"]
    process = subprocess.run([sys.executable, "-c", code, *options], capture_output=True, text=True, check=True)
    estimate, resident_kib = map(json.loads, process.stdout.splitlines())
    at_peak = estimate["report"]["devices"][0]["at_peak"]
    assert not estimate["fits"] and estimate["largest"]["batch"] == {"plain": 0, "checkpointing": 0, "lowtide": 0}
    assert at_peak["weights"] == pytest.approx(2 * estimate["parameters"]) and estimate["parameters"] > 1e11
    assert estimate["report"]["devices"][0]["offloaded_state"] == pytest.approx(2 * at_peak["weights"])
    assert resident_kib * 1024 < 2000 * MIB


def test_lora_and_a_gpus_kernels_change_the_estimate(plan, save_config):
    pytest.importorskip("peft")
    model, options = save_config("BertConfig"), "--budget min --batch 8 --device"
    cpu, gpu, lora = (plan(model, f"{options} {more}") for more in ("cpu", "cuda", "cuda --lora 4"))
    assert gpu["plain_peak"] < cpu["plain_peak"] - 4 * (8 * 4 * 512 * 512 * 4)  # each layer's attention scores
    assert lora["trained_parameters"] < gpu["trained_parameters"] / 10
    assert lora["optimizer_peak"] < gpu["optimizer_peak"] / 3


@pytest.mark.parametrize("options", ["cuda", "cuda --offload none", "cuda --accumulate 4 --host-limit 4MiB", "cpu"])
def test_the_recommended_budget_is_accepted(plan, save_config, options):
    model, options = save_config(num_hidden_layers=2, vocab_size=8192), f"--seq 256 --no-search --device {options}"
    refused = plan(model, f"{options} --budget 1MiB")
    assert not refused["fits"]
    assert plan(model, f"{options} --budget {refused['recommended_budget']}B")["fits"]


def test_no_plan_with_the_lowest_peak_is_faster_than_the_chosen_one(plan, save_config):
    report = plan(save_config(vocab_size=32768), "--seq 64 --budget min --device cuda --exact")["report"]
    (chosen,) = (point for point in report["tradeoff"] if point["chosen"])
    same_peak = [point for point in report["tradeoff"] if point["peak"] <= chosen["peak"]]
    assert chosen["extra_seconds"] == min(point["extra_seconds"] for point in same_peak)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8),
        ({"quant_method": "gptq", "bits": 3, "group_size": 64}, 3 + 19 / 64),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": {"num_bits": 8}}}}, 8),
        ({"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["layers"]}, 32),
    ],
)
def test_a_quantized_config_sizes_the_linear_layers(plan, save_config, quantization, bits):
    pytest.importorskip("peft")
    model = save_config(num_hidden_layers=1, quantization_config=quantization)
    estimate = plan(model, "--seq 64 --lora 4 --budget min --device cuda --exact")
    linear_count, weight_bytes = 4 * 128 * 128 + 3 * 128 * 512, estimate["report"]["devices"][0]["at_peak"]["weights"]
    assert weight_bytes == pytest.approx(
        4 * (estimate["parameters"] - linear_count) + linear_count * bits / 8, rel=1e-3
    )


@pytest.mark.parametrize("quantization", [{"quant_method": "other"}, {"quant_method": "gptq", "bits": "4"}, [4]])
def test_an_unknown_quantization_is_an_error(tmp_path, quantization, capsys):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": quantization}))
    assert main(["plan", str(tmp_path), "--lora", "--budget", "min"]) == 1
    assert "--quantize 4bit" in capsys.readouterr().err


def test_options_move_weights_gradients_and_state(plan, save_config):
    def get_persistent_bytes(options):
        estimate = plan(model, f"--batch 8 --seq 256 --budget 1GiB --device cuda --exact --no-search {options}")
        at_peak = estimate["report"]["devices"][0]["at_peak"]
        return [at_peak["weights"], at_peak["optimizer state"], estimate["host_bytes"]], at_peak["gradients"]

    model = save_config(num_hidden_layers=2)
    (weights, *_), gradients = get_persistent_bytes("--accumulate 2")
    assert gradients == pytest.approx(weights, rel=0.01)
    expected = {
        "": (1, 2, 0),
        "--optimizer adamw-8bit": (1, 0.51, 0),
        "--fsdp 4": (0.25, 0.5, 0),
        "--stream": (0, 0, 4),
    }
    for options, factors in expected.items():
        assert get_persistent_bytes(options)[0] == pytest.approx([weights * factor for factor in factors], rel=0.01)


def test_the_text_and_the_page_say_that_they_are_estimates(script_path, tmp_path, capsys):
    page = tmp_path / "plan.html"
    assert main(["plan", f"{script_path}:build", "--budget", "100 MB", "--device", "cpu", "--html", str(page)]) == 0
    for output in (capsys.readouterr().out, page.read_text("utf-8")):
        assert "Estimate: it fits in 95.4 MiB with lowtide" in output and "largest batch" in output
        assert "predicted" not in output and "building" not in output


@pytest.mark.parametrize("function", ["checkpointed", "nested"])
def test_a_models_own_checkpoints_and_the_nesting_of_its_inputs_change_nothing(plan, script_path, function):
    actual, expected = (
        plan(f"{script_path}:{name}", "--budget min --device cpu --dtype bf16") for name in (function, "build")
    )
    assert (actual["peak"], actual["plain_peak"]) == pytest.approx((expected["peak"], expected["plain_peak"]), rel=1e-3)


def test_bench_compares_a_users_own_model(script_path, capsys):
    assert (
        main(
            ["bench", f"{script_path}:build", "--batch", "64", "--exact", "--rounds", "1", "--device", "cpu", "--json"]
        )
        == 0
    )
    (rows,) = json.loads(capsys.readouterr().out).values()
    plain, checkpoint, _, fitted = rows[:4]
    assert fitted["budget"] == checkpoint["peak"] < plain["peak"] * 0.6 and fitted["peak"] < plain["peak"] * 0.6
    assert fitted["same_bits"] and fitted["seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("plan {script_path}:build --budget 24", 'Did you mean "24GiB"'),
        ("plan {script_path}:build --batch-size 0", "not a positive whole number"),
        ("plan {script_path}:build --seq 100000000000000000000", "--seq/--seq-len: the limit is 16,777,216"),
        ("plan {script_path}:build --lora 65k", "--lora: the limit is 65,536"),
        ("plan ~nouser/train.py:build", "no file ~nouser/train.py"),
        ("plan {script_path}:build --seq 8", "an argument called seq"),
        ("plan {script_path}:build --device tpu9", "not a device"),
        ("plan {script_path}:build --quantize nf4", "Add --lora"),
        ("plan {script_path}:build --quantize 3bit", "invalid choice"),
        ("plan {script_path}:build --stream --fsdp 2", "not allowed with"),
        ("plan {script_path}:build --stream --device cpu", "its own memory"),
        ("plan {script_path}:build --accumulate 2 --measure --device cpu", "does not support"),
        ("plan {script_path}:other", "no function other"),
        ("plan {script_path}:lossless", "no loss in it"),
        ("plan mine:build", "as in train.py:build"),
        ("plan {script_path}:build --budget=", "not a positive size"),
        ("plan {script_path}", "Name the function"),
        ("plan {script_path}:build --no-search --html {script_path}/page.html", "Cannot write"),
        ("bench {script_path}:other --device cpu", "no function other"),
        ("bench {script_path}:build --offload tape", "unknown"),
        ("", "choose a command"),
    ],
)
def test_an_error_is_one_line(arguments, cause, script_path, capsys):
    with pytest.raises(SystemExit) as exit_info:
        sys.exit(main(arguments.format(script_path=script_path).split()))
    output = capsys.readouterr()
    assert exit_info.value.code and not output.out and "Traceback" not in output.err
    assert cause in output.err.splitlines()[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_needs_a_size_and_cannot_be_measured(script_path, capsys):
    for command, cause in (("plan", "--budget 22GiB"), ("bench", "has no cuda")):
        assert main([command, f"{script_path}:build", "--device", "cuda"]) == 1
        assert cause in capsys.readouterr().err
