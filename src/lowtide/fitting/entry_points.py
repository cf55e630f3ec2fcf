"""The entry points of a fitted model other than its call.

- Its `forward` or one of its submodules is called directly. Each outermost submodule is then a step.
- Lightning calls `training_step`.
- A wrapper that was added after `fit` bypasses the call: PEFT's tuner, or `torch.compile`.
"""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .. import _torch
from ..attach import Attachment, detach, get_attachment, warn_if_outside_step
from ..errors import LowtideError
from ..integrations.checkpoints import in_fitted_forward
from ..integrations.common import get_imported
from ..integrations.deepspeed import release_blocks
from ..integrations.huggingface import is_tuner
from ..patches import Patch
from ..switch import is_enabled
from .growth import count_input, select_counting_layers

Module = torch.nn.Module


class EntryPointOwner(Attachment):
    """The attachment of a fitted model."""

    @abc.abstractmethod
    def create_submodule_state(self, submodule: Module) -> Attachment:
        """The attachment that runs the direct calls of `submodule` as steps."""


def install_entry_points(model_state: EntryPointOwner, model: Module) -> None:
    if _torch.is_compiled(model) and any(map(_is_lightning, model.children())):
        detach(model)
        raise LowtideError(
            "Lightning compiles a compiled module's whole training_step, which leaves lowtide nothing to decide. "
            "Fit the LightningModule itself, and compile its blocks."
        )
    install_submodule_entry_points(model_state, model.children())
    if _is_lightning(model) and "training_step" not in vars(model):
        vars(model)["training_step"] = TrainingStep(model)
    if compiled := vars(model).get(_torch.COMPILED_CALL):  # `model.compile()` came first, and takes precedence
        vars(model)[_torch.COMPILED_CALL] = _CompiledCall(model_state, model, compiled)


def remove_entry_points(model_state: EntryPointOwner, model: Module) -> None:
    release_blocks(model)
    if isinstance(vars(model).get("training_step"), TrainingStep):
        del vars(model)["training_step"]
    for module in model.modules():
        entry = vars(module).get(_torch.COMPILED_CALL)
        if isinstance(entry, _Entry) and entry.model_state is model_state:
            del vars(module)[_torch.COMPILED_CALL]
            if entry.compiled:
                vars(module)[_torch.COMPILED_CALL] = entry.compiled


def install_submodule_entry_points(model_state: EntryPointOwner, children: Iterable[Module]) -> None:
    for module in (module for child in children for module in child.modules() if _needs_entry_point(module)):
        entry = vars(module).get(_torch.COMPILED_CALL)
        if not isinstance(entry, _CompiledCall):
            compiled = entry.compiled if isinstance(entry, _SubmoduleEntry) else entry
            vars(module)[_torch.COMPILED_CALL] = _SubmoduleEntry(model_state, module, compiled)


def install_input_counters(model_state: EntryPointOwner, modules: Sequence[Module]) -> None:
    """`modules` are all of the called model's."""
    for layer in select_counting_layers(modules):
        slots = vars(layer)
        if slots.get(_torch.COMPILED_CALL) is None:
            slots[_torch.COMPILED_CALL] = _SubmoduleEntry(model_state, layer, None)
        if isinstance(entry := slots[_torch.COMPILED_CALL], _SubmoduleEntry):
            entry.counts_input = True


def _needs_entry_point(module: Module) -> bool:
    """An entry point slows every call, and a torch.nn layer is one operator, with nothing to recompute."""
    if next(module.children(), None) is not None or isinstance(module, torch.nn.RNNBase):
        return True
    definer = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return not definer.__module__.startswith("torch.nn.") and next(module.parameters(), None) is not None


class _Entry:
    """Occupies the attribute that `Module.compile` sets. `compiled` is its previous value, if any."""

    def __init__(self, model_state: EntryPointOwner, module: Module, compiled: Any) -> None:
        self.model_state, self._module, self.compiled = model_state, weakref.ref(module), compiled

    def __reduce__(self) -> tuple[Any, ...]:
        """torch omits this attribute from copies and pickles, unless a module overrides `__getstate__`."""
        return type(None), ()


