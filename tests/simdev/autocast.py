"""Autocast rules for a few common operators. All others run in the types they are given."""

import contextlib
from types import ModuleType
from unittest import mock

import torch

_LOW_PRECISION = ("linear", "mm", "bmm", "addmm", "matmul", "conv2d", "scaled_dot_product_attention")
_FULL_PRECISION = ("layer_norm", "mse_loss")
_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

_library = torch.library.Library("aten", "IMPL")  # its kernels last only as long as it does
_cache: dict[int, torch.Tensor] | None = None


@contextlib.contextmanager
def caching():
    """Casts each trained leaf once in a region, as CUDA does."""
    cache, clear = {}, torch.clear_autocast_cache
    with (
        mock.patch(f"{__name__}._cache", cache),
        mock.patch("torch.clear_autocast_cache", lambda: (cache.clear(), clear())),
    ):
        yield


def register(backend: ModuleType) -> None:
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    for name in _LOW_PRECISION:
        _library.impl(name, _create_casting_kernel(name, None), "AutocastPrivateUse1")
    for name in _FULL_PRECISION:
        _library.impl(name, _create_casting_kernel(name, torch.float32), "AutocastPrivateUse1")


def _create_casting_kernel(name: str, fixed_dtype: torch.dtype | None):
    operator = getattr(torch.ops.aten, name).default

    def kernel(*args, **kwargs):
        dtype = fixed_dtype or torch.get_autocast_dtype("sim")
        with torch._C._ExcludeDispatchKeyGuard(_KEYS):
            return operator(*[_cast(arg, dtype) for arg in args], **kwargs)

    return kernel


def _cast(value, dtype: torch.dtype):
    eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.device.type == "sim"
    if not eligible:
        return value
    weight = value.is_leaf and value.requires_grad and value.dtype is torch.float32 and dtype is not torch.float32
    if _cache is None or not (weight and torch.is_grad_enabled() and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if id(value) not in _cache:
        _cache[id(value)] = value.to(dtype)  # its graph holds the leaf, and so its id
    return _cache[id(value)]
