"""Offload backends return the bytes that they were given, and free their space."""

import contextlib
import errno
import itertools
import math
import os
import random
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    assert_identical,
    assert_same_as_plain,
    interpolate_budget,
    measure_allocator_peak,
    observe,
    saved,
    tokens,
    train_step,
)

import lowtide
from lowtide import _torch, devices
from lowtide.offload.bandwidth import Bandwidth, measure_bandwidth
from lowtide.offload.disk import DiskBackend
from lowtide.offload.host import HostBackend


@pytest.mark.parametrize("kind", ["host", "unpinned", "disk", "disk from the cpu"])
def test_any_sizes_in_any_order(kind, accelerator, tmp_path):
    device = "cpu" if "cpu" in kind else accelerator
    backend = DiskBackend(tmp_path) if "disk" in kind else HostBackend(accelerator, 12 * MIB, pin=kind == "host")
    rng, stored = random.Random(0), []
    for _ in range(150):
        if len(stored) < 4 and rng.random() < 0.6:
            size = rng.choice([1, 63, 4095, 4096, 4097, 100_001, MIB, 2 * MIB + 7])
            expected = torch.randint(256, (size,), dtype=torch.uint8)
            stored.append((backend.put(expected.to(device, copy=True).untyped_storage()), expected))
        elif stored:
            handle, expected = stored.pop(rng.randrange(len(stored)))
            for _ in range(rng.randrange(3)):  # with 0, the handle is deleted while its offload is in flight
                storage = handle.fetch()
                handle.wait()
                assert torch.equal(_torch.as_bytes(storage).cpu(), expected)
    assert backend.size <= 20 * MIB


@pytest.mark.parametrize("sizes", [[17 * MIB + 1], [3 * MIB + 5] * 9, [20_001] * 40, [70_000, MIB + 3, 33_333] * 3])
@pytest.mark.parametrize("kind", ["host", "disk"])
def test_backend_size_is_close_to_its_peak_usage(accelerator, tmp_path, kind, sizes):
    backend, device = (
        (HostBackend(accelerator, 1 << 30), accelerator) if kind == "host" else (DiskBackend(tmp_path), "cpu")
    )
    handles, peak_bytes = {}, 0
    for scale in (0.3, 1, 0.55, 1.2):  # each round replaces the handles one by one, which fragments the space
        for index, size in enumerate(sizes):
            handles.pop(index, None)
            storage = torch.empty(int(size * scale), dtype=torch.uint8, device=device).untyped_storage()
            handles[index] = backend.put(storage), storage.nbytes()
            peak_bytes = max(peak_bytes, sum(nbytes for _, nbytes in handles.values()))
    assert all(handle for handle, _ in handles.values()) and backend.size <= 1.05 * peak_bytes


@pytest.mark.parametrize("width", [24, 72])
@pytest.mark.parametrize("entry_point", ["fit", "OffloadActivations"])
def test_host_memory_is_close_to_the_bytes_offloaded(accelerator, monkeypatch, entry_point, width):
    pinned, handle_bytes, peak_bytes, empty, put = [], weakref.WeakKeyDictionary(), [0], torch.empty, HostBackend.put

    def record_pinned(*args, **options):
        tensor = empty(*args, **options)
        if options.get("pin_memory"):
            pinned.append(1 << (tensor.nbytes - 1).bit_length())  # as CUDA's allocator rounds it
        return tensor

    def record_put(backend, storage):
        handle_bytes[handle := put(backend, storage)] = storage.nbytes()
        peak_bytes[0] = max(peak_bytes[0], sum(handle_bytes.values()))
        return handle

    monkeypatch.setattr(torch, "empty", record_pinned)
    monkeypatch.setattr(HostBackend, "put", record_put)
    model, context = Transformer(3, width).to(accelerator), contextlib.nullcontext()
    if entry_point == "fit":
        lowtide.fit(model, "min", offload="host", exact=True)
    else:
        context = lowtide.OffloadActivations()
    for length in (37, 37, 101, 64, 101):
        with context:
            train_step(model, tokens(accelerator, 7, length))
    assert MIB // 4 < peak_bytes[0] <= sum(pinned) <= 1.05 * peak_bytes[0]


