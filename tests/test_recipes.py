"""The examples of docs/recipes.md run. They get their own process, since Liger patches transformers' classes."""

import importlib.util
import os
import subprocess
import sys

import pytest
from test_docs import ROOT, extract_examples


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["bitsandbytes", "peft"])), reason="needs bitsandbytes, peft")
def test_recipes_run():
    command = [sys.executable, "-c", extract_examples(ROOT / "docs/recipes.md")]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "What fills the peak" in process.stdout
