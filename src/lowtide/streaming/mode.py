"""Substitutes a device copy for a host weight wherever a forward uses one.

This intercepts torch functions rather than modules, so it also handles tied weights, weights in lists, and weights
that are used outside their own module. In autograd's graph, a use is

    weight --> AwaitGradient --> ToCopy --> the user's operator

`ToCopy.backward` starts the gradient's copy, on autograd's device thread. `AwaitGradient.backward` waits for it on
the host thread, so the device is not blocked. Each use copies its own gradient, and the host adds them in the order
that the device would have, so the sum is bitwise identical.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _torch, devices
from ..functions import describe_function, modifies_first_argument
from ..trace.recorder import get_current_trace
from ..trace.tensors import flatten, get_version_alias
from ..trace.values import View
from .aliases import DeviceAliases
from .casts import AutocastCacheMirror, CastCandidate
from .prefetcher import WeightPrefetcher
from .quantized import map_inner_tensors
from .recurrent import RecurrentUses, check_autocast, is_unrolled
from .transfers import GradientTransfer
from .weights import Weight, WeightVersion, create_placeholder

# Only `_DATA_ATTRIBUTES` among attributes need a weight's data, and all functions except `_METADATA_FUNCTIONS` do.
_DATA_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA_FUNCTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "element_size", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "is_contiguous"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "grad", "backward"),
}
_DEVICE_QUERIES = {"device", "get_device", "is_cpu", "is_cuda", "is_xpu", "is_mps"}
_ADDRESS_QUERIES = {"data_ptr", "untyped_storage", "storage", "__cuda_array_interface__"}


class AwaitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, gradient_transfer: GradientTransfer) -> torch.Tensor:
        ctx.gradient_transfer = gradient_transfer
        ctx.set_materialize_grads(False)
        return create_placeholder(weight, weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        with _torch.disable_modes():
            ctx.gradient_transfer.finish()
        return gradient, None


class ToCopy(torch.autograd.Function):
    """Named after torch's own copy, which tells the planner that its backward has no temporaries."""

    @staticmethod
    def forward(
        ctx: Any,
        placeholder: torch.Tensor,
        copy: list[torch.Tensor],
        prefetcher: WeightPrefetcher,
        gradient_transfer: GradientTransfer,
    ) -> torch.Tensor:
        ctx.prefetcher, ctx.gradient_transfer = prefetcher, gradient_transfer
        ctx.set_materialize_grads(False)
        return copy.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None, None]:
        if gradient is None:
            host = None
        elif gradient.requires_grad or not _torch.has_plain_storage(gradient) or torch.is_anomaly_enabled():
            host = gradient.to(devices.CPU)  # anomaly detection reads it immediately
        else:
            with _torch.disable_modes():
                host = ctx.prefetcher.copy_gradient_to_host(gradient, ctx.gradient_transfer)
        return host, None, None, None


