"""Pretrained models: the same bits, and the budget as the operating system measures it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import MIB, assert_same_as_plain, saved

import lowtide

transformers = pytest.importorskip("transformers")
ROOT = Path(__file__).parent.parent


def create_text(length=48):
    ids = torch.randint(1000, (2, length))
    return {"input_ids": ids, "labels": ids}


def create_images():
    return {"pixel_values": torch.randn(2, 3, 96, 96), "labels": torch.tensor([1, 2])}


def create_speech():
    return {"input_values": torch.randn(2, 12000), "labels": torch.randint(5, 30, (2, 6))}


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", create_text),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", create_text),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", create_text),
    "microsoft/resnet-50": ("AutoModelForImageClassification", create_images),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", create_speech),  # skips layers at random
}


@pytest.mark.parametrize("name", MODELS)
def test_same_bits_between_the_lowest_peak_and_plain(name):
    auto, batch = MODELS[name]
    model = (
        getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).train()
    )  # bfloat16 is slow on some CPUs
    model.config.apply_spec_augment = False  # it draws from numpy's generator
    inputs = batch()

    def step(model):  # gradients accumulate
        loss = model(**inputs).loss
        loss.backward()
        return loss

    lowest = assert_same_as_plain(model, step, lambda m: lowtide.fit(m, "min", exact=True), steps=2)
    assert saved(lowest).recomputed > 4 * saved(lowest).kept
    device_report = lowtide.report(lowest).devices[0]
    del lowest
    model.zero_grad()
    assert_same_as_plain(
        model, step, lambda m: lowtide.fit(m, (device_report.plain + device_report.predicted) // 2, offload="disk")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("offload", [None, "disk"])
def test_the_resident_set_stays_within_the_budget(offload):
    budget = 420 * MIB  # plain training takes over twice this
    job = json.dumps(["peak", "unet", ["lowtide", budget, offload], 2])
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-m", "benchmarks.worker", job]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert 0.8 * budget < json.loads(process.stdout)["peak"] <= 1.03 * budget + 24 * MIB


def test_the_example_reaches_one_loss_three_ways():
    command = [sys.executable, ROOT / "examples/finetune.py", "--steps", "3", "--batch", "1", "--length", "32"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [line.split("│") for line in output.splitlines() if line.startswith("│")]
    assert [row[1].strip() for row in rows] == ["plain", "checkpointed", "lowtide"]
    assert len({row[4] for row in rows}) == 1
