"""Operator schemas, and the global flags that select kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import _C

Operator = Any  # an OpOverload or a higher-order operator
#: The native function. Programs and libraries replace `torch.nn.functional.linear` by wrappers around it.
linear = _C._nn.linear


def get_schema(func: Operator) -> Any:
    """The operator's schema, or None for a higher-order operator."""
    return func._schema if isinstance(func, torch._ops.OpOverload) else None


def is_library_function(cls: type) -> bool:
    """Whether `torch.library` generated this autograd Function around a custom operator."""
    return cls.__name__.startswith("GeneratedBackwardFor")


def is_compiled_function(cls: type) -> bool:
    return hasattr(cls, "_aot_id")


KernelFlags = tuple[Any, ...]
FlagSelection = Sequence[tuple[int, Callable[[], Any]]]  # the index in `KernelFlags` and the getter of each flag
_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]  # a getter and a setter


def _bind_flags(*names: str) -> dict[str, _Flag]:
    """The flags among `names` that this version of torch has."""
    present = [name for name in names if hasattr(_C, f"_get_{name}")]
    return {name: (getattr(_C, f"_get_{name}"), functools.partial(_set_flag, name)) for name in present}


def _set_flag(name: str, value: Any) -> None:
    getattr(_C, f"_set_{name}")(*(value if isinstance(value, tuple) else (value,)))


def _get_legacy_flag(get: Callable[[], Any]) -> Any:
    """None if `fp32_precision` contradicts the flag, for which its getter raises."""
    try:
        return get()
    except RuntimeError:
        return None


_CUBLAS = (
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "blas_preferred_backend",
    "sm_carveout_experimental",
)
_INDEPENDENT: dict[str, _Flag] = {
    "grad_enabled": (torch.is_grad_enabled, _C._set_grad_enabled),  # oneDNN's RNN reads it
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "num_threads": (torch.get_num_threads, torch.set_num_threads),
    "deterministic": (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda value: _C._set_deterministic_algorithms(value[0], warn_only=value[1]),
    ),
    **_bind_flags("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "onednn_allow_tf32"),
    **_bind_flags("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cudnn_depthwise_kernel"),
    **_bind_flags("miopen_immediate", "linalg_preferred_backend", "cublaslt_prefer_grouped_gemm", *_CUBLAS),
}
# Setting one of these also changes some that follow it, so they are set in this order.
_PRECISIONS = _bind_flags("cublas_allow_tf32", "float32_matmul_precision", "cudnn_allow_tf32")
_IMPLIED: set[str] = set()  # a change to one of these also shows in a later flag
if hasattr(_C, "_get_fp32_precision_getter"):  # 2.9
    _PRECISIONS = {name: (functools.partial(_get_legacy_flag, get), put) for name, (get, put) in _PRECISIONS.items()}
    _PARENTS = ("generic.all", "cuda.all", "mkldnn.all")
    _IMPLIED = {*_PRECISIONS, *_PARENTS}
    for _name in (*_PARENTS, "cuda.matmul", "cuda.conv", "cuda.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"):
        _PRECISIONS[_name] = (
            functools.partial(_C._get_fp32_precision_getter, *_name.split(".")),
            functools.partial(_C._set_fp32_precision_setter, *_name.split(".")),
        )
_FLAGS = _INDEPENDENT | _PRECISIONS
_GETTERS = [get for get, _ in _FLAGS.values()]


def _select_flags(names: Collection[str]) -> FlagSelection:
    return tuple(
        (index, _GETTERS[index]) for index, name in enumerate(_FLAGS) if name in names and name not in _IMPLIED
    )


ALL_FLAGS = _select_flags(_FLAGS)
CUBLAS_FLAGS = _select_flags((*_CUBLAS, "cublas_allow_tf32", "cuda.matmul", "default_dtype"))
CUDNN_FLAGS = _select_flags(("cudnn_deterministic", "deterministic", "cudnn_allow_tf32", "cuda.conv"))
DTYPE_FLAGS = _select_flags(("default_dtype",))


def get_kernel_flags() -> KernelFlags:
    """The global settings that choose a kernel, and so its rounding."""
    return tuple([get() for get in _GETTERS])


def refresh_kernel_flags(baseline: KernelFlags, selection: FlagSelection = ALL_FLAGS) -> KernelFlags:
    """`baseline` itself if the flags in `selection` still have its values, and otherwise the current flags."""
    for index, get in selection:
        if get() != baseline[index]:
            return get_kernel_flags()
    return baseline


def switch_kernel_flags(old: KernelFlags, new: KernelFlags) -> None:
    for (_, put), previous, expected in zip(_INDEPENDENT.values(), old, new):
        if previous != expected:
            put(expected)
    if (precisions := new[len(_INDEPENDENT) :]) != old[len(_INDEPENDENT) :]:
        for (get, put), expected in zip(_PRECISIONS.values(), precisions):
            if expected is not None and get() not in (None, expected):
                put(expected)
