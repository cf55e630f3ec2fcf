"""Copies weights to the device before their use, and gradients to the host.

Every use gets its own copy, which the step counts and frees like any other value. The prefetcher itself uses the
device memory that the step's plan leaves available, for:

    prefetches   weights being copied to the device, in the expected order
    downloads    gradients being copied to the host
    residents    weights that stay on the device between steps, and are cloned there instead
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from .. import _torch
from ..memory.tracker import STORAGE_TRACKER
from ..offload.transfer import Transfer
from ..trace.values import Checksum
from .transfers import GradientTransfer, StagedCopier
from .weights import Weight, WeightVersion, compute_bytes_checksum, get_bytes, to_dense_layout

_HOST_TIMEOUT_SECONDS = 2.0  # a hook on autograd's host thread might itself be waiting for the device thread


@dataclass
class _Resident:
    transfer: Transfer
    checksum: Checksum | None = None
    is_checked: bool = False  # against the host's weight, during this call


class WeightPrefetcher:
    """Call it inside `disable_modes`."""

    def __init__(self, device: torch.device, ring_bytes: int) -> None:
        self.device, self._copier = device, StagedCopier(device, ring_bytes)
        self.align_size = STORAGE_TRACKER[device].align_size
        self._residents: dict[Weight, _Resident] = {}
        self._order: Sequence[Weight] = ()
        self._next_index = 0  # index in `_order` of the next weight to prefetch
        self._prefetches: collections.deque[tuple[Weight, Transfer | None]] = collections.deque()
        self._downloads: collections.deque[Transfer] = collections.deque()
        self._gradient_transfers: collections.deque[tuple[GradientTransfer, int]] = collections.deque()
        self._prefetch_limit = self._download_limit = self._download_bytes = 0
        self._backlog_limit = 2 * ring_bytes
        self._backward_id: int | None = None  # of the backward in progress

    def _allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    # ---- residents

    @property
    def resident_bytes(self) -> int:
        return sum(self.align_size(len(resident.transfer.memory)) for resident in self._residents.values())

    def set_resident_weights(self, ranked: Iterable[Weight], available_bytes: int) -> None:
        """Allocate the first weights that fit in `available_bytes`. Each is uploaded on its first use."""
        chosen = []
        for weight in ranked:
            if 0 < (nbytes := self.align_size(weight.nbytes)) <= available_bytes:
                chosen.append(weight)
                available_bytes -= nbytes
        old = self._residents
        self._residents = {w: old[w] for w in chosen if w in old and len(old[w].transfer.memory) == w.nbytes}
        old.clear()  # before allocating the new ones
        with torch.inference_mode(False):
            for weight in chosen:
                if weight not in self._residents:
                    self._residents[weight] = _Resident(Transfer(self._allocate(weight.nbytes)))
                self._residents[weight].is_checked = False

    def _refresh_resident(self, resident: _Resident, memory: torch.Tensor) -> None:
        """Writes through `.data`, and fused optimizers, increment no version counter, so compare checksums."""
        if not resident.is_checked:
            if (host_checksum := compute_bytes_checksum(memory)) != resident.checksum:
                resident.transfer.wait()
                resident.transfer = self._copier.upload(memory, resident.transfer.memory)
                resident.checksum = host_checksum
            resident.is_checked = True

    # ---- weights

    @property
    def prefetched_bytes(self) -> int:
        """Residents need no more memory, but are counted so that their checksums are spread over the step."""
        return sum(self.align_size(weight.nbytes) for weight, _ in self._prefetches)

    def start_prefetching(self, order: Sequence[Weight], prefetch_limit: int, download_limit: int = 0) -> None:
        """Start prefetching weights in `order`. The limits bound the bytes of the copies in flight."""
        self._prefetches.clear()
        self._order, self._next_index = order, 0
        self._prefetch_limit, self._download_limit = prefetch_limit, download_limit
        self._fill_window()

    def invalidate(self, weight: Weight) -> None:
        """Discard the prefetched copies of `weight`, which is about to change on the host."""
        self._copier.release_weights()
        self._prefetches = collections.deque((w, None if w is weight else transfer) for w, transfer in self._prefetches)
        if resident := self._residents.get(weight):
            resident.is_checked = False

    def copy_to_device(self, weight_version: WeightVersion) -> torch.Tensor:
        weight, data = weight_version.weight, weight_version.read()
        transfer = self._pop_prefetch(weight)
        if not weight_version.is_current:
            transfer = None
        resident = self._residents.get(weight) if weight_version.is_current else None
        if resident and len(resident.transfer.memory) == data.nbytes:
            self._refresh_resident(resident, get_bytes(data))
            resident.transfer.wait()
            memory = resident.transfer.memory.clone()
            self._fill_window()
        else:
            if transfer is None or len(transfer.memory) != data.nbytes:
                transfer = self._copier.upload(get_bytes(data), self._allocate(data.nbytes))
            self._fill_window((weight, transfer if weight_version.is_current else None))
            transfer.wait()
            is_reused = any(later is transfer for _, later in self._prefetches)
            memory = transfer.memory.clone() if is_reused else transfer.memory
        return memory.new_empty(0, dtype=data.dtype).set_(memory.untyped_storage(), 0, data.shape, data.stride())

    def _pop_prefetch(self, weight: Weight) -> Transfer | None:
        """Advance to `weight` in the order, discarding the prefetches for skipped layers."""
        if any(expected is weight for expected, _ in self._prefetches):
            while (first := self._prefetches.popleft())[0] is not weight:
                pass
            return first[1]
        for index in range(self._next_index, len(self._order)):
            if self._order[index] is weight:
                self._prefetches.clear()
                self._next_index = index + 1
                break
        return None

    def _fill_window(self, *in_use: tuple[Weight, Transfer | None]) -> None:
        """Uses of a weight within one prefetch window, as in a loop, share one transfer."""
        available_bytes = self._prefetch_limit - self.prefetched_bytes
        while self._next_index < len(self._order):
            weight = self._order[self._next_index]
            if (available_bytes := available_bytes - self.align_size(weight.nbytes)) < 0:
                break
            self._next_index += 1
            started = (*in_use, *self._prefetches)
            shared = next((transfer for other, transfer in started if other is weight and transfer), None)
            self._prefetches.append((weight, shared or self._start_prefetch(weight)))

    def _start_prefetch(self, weight: Weight) -> Transfer | None:
        tensor = weight.tensor()
        if tensor is None or tensor.nbytes != weight.nbytes:
            return None
        memory = get_bytes(to_dense_layout(tensor))
        if resident := self._residents.get(weight):
            self._refresh_resident(resident, memory)
            return None
        return self._copier.upload(memory, self._allocate(len(memory)))

    # ---- gradients

    def copy_gradient_to_host(self, gradient: torch.Tensor, gradient_transfer: GradientTransfer) -> torch.Tensor:
        """A host tensor, which equals `gradient` once `gradient_transfer` is finished."""
        self.release_after_backward()
        self._throttle_gradients(gradient_transfer, gradient.nbytes)
        gradient = to_dense_layout(gradient)
        host = self._copier.allocate_gradient(gradient)
        memory, nbytes = get_bytes(gradient), self.align_size(gradient.nbytes)
        if is_async := nbytes <= self._download_limit:
            while self._download_bytes + nbytes > self._download_limit:
                self._download_bytes -= self.align_size(len(self._downloads.popleft().memory))
            memory = memory.clone()  # another node may have the same gradient, and fused kernels write to theirs
        transfer, chunks = self._copier.download(memory, get_bytes(host))
        gradient_transfer.begin(chunks)
        if is_async:
            self._downloads.append(transfer)
            self._download_bytes += nbytes
        else:
            transfer.wait()
        return host

    def _throttle_gradients(self, gradient_transfer: GradientTransfer, nbytes: int) -> None:
        """Wait for a slow host thread. Otherwise unaccumulated gradients would take unbounded host memory."""
        pending = self._gradient_transfers
        while pending and (pending[0][0].finished.is_set() or sum(size for _, size in pending) > self._backlog_limit):
            pending.popleft()[0].finished.wait(_HOST_TIMEOUT_SECONDS)
        pending.append((gradient_transfer, nbytes))

    # ---- the end of a pass

    def release_after_backward(self) -> None:
        if (backward_id := _torch.get_backward_id()) not in (None, self._backward_id):
            self._backward_id = backward_id
            _torch.queue_callback(self._on_backward_end)

    def _on_backward_end(self) -> None:
        self._backward_id = None
        self.release_transfers()

    def recover_from_failed_backward(self) -> None:
        """Wait for autograd's device thread, which may still run after a backward has raised on the host thread."""
        if self._backward_id is not None and _torch.get_backward_id() is None:
            with _torch.disable_modes(), torch.inference_mode(False), torch.enable_grad():
                leaf = torch.empty(0, device=self.device, requires_grad=True)
                leaf.backward(leaf.detach())  # queued after the device thread's remaining nodes
            self._on_backward_end()

    def close(self) -> None:
        self.set_resident_weights((), 0)
        self._copier.release_gradient_storages()

    def release_transfers(self) -> None:
        """Release everything but residents, and wait until no copy reads a host weight."""
        self.start_prefetching((), 0)
        self._downloads.clear()
        self._gradient_transfers.clear()
        self._download_bytes = 0
        self._copier.release_weights()
