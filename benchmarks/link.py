"""Each offload backend's bandwidth relative to raw transfers, and its space overhead."""

from __future__ import annotations

import argparse
import collections
import fcntl
import itertools
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import platformdirs
import torch
from rich.console import Console
from rich.table import Table

from lowtide import devices
from lowtide.offload.base import OffloadBackend
from lowtide.offload.disk import DiskBackend
from lowtide.offload.host import HostBackend
from lowtide.sizes import MIB, format_size

#: What a Llama layer saves for each token, in units of its width: norms' inputs and statistics, attention, the MLP.
LAYER = (2, 1, 1, 0.002, 1, 0.25, 0.25, 1, 0.016, 2, 1, 1, 0.002, 3.5, 3.5, 3.5, 3.5)
BLOCK_BYTES = 64 * MIB  # of the raw transfers: large and sequential, for the highest bandwidth
PREFETCH_COUNT = 3  # fetches in flight
Rates = tuple[float, float]  # bytes per second, out and in


def measure_rate(nbytes: int, device: torch.device, action: Callable[[], object]) -> float:
    devices.synchronize(device)
    start = time.perf_counter()
    action()
    devices.synchronize(device)
    return nbytes / (time.perf_counter() - start)


def create_raw_disk_benchmark(directory: Path, memory: memoryview) -> Callable[[], Rates]:
    """Sequential direct I/O on memory that is already paged in, with none of lowtide's code."""
    nbytes = len(memory)
    file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
    fcntl.fcntl(file, *((fcntl.F_SETFL, os.O_DIRECT) if hasattr(os, "O_DIRECT") else (fcntl.F_NOCACHE, 1)))

    def transfer_all(transfer: Callable[..., int]) -> None:
        for start in range(0, nbytes, BLOCK_BYTES):
            assert transfer(file.fileno(), [memory[start : start + BLOCK_BYTES]], start) == BLOCK_BYTES

    return lambda: tuple(
        measure_rate(nbytes, devices.CPU, lambda direction=direction: transfer_all(direction))
        for direction in (os.pwritev, os.preadv)
    )


def create_raw_host_benchmark(device: torch.device, nbytes: int) -> Callable[[], Rates]:
    """One copy between the device and one pinned tensor."""
    nbytes = min(nbytes, 16 * BLOCK_BYTES)
    device_tensor = torch.ones(nbytes, dtype=torch.uint8, device=device)
    host_tensor = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    return lambda: (
        measure_rate(nbytes, device, lambda: host_tensor.copy_(device_tensor, non_blocking=True)),
        measure_rate(nbytes, device, lambda: device_tensor.copy_(host_tensor, non_blocking=True)),
    )


def measure_backend(backend: OffloadBackend, tensors: list[torch.Tensor]) -> Rates:
    """Offloads in order and fetches in reverse, as in a step. Each fetch allocates its tensor."""
    nbytes, device, handles = sum(tensor.nbytes for tensor in tensors), tensors[0].device, []

    def offload_all() -> None:
        handles.extend(backend.put(tensor.untyped_storage()) for tensor in tensors)
        if not all(handles):
            raise SystemExit(f"The backend has no space for {format_size(nbytes)}. Pass fewer --layers.")
        for handle in handles:
            handle.wait()

    def fetch_all() -> None:
        in_flight = collections.deque()
        while handles or in_flight:
            while handles and len(in_flight) < PREFETCH_COUNT:
                in_flight.append((handles[-1].fetch(), handles.pop()))
            in_flight.popleft()[1].wait()

    return measure_rate(nbytes, device, offload_all), measure_rate(nbytes, device, fetch_all)


def compare_rates(
    name: str, backend: OffloadBackend, raw: Callable[[], Rates], tensors: list[torch.Tensor], rounds: int
) -> list[str]:
    """Alternates between the backend and raw transfers. The first round allocates the space, and is discarded."""
    samples = [(*measure_backend(backend, tensors), *raw()) for _ in range(rounds + 1)][1:]
    cells, nbytes = [name], sum(tensor.nbytes for tensor in tensors)
    for direction in (0, 1):
        backend_rate, raw_rate = (
            statistics.median(sample[direction + offset] for sample in samples) / 1e9 for offset in (0, 2)
        )
        cells.append(f"{backend_rate:.2f} of {raw_rate:.2f} ({backend_rate / raw_rate:.0%})")
    return [*cells, format_size(nbytes), f"{backend.size / nbytes - 1:+.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--directory", type=Path, default=platformdirs.user_cache_path("lowtide"))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--unit", type=int, help="bytes of a layer's input; by default 4 MB, or 16 on an accelerator")
    options = parser.parse_args()
    device = torch.empty(0, device=options.device).device
    unit = options.unit or (4_000_000 if device == devices.CPU else 16_000_000)
    sizes = [int(unit * factor) for factor in LAYER * options.layers]
    # A disk is faster from pages that happen to be adjacent in RAM, so host tensors use the raw transfers' pages.
    memory = memoryview(mmap.mmap(-1, -(-sum(sizes) // BLOCK_BYTES) * BLOCK_BYTES, mmap.MAP_PRIVATE))
    torch.frombuffer(memory, dtype=torch.int64).random_()
    ranges = zip(itertools.accumulate(sizes), sizes)
    tensors = [torch.frombuffer(memory[end - size : end], dtype=torch.uint8).to(device) for end, size in ranges]

    table = Table("Backend", "Out, GB/s", "In, GB/s", "Offloaded", "Space overhead", box=None)
    if devices.has_dedicated_memory(device):
        table.add_row(
            *compare_rates(
                "host",
                HostBackend(device, 2 * sum(sizes)),
                create_raw_host_benchmark(device, sum(sizes)),
                tensors,
                options.rounds,
            )
        )
    disk = DiskBackend(options.directory)
    table.add_row(
        *compare_rates("disk", disk, create_raw_disk_benchmark(options.directory, memory), tensors, options.rounds)
    )
    print(f"{len(sizes)} tensors of {format_size(min(sizes))} to {format_size(max(sizes))} on {device}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
