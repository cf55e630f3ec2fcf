"""The state of one fitted model. It selects each step's executor, and stores what that returns."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from .. import _torch, devices, interrupts
from ..integrations import adapt_forward
from ..integrations.deepspeed import CheckpointInterval
from ..memory import allocator, heap
from ..memory.model import ModelMemory, find_optimizers, tracking_optimizers
from ..offload.manager import OffloadManager, OffloadSettings
from ..optim import registry
from ..optim.planner import StatePlanner
from ..patches import Patch
from ..profiling.cache import ProfileCache
from ..profiling.identity import create_label, create_outline
from ..profiling.profile import Profile
from ..profiling.timings import Timings
from ..trace.recorder import get_current_trace
from .budget import Budget, warn_budget_exceeded
from .context import StepCompletion, StepContext, StepHistory
from .enforcer import BudgetEnforcer
from .entry_points import (
    EntryPointOwner,
    install_entry_points,
    install_input_counters,
    install_submodule_entry_points,
    remove_entry_points,
    runs_own_backward,
    tracking_new_modules,
)
from .evaluation import Evaluator
from .growth import GrowthGuard
from .hooks import ExecutorHooks
from .memory_check import MemoryCheckCache, RevalidationInterval, get_model_signature
from .model_memory import inspect_memory
from .optimizer_step import OptimizerStepMonitor, measuring_optimizer_steps
from .recording import RecordingExecutor
from .result import StepResult
from .step_registry import has_active_steps
from .unrecorded import PeakMonitor, StepMonitor, UnrecordedExecutor
from .workspaces import prepare_workspaces

_MAX_CACHE_ENTRIES = 32
_LEAF_TYPES = (torch.Tensor, type(None), int, float, str)


class ProfileSource(Protocol):
    """The interface of a saved plan."""

    @property
    def later_forward_count(self) -> int: ...

    def load_profile_cache(
        self, label: str, model_state: ModelState, model: torch.nn.Module, device_list: Sequence[torch.device]
    ) -> ProfileCache: ...


class ModelCall:
    """The arguments of one call. Calls with equal `signature` are expected to run the same operators."""

    def __init__(self, module: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.arguments = arguments = (*args, *kwargs.values())
        if all(isinstance(argument, _LEAF_TYPES) for argument in arguments):  # the common case needs no pytree
            self.inputs = inputs = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        else:
            self.inputs = inputs = _torch.find_tensors(arguments)
        named = (*enumerate(args), *kwargs.items())
        self.signature = (
            tuple([(tensor.dim(), tensor.dtype, tensor.requires_grad) for tensor in inputs]),
            tuple([(name, arg if arg is None or isinstance(arg, bool) else type(arg)) for name, arg in named]),
        )
        #: What can be compared without visiting submodules.
        self.key = module.training, self.signature, inputs[0].device if inputs else None


class ModelState(EntryPointOwner, pickle_kind="Fitted"):
    root: ModelState | None = None  # the fitted model's, if this state is for a directly called submodule
    #: Process-wide changes, in effect until the model is removed or garbage-collected.
    patches: ClassVar[tuple[Patch, ...]] = (
        tracking_optimizers,
        measuring_optimizer_steps,
        registry.controlling_optimizers,
        tracking_new_modules,
    )

    def __init__(
        self,
        module: torch.nn.Module,
        budget: object,
        offload: object,
        offload_dir: object,
        host_limit: object,
        exact: bool = False,
    ) -> None:
        super().__init__(
            module, budget=budget, offload=offload, offload_dir=offload_dir, host_limit=host_limit, exact=exact
        )
        self.budget, self.exact = Budget.parse(budget), exact
        self.offload_manager = OffloadManager(OffloadSettings.parse(offload, offload_dir, host_limit))
        self.timings, self.history = Timings(), StepHistory()
        self.last_result: StepResult | None = None
        self.outline: list[str] | None = None  # of the model as it was when it was fitted
        self.saved_plan: ProfileSource | None = None
        self.submodule_states: weakref.WeakSet[ModelState] = weakref.WeakSet()  # of directly called submodules
        self.group: Sequence[ModelState] = ()  # of the models that were fitted together, including this one
        self.optimizer_monitor = OptimizerStepMonitor(module)
        self.state_planner = StatePlanner(module, self.budget, self.offload_manager)
        registry.add_planner(self.state_planner)
        self.profile_caches: dict[Hashable, ProfileCache] = {}
        self._check_caches: dict[Hashable, MemoryCheckCache] = {}
        self._revalidation_interval: RevalidationInterval | None = None
        self._checkpoint_interval = CheckpointInterval()
        self._evaluator = Evaluator()
        _torch.load_dispatch_machinery()
        for patch in self.patches:  # here, as a copied or unpickled model does not call `attach`
            patch.retain(self)
        # A loss or a submodule can keep `self` alive for longer than `module`.
        self._finalizer = weakref.finalize(module, _restore_process, weakref.ref(self))

    def initialize(self, module: torch.nn.Module, saved_plan: ProfileSource | None) -> None:
        """Record the model's outline before any wrapper changes it, and start from `saved_plan`."""
        self.outline, self.saved_plan = create_outline(module), saved_plan
        self.history.later_forward_counts.append(saved_plan.later_forward_count if saved_plan else 0)

    @property
    def has_entry_points(self) -> bool:
        return type(self) is ModelState  # streaming has its own

    def attach(self) -> None:
        super().attach()
        assert self.module is not None
        if self.has_entry_points:
            install_entry_points(self, self.module)
        self._replace_engine_checkpointing(self.module)

    def release(self, module: torch.nn.Module) -> None:
        remove_entry_points(self, module)
        self._checkpoint_interval.restore_interval(module)
        self._finalizer()
        if self.root is None:
            registry.remove_planner(self.state_planner)

    def _replace_engine_checkpointing(self, module: torch.nn.Module) -> None:
        # The user asked for checkpointing and gave no size.
        if self._checkpoint_interval.disable_interval(module) and self.budget.form == "auto":
            self.budget, self.exact = Budget("min"), True
            self.state_planner.budget = self.budget

    def create_submodule_state(self, submodule: torch.nn.Module) -> ModelState:
        state = ModelState(submodule, "auto", None, None, None, self.exact)
        state.root, state.budget, state.offload_manager = self, self.budget, self.offload_manager
        state.timings, state.saved_plan = self.timings, self.saved_plan
        registry.remove_planner(state.state_planner)
        state.state_planner = self.state_planner
        self.submodule_states.add(state)
        return state

    def join_group(self, group: Sequence[ModelState]) -> None:
        """Before the first step."""
        self.group = group
        self.offload_manager = self.state_planner.offload_manager = group[0].offload_manager

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.module is not None
        return *super().__reduce__(), (list(self.module.children()),)

    def __setstate__(self, state: tuple[list[torch.nn.Module]]) -> None:
        install_submodule_entry_points(self, state[0])  # the copy's module is still empty

    def evaluate(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.exact or not self.has_entry_points:
            return call()
        return self._evaluator.run(module, call, (*args, *kwargs.values()), self.budget, self.last_result)

    # ---- starting a step

    def step(self, module: torch.nn.Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if get_current_trace() or runs_own_backward(module):  # the outermost step decides for all
            return call()
        if not has_active_steps():  # it estimates gradient accumulation
            self.state_planner.count_forward()
        model_call, interval = ModelCall(module, args, kwargs), self._revalidation_interval
        if interval and not self.history.has_overlapping_steps:
            shapes = interval.profile_cache.get_shapes(model_call.inputs, model_call.arguments)
            if interval.acquire_step(self.budget, model_call.key, shapes):
                check = interval.memory_check
                unrecorded = self._create_unrecorded(
                    interval.profile_cache, check.result.profile, check.headroom, None, model_call
                )
                return unrecorded.run(functools.partial(interval.call_directly, module, call))
        with interrupts.deferred:
            self._replace_engine_checkpointing(module)  # an engine that was created after `fit` has enabled it again
            modules = _torch.get_all_modules(module)
            executor = self.select_executor(modules, model_call)
            with adapt_forward(modules):
                return executor.run(call)

    def select_executor(
        self, modules: list[torch.nn.Module], call: ModelCall
    ) -> RecordingExecutor | UnrecordedExecutor:
        """`modules` are all of the model's, starting with the model."""
        self._revalidation_interval = None
        if not self.profile_caches:
            find_optimizers()
        signature = (tuple([module.training for module in modules]), *call.signature)
        key = hash((get_model_signature(modules, call.inputs), signature))
        check_cache = self._check_caches.get(key)
        if check_cache and (executor := self._reuse_memory_check(check_cache, modules, call)):
            return executor

        context = self._create_context(modules, call, signature, key)
        hooks = self._create_hooks(context)
        enforcer = BudgetEnforcer(context, requires_recording=hooks is not None)
        if enforcer.is_recorded:
            if self.has_entry_points and not (
                enforcer.matched_profile and enforcer.matched_profile.input_counts is not None
            ):
                install_input_counters(self.root or self, modules)
            return RecordingExecutor(enforcer, modules, hooks)
        assert enforcer.profile
        return self._create_unrecorded(context.profile_cache, enforcer.profile, enforcer.get_headroom(), enforcer, call)

    def _create_unrecorded(
        self,
        profile_cache: ProfileCache,
        profile: Profile,
        headroom: float,
        monitor: StepMonitor | None,
        call: ModelCall,
    ) -> UnrecordedExecutor:
        guard = GrowthGuard(profile.input_counts or {}, headroom, functools.partial(self._record_rest, profile, call))
        return UnrecordedExecutor(profile_cache, self.offload_manager, monitor, guard)

    def _record_rest(self, profile: Profile, call: ModelCall) -> contextlib.AbstractContextManager[list[Any]]:
        """A forward has outgrown `profile`. Its rest is a first step, from which no later step can learn."""
        assert self.module is not None
        profile.input_counts = self._revalidation_interval = None
        modules = _torch.get_all_modules(self.module)
        context = self._create_context(modules, call, (), None)
        context.exact = True  # a tiler cannot start inside a forward
        enforcer = BudgetEnforcer(context, requires_recording=True)
        # A bound on what the forward has saved so far, given the guard's limit. The CPU's meter does not count it.
        saved_bytes = np.sqrt(np.maximum(enforcer.available_bytes, 0) * float(profile.max_forward_bytes.max()))
        enforcer.unusable_bytes += enforcer.memory.select_by_meter(uncounted=saved_bytes.astype(np.int64))
        return RecordingExecutor(enforcer, modules, None).recording()

    def _reuse_memory_check(
        self, check_cache: MemoryCheckCache, modules: list[torch.nn.Module], call: ModelCall
    ) -> UnrecordedExecutor | None:
        shapes = check_cache.profile_cache.get_shapes(call.inputs, call.arguments)
        if self.history.has_overlapping_steps or not (check := check_cache.acquire_check(self.budget, shapes)):
            return None
        if self.budget.form == "auto":
            self._revalidation_interval = RevalidationInterval(check_cache, check, call.key, shapes, modules)
        growth = check.result.profile.get_growth(shapes)
        on_complete = functools.partial(self._store_completion, check_cache.profile_cache, None)
        monitor = PeakMonitor(self.root or self, self.history, check, growth, self.budget.is_strict, on_complete)
        return self._create_unrecorded(check_cache.profile_cache, check.result.profile, check.headroom, monitor, call)

    def _create_context(
        self, modules: list[torch.nn.Module], call: ModelCall, signature: tuple[Hashable, ...], check_key: int | None
    ) -> StepContext:
        """Without `check_key`, the step neither uses nor updates a cache."""
        root = self.root.module if self.root else None
        model_memory, engine = inspect_memory(
            modules, call.inputs, () if root is None else _torch.get_all_modules(root), self._get_other_modules()
        )
        model_memory.devices = device_list = self._select_devices(model_memory.devices)
        autocast_dtypes = tuple([devices.get_autocast_dtype(device.type) for device in device_list])
        key = (model_memory.signature, *device_list, *signature, autocast_dtypes)
        if (profile_cache := ProfileCache("") if check_key is None else self.profile_caches.get(key)) is None:
            profile_cache = self._create_profile_cache(modules, device_list, create_label(modules, key[1:]))
            _insert_bounded(self.profile_caches, key, profile_cache)
        shapes, planner = profile_cache.get_shapes(call.inputs, call.arguments), self.state_planner
        # Steps that wait for their backward can evict what they hold, so no state is offloaded for them.
        for device in () if has_active_steps() else device_list:
            if registry.offload_state_for_forward(planner, device, planner.get_scale(profile_cache, shapes)):
                model_memory.recount_optimizer_state()
        check_cache = self._check_caches.get(check_key)
        if check_key is not None and (check_cache is None or check_cache.profile_cache is not profile_cache):
            _insert_bounded(self._check_caches, check_key, check_cache := MemoryCheckCache(profile_cache))
        return StepContext(
            owner=self.root or self,
            budget=self.budget,
            exact=self.exact,
            offload_manager=self.offload_manager,
            timings=self.timings,
            history=self.history,
            profile_cache=profile_cache,
            model_memory=model_memory,
            engine=engine,
            workspace_bytes=max(map(prepare_workspaces, device_list)),
            shapes=shapes,
            on_complete=functools.partial(self._store_completion, profile_cache, check_cache),
            offload_optimizer_state=functools.partial(_offload_optimizer_state, planner, model_memory),
        )

    def _get_other_modules(self) -> list[torch.nn.Module]:
        models = (state.module for state in (self.root or self).group if state is not (self.root or self))
        return [module for model in models if model is not None for module in _torch.get_all_modules(model)]

    def _create_profile_cache(
        self, modules: list[torch.nn.Module], device_list: list[torch.device], label: str
    ) -> ProfileCache:
        self.offload_manager.divide_host_limit(device_list)
        for device in device_list:
            self.offload_manager.check_device(device)
        if self.saved_plan:
            return self.saved_plan.load_profile_cache(label, self, modules[0], device_list)
        return ProfileCache(label)

    def _select_devices(self, tensor_devices: list[torch.device]) -> list[torch.device]:
        """The devices with a budget."""
        return tensor_devices

    def _create_hooks(self, context: StepContext) -> ExecutorHooks | None:
        return None

    # ---- ending a step

    def _store_completion(
        self, profile_cache: ProfileCache, check_cache: MemoryCheckCache | None, completion: StepCompletion
    ) -> None:
        """`check_cache` is None if the step reused one of its checks."""
        if result := completion.result:
            if result.measured is None and self.last_result and self.last_result.plan_entry is result.plan_entry:
                result.measured = self.last_result.measured
            self.last_result = (self.root or self).last_result = result
            if check_cache:
                check_cache.update(result.profile, completion.memory_check)
                gradient_bytes = result.persistent_bytes["gradients"]
                self.state_planner.record_step(result.profile, result.plan_entry, result.budgets, gradient_bytes)
        for device, excess in completion.excess_bytes.items():
            if completion.had_pending_steps:
                cause = (
                    "An earlier forward still waits for its backward. If it needs none, run it under torch.no_grad()."
                )
            elif completion.is_recorded:
                profile_cache.overrun_bytes[device] += max(excess, int(result.budgets.max()) // 200 if result else 0)
                cause = (
                    "Kernels or the loss allocated more than lowtide estimated. Later steps reserve memory for that."
                )
            else:
                profile_cache.requires_recording = True
                cause = "It allocated more than earlier steps with such inputs. Later steps are recorded."
            warn_budget_exceeded(device, excess, cause)


def _offload_optimizer_state(
    planner: StatePlanner, model_memory: ModelMemory, device: torch.device, nbytes: int
) -> int:
    if freed_bytes := registry.offload_state(planner, device, nbytes):
        model_memory.recount_optimizer_state()
    return freed_bytes


def _restore_process(reference: weakref.ref[ModelState]) -> None:
    root = reference()
    for model_state in (root, *root.submodule_states) if root else ():
        model_state._finalizer.detach()
        for patch in model_state.patches:
            patch.release(model_state)
        allocator.restore_allocator(model_state)
        for profile_cache in model_state.profile_caches.values():
            heap.release_threshold(profile_cache)


def _insert_bounded[Item](cache: dict[Hashable, Item], key: Hashable, item: Item) -> None:
    if len(cache) >= _MAX_CACHE_ENTRIES:
        del cache[next(iter(cache))]
    cache[key] = item
