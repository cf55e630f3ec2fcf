"""Accounts for the workspaces of an accelerator's matrix libraries, 32 MiB each on recent GPUs.

torch 2.16 allocates one for the duration of each product, so a plan must reserve memory for it. Older versions, and
TORCH_CUBLAS_WORKSPACE_CACHE=1, keep one for each thread and stream from its first product on. Those must exist
before a step reads the allocator's count: one for the forward's thread and one for autograd's.
"""

from __future__ import annotations

import functools
import threading

import torch

from .. import _torch, devices


def prepare_workspaces(device: torch.device) -> int:
    """Allocate the current stream's cached workspaces. Returns the bytes of a per-operation workspace, or 0."""
    return (
        _allocate_workspaces(device, get_stream_id(device), threading.get_ident())
        if devices.has_dedicated_memory(device)
        else 0
    )


def get_stream_id(device: torch.device) -> int | None:
    stream = devices.get_stream(device)
    return None if stream is None else stream.stream_id


@functools.lru_cache(256)
def _allocate_workspaces(device: torch.device, stream_id: int | None, thread_id: int) -> int:
    """`stream_id` and `thread_id` are only part of the cache key."""
    temporary_bytes = [0]

    def multiply(_: object = None) -> None:
        matrix, result = torch.zeros(2, 2, 2, dtype=torch.float32, device=device)
        # With a bias, the product goes to cuBLASLt, which has its own workspace.
        for product in (torch.mm, functools.partial(torch.addmm, matrix[0])):
            before = devices.get_allocator_counters(device)
            product(matrix, matrix, out=result)
            if before and (after := devices.get_allocator_counters(device)):
                temporary_bytes.append((after.cumulative - before.cumulative) - (after.current - before.current))

    with _torch.disable_modes():
        multiply()
        leaf = torch.empty(0, device=device, requires_grad=True)
        leaf.register_hook(multiply)
        torch.autograd.backward(leaf, leaf.detach())
    return max(temporary_bytes)
