"""The real tensors that deferred calls read. They must keep the values that they had at the call."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from .. import _torch, devices
from ..errors import LowtideError
from ..memory.tracker import STORAGE_TRACKER
from ..offload.pinned import get_copy_streams
from ..trace.checksum import checksums_differ, compute_checksum
from ..trace.values import Checksum

Tensor = torch.Tensor


class Leaf:
    """A copy. Its autograd node has the call's sequence number, so gradients accumulate in the untiled order."""

    #: Receives a tiled gradient in float32, instead of `tensor`.
    float32_proxy: Tensor | None = None
    has_rows: ClassVar[bool] = False  # whether a tile reads only its own rows

    def __init__(self, tensor: Tensor) -> None:
        if tensor.is_contiguous() or 0 in tensor.stride():
            self.tensor = tensor.clone()
        else:  # strides choose the kernel, and so the rounding
            self.tensor = tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
        self.requires_grad = self.tensor.requires_grad

    def get_value(self) -> Tensor:
        return self.tensor

    @property
    def gradient_target(self) -> Tensor:
        """The tensor whose autograd node gets the untiled call's gradient."""
        return self.tensor

    def get_untiled_value(self) -> Tensor:
        """The operand of the untiled call."""
        return self.get_value()


class Rows(Leaf):
    """A leaf with a row for each row of the call, or one that broadcasts to that."""

    has_rows = True


class Weight(Leaf):
    """A leaf that every row reads in full. It is large, so it is copied only before it is modified."""

    def __init__(self, tensor: Tensor) -> None:
        self.original, self.tensor, self.requires_grad = tensor, tensor, tensor.requires_grad
        self._signature = self._get_signature()
        self._checksum: Checksum | None = None
        self._backup: Tensor | None = None
        self._started_backup: tuple[Tensor, torch.Event] | None = None
        self._cast: Tensor | None = None
        with _torch.no_dispatch():  # the alias's autograd node preserves the accumulation order
            self.tensor = torch.ops.aten.alias.default(tensor)
            if (
                tensor.requires_grad
                and torch.is_grad_enabled()
                and tensor.element_size() < 4
                and not devices.get_autocast_dtype(tensor.device.type)
            ):
                self.float32_proxy = _Float32Proxy.apply(tensor)

    def share_cast(self, dtype: torch.dtype) -> None:
        """Reference autocast's cached cast of a trained weight, which all uses in the autocast region share.

        Their gradients accumulate there in 16 bits, so the cast that a call reads and the order affect rounding.
        autocast has no accessor for it, but an empty product saves it for backward.
        """
        weight, saved = self.original, list[Tensor]()
        if not (weight.requires_grad and weight.is_leaf and weight.dtype != dtype and _torch.can_hook_saved_tensors()):
            return
        with _torch.no_torch_function(), torch.autograd.graph.saved_tensors_hooks(saved.append, _raise_on_unpack):
            torch.matmul(weight.new_empty((0, len(weight)), dtype=dtype, requires_grad=True), weight)
        with _torch.no_dispatch():
            self._cast = torch.ops.aten.alias.default(max(saved, key=Tensor.numel))
        saved.clear()  # the product's node holds the list

    def release_cast(self) -> bool:
        """Returns whether there was a cast."""
        had_cast, self._cast = self._cast is not None, None
        return had_cast

    @property
    def gradient_target(self) -> Tensor:
        return self.tensor if self._cast is None else self._cast

    def get_untiled_value(self) -> Tensor:
        return self.get_value() if self._cast is None else self._cast

    def record_checksum(self) -> None:
        """Also detect modifications that do not increment the version counter, such as a fused optimizer's."""
        if self._checksum is None and self._has_same_signature():
            self._checksum = self._compute_checksum()

    @property
    def has_backup(self) -> bool:
        return self._backup is not None

    def needs_backup(self) -> bool:
        return self._backup is None and self.requires_grad and _torch.get_base(self.original).is_leaf

    def start_backup(self) -> None:
        """Copy to the host on a side stream. `back_up` accepts the copy only if the weight is still unchanged."""
        if (
            devices.has_streams(device := self.tensor.device)
            and self._started_backup is None
            and self._has_same_signature()
        ):
            stream = get_copy_streams(device)[0]
            stream.wait_stream(_torch.get_current_stream(device))
            with _torch.on_stream(stream):
                self._started_backup = self._copy_to(devices.CPU), stream.record_event()

    def back_up(self, on_host: bool = False) -> None:
        started, self._started_backup = self._started_backup, None
        if started:
            _torch.get_current_stream(self.tensor.device).wait_event(started[1])
        if self._backup is None and self._is_unmodified():
            self._backup = started[0] if started else self._copy_to(devices.CPU if on_host else self.tensor.device)

    def _copy_to(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            copy = self.tensor.to(device, non_blocking=devices.has_streams(self.tensor.device), copy=True)
        STORAGE_TRACKER.track(storage := copy.untyped_storage(), device, storage.nbytes())
        return copy

    def get_value(self) -> Tensor:
        if self._is_unmodified():
            tensor = self.tensor
        elif self._backup is not None:
            with torch.inference_mode(False), torch.enable_grad():
                tensor = self._backup.to(self.tensor.device)
        else:
            raise LowtideError(
                "lowtide deferred this tensor to meet the budget, and a weight or operand that it needs has changed "
                "since the forward. Read it before that change, or pass exact=True to lowtide.fit."
            )
        was_unfrozen = tensor.requires_grad and not self.requires_grad
        return _torch.create_alias(tensor) if was_unfrozen else tensor

    def _is_unmodified(self) -> bool:
        return self._has_same_signature() and (
            self._checksum is None or not checksums_differ(self._checksum, self._compute_checksum())
        )

    def _has_same_signature(self) -> bool:
        return self._signature == self._get_signature()

    def _get_signature(self) -> object:
        storage = self.tensor.untyped_storage()
        return _torch.get_version(self.tensor), self.tensor.shape, self.tensor.dtype, id(storage), storage.nbytes()

    def _compute_checksum(self) -> Checksum:
        with _torch.disable_modes():
            return compute_checksum(self.tensor.untyped_storage())


class WideRows(Weight):
    """A leaf with rows that are too large to copy, such as a teacher's logits. It never requires a gradient."""

    has_rows = True


def _raise_on_unpack(_: object) -> Tensor:
    raise AssertionError


class _Float32Proxy(torch.autograd.Function):
    """Represents a 16-bit weight in float32, so that a loss computed in chunks rounds its gradient only once."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.lowtide_workspace = weight.dtype, 0
        return weight.new_empty_strided(weight.shape, [0] * weight.dim(), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.to(ctx.dtype)
