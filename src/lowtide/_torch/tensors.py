"""Tensors, storages and version counters."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.utils._pytree import tree_leaves, tree_map_only

_is_excluded, _VERSIONING = _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.ADInplaceOrView
map_instances: Callable[[type, Callable[[Any], Any], Any], Any] = tree_map_only
get_data, set_data = _C.TensorBase.data.__get__, _C.TensorBase.data.__set__


def _read_use_count(address: int) -> int:
    """Builds of 2.4 without CUDA lack the binding. The count follows the vtable pointer."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


_use_count: Callable[[int], int] = getattr(_C, "_storage_Use_Count", _read_use_count)
#: A storage's address, bypassing lowtide's patch of `data_ptr`.
get_address: Callable[[torch.UntypedStorage], int] = _C.StorageBase.data_ptr


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor uses `storage`, which would then outlive this reference."""
    return _use_count(storage._cdata) > 1


def count_tensors(storage: torch.UntypedStorage) -> int:
    """The tensors that use `storage`. In a weak reference's callback, that includes the one being deleted."""
    return _use_count(storage._cdata) - 1


class StorageRef(weakref.ref[torch.UntypedStorage]):
    __slots__ = ()

    if torch.__version__ < (2, 10):

        def __call__(self) -> torch.UntypedStorage | None:
            # The Python object outlives a freed storage to which C++ has a weak reference, and must
            # be resurrected before it is used again.
            storage = super().__call__()
            if storage is None or not _read_use_count(storage._cdata):
                return None
            storage._fix_weakref()
            return storage


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether a storage, dtype, size, stride and offset describe `tensor` completely."""
    keys = _dispatch_keys(tensor).raw_repr() if _HAS_RAW_KEYS else None
    if keys in _PLAIN_KEYS:
        return True
    plain = (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and not _dispatch_keys(tensor).has(_C.DispatchKey.Python)
        and not _C._functorch.is_functorch_wrapped_tensor(tensor)
    )
    if plain and keys is not None:
        _PLAIN_KEYS.add(keys)
    return plain


_dispatch_keys = _C._dispatch_keys
_HAS_RAW_KEYS = hasattr(_C.DispatchKeySet, "raw_repr")
_PLAIN_KEYS: set[int] = set()


def get_sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [tensor._indices(), tensor._values()]


def get_version(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has no version counter
        return 0


def create_alias(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.detach()`, sharing the version counter even inside a dispatch mode's handler."""
    if not _is_excluded(_VERSIONING):
        return tensor.detach()
    with _C._SetExcludeDispatchKeyGuard(_VERSIONING, False):
        return tensor.detach()


def create_storageless_tensor(cls: type, form: torch.Tensor, device: torch.device) -> Any:
    """An instance of a subclass, shaped like `form`, that has no memory and raises if C++ takes its address."""
    tensor: Any = torch.Tensor._make_wrapper_subclass(cls, form.shape, form.stride(), dtype=form.dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_parameter(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a parameter, or a view of one."""
    base = tensor if (viewed := tensor._base) is None else viewed
    return type(base) is not torch.Tensor and isinstance(base, torch.nn.Parameter)  # `isinstance` is slow


def get_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def find_tensors(tree: object, objects: bool = True) -> list[torch.Tensor]:
    """The tensors in nested containers, and in the attributes of `objects` such as dataclasses."""
    found, pending, seen = [], [tree], set()
    while pending:
        for leaf in tree_leaves(pending.pop()):
            if isinstance(leaf, torch.Tensor):
                found.append(leaf)
            elif id(leaf) not in seen and not callable(leaf) and not isinstance(leaf, type(sys)):
                seen.add(id(leaf))
                if isinstance(leaf, dict):
                    pending.append(list(leaf.values()))
                elif isinstance(leaf, (list, tuple)):
                    pending.append(list(leaf))
                elif objects and len(seen) < 1000:  # an argument may lead to a whole data set
                    pending.append(list(getattr(leaf, "__dict__", {}).values()))
    return found
