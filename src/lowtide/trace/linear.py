"""Calls `linear` without the dispatch mode where the schedule skips its product.

It decomposes into one product and three views, so it accounts for over a third of a transformer's dispatches.
"""

from __future__ import annotations

import torch

from .. import _torch
from .operator_info import OPERATOR_INFOS, get_operator_info
from .recorder import Recorder

Tensor = torch.Tensor
_MM, _ADDMM = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


def skip_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    modes = _torch.get_active_modes()
    if len(modes) != 1 or type(recorder := modes[0]) is not Recorder or not recorder.trace.schedule:
        return None
    if not _PLAIN_TYPES.issuperset(map(type, (rows, weight, bias))):
        return None
    if rows.layout is not torch.strided or not rows.is_contiguous():
        return None
    product = _MM if bias is None else _ADDMM
    with _torch.no_dispatch():
        result: Tensor | None = recorder.trace.skip(
            OPERATOR_INFOS.get(id(product)) or get_operator_info(product),
            _torch.linear,
            (rows, weight, bias),
            {},
        )
    return result
