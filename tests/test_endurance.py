"""Faulty disks, forks, concurrency and leaks. LOWTIDE_SOAK_STEPS sets the length of the soak test."""

import contextlib
import copy
import errno
import gc
import os
import random
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent import futures

import psutil
import pytest
import torch
from helpers import (
    MIB,
    Transformer,
    allocated,
    assert_identical,
    assert_same_as_plain,
    interpolate_budget,
    observe,
    tokens,
    train_step,
)
from torch import nn
from torch.utils.data import DataLoader

import lowtide
from lowtide import _torch, devices
from lowtide.memory.tracker import STORAGE_TRACKER
from lowtide.offload.disk import DiskBackend

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lists open files through /proc")


def create_model(device="cpu", **options):
    return Transformer(**{"depth": 2, "width": 32} | options).to(device)


def fit_with_disk(model):
    return lowtide.fit(model, "min", offload="disk", host_limit=0, exact=True)


def list_open_files(directory, pid="self"):
    """The status of each file in `directory` that a process has open, including unnamed ones."""
    found = []
    for entry in os.scandir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry).startswith(f"{directory}/"):
                found.append(os.stat(entry))
    return found


# ---- the device


@pytest.mark.parametrize("offload", [None, "host"])
def test_a_device_that_shrinks_after_plain_training_fitted(accelerator, offload):
    if accelerator.type != "sim":
        pytest.skip("needs a device whose size can be set")
    model, ids = Transformer(width=32).to(accelerator), tokens(accelerator, 4)
    sizes = [
        interpolate_budget(model, lambda: train_step(model, ids), fraction) for fraction in (8, 8, 8, 0.7, 0.5, 0.35, 8)
    ]
    expected = observe(model, lambda m: train_step(m, ids), 1)
    lowtide.fit(model, offload=offload, exact=True)
    try:
        for size in sizes:
            torch.sim.set_capacity(0, size)
            assert_identical(observe(model, lambda m: train_step(m, ids), 1), expected)
    finally:
        torch.sim.set_capacity(0, 0)


# ---- the disk


def raise_os_error(code):
    raise OSError(code, os.strerror(code))


def with_short_transfers(original):
    return lambda fd, buffers, offset: original(fd, [buffers[0][:5000]], offset)  # not even whole blocks


def without_direct_io(original):
    import fcntl

    return lambda fd, *rest: (
        raise_os_error(errno.EINVAL) if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT else original(fd, *rest)
    )


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("os.pwritev", with_short_transfers),
        ("os.preadv", with_short_transfers),
        ("os.pwritev", without_direct_io),
        ("fcntl.fcntl", lambda _: lambda *_: raise_os_error(errno.EINVAL)),
        ("os.posix_fallocate", lambda _: lambda *_: raise_os_error(errno.EOPNOTSUPP)),
    ],
    ids=["short writes", "short reads", "direct I/O fails", "no direct I/O", "no fallocate"],
)
def test_a_filesystem_with_missing_features_works(device, monkeypatch, name, wrap):
    module, function = name.split(".")
    monkeypatch.setattr(name, wrap(getattr(__import__(module), function)))
    ids = tokens(device, 4, 64)
    model = assert_same_as_plain(create_model(device), lambda m: train_step(m, ids), fit_with_disk, steps=2)
    assert lowtide.report(model).total.offloaded


@pytest.mark.parametrize(
    ("call", "error"), [("preadv", OSError(errno.EIO, "bad")), ("preadv", MemoryError()), ("pwritev", MemoryError())]
)
def test_a_transfer_that_fails_at_any_point_is_an_error_and_the_next_step_is_right(device, monkeypatch, call, error):
    model, ids, original, countdown = create_model(device), tokens(device, 4, 64), getattr(os, call), [-1]
    expected = observe(model, lambda m: train_step(m, ids), 1)

    def transfer(*args):
        countdown[0] -= 1
        if countdown[0] == 0:
            raise copy.copy(error)
        return original(*args)

    monkeypatch.setattr(os, call, transfer)
    gc.collect()
    live = STORAGE_TRACKER[device].live
    observe(fit_with_disk(model), lambda m: train_step(m, ids), 2)
    for countdown[0] in (1, 2, 4):
        with pytest.raises(lowtide.LowtideError if isinstance(error, OSError) else MemoryError):
            train_step(model, ids)
        assert_identical(observe(model, lambda m: train_step(m, ids), 1), expected)
    gc.collect()
    assert device.type != "cpu" or STORAGE_TRACKER[device].live <= live  # a device thread frees asynchronously


