"""Places one optimizer's state, and takes over those of its steps that would exceed a budget.

`step` itself cannot be replaced: schedulers and wrappers keep references to it. Instead its last pre-hook applies the
update, and passes on an optimizer without parameters. So every other hook runs once, at its usual time.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch, devices
from ..errors import BudgetError, LowtideError
from ..offload.dedicated import pin_tensors
from ..profiler import record_range
from ..sizes import MIB, format_size
from ..switch import is_capturing
from ..weakset import ThreadSafeWeakSet
from .planner import StatePlanner
from .separable import find_optimizer_restriction, find_step_restriction, is_elementwise, is_separable
from .state import ParameterState, get_parameter_states, is_offloadable
from .update import ParameterUpdate, estimate_temporary_bytes, run_chunked_step

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_UNCHECKED_STEP_COUNT, _UNCHECKED_FACTOR = 64, 4  # steps skip all checks after one that would fit this many times
_BUDGET_DIVISOR = 32  # gives the least memory for chunks in flight, and the least state that is worth restoring
_INDICES = itertools.count()
_COMPILED, _CAPTURED = "its step is compiled", "its step is captured in a CUDA graph"


class OptimizerController:
    """The optimizer owns it, as a step pre-hook."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, offload_any: Callable[[StatePlanner, torch.device, int], int]
    ) -> None:
        """`offload_any` is like `offload`, for all optimizers of a planner's model."""
        self._optimizer, self._offload_any = weakref.ref(optimizer), offload_any
        self.planners: ThreadSafeWeakSet[StatePlanner] = ThreadSafeWeakSet()  # of the models that it updates
        self.unchecked_count = 0
        self.has_unpinned_state = True  # it may have been loaded since the latest step
        self.step_seconds = 0.0  # of the latest step with offloaded state
        self._step_restriction: str | None = None
        self.index = next(_INDICES)
        self._handle = optimizer.register_step_pre_hook(self) if is_separable(optimizer) else None

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def restriction(self) -> str | None:
        """Why the optimizer is left as it is."""
        return find_optimizer_restriction(self.optimizer) or self._step_restriction

    def count_bytes(self, device: torch.device | None = None, *, offloaded: bool) -> int:
        with _torch.no_subclass_functions():
            states = get_parameter_states(self.optimizer) if self._handle else ()
            return sum(state.count_bytes(offloaded=offloaded) for state in states if device in (None, state.device))

    def add_planner(self, planner: StatePlanner) -> None:
        self.planners.add(planner)
        self.unchecked_count = 0

    def become_last_hook(self) -> None:
        if self._handle:
            _torch.move_hook_to_end(self._handle)

    def close(self) -> bool:
        """Restore the state and remove the hook, unless the state does not fit. Returns whether it did."""
        if self._handle is None:
            return True
        required: collections.Counter[torch.device] = collections.Counter()
        for state in get_parameter_states(self.optimizer):
            required[state.device] += state.count_bytes(offloaded=True)
        if any(nbytes > devices.get_free_and_total(device)[0] for device, nbytes in (+required).items()):
            return False
        _restore_states(get_parameter_states(self.optimizer), required.total())
        if self.count_bytes(offloaded=True):
            return False
        _torch.GlobalHook(self._handle).remove()
        return True

    # ---- placement

    def offload(self, device: torch.device, nbytes: int) -> int:
        """Offload state until `nbytes` of `device` are free, as far as possible. Returns the bytes freed."""
        planner, freed_bytes = next(iter(self.planners), None), 0
        if planner is None or nbytes <= 0 or self.restriction:
            return 0
        self.unchecked_count = 0
        with _deferring_interrupts(), record_range("lowtide::offload"), _torch.disable_modes():
            states = [state for state in get_parameter_states(self.optimizer) if state.device == device]
            # Small tensors stay longest, since each copy costs host time.
            states.sort(key=lambda state: state.local.nbytes)
            while states and freed_bytes < nbytes:
                with torch.inference_mode(False):
                    freed_bytes += states.pop().offload(planner.offload_manager.allocate_storage)
        return freed_bytes

    def get_spare_bytes(self, device: torch.device, requested_bytes: int) -> int:
        return min([planner.get_spare_bytes(device, requested_bytes) for planner in self.planners], default=0)

    def _get_planners(self, device: torch.device) -> list[StatePlanner]:
        return [planner for planner in self.planners if planner.has_budget(device)]

    def _get_available_bytes(self, device: torch.device) -> int:
        if planners := self._get_planners(device):
            return min(planner.get_available_bytes(device) for planner in planners)
        return 1 << 62 if device == devices.CPU else devices.get_free_and_total(device)[0] // 2

    def _place_state(self, device: torch.device, updates: Sequence[ParameterUpdate]) -> int:
        """Move existing state and allocate new host state. Returns the spare bytes. No parameter has changed yet."""
        offloaded_bytes = self.count_bytes(device, offloaded=True)
        new_bytes = sum(update.new_resident_bytes for update in updates)
        planner = next(iter(self.planners), None)
        if planner is None or not (updates and devices.has_dedicated_memory(device)):
            return self._get_available_bytes(device) - new_bytes
        for update in updates:
            update.release_snapshots(planner.offload_manager.allocate_storage)
        spare_bytes = self.get_spare_bytes(device, offloaded_bytes + new_bytes) - new_bytes
        share_bytes = planner.get_budget_bytes(device, planner.get_allocated_bytes(device)) // _BUDGET_DIVISOR
        if planner.budget.form != "min":
            required_bytes = max(update.get_min_chunk_bytes() for update in updates)
            planner.chunk_bytes[device] = max(planner.chunk_bytes[device], required_bytes)
            if spare_bytes < offloaded_bytes:  # state passes through the device, and small chunks would be slow
                required_bytes = max(required_bytes, share_bytes)
            spare_bytes = min(spare_bytes, self._get_available_bytes(device) - new_bytes - required_bytes)
        for update in sorted(updates, key=lambda update: -update.local.nbytes):
            for _ in range(update.missing_count if spare_bytes < 0 and is_offloadable(update.parameter) else 0):
                if (storage := planner.offload_manager.allocate_storage(update.local.nbytes, device)) is not None:
                    update.host_storages.append(storage)
                    spare_bytes += update.local.nbytes
        if spare_bytes < 0:
            return spare_bytes + self._offload_any(planner, device, -spare_bytes)
        if offloaded_bytes and spare_bytes >= min(offloaded_bytes, share_bytes):  # not for every small fluctuation
            states = [s for s in get_parameter_states(self.optimizer) if s.device == device and not s.has_aliases()]
            spare_bytes -= _restore_states(sorted(states, key=lambda state: state.local.nbytes), spare_bytes)
        return spare_bytes

    def _find_stream_devices(self) -> dict[int, torch.device]:
        """By the id of each streamed parameter that a device can update in slices."""
        return {
            id(parameter): planner.stream_device
            for planner in self.planners
            if planner.stream_device and is_elementwise(self.optimizer)
            for parameter in planner.get_parameters()
            if parameter.is_cpu and parameter.dim() and parameter.numel()
        }

    def _place_streamed_state(self, device: torch.device, updates: Sequence[ParameterUpdate]) -> None:
        """The state of streamed parameters is always on the host. It is pinned as far as `host_limit` allows."""
        pageable_bytes = 0
        for update in updates:
            allocate_storage = next(iter(self.planners)).offload_manager.allocate_storage
            for _ in range(update.missing_count):
                if (storage := allocate_storage(update.local.nbytes, device)) is None:
                    pageable_bytes += update.local.nbytes
                else:
                    update.host_storages.append(storage)
        if pageable_bytes and pageable_bytes > (free := devices.get_free_and_total(devices.CPU)[0]):
            raise LowtideError(
                f"{type(self.optimizer).__name__}.step() needs {format_size(pageable_bytes)} more host memory for its "
                f'state, but {format_size(free)} is available. No parameter has been updated. Pass offload="disk", '
                "train fewer parameters (LoRA), or use an optimizer with less state."
            )
        if updates and self.has_unpinned_state:
            pin_tensors([update.entries[key] for update in updates for key in update.keys], device)
            self.has_unpinned_state = False

    def _check_new_state_fits(self, device: torch.device, new_bytes: int, available_bytes: int) -> None:
        planner = next(iter(self._get_planners(device)), None)
        if planner is None or planner.budget.form == "min" or new_bytes <= max(available_bytes, 0):
            return
        if not planner.budget.is_strict and (
            device == devices.CPU or new_bytes <= devices.get_free_and_total(device)[0]
        ):
            return
        changes = ["train fewer parameters (LoRA), or use an optimizer with less state"]
        settings, cause = planner.offload_manager.settings, ""
        if devices.has_dedicated_memory(device) and settings.backend is None:
            changes.insert(0, 'pass offload="host"')
        elif devices.has_dedicated_memory(device):
            cause = " Host memory is full." if settings.host_limit is None else " host_limit is reached."
            changes[:0] = ["raise host_limit"] * (settings.host_limit is not None)
            changes[:0] = ['pass offload="disk"'] * (settings.backend != "disk")
        allocated_bytes = planner.get_allocated_bytes(device)
        lowest = planner.budget.get_bytes(device, allocated_bytes) - self.get_spare_bytes(device, 1 << 62) + new_bytes
        lowest = -(-max(lowest, allocated_bytes + new_bytes) * 102 // 100 // MIB) * MIB
        raise BudgetError(
            f"{type(self.optimizer).__name__}.step() would create {format_size(new_bytes)} of state on {device}, where "
            f"the budget of {planner.budget} leaves {format_size(max(available_bytes, 0))}.{cause} No parameter has "
            f'been updated. To fit, raise the budget to "{lowest // MIB}MiB"; or {"; or ".join(changes)}.',
            lowest,
        )

    # ---- a step

    def __call__(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: Any) -> Arguments | None:
        if optimizer is not self._optimizer():  # a wrapper that shares its hooks
            return None
        if torch.compiler.is_compiling():
            if self._step_restriction != _COMPILED:
                torch.compiler.disable(self._restrict)(_COMPILED)
            return None
        compiler = _torch.swap_compiler(
            None
        )  # not None if the compiler skipped the caller, but will compile the update
        try:
            if compiler is not None or is_capturing():
                self._restrict(_CAPTURED if compiler is None else _COMPILED)
                return None
            return self._intercept_step(optimizer, args, kwargs)
        finally:
            _torch.swap_compiler(compiler)

    def _restrict(self, restriction: str | None) -> None:
        """Prepare for a step that the optimizer runs by itself."""
        if self._step_restriction in (_COMPILED, _CAPTURED):  # permanent: compiled code and graphs bypass this hook
            return
        if restriction and not self._step_restriction and (nbytes := self.count_bytes(offloaded=True)):
            if restriction == _CAPTURED:
                raise LowtideError("optimizer.step() cannot be captured in a CUDA graph while its state is offloaded.")
            for state in get_parameter_states(self.optimizer):
                state.restore()
            name = type(self.optimizer).__name__
            message = f"lowtide: {format_size(nbytes)} of {name}'s state returned to the device, as {restriction}."
            warnings.warn(message, stacklevel=1)
        self._step_restriction = restriction

    def _intercept_step(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: Any) -> Arguments | None:
        if (
            self._step_restriction in (_COMPILED, _CAPTURED)
            or len(args) + len(kwargs) > 2
            or kwargs.keys() - {"closure"}
        ):
            return None
        closure, loss = args[1] if len(args) > 1 else kwargs.get("closure"), None
        is_checked = closure is not None or self.unchecked_count <= 0
        if is_checked and (restriction := find_optimizer_restriction(optimizer)):
            self._restrict(restriction)
            return None
        if closure is not None:  # its backward creates the gradients, and may offload state
            with torch.enable_grad():
                loss = closure()
        self.unchecked_count -= 1
        with _torch.no_subclass_functions():  # a step copies offloaded state explicitly
            is_applied = self.unchecked_count < 0 and self._run_step(optimizer)
        if is_applied:
            optimizer = _torch.create_optimizer_view(
                optimizer, [group | {"params": []} for group in optimizer.param_groups]
            )
        for planner in self.planners:
            planner.end_optimizer_step()
        return None if closure is None and optimizer is args[0] else ((optimizer,), {"closure": lambda: loss})

    def _run_step(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns False if the optimizer can run the step by itself."""
        in_backward = _torch.get_backward_id() is not None
        self._restrict("it steps during backward" if in_backward else find_step_restriction(optimizer))
        if self._step_restriction:
            return False
        updates, stream_devices = collections.defaultdict(list), self._find_stream_devices()
        for group in optimizer.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                update = ParameterUpdate(optimizer, group, parameter, stream_devices.get(id(parameter)))
                updates[update.device].append(update)
        available_bytes, fits, is_ample = {}, True, bool(updates)
        with _deferring_interrupts():
            for device, device_updates in updates.items():
                self._place_streamed_state(device, [update for update in device_updates if update.is_streamed])
                spare_bytes = self._place_state(device, [update for update in device_updates if not update.is_streamed])
                new_bytes = sum(update.new_resident_bytes for update in device_updates)
                available = self._get_available_bytes(device)
                self._check_new_state_fits(device, new_bytes, available)
                available_bytes[device] = available = max(available - new_bytes, 0)
                temporary_bytes = estimate_temporary_bytes(device_updates)
                fits &= temporary_bytes <= available and not any(update.is_offloaded for update in device_updates)
                is_ample &= spare_bytes > 0 and _UNCHECKED_FACTOR * temporary_bytes <= available
            all_updates = list(itertools.chain(*updates.values()))
            if not fits:
                with record_range("lowtide::optimizer"):
                    self.step_seconds = run_chunked_step(optimizer, all_updates, available_bytes)
            elif is_ample and not any(update.missing_count for update in all_updates):
                self.unchecked_count = 0 if self.count_bytes(offloaded=True) else _UNCHECKED_STEP_COUNT
        return not fits


_torch.keep_uncompiled(OptimizerController.__call__)


def _restore_states(states: Sequence[ParameterState], max_bytes: int) -> int:
    """Returns the bytes that were moved to devices."""
    restored_bytes = 0
    with contextlib.suppress(torch.cuda.OutOfMemoryError), _torch.disable_modes(), torch.inference_mode(False):
        for state in states:
            if 0 < (nbytes := state.count_bytes(offloaded=True)) <= max_bytes - restored_bytes:
                state.restore()
                restored_bytes += nbytes
    return restored_bytes


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect on exit, so that it cannot leave a step half applied. A second one takes effect at once."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[functools.partial[Any]] = []

    def defer_interrupt(*arguments: Any) -> None:
        if pending:
            pending.pop()()
        else:
            pending.append(functools.partial(handler, *arguments))

    signal.signal(signal.SIGINT, defer_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            signal.raise_signal(signal.SIGINT)
