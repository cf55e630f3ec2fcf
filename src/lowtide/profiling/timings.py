"""Measures the time and the temporary memory of operators. Calls with the same shapes share a measurement."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import devices
from ..memory.meter import AllocatorMeter
from ..planner.graph import Graph
from ..sizes import MIB
from ..trace.values import Op

Signature = tuple[Any, ...]
_MAX_SAMPLE_COUNT = 4  # a first call compiles or tunes its kernel, so the minimum of a few is taken
_MAX_ENTRIES = 50_000
_REPLAY_OVERHEAD = 100e-6  # host seconds for each replayed operator: recording, checksums and the replay itself
_FORWARD_OVERHEAD = 120e-6  # host seconds of a planned forward for each operator that is not a view


class Timings:
    def __init__(self) -> None:
        self._measurements: dict[Signature, tuple[float, int, int]] = {}  # seconds, workspace and sample count

    def measure(self, op: Op, call: Callable[[], Any], device_list: Sequence[torch.device]) -> Any:
        """Also sets `op.workspace`, on devices with allocator statistics."""
        signature = op.get_signature()
        seconds, workspace, sample_count = self._measurements.get(signature, (math.inf, sys.maxsize, 0))
        if sample_count >= _MAX_SAMPLE_COUNT:
            op.workspace = max(op.workspace, workspace)
            return call()
        for device in device_list:
            devices.synchronize(device)
        # A tiled operator declares its workspace. The counters would bound it by the sum over all of its tiles.
        metered = () if op.args and hasattr(op.args[0], "workspace") else device_list
        meters = [AllocatorMeter(d, stats) for d in metered if (stats := devices.get_allocator_counters(d))]
        start = time.perf_counter()
        result = call()
        for device in device_list:
            devices.synchronize(device)
        seconds = min(seconds, time.perf_counter() - start)
        samples = [meter.take_sample() for meter in meters]
        workspace = min(workspace, max([sample.max_peak - max(sample.end, 0) for sample in samples], default=0))
        if len(self._measurements) >= _MAX_ENTRIES:
            del self._measurements[next(iter(self._measurements))]
        self._measurements[signature], op.workspace = (
            (seconds, workspace, sample_count + 1),
            max(op.workspace, workspace),
        )
        return result

    def get_seconds(self, signature: Signature, default: float) -> float:
        return self._measurements.get(signature, (default,))[0]


def estimate_replay_seconds(graph: Graph, kernel_seconds: Sequence[float], is_asynchronous: bool) -> list[float]:
    """The time that replaying each operator adds to a step: its kernel, its checksums and the host's work.

    If `is_asynchronous`, kernels hide the host's work as far as they take longer than it does.
    """
    saved = {value for values in graph.backward_nodes for value in values}
    written = [sum([graph.size[value] for value in writes]) for writes in graph.flow.writes]
    # Two checksums move about as many bytes as an elementwise operator, and those are the fastest per byte.
    rates = sorted(seconds / nbytes for seconds, nbytes in zip(kernel_seconds, written) if seconds and nbytes >= MIB)
    seconds_per_byte = rates[len(rates) // 8] if rates else 0.0
    host_share = _FORWARD_OVERHEAD * len(written) / max(sum(kernel_seconds), 1e-9) if is_asynchronous else 1.0
    overhead = _REPLAY_OVERHEAD * min(host_share, 1.0) ** 4
    return [
        seconds + overhead + seconds_per_byte * sum([graph.size[value] for value in writes if value in saved])
        for seconds, writes in zip(kernel_seconds, graph.flow.writes)
    ]