def test_a_margin_of_the_disk_stays_free(tmp_path, monkeypatch):
    backend, storage = DiskBackend(tmp_path), torch.ones(MIB).untyped_storage()
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((4096, 4096, 100_000, 5000, 5000, 0, 0, 0, 0, 0)))
    assert backend.put(storage) is None


def test_the_directory_may_be_removed_mid_run(tmp_path):
    def step(model):
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "scratch").rmdir()
        return train_step(model, tokens("cpu", 4, 64))

    assert_same_as_plain(
        create_model(),
        step,
        lambda m: lowtide.fit(m, "min", offload="disk", offload_dir=tmp_path / "scratch", exact=True),
    )


def test_a_copy_keeps_its_memory_when_nobody_waits_for_it(tmp_path, monkeypatch):
    backend, expected, may_read, original = DiskBackend(tmp_path), torch.rand(MIB), threading.Event(), os.preadv
    handle = backend.put(expected.untyped_storage())
    monkeypatch.setattr(os, "preadv", lambda *args: may_read.wait(60) and original(*args))
    storage = torch.multiprocessing.reductions.StorageWeakRef(handle.fetch())
    handle._job = None  # as after Ctrl-C
    survived = not storage.expired()
    may_read.set()
    fetched = handle.fetch()
    handle.wait()
    assert survived and torch.equal(_torch.as_bytes(fetched), expected.view(torch.uint8))