def test_a_host_that_cannot_pin_more_is_full(accelerator, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise RuntimeError("CUDA error: out of memory")

    backend, storage = HostBackend(accelerator, 1 << 30), torch.ones(MIB, device=accelerator).untyped_storage()
    monkeypatch.setattr(torch, "empty", raise_out_of_memory)
    assert backend.put(storage) is None and backend.get_capacity() == 0


def test_a_full_host_backend_returns_none(accelerator):
    backend, tensor = HostBackend(accelerator, MIB), torch.empty(600_000, dtype=torch.uint8, device=accelerator)
    first = backend.put(tensor.untyped_storage())
    assert first and backend.put(tensor.untyped_storage()) is None
    del first
    assert backend.put(tensor.untyped_storage())


def fail_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_training_continues_when_the_disk_is_full(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", fail_with(errno.ENOSPC), raising=False)
    ids = tokens("cpu")
    assert_same_as_plain(Transformer(), lambda m: train_step(m, ids), lambda m: lowtide.fit(m, "18MiB", offload="disk"))


@pytest.mark.parametrize("entry_point", ["fit", "OffloadActivations"])
def test_training_continues_when_writes_fail(device, monkeypatch, entry_point):
    model, ids, real_write, writes = Transformer(2, 32).to(device), tokens(device, 4, 64), os.pwritev, itertools.count()
    expected, context = observe(model, lambda m: train_step(m, ids), 1), contextlib.nullcontext()
    if entry_point == "fit":
        lowtide.fit(model, "min", offload="disk", host_limit=0, exact=True)
    else:
        context = lowtide.OffloadActivations(offload="disk", host_limit=0)

    def step(model):
        model.zero_grad()
        with context:
            loss = model(ids, ids)
        loss.backward()
        return loss

    def check_step(period):
        monkeypatch.setattr(
            os, "pwritev", lambda *a: (real_write if next(writes) % period else fail_with(errno.EIO))(*a)
        )
        assert_identical(observe(model, step, 1), expected)

    next(writes)
    check_step(math.inf), check_step(math.inf)
    for period in (3, 1):
        with pytest.warns(UserWarning, match=r"Offloading to .* failed"):
            check_step(period)
    assert entry_point == "fit" or context.copied < 16 << 10  # a storage smaller than a page needs no write
    check_step(math.inf)
    assert saved(model).offloaded if entry_point == "fit" else context.copied


@pytest.mark.filterwarnings("error:.*over its budget", "ignore:.*Offloading to")
def test_the_budget_holds_when_the_disk_stops_working(accelerator, monkeypatch):
    model, ids = Transformer(4, 32).to(accelerator), tokens(accelerator, 4)
    expected = observe(model, lambda m: train_step(m, ids), 1)
    budget = interpolate_budget(model, lambda: train_step(model, ids), 0.5)
    monkeypatch.setattr(
        "lowtide.offload.manager.measure_bandwidth",
        lambda *args: measure_bandwidth(*args) and Bandwidth(1e-12, 0, args[2]),
    )
    lowtide.fit(model, budget, offload="disk", host_limit=0, exact=True)
    observe(model, lambda m: train_step(m, ids), 2)
    assert saved(model).offloaded
    monkeypatch.setattr(os, "pwritev", fail_with(errno.ENOSPC))
    for _ in range(2):
        assert measure_allocator_peak(accelerator, lambda: train_step(model, ids)) <= budget
    assert not saved(model).offloaded
    assert_identical(observe(model, lambda m: train_step(m, ids), 1), expected)


def test_a_failed_writeback_is_detected(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.fcntl", fail_with(errno.EINVAL))
    monkeypatch.setattr(os, "fsync", fail_with(errno.EIO))
    storage = torch.ones(MIB).untyped_storage()
    handle = DiskBackend(tmp_path).put(storage)
    with pytest.warns(UserWarning, match="failed"):
        assert handle.fetch() is storage


def test_a_short_read_is_an_error(monkeypatch):
    model, ids = lowtide.fit(Transformer(2), "min", offload="disk", exact=True), tokens("cpu")
    for _ in range(2):
        train_step(model, ids)
    with monkeypatch.context() as patch, pytest.raises(lowtide.LowtideError, match=r"Offloading to .* failed"):
        patch.setattr(os, "preadv", lambda *_: 0)
        train_step(model, ids)
    assert train_step(model, ids).isfinite()


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_fork_waits_for_the_transfer_in_flight(tmp_path, monkeypatch):
    has_started, events = threading.Event(), []

    def write(_, buffers, __):
        has_started.set()
        time.sleep(0.1)
        events.append("written")
        return len(buffers[0])

    monkeypatch.setattr(os, "pwritev", write)
    handle = DiskBackend(tmp_path).put(torch.ones(MIB).untyped_storage())
    has_started.wait()
    if not (child := os.fork()):
        os._exit(len(events))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1 and handle


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a directory in RAM")
def test_a_directory_in_ram_raises_on_the_cpu():
    with pytest.raises(lowtide.LowtideError, match="kept in RAM"):
        train_step(lowtide.fit(Transformer(), offload="disk", offload_dir="/dev/shm"), tokens("cpu"))


def test_a_control_group_limits_available_memory(tmp_path):
    files = {
        "proc/self/cgroup": "0::/jobs/one\n",
        "sys/fs/cgroup/jobs/one/memory.max": "max\n",
        "sys/fs/cgroup/jobs/memory.max": "1000\n",
        "sys/fs/cgroup/jobs/memory.current": "700\n",
        "sys/fs/cgroup/jobs/memory.stat": "anon 500\ninactive_file 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices._get_cgroup_limits(tmp_path) == [(500, 1000)]
