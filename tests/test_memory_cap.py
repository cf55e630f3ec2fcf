"""Limits that the system enforces, with the C allocator's default settings."""

import json
import os
import subprocess
import sys

import capped
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


def run_capped(*arguments):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, capped.__file__, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)


@pytest.fixture(scope="module")
def plain():
    return list(capped.generate_losses(capped.create_model()))


@pytest.mark.parametrize("kind", ["AS", "DATA"])
def test_defaults_train_where_plain_training_runs_out_of_memory(kind, plain):
    assert "can't allocate memory" in run_capped(kind, "110").stderr
    fitted = run_capped(kind, "110", "{}")
    assert fitted.returncode == 0, fitted.stderr
    assert json.loads(fitted.stdout) == plain


def test_training_continues_when_the_file_cannot_grow(plain, tmp_path):
    options = {"budget": "60MiB", "offload": "disk", "offload_dir": str(tmp_path), "exact": True}
    fitted = run_capped("FSIZE", "4", json.dumps(options))
    assert fitted.returncode == 0, fitted.stderr
    assert json.loads(fitted.stdout) == plain