def test_the_file_is_private_and_does_not_outlive_a_killed_process(tmp_path):
    program = f"""
import os, lowtide, helpers
os.umask(0)
model, ids = helpers.Transformer(2, 32), helpers.tokens("cpu")
loss = lowtide.fit(model, "min", offload="disk", offload_dir={str(tmp_path / "new")!r}, exact=True)(ids, ids)
loss.backward(retain_graph=True)
print(flush=True)
input()
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program], env=env, stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        files = list_open_files(tmp_path / "new", child.pid)
        child.kill()
    assert [(stat.S_IMODE(file.st_mode), file.st_nlink, file.st_size > 0) for file in files] == [(0o600, 0, True)]
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700 and not list((tmp_path / "new").iterdir())


# ---- Ctrl-C


@pytest.mark.parametrize("exact", [True, False], ids=["untiled", "tiled"])
def test_ctrl_c_anywhere_in_lowtide_arrives_and_the_next_step_is_right(exact):
    def step_with_ctrl_c(call_index):
        calls = 0

        def count(frame, event, _):
            nonlocal calls
            if event == "call" and frame.f_globals.get("__name__", "").startswith("lowtide."):
                calls += frame.f_code.co_name in ("__enter__", "__exit__", "__del__", "_remove")
                if calls == call_index:
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGINT)

        sys.setprofile(count)
        try:
            train_step(model, ids)
        finally:
            sys.setprofile(None)
        if 0 < call_index <= calls:
            time.sleep(5)  # the deferred KeyboardInterrupt is pending
        return calls

    model, ids = create_model(depth=1, vocabulary=256 if exact else 2048), tokens("cpu", 4, 64)
    lowtide.fit(model, "min", offload=None, exact=exact)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        observe(model, lambda m: train_step(m, ids), 3)
        expected, calls = observe(model, lambda m: train_step(m, ids), 1), step_with_ctrl_c(-1)
        for call_index in random.Random(0).sample(range(calls // 10, calls * 9 // 10), 25):
            with pytest.raises(KeyboardInterrupt):
                step_with_ctrl_c(call_index)
            assert_identical(observe(model, lambda m: train_step(m, ids), 1), expected)
    finally:
        signal.signal(signal.SIGINT, previous)


# ---- concurrency


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_loader_workers_forked_between_forward_and_backward(tmp_path):
    def collate(rows):
        gc.collect()
        return torch.stack(rows), len(list_open_files(tmp_path))

    def step(model):
        model.zero_grad()
        loss = model(ids, ids)
        loader = DataLoader(list(ids), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=60)
        for batch, files in loader:
            assert not files
            loss = loss + model(batch, batch)
        loss.backward()
        return loss

    ids = tokens("cpu", 4, 64)
    assert_same_as_plain(create_model(), step, fit_with_disk, steps=2)


@pytest.mark.parametrize("offload", [None, "disk"])
def test_a_generator_a_critic_and_a_teacher_in_one_step(device, offload):
    def create_mlp():
        return nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1))))

    def step(models):
        generator, critic, teacher = models
        tolerance = torch.randn(256, 64).to(device)
        fake = generator(tolerance)
        models.zero_grad()
        (critic(fake.detach()).mean() - critic(tolerance).mean()).backward()
        torch.optim.SGD(critic.parameters(), 0.1).step()
        loss = (fake - teacher(tolerance).detach()).square().mean() - critic(fake).mean()
        loss.backward()
        torch.optim.SGD(generator.parameters(), 0.1).step()
        return loss

    def fit_each(models):
        return nn.ModuleList(lowtide.fit(model, "min", offload=offload, exact=True) for model in models)

    assert_same_as_plain(nn.ModuleList(create_mlp() for _ in range(3)).to(device), step, fit_each)


@pytest.mark.parametrize("shared", [False, True], ids=["a model each", "one model"])
def test_two_threads_offload_at_once(device, shared):
    if device.type == "sim":
        pytest.skip("the simulator's lock can deadlock with the GIL when two threads use it")

    def compute_gradients(model, length):
        ids = tokens(device, 4, length)
        return [torch.autograd.grad(model(ids, ids), list(model.parameters())) for _ in range(6)]

    first = create_model(device, dropout=0)
    jobs = [(first, 64), (first if shared else create_model(device, dropout=0), 48)]
    expected = [compute_gradients(*job) for job in jobs]
    for model, _ in jobs:
        fit_with_disk(model)
    with futures.ThreadPoolExecutor(2) as pool:
        actual = [job.result(120) for job in [pool.submit(compute_gradients, *job) for job in jobs]]
    for actual_gradients, expected_gradients in zip(actual, expected):
        assert_identical(sum(actual_gradients, ()), sum(expected_gradients, ()))


# ---- leaks


@pytest.mark.parametrize(("device_kind", "offload", "tiled"), [("cpu", "disk", False), ("accelerator", "host", True)])
def test_a_long_run_does_not_leak(request, tmp_path, device_kind, offload, tiled):
    device = torch.device("cpu") if device_kind == "cpu" else request.getfixturevalue(device_kind)
    steps, rng = int(os.environ.get("LOWTIDE_SOAK_STEPS", "300")), random.Random(0)
    model = lowtide.fit(
        create_model(device, depth=1, vocabulary=2048 if tiled else 256), "min", offload=offload, exact=not tiled
    )
    optimizer, process = torch.optim.AdamW(model.parameters()), psutil.Process()

    def run(count):
        for index in range(count):
            ids = tokens(device, 4, rng.randrange(32, 97))
            if index % 7 == 3:
                model(ids, ids)  # abandoned
            if index % 10 == 5:
                with torch.no_grad():
                    model.eval()(ids, ids)
                model.train()
            assert train_step(model, ids).isfinite()
            optimizer.step()
        del ids
        gc.collect()
        time.sleep(0.05)  # for samplers to end
        return {
            "device": STORAGE_TRACKER[device].live if device_kind == "cpu" else allocated(device),
            "host": devices.get_heap_bytes(),
            "objects": len(gc.get_objects()),
            "disk": sum(file.st_size for file in list_open_files(tmp_path)),
            "threads": threading.active_count(),
            "files": process.num_fds(),
        }

    train_step(model, tokens(device, 4, 96))
    early, late = run(steps // 2), run(steps // 2)
    assert ("tiled" in str(lowtide.report(model))) == tiled
    print(early, late)
    tolerance = {"host": 2 * MIB, "objects": early["objects"] // 20, "disk": early["disk"] // 4}
    assert all(late[name] <= early[name] + tolerance.get(name, 0) for name in early), (early, late)
