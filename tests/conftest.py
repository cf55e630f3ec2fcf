"""Tests that take `device` run on the CPU and on an accelerator: CUDA if there is one, else a simulated one."""

import contextlib
import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint as stock

torch.set_num_threads(1)  # on several, some of plain PyTorch's own kernels are not repeatable
CUDA = torch.cuda.is_available()
if CUDA:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
else:
    import simdev  # noqa: F401


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on CUDA where there is a GPU; scripts/test-gpu selects these")


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    cuda_directory = Path(__file__).parent / "cuda"
    for item in items:
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        if device == "accelerator" or "accelerator" in item.fixturenames or item.path.is_relative_to(cuda_directory):
            item.add_marker("gpu")


@pytest.fixture
def accelerator():
    gc.collect()  # other tests' garbage would count against a budget
    return torch.device("cuda" if CUDA else "sim", 0)


@pytest.fixture(params=["cpu", "accelerator"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("accelerator")


@pytest.fixture
def cached_casts(accelerator):
    with sys.modules["simdev.autocast"].caching() if accelerator.type == "sim" else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def assert_no_races(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    torch.manual_seed(0)
    yield
    if not CUDA:
        assert torch.sim.races() == []


@pytest.fixture(autouse=True, scope="module")
def freeze_gc():
    """Tests collect garbage before each memory reading. Freezing excludes torch's objects from those collections."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def torchs_default_device(accelerator):
    """Older versions of torch's checkpoint restore randomness on this device type alone."""
    previous = stock.DefaultDeviceType.get_device_type()
    stock.DefaultDeviceType.set_device_type(accelerator.type)
    yield
    stock.DefaultDeviceType.set_device_type(previous)