class Alias(torch.autograd.Function):
    """A tensor with the memory of `data`, whose gradient goes to `source` unchanged."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, data: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return data.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return gradient, None


@dataclass
class _LiveCopy:
    """A copy that the forward may still reference, and so may write to."""

    view: View
    storage: torch.UntypedStorage
    weight_version: WeightVersion | None  # None for a copy that was kept from an earlier call
    substitutes: list[weakref.ref[torch.Tensor]] = field(default_factory=list)
    version_aliases: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    address_escaped: bool = False  # its address escaped, so its use count does not show when it is released
    is_exposed: bool = False  # the model's code got a tensor on this storage, and may keep it after the call
    may_have_unversioned_write: bool = False  # a kernel may have written to it without incrementing its version

    def is_modified(self, weight: Weight) -> bool:
        if any(_torch.get_version(alias) != version for alias, version in self.version_aliases):
            return True
        return self.may_have_unversioned_write and not weight.equals(self.view.create_tensor(self.storage))


class WeightStreamingMode(TorchFunctionMode):
    """One forward. `weights` are by the id of their tensor, and `check_weight` runs before each is copied.

    `subclass_ids` identify the tensor subclasses whose inner tensors are among `weights`.
    """

    def __init__(
        self,
        weights: Mapping[int, Weight],
        subclass_ids: Collection[int],
        prefetcher: WeightPrefetcher,
        casts: AutocastCacheMirror,
        recurrent_uses: RecurrentUses,
        aliases: DeviceAliases,
        check_weight: Callable[[Weight], None],
    ) -> None:
        super().__init__()
        self._weights, self._prefetcher, self._check_weight = weights, prefetcher, check_weight
        self._tensors = [weight.tensor() for weight in weights.values()]  # prevents the reuse of their ids
        self._streamed_ids = {*weights, *subclass_ids}
        self._casts, self._candidates = casts, list[CastCandidate]()
        self._live_copies: dict[Weight, _LiveCopy] = {}
        self._shared: dict[tuple[Weight, bool], torch.Tensor] | None = None
        self._recurrent_uses, self._aliases = recurrent_uses, aliases
        self.order: list[Weight] = []
        for weight, tensor in zip(weights.values(), self._tensors):
            if tensor is not None and (copy := aliases.pop_copy(tensor)) is not None:
                with _torch.disable_modes():
                    self._live_copies[weight] = _LiveCopy(
                        View.from_tensor(copy, 0),
                        copy.untyped_storage(),
                        None,
                        is_exposed=True,
                        may_have_unversioned_write=True,
                    )

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._live_copies:
            self.release_copies()
        if not (self._contains_weight(args) or (kwargs and self._contains_weight(kwargs.values()))):
            if self._live_copies and describe_function(func)[0] == "data":
                return self._access_data(func, *args)
            return func(*args, **kwargs)
        name, access = describe_function(func)
        if name in _DEVICE_QUERIES:
            with _torch.disable_modes():
                return func(torch.empty(0, device=self._prefetcher.device))
        if (name not in _DATA_ATTRIBUTES) if access else (name in _METADATA_FUNCTIONS):
            return func(*args, **kwargs)
        weight = self._weights.get(id(args[0])) if args else None
        if name == "data" and access == "__set__":
            if args[1] is args[0]:
                return None
            return self._assign(weight, args[1]) if weight else func(*self._substitute(args))
        if name == "data" and weight:
            copy = self._get_copy(args[0], requires_grad=False)
            self._mark_exposed(copy)
            return copy
        result = self._call_with_copies(func, name, args, kwargs)
        if weight and name in _ADDRESS_QUERIES:
            self._live_copies[weight].address_escaped = True
        # `self.weight += 1` assigns the result, which has to be the weight.
        return args[0] if weight and modifies_first_argument(name) and isinstance(result, torch.Tensor) else result

    def _call_with_copies(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run `func` on copies, and record whether it may have modified or exposed them."""
        self._candidates.clear()  # left by a custom Function's arguments
        arguments, keywords = self._substitute_arguments(args, kwargs)
        candidates, self._candidates = self._candidates, []
        result = func(*arguments, **keywords)
        if not self._mark_exposed(result) and name != "linear":  # which saves a transposed view
            self._mark_saved_directly((args, [*kwargs.values()]))
        if is_unrolled(name, result):
            check_autocast(name, candidates)
            if self._shared is None:
                self._add_tails(args, arguments, result)
        elif candidates:
            self._casts.record_casts(candidates, result)
        if ("batch_norm" in name or "instance_norm" in name) and kwargs.get("training", True):
            for item in (*args, *kwargs.values()):
                if id(item) in self._weights and not item.requires_grad:  # it may be a running statistic
                    self._live_copies[self._weights[id(item)]].may_have_unversioned_write = True
        return result

    def _mark_exposed(self, result: Any) -> bool:
        """Returns whether any tensor in `result` is a view of a weight's copy."""
        with _torch.disable_modes():
            storages = {id(tensor.untyped_storage()) for tensor in flatten(result) if _torch.has_plain_storage(tensor)}
        live_copies = [live_copy for live_copy in self._live_copies.values() if id(live_copy.storage) in storages]
        for live_copy in live_copies:
            live_copy.is_exposed = True
        return bool(live_copies)

    def _mark_saved_directly(self, arguments: Any) -> None:
        for tensor in flatten(arguments):
            live_copy = self._live_copies.get(self._weights[id(tensor)]) if id(tensor) in self._weights else None
            if live_copy and live_copy.weight_version:
                live_copy.weight_version.follows_assignment = True

    def _add_tails(self, items: Sequence[Any], copies: Sequence[Any], result: Any) -> None:
        """Backward runs nodes created after the layer's before the layer's, so their gradients are added first."""
        for item, copy in zip(flatten(items), flatten(copies)):
            if id(item) in self._weights and copy.requires_grad:
                with _torch.disable_modes():
                    tail = _apply_function(Alias, copy, [create_placeholder(copy, copy.dtype)])
                    self._recurrent_uses.add_tail(self._weights[id(item)], tail, copy, result)

    def _access_data(self, func: Any, tensor: torch.Tensor, *new: torch.Tensor) -> Any:
        """Get or set `.data` of a tensor that may be a copy or its view. `.data` has its own version counter."""
        for weight, live_copy in list(self._live_copies.items()):
            if new and any(reference() is tensor for reference in live_copy.substitutes):
                self._assign(weight, *new)
        result = func(tensor, *new)
        with _torch.disable_modes():
            if type(result) is torch.Tensor and _torch.has_plain_storage(result):
                for live_copy in self._live_copies.values():
                    if live_copy.storage is result.untyped_storage():
                        live_copy.version_aliases.append(get_version_alias(result))
        return result

    def _contains_weight(self, items: Any) -> bool:
        for item in items:
            if id(item) in self._streamed_ids or (type(item) in (list, tuple) and self._contains_weight(item)):
                return True
        return False

    def before_function(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A custom Function's arguments, with a copy on the device for each weight."""
        arguments, keywords = self._substitute_arguments(args, kwargs)
        if self._contains_weight(original_arguments := (args, [*kwargs.values()])):
            self._mark_exposed((arguments, [*keywords.values()]))
            self._mark_saved_directly(original_arguments)
        return arguments, keywords

    def replace_output(self, item: Any) -> Any:
        """`_substitute_weight`, for a tensor that the call returns."""
        if (copy := self._substitute_weight(item)) is not item:
            self._mark_exposed(copy)
        return copy

    def _substitute_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._substitute(args), dict(zip(kwargs, self._substitute([*kwargs.values()])))

    def _substitute(self, items: Any) -> Any:
        """In reverse, so that backward adds the gradients of a weight that is passed twice in torch's order."""
        if not self._contains_weight(items):
            return items
        parts = [
            self._substitute(item) if type(item) in (list, tuple) else self._substitute_weight(item)
            for item in items[::-1]
        ]
        return type(items)(parts[::-1])

    def _substitute_weight(self, item: Any) -> Any:
        """A copy on the device if `item` is a weight, and otherwise `item`."""
        if id(item) in self._weights:
            return self._get_copy(item, item.requires_grad)
        return map_inner_tensors(item, self._substitute_weight) if id(item) in self._streamed_ids else item

    @contextlib.contextmanager
    def share_copies(self) -> Iterator[None]:
        """All uses of a weight in this context share one copy, and their gradients are added on the device."""
        outer, self._shared = self._shared, {}
        try:
            yield
        finally:
            self._shared = outer

    def _get_copy(self, tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
        """A copy requires grad even under `no_grad`, since `matmul` chooses its kernel by that flag."""
        weight = self._weights[id(tensor)]
        cast_dtype = self._casts.get_cached_dtype(tensor, self._prefetcher.device) if requires_grad else None
        if self._shared is None:
            return self._create_copy(weight, tensor, requires_grad, cast_dtype)
        if (shared := self._shared.get((weight, requires_grad))) is None:
            shared = self._shared[weight, requires_grad] = self._create_copy(weight, tensor, requires_grad, None)
        return self._create_copy(weight, tensor, requires_grad, cast_dtype, shared) if cast_dtype else shared

    def _create_copy(
        self,
        weight: Weight,
        tensor: torch.Tensor,
        requires_grad: bool,
        cast_dtype: torch.dtype | None,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Autocast may cast the result to `cast_dtype`. Its gradient goes to `shared` if given, or to the host."""
        self._check_weight(weight)
        trace = get_current_trace()
        with _torch.disable_modes(), torch.inference_mode(False), torch.set_grad_enabled(requires_grad):
            if weight not in self._live_copies:
                self.order.append(weight)
                weight_version = WeightVersion(weight, tensor, self._prefetcher.copy_to_device)
                copy = weight.record(trace, weight_version) if trace else weight_version()
                self._live_copies[weight] = _LiveCopy(View.from_tensor(copy, 0), copy.untyped_storage(), weight_version)
            live_copy = self._live_copies[weight]
            copy = live_copy.view.create_tensor(live_copy.storage)
            if requires_grad:
                source = self._recurrent_uses.get_source(weight, tensor) if shared is None else shared
                source, cast = self._casts.merge(weight, source, cast_dtype) if cast_dtype else (source, None)
                if source.is_cpu:
                    gradient_transfer = GradientTransfer()
                    copy = _apply_function(
                        ToCopy,
                        AwaitGradient.apply(source, gradient_transfer),
                        [copy],
                        self._prefetcher,
                        gradient_transfer,
                    )
                else:
                    copy = _apply_function(Alias, source, [copy])
                if cast is not None:
                    self._candidates.append(CastCandidate(weight, cast, copy.grad_fn))
            live_copy.version_aliases.append(get_version_alias(copy))
            live_copy.substitutes.append(weakref.ref(copy))
        return copy

    def _assign(self, weight: Weight, data: torch.Tensor) -> None:
        self._live_copies.pop(weight, None)
        if self._shared:
            self._shared = {key: copy for key, copy in self._shared.items() if key[0] is not weight}
        self._write_back(weight, data, replace=True)

    def _write_back(self, weight: Weight, copy: torch.Tensor, replace: bool = False) -> None:
        with _torch.disable_modes(), torch.no_grad():
            self._prefetcher.invalidate(weight)
            weight.overwrite(copy, replace)

    def release_copies(self, release_all: bool = False) -> None:
        """Release the copies that the forward no longer uses, and propagate its writes to the host weights."""
        for weight, live_copy in list(self._live_copies.items()):
            if release_all or not (live_copy.address_escaped or _torch.is_shared(live_copy.storage)):
                del self._live_copies[weight]
                with _torch.disable_modes():
                    if live_copy.is_modified(weight):
                        self._write_back(weight, live_copy.view.create_tensor(live_copy.storage))
                    if release_all and live_copy.is_exposed and (tensor := weight.tensor()) is not None:
                        self._aliases.add(weight.name, tensor, live_copy.view.create_tensor(live_copy.storage))


def _apply_function(function: type[torch.autograd.Function], *args: Any) -> torch.Tensor:
    """`function.apply`, recording its gradient's size on torch versions whose nodes do not report it."""
    result: torch.Tensor = function.apply(*args)
    if not _torch.NODES_KNOW_SHAPES and (trace := get_current_trace()):
        trace.result_sizes[_torch.get_next_sequence_number() - 1] = _torch.get_sizes([result])
    return result


_torch.hide_from_compiler(WeightStreamingMode.__torch_function__)
