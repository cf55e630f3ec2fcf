"""A simulated accelerator, "sim", with four indices. Import this once, before any backward().

Its memory is the host's and its kernels are the CPU's, instrumented to expose errors:

* Kernels run at once, but non-blocking copies to or from pinned memory run as late as is legal.
* New and freed memory reads as NaN.
* Accesses to device memory that no event or wait orders are reported by `torch.sim.races()`.
* `torch.sim.set_capacity(index, nbytes)` makes a device run out of memory.
* `torch.sim.bytes_copied(index)` counts the traffic with the host.

Two environment variables, read at import, choose variants:

* SIMDEV_MINIMAL=1 simulates incomplete backends and MPS. Autocast, making a stream, recording an event,
  pinning memory and the memory statistics of `torch.accelerator` all raise.
  `torch.sim.memory_allocated` and its relatives still work.
* SIMDEV_LAZY=1 leaves the backend uninitialised until the first allocation on a device.
"""

import atexit
import os
import time

import torch

from . import autocast, backend, recurrent

torch.utils.rename_privateuse1_backend("sim")
torch._register_device_module("sim", backend)
recurrent.register()

if os.environ.get("SIMDEV_MINIMAL") != "1":
    autocast.register(backend)

# An autograd device thread may still need the GIL to drop its last task. If Python is finalizing by
# then, the process aborts.
atexit.register(time.sleep, 0.1)