class _SubmoduleEntry(_Entry):
    _state: Attachment | None = None
    counts_input = False  # for an `InputCounter`
    _is_nested = False  # whether its latest call outside backward was part of a larger step

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A shallow copy, such as DataParallel's replica, shares this object with the original.
        module: Any = None if torch.compiler.is_compiling() else _torch.get_calling_module()
        call = self.compiled or getattr(self._module() if module is None else module, _torch.MODULE_CALL)
        if self.counts_input and module is not None:
            count_input(module, args)
        if module is None or not self._is_step(module):
            return call(*args, **kwargs)
        self._state = self._state or self.model_state.create_submodule_state(module)
        return self._state.run(module, functools.partial(call, *args, **kwargs), args, kwargs)

    def _is_step(self, module: Module) -> bool:
        if in_fitted_forward():
            self._is_nested = True
            return False
        if not torch.is_grad_enabled():
            return False
        # In backward a checkpoint is calling again, and requires the same tensors to be saved as in the forward.
        self._is_nested &= _torch.get_backward_id() is not None
        if self._is_nested or module is not self._module() or get_attachment(module) or not _needs_entry_point(module):
            return False
        root = self.model_state.module  # `remove` does not find a submodule that was deleted from it
        return root is not None and get_attachment(root) is self.model_state and is_enabled()


_torch.keep_uncompiled(_SubmoduleEntry.__call__)
_torch.hide_from_compiler(_SubmoduleEntry._is_step)
_torch.hide_from_compiler(in_fitted_forward)
_torch.hide_from_compiler(count_input)


def is_passthrough_entry(module: Module) -> bool:
    """Whether its entry point only forwarded the latest call. No compiled code has traced through such an entry."""
    entry = vars(module).get(_torch.COMPILED_CALL)
    return isinstance(entry, _SubmoduleEntry) and entry._is_nested and not (entry.compiled or entry.counts_input)


class _CompiledCall(_Entry):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, call = self._module(), functools.partial(self.compiled, *args, **kwargs)
        return call() if module is None else self.model_state.run(module, call, args, kwargs)


# ---- Lightning


def _is_lightning(module: Module) -> bool:
    packages = ("lightning.pytorch", "pytorch_lightning")
    return any(isinstance(module, get_imported(f"{package}.core.module", "LightningModule")) for package in packages)


def runs_own_backward(module: Module) -> bool:
    """Lightning's strategies route `training_step` through `forward`. With manual optimization that is no forward."""
    return "forward" in vars(module) and _is_lightning(module) and not module.automatic_optimization


class TrainingStep:
    """Replaces a LightningModule's `training_step`. Pickled models name this class."""

    def __init__(self, module: Module) -> None:
        self._module = weakref.ref(module)

    @property
    def __wrapped__(self) -> Any:  # Lightning inspects the method's code and signature
        module: Any = self._module()
        return type(module).training_step.__get__(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if torch.compiler.is_compiling():
            warn_if_outside_step()
            return type(module).training_step(module, *args, **kwargs)
        call = functools.partial(self.__wrapped__, *args, **kwargs)
        model_state = get_attachment(module)
        if model_state is None or not module.automatic_optimization:
            return call()
        return model_state.run(module, call, args[:1], {})  # the batch, without its index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)


# ---- wrappers


class WrapperAttachment(Attachment, pickle_kind="Relay"):
    """Makes a wrapper's call a step of the fitted model that it has as its child `name`."""

    def __init__(self, module: Module, name: str) -> None:
        super().__init__(module, name=name)
        self._name = name

    def step(self, module: Module, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        inner = get_attachment(module.get_submodule(self._name))
        return call() if inner is None else inner.run(module, call, args, kwargs)

    evaluate = step


@Patch
def tracking_new_modules() -> Iterator[None]:
    with _torch.on_module_registration(_on_module_registered):
        yield


def _on_module_registered(parent: Module, name: str, child: Module | None) -> None:
    """A fitted model may become a wrapper's child, and a fitted model or its submodule may get a new child."""
    if not isinstance(child, Module):
        return
    inner, entry = get_attachment(child), vars(parent).get(_torch.COMPILED_CALL)
    outer: Any = entry.model_state if isinstance(entry, _Entry) else get_attachment(parent)
    if outer and outer.has_entry_points and not inner:
        install_submodule_entry_points(outer, [child])
    elif (
        inner
        and inner.has_entry_points
        and not get_attachment(parent)
        and (is_tuner(parent) or _torch.is_compiled(parent))
    ):
        WrapperAttachment(parent, name).attach()
