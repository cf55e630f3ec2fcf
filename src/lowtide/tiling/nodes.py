"""Deferred calls, and their results."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .. import _torch, devices
from ..errors import LowtideError
from .leaves import Leaf, Weight
from .probe import NotRowWise

Tensor = torch.Tensor
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SERIALS = itertools.count()
_IMMUTABLE_TYPES: tuple[type, ...] = (int, float, complex, str, type(None), type(Ellipsis), np.number, np.bool_)
_IMMUTABLE_TYPES += (torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(eq=False)
class Call:
    """A call with its grad mode, autocast dtype and kernel flags. Nodes, leaves and calls replace its tensors."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    grad: bool = field(default_factory=torch.is_grad_enabled)
    autocast: torch.dtype | None = None
    kernel_flags: _torch.KernelFlags | None = None  # for a product, whose rounding depends on them
    serial: int = field(default_factory=lambda: next(_SERIALS))

    @classmethod
    def capture(cls, device: torch.device, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
        return cls(func, args, kwargs, device, autocast=devices.get_autocast_dtype(device.type))

    def get_operands(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def bind(self, resolve: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(map(resolve, self.args)), {name: resolve(arg) for name, arg in self.kwargs.items()}

    def restore_modes(self, grad: bool = True) -> contextlib.AbstractContextManager[object]:
        """For use in a `with` statement. It runs for each call of each tile, so it enters only what differs."""
        stack, device_type = contextlib.ExitStack(), self.device.type
        if self.kernel_flags and self.kernel_flags != _torch.get_kernel_flags():
            stack.enter_context(use_kernel_flags(self.kernel_flags))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch.is_grad_enabled() != (self.grad and grad):
            stack.enter_context(torch.set_grad_enabled(self.grad and grad))
        if devices.get_autocast_dtype(device_type) != self.autocast:
            stack.enter_context(torch.autocast(device_type, self.autocast, bool(self.autocast)))
        return stack


@contextlib.contextmanager
def use_kernel_flags(flags: _torch.KernelFlags) -> Iterator[None]:
    _torch.switch_kernel_flags(previous := _torch.get_kernel_flags(), flags)
    try:
        yield
    finally:
        _torch.switch_kernel_flags(flags, previous)


def copy_argument(argument: Any) -> Any:
    """A snapshot of `argument`, for a deferred call. A tensor is returned unchanged, since its `Leaf` copies it."""
    if isinstance(argument, _IMMUTABLE_TYPES):
        return argument
    if type(argument) in (list, tuple):
        return type(argument)(map(copy_argument, argument))
    if isinstance(argument, slice):
        bounds = argument.start, argument.stop, argument.step
        with contextlib.suppress(TypeError):  # the real call reports a bound that is no integer
            return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    elif isinstance(argument, Tensor):
        return argument
    raise NotRowWise


def bind_arguments(call: Call) -> dict[str, Any]:
    """All arguments of a call to a Python function, by name."""
    try:
        bound = inspect.signature(call.func).bind(*call.args, **call.kwargs)
    except TypeError as error:  # the real call raises it again
        raise NotRowWise from error
    bound.apply_defaults()
    return bound.arguments


class Rounding:
    """Whether a call's rounding differs from plain PyTorch's. Autograd hooks reference it, so it holds no tensors."""

    def __init__(self) -> None:
        self.is_tiled = False  # if so, computing the call untiled no longer restores exactness
        self._backward_ids: set[int | None] = set()

    def check_single_gradient(self, *_: object) -> None:
        """Plain PyTorch would sum the gradients of an untiled call's result before running its backward."""
        if (backward_id := _torch.get_backward_id()) in self._backward_ids and not self.is_tiled:
            raise LowtideError(
                "A tensor whose computation lowtide deferred received gradients on two paths, such as from both "
                "TorchScript and Python, which would change their rounding. Pass exact=True to lowtide.fit."
            )
        self._backward_ids.add(backward_id)


@dataclass(eq=False)
class Node:
    """The result of a deferred call: rows, each of which depends on one row of each operand."""

    call: Call  # the original call
    tile: Call  # the equivalent call on a matrix of some of the rows
    meta: Tensor  # its shape, strides and dtype, on the meta device
    requires_grad: bool
    axis: int | None  # the dimension of the columns; None if a reduction removed it
    rank: int = 2  # the number of dimensions that `tile` expects of its operands
    base: Node | None = None  # if it is a view
    rows: Tensor | None = None  # for a view: the parent's row for each of its own
    copies: int = 1  # operand-sized tensors that its untiled backward holds at once
    preserves_values: bool = False  # an upcast, or a view with all of its parent's columns
    is_pointwise: bool = False  # each element depends on one element of one parent, and on no other tensor
    ignore_index: int | None = None  # set for a cross-entropy without class weights or label smoothing
    is_reduced: bool = False  # a loss whose rows are summed, so that all get the same gradient
    origin: str = ""  # for the first node of a chain: the name of the calling module
    is_product: bool = False
    is_additive: bool = False  # a sum, copy or cast, whose backward reads no values
    is_postponed: bool = False  # narrow, but deferred so that it shares tiles with later readers of its wide source
    workspace_bytes: int = 0  # temporary, and independent of the row count
    rounding: Rounding = field(default_factory=Rounding)
    consumed: bool = False  # an evaluated descendant's backward bypasses this node's gradient
    engine_hooks: list[Callable[..., Any]] = field(default_factory=list)  # to register on results computed from it

    @property
    def device(self) -> torch.device:
        return self.call.device

    @property
    def leading_shape(self) -> tuple[int, ...]:
        return tuple(size for dim, size in enumerate(self.meta.shape) if dim != self.axis)

    @property
    def row_count(self) -> int:
        return math.prod(self.leading_shape)

    @property
    def width(self) -> int:
        return 1 if self.axis is None else self.meta.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.width * self.meta.element_size()

    @property
    def nbytes(self) -> int:
        return self.row_count * self.row_bytes

    @property
    def parents(self) -> list[Node]:
        return [operand for operand in self.tile.get_operands() if isinstance(operand, Node)]

    @property
    def is_narrow(self) -> bool:
        """Whether materializing it needs no wide tensor, since it can be computed in tiles."""
        return self.width == 1 or self.is_postponed

    def get_chain(self, with_grad: bool = False) -> list[Node]:
        """This node and its ancestors. If `with_grad`, only those that its gradient reaches."""
        chain = [self]
        for node in chain:
            chain += [p for p in dict.fromkeys(node.parents) if p not in chain and p.requires_grad >= with_grad]
        return chain

    def get_leaves(self, with_grad: bool = False) -> list[Leaf]:
        operands = (operand for node in self.get_chain(with_grad) for operand in node.tile.get_operands())
        return list(dict.fromkeys(operand for operand in operands if isinstance(operand, Leaf)))

    def was_tiled(self) -> bool:
        return any(member.rounding.is_tiled for member in self.get_chain())

    def find_roots(self) -> list[Node]:
        """The first nodes of the chain that its gradient reaches."""
        return [member for member in self.get_chain(with_grad=True) if not member.parents]

    def find_origin(self) -> str:
        return next(earlier.origin for earlier in reversed(self.get_chain()) if earlier.origin)

    def release_casts(self) -> bool:
        """Release autocast's casts of the weights. Returns whether there were any."""
        return any([leaf.release_cast() for leaf in self.get_leaves() if isinstance(leaf, Weight)])

    def get_inputs(self, value: Callable[[Leaf], Tensor]) -> list[Tensor]:
        """The leaves' tensors, for an autograd node. Those that must get no gradient, not even zeros, are detached."""
        reached = set(self.get_leaves(with_grad=True))
        return [value(leaf) if leaf in reached else _torch.create_alias(value(leaf)) for leaf in self.get_leaves()]


def get_meta(rows: object) -> Tensor:
    """A tensor with the shape and dtype of `rows`, whose last dimension must be the columns."""
    if isinstance(rows, Node) and rows.axis == rows.meta.dim() - 1:
        rows = rows.meta
    if not isinstance(rows, Tensor) or rows.dim() < 2:
        raise NotRowWise
    return rows


def create_meta(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    with _torch.disable_modes():
        return torch.empty(shape, dtype=dtype, device="meta")


def run_untiled(
    nodes: Sequence[Node], grad: bool = True, overrides: Mapping[Leaf, Tensor] | None = None
) -> list[Tensor]:
    """Run the original calls in their original order. `overrides` overrides the values of leaves."""
    outputs = [node.call for node in nodes]
    uses, calls = Counter(outputs), list(dict.fromkeys(outputs))
    for call in calls:
        for earlier in _get_dependencies(call):
            calls += [] if uses[earlier] else [earlier]
            uses[earlier] += 1
    results: dict[Call, Any] = {}
    roots = {root.call: root for node in nodes for root in node.find_roots()} if overrides is None else {}

    def resolve(arg: Any) -> Any:
        if isinstance(arg, Leaf):
            return overrides[arg] if overrides and arg in overrides else arg.get_untiled_value()
        return results[arg.call] if isinstance(arg, Node) else results[arg] if isinstance(arg, Call) else arg

    for call in sorted(calls, key=lambda call: call.serial):
        args, kwargs = call.bind(resolve)
        with call.restore_modes(grad), _torch.no_torch_function():
            results[call] = call.func(*args, **kwargs)
        del args, kwargs
        if call in roots and results[call].grad_fn:
            results[call].grad_fn.register_prehook(roots[call].rounding.check_single_gradient)
        for earlier in _get_dependencies(call):
            uses[earlier] -= 1
            if not uses[earlier]:
                del results[earlier]
    return [results[call] for call in outputs]


def _get_dependencies(call: Call) -> list[Call]:
    return [arg.call if isinstance(arg, Node) else arg for arg in call.get_operands() if isinstance(arg, (Node, Call))]
