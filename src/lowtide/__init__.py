"""Train any PyTorch model inside a memory budget, with the same gradients."""

import gc as _gc

# These imports would trigger a full collection of torch's objects, which takes twice as long as they do.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from .api import fit, remove
    from .dropins.checkpoint import checkpoint, checkpoint_sequential, checkpoint_wrapper
    from .dropins.offload import OffloadActivations, get_act_offloading_ctx_manager
    from .dropins.offload_model import OffloadModel
    from .errors import BudgetError, LowtideError
    from .measure import measure
    from .report import report
    from .serialization.pickles import register_pickled_names as _register_pickled_names
    from .verify import verify
finally:
    if _was_collecting:
        _gc.enable()

_register_pickled_names()

__all__ = [
    "BudgetError",
    "LowtideError",
    "OffloadActivations",
    "OffloadModel",
    "checkpoint",
    "checkpoint_sequential",
    "checkpoint_wrapper",
    "fit",
    "get_act_offloading_ctx_manager",
    "measure",
    "remove",
    "report",
    "verify",
]
