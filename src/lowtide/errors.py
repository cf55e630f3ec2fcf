"""The two errors that lowtide raises."""

import torch

_SUFFIX = ' Batch-size finders treat this like "CUDA out of memory."'


class LowtideError(RuntimeError):
    """lowtide cannot do what was requested, or cannot guarantee a correct result."""

    __module__ = "lowtide"


class BudgetError(LowtideError, torch.cuda.OutOfMemoryError):
    """No plan fits the budget. `lowest` is the smallest budget, in bytes, that a plan fits."""

    __module__ = "lowtide"

    def __init__(self, message: str, lowest: int = 0) -> None:
        # accelerate and Lightning recognize the error by these words, not by its class.
        super().__init__(message if message.endswith(_SUFFIX) else message + _SUFFIX)
        self.lowest = lowest
