"""`lowtide plan` treats a config as data, and rejects a bad one in one line."""

import json
import sys

import pytest

from _lowtide_command import format_error, main
from lowtide.cli.config import read_config

transformers = pytest.importorskip("transformers")

LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 4, "vocab_size": 256}
HUB_KERNEL = "example/attention"


@pytest.fixture
def run_plan(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("LOWTIDE_TRACEBACK", raising=False)

    def run(overrides, *options, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | overrides), encoding)
        exit_code = main(["plan", str(tmp_path), "--json", "--no-search", "--exact", "--budget", "1GiB", *options])
        output = capsys.readouterr()
        return output.err.splitlines()[-1] if exit_code else json.loads(output.out)["plain_peak"]

    return run


@pytest.mark.parametrize(
    "overrides",
    [
        {"attn_implementation": "flash_attention_2"},
        {"attn_implementation": HUB_KERNEL},
        {"attn_implementation": {"": HUB_KERNEL}},
        {"_attn_implementation": HUB_KERNEL},
        {"_attn_implementation_internal": HUB_KERNEL},
        {"experts_implementation": "sonicmoe"},
        {"auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}},
    ],
)
def test_external_implementations_are_replaced_by_the_default(run_plan, overrides, monkeypatch):
    hub_kernels = "transformers.integrations.hub_kernels"
    monkeypatch.setattr(f"{hub_kernels}.get_kernel", lambda *_, **__: pytest.fail("loaded a kernel"), raising=False)
    assert run_plan(overrides) == pytest.approx(run_plan({}), abs=64)


def test_eager_attention_is_honoured(run_plan):
    assert run_plan({"attn_implementation": "eager"}) > run_plan({}) + 4 * 1024 * 1024 * 4


def test_sub_configs_are_sanitized(tmp_path):
    text_config = LLAMA | {"attn_implementation": HUB_KERNEL, "auto_map": {"AutoModel": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": text_config}))
    config = read_config(transformers, str(tmp_path))[0].text_config
    assert config.hidden_size == 64 and config._attn_implementation is None and not hasattr(config, "auto_map")


def test_an_infinite_value_survives(tmp_path):
    transformers.Mamba2Config().save_pretrained(tmp_path)
    assert read_config(transformers, str(tmp_path))[0].time_step_limit[1] == float("inf")


def test_a_config_saved_on_windows_is_read(run_plan):
    for encoding in ("utf-8-sig", "utf-16"):
        assert run_plan({}, encoding=encoding) == pytest.approx(run_plan({}), abs=64)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"num_hidden_layers": 100_000}, "num_hidden_layers=100000, but it must be from 0 to 1,024"),
        ({"num_hidden_layers": -1}, "num_hidden_layers=-1"),
        ({"model_type": "gpt2", "n_layer": 10**12}, "n_layer="),
        ({"model_type": "llava", "text_config": {"num_hidden_layers": 100_000}}, "num_hidden_layers=100000"),
        ({"model_type": "resnet", "depths": [1, 1, 100_000, 1]}, "depths=100000"),
        ({"model_type": "mixtral", "num_local_experts": 10**6}, "num_local_experts="),
        ({"num_labels": 10**9}, "num_labels="),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_key_value_heads": 0}, "the config of"),
        ({"vocab_size": 10**20}, "the config of"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "remote code"),
        ({"model_type": None}, "with a model_type"),
    ],
)
def test_a_bad_config_gives_a_one_line_error(run_plan, overrides, expected):
    message = run_plan(overrides)
    assert message.startswith("lowtide: error:") and expected in message and len(message) < 500


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_an_address_space_limit_is_named(run_plan):
    import resource

    import psutil

    run_plan({})  # imports need address space too
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (2 << 30), limits[1]))
    try:
        message = run_plan({"vocab_size": 1 << 24})
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert "4,096.0 MiB of address space" in message and "ulimit -v" in message


def test_a_native_stack_trace_is_left_out():
    error = TypeError("overflow\nException raised from unpack at numbers.h:1 (most recent call first):\nframe #0")
    assert format_error(error) == "TypeError: overflow"
