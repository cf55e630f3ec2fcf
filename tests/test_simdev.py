"""The simulated accelerator catches the faults that other tests rely on it to catch."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("a process can have only one kind of accelerator", allow_module_level=True)

import simdev

SIM = torch.device("sim:0")
streams = getattr(torch, "accelerator", torch.sim)


@contextlib.contextmanager
def on_stream(stream):
    previous = streams.current_stream(SIM)
    streams.set_stream(stream)
    try:
        yield
    finally:
        streams.set_stream(previous)


def pinned_zeros(size):
    return torch.zeros(size, pin_memory=True)


def run_variant(variable, code):
    """A process registers the device once, so a variant needs a new one."""
    env = {**os.environ, "SIMDEV_MINIMAL": "0", "SIMDEV_LAZY": "0", variable: "1"}
    script = "import pytest, simdev, torch\n" + textwrap.dedent(code)
    subprocess.run([sys.executable, "-c", script], cwd=Path(simdev.__file__).parents[1], env=env, check=True)


def test_unordered_side_stream_copy_is_a_race():
    source, host, side = torch.ones(8, device=SIM), pinned_zeros(8), torch.Stream(SIM)
    with on_stream(side):
        host.copy_(source, non_blocking=True)
    side.synchronize()
    (race,) = torch.sim.races()
    assert "copy_" in race and "not ordered after a write" in race


def test_ordered_copy_is_no_race_and_completes_only_when_awaited():
    source, host, side = torch.ones(8, device=SIM), pinned_zeros(8), torch.Stream(SIM)
    side.wait_stream(streams.current_stream(SIM))
    with on_stream(side):
        host.copy_(source, non_blocking=True)
    assert host.sum() == 0
    side.synchronize()
    assert host.sum() == 8
    del source
    assert torch.sim.races() == []


@pytest.mark.parametrize("recorded", [False, True])
def test_free_during_a_copy_needs_record_stream(recorded):
    source, host, side = torch.ones(8, device=SIM), pinned_zeros(8), torch.Stream(SIM)
    side.wait_stream(streams.current_stream(SIM))
    with on_stream(side):
        host.copy_(source, non_blocking=True)
    if recorded:
        source.record_stream(side)
    del source
    side.synchronize()
    assert len(torch.sim.races()) == (0 if recorded else 1)
    assert host.eq(1).all() if recorded else host.isnan().all()


def test_capacity_gives_an_out_of_memory_error():
    torch.sim.set_capacity(3, torch.sim.memory_allocated(3) + 1000)
    try:
        held = torch.empty(1000, dtype=torch.uint8, device="sim:3")
        with pytest.raises(torch.cuda.OutOfMemoryError):  # one class for all devices
            held.new_empty(1)
        del held
        torch.empty(1000, dtype=torch.uint8, device="sim:3")
    finally:
        torch.sim.set_capacity(3, 0)


def test_current_and_peak_bytes():
    before = torch.sim.memory_allocated(3)
    torch.sim.reset_peak_memory_stats(3)
    held = torch.empty(100, dtype=torch.uint8, device="sim:3")
    held.new_empty(50)
    assert torch.sim.memory_allocated("sim:3") == before + 100
    assert torch.sim.max_memory_allocated(held.device) == before + 150
    with torch.sim.device(3):
        torch.sim.reset_peak_memory_stats()
        assert torch.sim.max_memory_allocated() == before + 100


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch.accelerator has no memory statistics")
def test_accelerator_statistics():
    held = torch.empty(100, dtype=torch.uint8, device="sim:3")
    torch.accelerator.reset_accumulated_memory_stats(3)
    for _ in range(3):
        held.new_empty(50)
    stats = torch.accelerator.memory_stats(3)
    assert stats["allocated_bytes.all.allocated"] == 150
    assert stats["allocated_bytes.all.current"] == torch.sim.memory_allocated(3)
    assert stats["allocated_bytes.all.peak"] == torch.sim.max_memory_allocated(3)


def test_generators_are_apart_from_the_cpus():
    torch.manual_seed(1)
    generator = torch.Generator(SIM).manual_seed(1)
    drawn = torch.rand(4, device=SIM).cpu()
    assert torch.equal(drawn, torch.rand(4, device=SIM, generator=generator).cpu())
    assert torch.equal(drawn, torch.rand(4))


def test_autocast():
    matrix = torch.ones(2, 2, device=SIM)
    with torch.autocast("sim", torch.bfloat16):
        assert (matrix @ matrix).dtype == torch.bfloat16


def test_minimal_variant():
    run_variant(
        "SIMDEV_MINIMAL",
        """
        weight = torch.ones(8, device="sim", requires_grad=True)
        assert torch.sim.memory_allocated() == 32
        (weight * weight).sum().backward()
        assert weight.grad.tolist() == [2] * 8
        pytest.raises(RuntimeError, lambda: torch.Stream("sim"))
        pytest.raises(RuntimeError, lambda: torch.Event("sim").record())
        pytest.raises(RuntimeError, lambda: torch.empty(1, pin_memory=True))
        pytest.raises(AssertionError, lambda: torch.autocast("sim"))
        pytest.raises((AttributeError, RuntimeError), lambda: torch.accelerator.memory_stats())
        """,
    )


def test_lazy_variant():
    run_variant(
        "SIMDEV_LAZY",
        """
        torch.manual_seed(0)
        assert torch.sim.memory_allocated() == 0
        assert not torch.sim.is_initialized() and not torch.sim._initialized
        torch.empty(1, device="sim")
        assert torch.sim.is_initialized() and torch.sim._initialized
        """,
    )
