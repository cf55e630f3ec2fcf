"""The state of a model that is fitted with `stream_to`."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch, devices
from ..attach import detach, get_attachment
from ..errors import BudgetError, LowtideError
from ..fitting.context import StepContext
from ..fitting.model_state import ModelState
from ..offload.dedicated import pin_tensors
from ..profiling.profile import Profile
from ..runtime.torch_patches import patching_torch
from ..sizes import format_size
from ..switch import is_capturing, is_enabled
from ..trace.recorder import get_current_trace
from .aliases import DeviceAliases
from .buffers import is_streamed_buffer, move_buffers
from .casts import AutocastCacheMirror
from .entry_points import DeviceMoveHook, Owner, SubmoduleHook
from .executor import ResidencyPlan, StreamingHooks
from .inputs import move_inputs
from .mode import WeightStreamingMode
from .placement import map_tensors, move_to_host, parse_device
from .prefetcher import WeightPrefetcher
from .quantized import find_inner_tensors, is_packed_4bit, move_scales, saving_quantized_weights
from .recurrent import RecurrentUses
from .scaler import blocking_scalers
from .transfers import compute_ring_bytes
from .weights import Weight

_DEFAULT_TORCH_FUNCTIONS = (torch.Tensor.__torch_function__, torch.nn.Parameter.__torch_function__)


class StreamedModelState(ModelState):
    """With `slices`, no weight is resident, and about 1/`slices` of them is being copied at any budget."""

    device: torch.device  # from the first call on, when "cuda" has been resolved to an index
    prefetcher: WeightPrefetcher
    patches = (*ModelState.patches, blocking_scalers)

    def __init__(self, module: torch.nn.Module, stream_to: object, slices: int | None = None, **settings: Any) -> None:
        super().__init__(module, **settings)
        self.target, self._slices = parse_device(stream_to, "stream_to"), slices
        self._settings |= {"stream_to": str(self.target), "slices": slices}
        self._allows_resident_weights = slices is None and self.budget.form != "min"
        self._residency_plans: weakref.WeakKeyDictionary[Profile, ResidencyPlan] = weakref.WeakKeyDictionary()
        self.mode: WeightStreamingMode | None = None  # during a forward
        self.trained_bytes = self._checked_trained_bytes = 0
        self._other_bytes = self._budget_bytes = 0  # at the start of a call; without resident weights
        self.weights: dict[int, Weight] = {}  # by the id of their tensor
        self._subclass_ids: set[int] = set()  # of the parameters whose inner tensors are weights
        self._weight_orders: weakref.WeakKeyDictionary[torch.nn.Module, list[Weight]] = weakref.WeakKeyDictionary()
        self._pinned_weights: weakref.WeakSet[Weight] = weakref.WeakSet()
        self.owner, self.aliases = Owner(self), DeviceAliases()
        self._casts, self._recurrent_uses = AutocastCacheMirror(), RecurrentUses()
        self._calling_thread: int | None = None  # the thread whose call is running

    def attach(self) -> None:
        root = self._module()
        assert root is not None
        if not any(weight.is_cpu or weight.is_meta for weight in root.parameters()):
            move_to_host(root)  # a Trainer has already moved it to the device
        self._find_weights(root)
        super().attach()
        vars(root)[_torch.MODULE_CONVERT] = DeviceMoveHook(root, self.owner)
        self._install_submodule_hooks(root)

    def _install_submodule_hooks(self, root: torch.nn.Module) -> None:
        for module in root.modules():
            hook = get_attachment(module)
            has_other_owner = isinstance(hook, (SubmoduleHook, StreamedModelState)) and hook.owner is not self.owner
            if module is not root and (hook is None or has_other_owner):
                SubmoduleHook(module, self.owner).attach()

    def release(self, module: torch.nn.Module) -> None:
        super().release(module)
        self.aliases.close()
        move_scales(module.modules(), devices.CPU)
        vars(module).pop(_torch.MODULE_CONVERT, None)
        if hasattr(self, "prefetcher"):  # autograd's thread may briefly hold the last step
            with _torch.disable_modes():
                self.prefetcher.close()
        for submodule in module.modules():
            if isinstance(hook := get_attachment(submodule), SubmoduleHook) and hook.owner is self.owner:
                detach(submodule)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._module(), self.owner, self._settings)

    # ---- the model

    def _find_weights(self, root: torch.nn.Module) -> dict[int, Weight]:
        """Runs for every call: adapters are added and removed, and weights are frozen, tied or replaced."""
        weights: dict[int, Weight] = {}
        self._subclass_ids.clear()
        for prefix, module in root.named_modules():
            buffers = [slot for slot in _torch.get_buffer_dict(module).items() if is_streamed_buffer(slot[1])]
            for name, tensor in (*_torch.get_parameter_dict(module).items(), *buffers):
                if tensor is not None and tensor.device.type in ("cpu", "meta"):
                    for part_name, part in find_inner_tensors(f"{prefix}.{name}".lstrip("."), tensor):
                        if part is not tensor:
                            self._subclass_ids.add(id(tensor))
                        if id(part) not in weights:
                            weights[id(part)] = self._get_weight(part_name, part)
        self.weights = weights
        self.trained_bytes = sum(weight.nbytes for weight in weights.values() if not weight.frozen)
        return weights

    def _get_weight(self, name: str, tensor: torch.Tensor) -> Weight:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise LowtideError(f"{name} has no values yet, so it cannot be streamed. Load or initialise it first.")
        has_plain_functions = type(tensor).__torch_function__ in _DEFAULT_TORCH_FUNCTIONS or is_packed_4bit(tensor)
        if not (_torch.has_plain_storage(tensor) and has_plain_functions):
            raise LowtideError(f"{name} is a {type(tensor).__name__} ({tensor.layout}). It cannot be streamed.")
        weight = self.weights.get(id(tensor))
        if weight is None or weight.tensor() is not tensor:
            return Weight(name, tensor)
        weight.name, weight.nbytes, weight.frozen = name, tensor.nbytes, not tensor.requires_grad
        return weight

    # ---- a call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run_module(self._module(), args, kwargs)

    def run_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call of the model, or of any of its submodules."""
        if torch.compiler.is_compiling():  # a compiled graph would read the host's weights
            return torch.compiler.disable(self.run_module)(module, args, kwargs)
        run = functools.partial(getattr(type(module), _torch.MODULE_CALL), module)
        if self._calling_thread == threading.get_ident():
            return run(*args, **kwargs)
        if self._calling_thread is not None:
            raise LowtideError("A streamed model runs on one thread at a time, and another is inside its forward.")
        if is_capturing():
            raise LowtideError("A streamed model cannot be captured in a CUDA graph: its transfers wait for the host.")
        self._prepare_call(module)
        self.aliases.synchronize()
        self._calling_thread = threading.get_ident()
        try:
            with (
                move_inputs((args, kwargs), self.device) as (args, kwargs),
                move_buffers(self.device, list(module.modules()), self.aliases),
            ):
                return self._run_call(module, functools.partial(run, *args, **kwargs), args, kwargs)
        finally:
            self._calling_thread = None
            self.prefetcher.release_transfers()
            self.aliases.end_call()

    def _run_call(self, module: torch.nn.Module, forward: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def call() -> Any:
            with self._streaming(module) as mode:
                return map_tensors(forward(), mode.replace_output, {})

        if is_enabled() and not get_current_trace():
            self._check_host_memory()
            return self.step(module, call, args, kwargs)
        with _torch.disable_modes():  # no plan says how much memory such a call leaves available
            self.prefetcher.set_resident_weights((), 0)
            self.prefetcher.start_prefetching(self._weight_orders.get(module, ()), self._get_reserved_bytes() // 2)
        return call()

    def _prepare_call(self, module: torch.nn.Module) -> None:
        root = module if self.module is None else self.module
        self._install_submodule_hooks(root)
        weights = self._find_weights(root).values()
        if not hasattr(self, "prefetcher"):
            with _torch.disable_modes():
                self.device = torch.empty(0, device=self.target).device
            self.target = self.device
            self.prefetcher = WeightPrefetcher(
                self.device, compute_ring_bytes(sum(weight.nbytes for weight in weights))
            )
            self.state_planner.stream_device = self.device if self._slices is None else None
        self.prefetcher.recover_from_failed_backward()
        with torch.inference_mode(False):
            move_scales(root.modules(), self.device)
        # Once for each weight: a program that assigns `.data` in every step would spend its time on pinning.
        if new_weights := [weight for weight in weights if weight not in self._pinned_weights]:
            self._pinned_weights.update(new_weights)
            with _torch.disable_modes(), torch.inference_mode(False):
                pin_tensors([t for weight in new_weights if (t := weight.tensor()) is not None], self.device)
        stats = devices.get_allocator_counters(self.device)
        allocated_bytes = stats.current if stats else self.prefetcher.resident_bytes
        self._other_bytes = allocated_bytes - self.prefetcher.resident_bytes
        self._budget_bytes = (
            self.budget.get_bytes(self.device, allocated_bytes)
            or allocated_bytes + devices.get_free_and_total(self.device)[0]
        )

    @contextlib.contextmanager
    def _streaming(self, module: torch.nn.Module) -> Iterator[WeightStreamingMode]:
        mode = self.mode = WeightStreamingMode(
            self.weights,
            self._subclass_ids,
            self.prefetcher,
            self._casts,
            self._recurrent_uses,
            self.aliases,
            self._check_weight_fits,
        )
        try:
            with patching_torch, saving_quantized_weights, mode:
                yield mode
            self._weight_orders[module] = mode.order
        finally:
            self.mode = None
            mode.release_copies(release_all=True)
            self.prefetcher.release_transfers()

    def _get_reserved_bytes(self) -> int:
        """The bytes to reserve for copies in progress."""
        sizes = [weight.nbytes for weight in self.weights.values()]
        max_bytes = min(4 * max(sizes, default=0), max(self._budget_bytes - self._other_bytes, 0) // 5)
        if self._slices:
            return min(max_bytes, sum(sizes) // self._slices // 2)
        return max_bytes if self._allows_resident_weights else 0

    def _select_devices(self, tensor_devices: list[torch.device]) -> list[torch.device]:
        return sorted({*tensor_devices, self.device} - {devices.CPU}, key=str)

    def _create_hooks(self, context: StepContext) -> StreamingHooks:
        """Also makes weights resident, according to the nearest profile's `ResidencyPlan`."""
        profile_cache, model_memory, prefetcher = context.profile_cache, context.model_memory, self.prefetcher
        profile = profile_cache.find_nearest(context.shapes)
        plan = (
            self._residency_plans.get(profile) if profile and profile_cache.is_close(profile, context.shapes) else None
        )
        reserved_bytes = self._get_reserved_bytes()
        context.reserved_bytes[self.device] = min(reserved_bytes, plan.reserved_bytes) if plan else reserved_bytes
        with _torch.disable_modes():
            if plan and not self.history.has_overlapping_steps:
                stats = devices.get_allocator_counters(self.device)
                other_bytes = (
                    stats.current - prefetcher.resident_bytes
                    if stats
                    else model_memory.estimate_allocated_bytes(self.device)
                )
                prefetcher.set_resident_weights(plan.ranked_weights, plan.max_allocated_bytes - other_bytes)
            else:
                prefetcher.set_resident_weights((), 0)
        model_memory.weight_bytes[self.device] += prefetcher.resident_bytes
        return StreamingHooks(
            self.device,
            prefetcher,
            self.aliases,
            self.weights.values(),
            self.trained_bytes,
            self._residency_plans,
            self._allows_resident_weights,
        )

    # ---- budget errors

    def _check_weight_fits(self, weight: Weight) -> None:
        trained = not weight.frozen and torch.is_grad_enabled()
        if (required_bytes := weight.nbytes * (1 + trained)) > self._budget_bytes:
            gradient = " and its gradient as much again" if trained else ""
            raise BudgetError(
                f"{weight.name} alone takes {format_size(weight.nbytes)}{gradient}, but budget={str(self.budget)!r} "
                f"leaves {format_size(self._budget_bytes)} on {self.device}. A weight is streamed whole. To fit, "
                "raise the budget, use a smaller dtype, or split that layer.",
                required_bytes,
            )

    def _check_host_memory(self) -> None:
        """Once for each set of trained weights, as memory that Python has freed may not be reported as free later."""
        if self.trained_bytes <= self._checked_trained_bytes:
            return
        tensors = [weight.tensor() for weight in self.weights.values()]
        gradients = sum(t.nbytes for t in tensors if t is not None and t.requires_grad and t.grad is None)
        weights = sum(weight.nbytes for weight in self.weights.values())
        staging, (free, total) = 2 * compute_ring_bytes(weights), devices.get_free_and_total(devices.CPU)
        if gradients + staging > free:
            raise LowtideError(
                f"Too little host memory to train this model: beside {format_size(weights)} of weights it needs "
                f"{format_size(gradients)} for gradients and {format_size(staging)} for staging, and then the "
                f"optimizer's state, but {format_size(free)} of {format_size(total)} is available. "
                "Train fewer parameters (LoRA), or use a smaller dtype."
            )
        self._checked_trained_bytes = self.trained_bytes


_torch.hide_from_compiler(StreamedModelState.__call__)


def create_model_state(
    device: object, module: torch.nn.Module, settings: dict[str, Any], slices: int | None = None
) -> ModelState:
    """A `StreamedModelState`, unless `device` is None or the CPU."""
    if device is None or parse_device(device, "stream_to").type == "cpu":
        return ModelState(module, **settings)
    return StreamedModelState(module, device, slices, **settings)


def restore(module: torch.nn.Module, owner: Owner, settings: dict[str, Any]) -> StreamedModelState:
    """Pickled models name this function."""
    streamed = StreamedModelState(module, **settings)
    streamed.owner, owner.streamed = owner, weakref.ref(streamed)
    return streamed
