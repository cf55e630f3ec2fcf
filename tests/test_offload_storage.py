"""The states of an offloaded storage, the transfer queue, the pinned pool, and their profiler ranges."""

import errno
import mmap
import os

import pytest
import torch
from helpers import MIB, assert_identical
from torch import nn

import lowtide
from lowtide import _torch
from lowtide.offload.host import HostBackend
from lowtide.offload.manager import OffloadManager, OffloadSettings
from lowtide.offload.pinned import PinnedPool
from lowtide.offload.storage import OffloadedStorage, OffloadState, TransferQueue


def create_bytes(device, nbytes=100_001):
    return torch.randint(256, (nbytes,), dtype=torch.uint8).to(device)


def start_offload(tensor, backend="host"):
    storage = OffloadedStorage(0, tensor.untyped_storage())
    assert storage.offload(OffloadManager(OffloadSettings.parse(backend, None, 0 if backend == "disk" else None)), None)
    return storage


@pytest.mark.parametrize("backend", ["host", "disk"])
def test_a_round_trip_passes_through_every_state(accelerator, backend):
    expected = create_bytes(accelerator)
    storage = start_offload(expected.clone(), backend)
    states = [storage.state.name]
    for transition in (storage.wait, storage.release, lambda: storage.prefetch(None), storage.wait):
        transition()
        states.append(storage.state.name)
        assert (storage.data is None) == (storage.state is OffloadState.OFFLOADED)
    assert states == ["OFFLOADING", "MIRRORED", "OFFLOADED", "PREFETCHING", "MIRRORED"]
    assert_identical([_torch.as_bytes(storage.data)], [expected])


def test_a_failed_write_leaves_the_storage_resident(device, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.EIO, "I/O error")

    monkeypatch.setattr(os, "pwritev", fail_write)
    storage = start_offload(tensor := create_bytes(device), "disk")
    with pytest.warns(UserWarning, match="failed"):
        storage.release()
    assert (storage.state, storage.handle) == (OffloadState.RESIDENT, None) and storage.data is tensor.untyped_storage()


def test_the_queue_releases_in_order_and_does_not_own_its_storages(accelerator):
    queue, storages = TransferQueue(), [start_offload(create_bytes(accelerator, 1000)) for _ in range(3)]
    for index in (0, 1, 2, 0):
        queue.push(storages[index])
    assert [queue.exceeds(*limits) for limits in ((3, 2000), (2, 2000), (3, 1999))] == [False, True, True]
    storages[1] = None
    assert [queue.release_oldest() for _ in range(len(queue.pending))] == storages
    assert storages[0].state is storages[2].state is OffloadState.OFFLOADED


def test_an_offload_into_reused_memory_waits_for_its_last_fetch(accelerator):
    backend, tensors, fetched = HostBackend(accelerator, MIB), [create_bytes(accelerator, MIB) for _ in range(3)], []
    side_stream = _torch.create_stream(accelerator)
    for tensor in tensors:
        handle = backend.put(tensor.untyped_storage())
        handle.wait()
        with _torch.on_stream(side_stream):  # so that the current stream is not ordered after the fetch
            fetched.append(handle.fetch())
            del handle
    side_stream.synchronize()
    assert_identical([_torch.as_bytes(storage) for storage in fetched], tensors)


def test_a_page_aligned_pool_reuses_fragmented_memory():
    pool, page = PinnedPool(pin=False, page_aligned=True), mmap.PAGESIZE
    pool.allocate(8 * page)
    buffers = [pool.allocate(2 * page - 1) for _ in range(4)]
    del buffers[::2]
    segments = pool.allocate(3 * page + 1).segments
    assert [(segment.data_ptr() % page, len(segment)) for segment in segments] == [(0, 2 * page), (0, page + 1)]
    assert pool.size == 8 * page


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_profile_shows_offloads_and_prefetches(accelerator, is_streamed):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)), torch.randn(64, 64).to(accelerator)
    model = lowtide.fit(model, stream_to=accelerator) if is_streamed else model.to(accelerator)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        with lowtide.OffloadActivations(offload=None if is_streamed else "host"):
            loss = model(x).sum()
        loss.backward()
    assert {"lowtide::offload", "lowtide::prefetch"} <= {event.name for event in profile.events()}
