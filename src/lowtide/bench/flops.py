"""Counts the FLOPs of matrix products, convolutions and attention, by torch's own formulas.

torch's `FlopCounterMode` is a dispatch mode. It would not see lowtide's replay, which runs with modes
disabled, and some derivatives take other paths under one. This registers at the last dispatch key
instead, so it counts every kernel that runs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LAST_DISPATCH_KEY = "BackendSelect"  # every call reaches it, after autograd, autocast and modes
_ATTENTION = ("flash_attention", "efficient_attention", "cudnn_attention")
#: The operators that selective checkpointing is usually configured to save.
EXPENSIVE = (
    *("mm", "addmm", "bmm", "baddbmm", "convolution"),
    *(f"_scaled_dot_product_{kernel}" for kernel in (*_ATTENTION, "flash_attention_for_cpu")),
)


@contextlib.contextmanager
def counting_flops() -> Iterator[list[int]]:
    """Yields a list, to which each call appends its FLOPs."""
    from torch.utils.flop_counter import flop_registry

    counts: list[int] = []

    def kernel(op: Any, formula: Callable[..., int], keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(keys.remove(getattr(torch.DispatchKey, _LAST_DISPATCH_KEY)), *args, **kwargs)
        counts.append(formula(*args, out_val=result))
        return result

    library = torch.library.Library("aten", "IMPL")
    for name in (*EXPENSIVE, *(f"{name}_backward" for name in EXPENSIVE)):
        # Attention on the CPU has no formula of its own.
        if formula := flop_registry.get(getattr(torch.ops.aten, name.replace("_for_cpu", ""), None)):
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, overload) for overload in packet.overloads() if overload in ("default", "out")):
                library.impl(op, functools.partial(kernel, op, formula), _LAST_DISPATCH_KEY, with_keyset=True)
    try:
        yield counts
    finally:
        del library  # deregisters its kernels
