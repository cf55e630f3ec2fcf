"""Kernels that intercept a composite operator before autograd decomposes it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import _C

from .modes import hide_from_compiler, no_dispatch
from .operators import Operator

# Only dispatch modes and tensor subclasses have this key, so other calls never reach a kernel that is registered to it.
_SNAPSHOT = _C.DispatchKey.PythonTLSSnapshot
_AUTOGRAD_KEYS = {key for name, key in _C.DispatchKey.__members__.items() if name.startswith("Autograd")}
_DECOMPOSING_KEYS = {_C.DispatchKey.AutogradCPU, _C.DispatchKey.AutogradCUDA}
_pending_calls: dict[int, Callable[[], None]] = {}


@contextlib.contextmanager
def override_under_modes(replacements: Mapping[Operator, Callable[..., Any]]) -> Iterator[None]:
    """Calls each replacement between autocast and autograd. If it returns None, the operator runs as usual."""
    library = torch.library.Library("aten", "IMPL")
    try:
        for operator, replacement in replacements.items():
            library.impl(operator, _make_kernel(operator, replacement), _SNAPSHOT.name, with_keyset=True)
        yield
    finally:
        library._destroy()


@functools.cache
def _make_kernel(operator: Operator, replacement: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(_SNAPSHOT)
        next_key = keys.highestPriorityTypeId()  # autocast and functorch call the operator again
        if next_key in _AUTOGRAD_KEYS and (result := replacement(*args, **kwargs)) is not None:
            return result
        if next_key in _DECOMPOSING_KEYS:
            return operator.redispatch(keys, *args, **kwargs)
        return _call_with_snapshot(functools.partial(operator.redispatch, keys, *args, **kwargs))

    hide_from_compiler(kernel)
    return kernel


def _call_with_snapshot(call: Callable[[], Any]) -> Any:
    """`__torch_dispatch__` may require the snapshot that the overridden fallback takes. Another operator's takes it."""
    results: list[Any] = []
    _pending_calls[id(results)] = lambda: results.append(call())
    torch.ops.lowtide.run_pending_call.default.redispatch(_SNAPSHOT_THEN_CPU, id(results))
    return results.pop()


_SNAPSHOT_THEN_CPU = _C.DispatchKeySet(_SNAPSHOT).add(_C.DispatchKey.CPU)
_library = torch.library.Library("lowtide", "FRAGMENT")
_library.define("run_pending_call(int key) -> ()")
_library.impl("run_pending_call", lambda key: _pending_calls.pop(key)(), "CPU")


def is_subclass_like(tensor: torch.Tensor) -> bool:
    """What composite operators would find without any dispatch mode."""
    with no_dispatch():
        return _C._dispatch_isTensorSubclassLike(tensor)


def compute_singular_values(matrix: torch.Tensor, driver: str | None = None) -> torch.Tensor:
    return torch.ops.aten._linalg_svd(matrix, False, False, driver=driver)[1]


def compute_hermitian_eigenvalues(matrix: torch.Tensor, triangle: str = "L") -> torch.Tensor:
    return torch.ops.aten._linalg_eigh(matrix, triangle, False)[0]


def compute_eigenvalues(matrix: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._linalg_eigvals(matrix)
