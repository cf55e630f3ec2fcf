"""`OffloadActivations` and `get_act_offloading_ctx_manager`, which replace torchtune's and TRL's."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from typing import Any

import torch

from .. import _torch
from ..errors import LowtideError
from ..offload.manager import OffloadManager, OffloadSettings
from ..runtime.saved import SavedTensor, UnmanagedTensor, can_offload, use_pack_hook
from ..runtime.saved_tensor_offloader import SavedTensorOffloader
from ..runtime.torch_patches import notify_saved, patching_torch
from ..sizes import MIB, format_size
from ..switch import is_enabled

_PREFETCH_COUNT = 2


class OffloadActivations:
    """Inside this context, tensors that autograd saves are offloaded until backward needs them.

    Its `repr` gives the bytes copied, and the tensors that could not be freed. One object can be used for
    any number of steps, and backward may run inside the context or after it.

    Args:
        use_pin_memory: False copies to pageable host memory, which blocks.
        use_streams: False waits for every copy, and disables prefetching.
        min_offload_size: Storages of fewer bytes are not offloaded.
        max_fwd_stash_size: The maximum number of offloads in flight.
        offload, offload_dir, host_limit: As for `fit`.
    """

    def __init__(
        self,
        use_pin_memory: bool = True,
        use_streams: bool = True,
        *ambiguous: Any,
        min_offload_size: int = 1024,
        max_fwd_stash_size: int = 5,
        offload: str | None = "auto",
        offload_dir: str | os.PathLike[str] | None = None,
        host_limit: str | float | None = None,
    ) -> None:
        if ambiguous:
            raise LowtideError(
                "torchtune and TRL take min_offload_size and max_fwd_stash_size in opposite orders, "
                f"so pass {', '.join(map(repr, ambiguous))} by keyword."
            )
        for name, number in (("min_offload_size", min_offload_size), ("max_fwd_stash_size", max_fwd_stash_size)):
            if not isinstance(number, (int, float)) or not number >= 0:
                raise LowtideError(f"{name}={number!r} must be a number, and not negative.")
        offload_manager = OffloadManager(OffloadSettings.parse(offload, offload_dir, host_limit), pin=use_pin_memory)
        self._offloader = SavedTensorOffloader(
            offload_manager, *((max_fwd_stash_size, _PREFETCH_COUNT) if use_streams else (0, 0))
        )
        self._min_offload_bytes = max(min_offload_size, 1)
        self._weights: dict[int, _torch.StorageRef] = {}
        self._checked_devices: set[torch.device] = set()
        self._thread_state = threading.local()
        self._has_warned = False

    def update_model_params(self, model: torch.nn.Module) -> None:
        """Exclude `model`'s buffers and detached weights from offloading, as parameters and their views always are."""
        tensors = filter(_torch.has_plain_storage, (*model.parameters(), *model.buffers()))
        self._weights = {id(s): _torch.StorageRef(s) for s in (tensor.untyped_storage() for tensor in tensors)}

    def __enter__(self) -> OffloadActivations:
        with contextlib.ExitStack() as stack:
            with torch.enable_grad():  # the code inside may enable gradients
                is_active = is_enabled()
            if is_active:
                self._reset_statistics()
                stack.callback(self._offloader.flush)
                stack.enter_context(patching_torch)
                stack.enter_context(use_pack_hook(self._pack))
            vars(self._thread_state).setdefault("stacks", []).append(stack.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        self._thread_state.stacks.pop().close()

    def _reset_statistics(self) -> None:
        offloader = self._offloader
        shared_bytes = sum(nbytes for _, nbytes in offloader.shared_unpacks)
        if not self._has_warned and shared_bytes >= max(MIB, offloader.copied_bytes // 3):
            self._has_warned = True
            warnings.warn(f"lowtide: {self}", stacklevel=3)
        offloader.copied_bytes, offloader.shared_unpacks = 0, []

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        notify_saved(tensor)
        with _torch.disable_modes():
            if can_offload(tensor) and self._offloader.offload_manager.supports_device(tensor.device):
                if tensor.device not in self._checked_devices:
                    self._offloader.offload_manager.check_device(tensor.device)
                    self._checked_devices.add(tensor.device)
                storage = tensor.untyped_storage()
                weight = self._weights.get(id(storage))
                if storage.nbytes() >= self._min_offload_bytes and not (weight and weight() is storage):
                    return self._offloader.pack(tensor)
        return UnmanagedTensor(tensor)

    @property
    def copied(self) -> int:
        """The bytes offloaded since the context was last entered."""
        return self._offloader.copied_bytes

    @property
    def not_freed(self) -> int:
        """The saved bytes that stay on their device, because the caller still holds them."""
        return sum(nbytes for _, nbytes in self._offloader.list_not_freed())

    def __repr__(self) -> str:
        text = f"OffloadActivations copied {format_size(self.copied)}"
        if not self._checked_devices and self._offloader.offload_manager.settings.backend != "disk":
            return f'{text}: no tensor was saved on an accelerator. On the CPU, pass offload="disk".'
        if not (held := sorted(self._offloader.list_not_freed(), key=lambda pair: -pair[1])):
            return f"{text}, and freed all of it."
        largest = ", ".join(f"{label} ({format_size(nbytes)})" for label, nbytes in held[:3])
        return (
            f"{text}, but another {format_size(self.not_freed)} was not freed, because the caller still holds it: "
            f"{largest}{', ...' if len(held) > 3 else ''}. Memory is freed only when no variable, list, cache or "
            "output refers to the tensor."
        )


def get_act_offloading_ctx_manager(
    model: torch.nn.Module, *args: Any, **options: Any
) -> contextlib.AbstractContextManager[Any]:
    """An `OffloadActivations` that never offloads `model`'s weights or buffers.

    It takes torchtune's `enable_activation_offloading`, TRL's arguments, and `OffloadActivations`' keywords.
    """
    trl_order = ("use_pin_memory", "use_streams", "min_offload_size", "max_fwd_stash_size", "warn_if_no_head")
    if len(args) == 1 and not args[0] and not options.keys() & trl_order:
        raise LowtideError(
            f"The single positional argument {args[0]!r} means no offloading to torchtune, but unpinned memory to TRL. "
            "Pass enable_activation_offloading=False or use_pin_memory=False."
        )
    if len(args) > len(trl_order) or options.keys() & trl_order[: len(args)]:
        raise TypeError("get_act_offloading_ctx_manager() got too many arguments, or one of them twice")
    options |= dict(zip(trl_order, args))
    options.pop("warn_if_no_head", None)  # lowtide does not search for an output head
    if not options.pop("enable_activation_offloading", True):
        return contextlib.nullcontext()
    context = OffloadActivations(**options)
    context.update_model_params(model)
    return context
