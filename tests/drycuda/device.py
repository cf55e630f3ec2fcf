"""Imported at startup. Loads the operator cost model, and makes `time.perf_counter` the modelled clock."""

import atexit
import ctypes
import os
import time
from pathlib import Path

import torch

#: The fields of `AllocatorStats` in runtime/runtime.h, in order.
_COUNTER_NAMES = (
    *("launch_count", "host_wait_count", "host_wait_seconds", "bytes_to_host", "bytes_to_device"),
    *("pinned_bytes", "kernel_seconds", "malloc_count"),
)
_BUILD_DIRECTORY = Path(os.environ["DRYCUDA_BUILD_DIRECTORY"])

_runtime = ctypes.PyDLL(_BUILD_DIRECTORY / "libcuda.so.1")
_runtime.drycuda_get_counters.restype = ctypes.POINTER(ctypes.c_double)
_runtime.drycuda_get_time.restype = ctypes.c_double
ctypes.CDLL(_BUILD_DIRECTORY / "operator_costs.so")

time.perf_counter = _runtime.drycuda_get_time
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
# Without values, its rejection sampling would never terminate.
torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *args, **kwargs: tensor
atexit.register(time.sleep, 0.1)  # autograd's device thread aborts if Python exits right after a backward


def get_counters():
    """Returns the totals since the process started. `pinned_bytes` is the current amount."""
    return dict(zip(_COUNTER_NAMES, _runtime.drycuda_get_counters()[: len(_COUNTER_NAMES)]))


def set_capacity(capacity_bytes):
    """Sets the memory size of each device, beyond which cudaMalloc fails."""
    _runtime.drycuda_set_capacity(ctypes.c_size_t(capacity_bytes))
