"""Decides, from sizes alone, which calls of a forward to defer and which row-wise chains to tile."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..functions import describe_function, modifies_first_argument
from ..patches import Patch, replace_attributes
from ..sizes import KIB, MIB, format_size
from ..switch import record_rounding
from ..trace.recorder import get_current_trace
from ..trace.tensors import flatten
from . import calls, quantized
from .cost import Cost, CrossEntropyCost
from .cross_entropy import match_head
from .lazy import Lazy, create_lazy, find_pending, find_pending_weights, force, force_readers
from .leaves import Weight
from .nodes import FLOAT_DTYPES, Call, Node, run_untiled
from .probe import NotRowWise
from .tiles import Program, run_tiled

Tensor = torch.Tensor
FORCED, UNTILED = -1, 0  # the choices other than a row count
_NOT_TILED = "not tiled"
MIN_DEFERRED_BYTES = 256 * KIB  # a smaller result is not worth deferring
_MIN_OPTIONAL_HEAD = 16 * MIB  # of logits. Below this, tiling's host time exceeds the recomputation that it saves
# The most that an untiled chain is expected to need for each element of its wide result, by the element's size.
# For 16 bits, that is float32 copies of soft-capped logits. Without gradients, three quarters of it.
_MAX_BYTES_PER_ELEMENT = {2: 24, 4: 28, 8: 56}
# A layer's backward also holds the rest of its block, such as attention's tensors: at least this many of its inputs.
_BLOCK_INPUT_COUNT = 8
#: The functions that can start a chain, and whether each is a matrix product.
_CHAIN_STARTS = {
    torch.nn.functional.linear: True,
    **{getattr(owner, name): True for owner in (torch, Tensor) for name in ("addmm", "mm", "matmul")},
    Tensor.__matmul__: True,
    quantized.call_layer: True,
    Tensor.to: False,
    Tensor.float: False,
}


@dataclass
class Tiling:
    """The tiling decisions of one step. Later steps of the same size repeat them."""

    deferred: set[str] = field(default_factory=set)  # calls
    #: By chain: the rows in a tile; or UNTILED, to run it without materializing its lazy tensors; or FORCED.
    choices: dict[str, int] = field(default_factory=dict)
    eager_gradients: set[str] = field(default_factory=set)  # the losses that compute gradients in their forward
    #: The bytes that autograd had saved before the loss head, for each of its rows. 0 without a large head.
    saved_per_row: int = field(default=0, compare=False)
    #: The module that calls the loss head, if no earlier call was deferred.
    head_module: str = field(default="", compare=False)
    notes: list[str] = field(default_factory=list, compare=False)
    #: An estimate of the bytes by which plain training's peak is higher.
    peak_reduction_bytes: int = field(default=0, compare=False)
    all_forced: bool = field(default=False, compare=False)  # every deferred call was eventually forced
    #: The deferred calls that the forward itself then ran untiled.
    forced: set[str] = field(default_factory=set, compare=False)

    @property
    def is_plain(self) -> bool:
        """Whether the step took as much memory as it would have without a tiler."""
        return not self.deferred or (self.all_forced and all(choice == FORCED for choice in self.choices.values()))

    @property
    def tiles(self) -> bool:
        return any(choice > 0 for choice in self.choices.values())


@dataclass
class Loss:
    """A loss that the caller computed from a deferred head. Its backward precedes the step's."""

    device: torch.device
    cost: Cost
    program: Program | None  # if it is tiled

    def shrink_tiles(self, available_bytes: int) -> int:
        """Shrink the backward's tiles to fit `available_bytes`, if possible. Returns the bytes that it allocates."""
        if self.program is None:
            return self.cost.untiled_bytes - self.cost.largest_bytes  # its saved tensors are already allocated
        self.program.backward_rows = self.cost.shrink_tile_rows(self.program.backward_rows, available_bytes)
        return self.cost.estimate_tiled_bytes(self.program.backward_rows)


class Tiler(TorchFunctionMode):
    """Defers and tiles the calls of one forward.

    Args:
        available_bytes: The bytes that the step may allocate on each device.
        gradient_bytes: The part of `available_bytes` that parameter gradients will occupy.
        weight_storage_ids: A parameter in any other storage is gathered only temporarily.
        names: Module names, by module id.
        known: Decisions to repeat, unless they no longer fit.
        is_strict: Whether `available_bytes` is a limit, which overrides speed and precision, or only a target.
        head_width: The output width that identifies a product as the loss head.
        allowance: The bytes that a tile may use even beyond `available_bytes`.
    """

    def __init__(
        self,
        available_bytes: Mapping[torch.device, int],
        gradient_bytes: Mapping[torch.device, int],
        weight_storage_ids: Collection[int] | None = None,
        names: Mapping[int, str] | None = None,
        known: Tiling | None = None,
        is_strict: bool = False,
        head_width: int = 0,
        allowance: int = 0,
    ) -> None:
        super().__init__()
        self.tiling, self._known = Tiling(), known or Tiling()
        self.tiling.notes = [note for note in self._known.notes if _NOT_TILED in note]  # no longer deferred
        self._available_bytes, self._gradient_bytes = available_bytes, gradient_bytes
        self._weight_storage_ids, self._names = weight_storage_ids, names or {}
        self._is_repeating, self._is_strict, self._is_finished = known is not None, is_strict, False
        self._head_width, self._allowance = head_width, allowance
        self._saved_bytes: Counter[torch.device] = Counter()  # by autograd, before the loss head
        self.on_tiled: Callable[[str], None] = lambda origin: None
        self._unforced: dict[int, str] = {}  # the keys of the chains' first calls, by serial number
        self._key_counts: Counter[str] = Counter()
        self.untiled_loss_bytes: Counter[torch.device] = Counter()  # allocated since this forward began
        self.loss_bytes: Counter[torch.device] = Counter()  # what the caller's loss needs for deferred calls
        self.losses: list[Loss] = []
        self.max_chain_bytes = 0  # the most that any chain, deferred or not, is expected to need untiled
        #: By device and a chain's untiled bytes: what autograd had saved before the first such chain.
        self._first_block_bytes: dict[tuple[torch.device, int], int] = {}
        self._last_projection: tuple[Callable[[], object], int] = lambda: None, 0  # its result and its input's width

    def run(
        self,
        call: Callable[[], Any],
        first_module: torch.nn.Module | None = None,
        modules: Sequence[torch.nn.Module] = (),
    ) -> Any:
        """Enters the mode only at `first_module`, which saves a Python call for each earlier torch call.

        The quantized layers among `modules` can be part of a chain.
        """
        layers = quantized.find_layers(modules, self._weight_storage_ids or ())
        try:
            with (
                _hide_tiler_from_fast_paths,
                replace_attributes(
                    [(layer, "forward", functools.partial(self._call_layer, layer)) for layer in layers]
                ),
                self._enter_at(first_module) if first_module is not None else self,
            ):
                result = call()
            for lazy in [lazy for lazy in find_pending(self) if lazy.node.is_postponed]:
                force(lazy, "")
            return result
        finally:
            self._is_finished = True
            for weight in find_pending_weights(self):
                weight.record_checksum()

    @contextlib.contextmanager
    def _enter_at(self, module: torch.nn.Module) -> Iterator[None]:
        stack_index, thread_id = _torch.get_function_mode_count(), threading.get_ident()

        def enter_mode(*_: object) -> None:
            if threading.get_ident() == thread_id and not is_entered:
                _torch.insert_function_mode(self, stack_index)
                is_entered.append(True)
                exit_stack.push(self)

        is_entered: list[bool] = []
        with contextlib.ExitStack() as exit_stack, module.register_forward_pre_hook(enter_mode, prepend=True):
            yield

    def _call_layer(self, layer: torch.nn.Linear, *args: Any, **kwargs: Any) -> Any:
        """Dispatches a quantized layer's call like a torch function's, but to no other mode."""
        if torch.compiler.is_compiling() or kwargs or len(args) != 1 or _torch.get_function_modes()[-1:] != [self]:
            return type(layer).forward(layer, *args, **kwargs)
        handler = Lazy if type(args[0]) is Lazy else self
        with _torch.without_top_function_mode():
            return handler.__torch_function__(quantized.call_layer, (), (args[0], layer))

    def find_unconsumed_nodes(self) -> list[Node]:
        """The nodes that the forward returned pending, and from which no loss has been computed."""
        return [lazy.node for lazy in _find_unconsumed() if lazy.owner is self]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            pass
        elif func in _CHAIN_STARTS and Lazy not in types:
            with contextlib.suppress(NotRowWise):
                return self._start_chain(func, tuple(args), kwargs)
            result = func(*args, **kwargs)
            if func is torch.nn.functional.linear and args:
                self._last_projection = weakref.ref(result), args[0].shape[-1]
            return result
        elif self.tiling.deferred and (_modifies_first_argument(func) or "out" in kwargs):
            for target in flatten(kwargs.get("out", args[:1])):
                if _torch.has_plain_storage(target):
                    force_readers(target)
        return func(*args, **kwargs)

    def _start_chain(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Defer a call that widens its rows."""
        if not args or not isinstance(args[0], Tensor) or args[0].device not in self._available_bytes:
            raise NotRowWise
        call = Call.capture(args[0].device, func, *args, **kwargs)
        is_product, is_quantized = _CHAIN_STARTS[func], func is quantized.call_layer
        product = calls.parse_product(call) if is_product and not is_quantized else None
        if is_product:
            rows, width = (product.rows, product.width) if product else (args[0], args[1].out_features)
            dtype = product.dtype if product else call.autocast or rows.dtype
            get_projected, input_width = self._last_projection  # an adapter's two products count as one
            widens = rows.dim() > 1 and dtype in FLOAT_DTYPES
            widens = widens and 2 * width >= 3 * max(rows.shape[-1], input_width * (rows is get_projected()))
        else:
            rows, dtype = args[0], torch.float32
            to_float = func is Tensor.float or any(arg is dtype for arg in call.get_operands())
            widens = to_float and rows.dtype in (torch.float16, torch.bfloat16) and rows.dim() > 1
            width = rows.shape[-1] if widens else 0
            widens = widens and not _torch.is_parameter(rows)
        if not (widens and rows.numel() and calls.is_tileable(rows, call.device) and _torch.can_defer_calls()):
            raise NotRowWise
        key = self._create_key(f"{rows.shape[-1]} to {width} {dtype}")
        row_count = rows.numel() // rows.shape[-1]
        nbytes, available_bytes = row_count * width * dtype.itemsize, self._available_bytes[call.device]
        max_bytes = row_count * width * _MAX_BYTES_PER_ELEMENT[dtype.itemsize] * (4 if call.grad else 3) // 4
        if call.grad and self._is_strict and width != self._head_width:  # see `_count_block_bytes`
            max_bytes += max(_BLOCK_INPUT_COUNT * rows.nbytes, max_bytes)
        self.max_chain_bytes = max(self.max_chain_bytes, max_bytes)
        loss_bytes = 3 * row_count * width * max(dtype.itemsize, 4)  # a log-softmax and two gradients
        is_head = is_product and call.grad and width == self._head_width
        if is_head and not self.tiling.deferred and key.endswith("#1"):
            self.tiling.head_module = self._names.get(id(_torch.get_calling_module()), "")
        is_large_head = is_head and self._is_strict and nbytes >= _MIN_OPTIONAL_HEAD
        if is_large_head:
            self._count_saved_bytes(call.device, row_count)
        if not (
            key in self._known.deferred
            or (is_large_head and self._saved_bytes[call.device] + loss_bytes > available_bytes)
            or (
                not self._is_repeating
                and nbytes >= MIN_DEFERRED_BYTES
                and max_bytes > available_bytes - self._gradient_bytes[call.device]
            )
        ):
            raise NotRowWise
        with _torch.as_no_grad():
            if is_quantized:
                node = quantized.create_layer_node(call, self.create_weight)
            elif product:
                node = calls.create_product_node(call, product, self.create_weight)
            else:
                node = calls.create_row_wise_nodes(call, self.create_weight, 0, rows)[0]
        self.tiling.deferred.add(key)
        name = self._names.get(id(_torch.get_calling_module())) or "the model"
        node.origin = name if name.isdigit() else re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        self._unforced[node.call.serial] = key
        self.tiling.all_forced = False
        return create_lazy(node, self)

    def _count_saved_bytes(self, device: torch.device, row_count: int) -> None:
        if self._saved_bytes[device]:
            return
        # A repeated step may have only a partial trace.
        saved_per_row = self._known.saved_per_row or _sum_saved_bytes(device) // row_count
        self.tiling.saved_per_row, self._saved_bytes[device] = saved_per_row, saved_per_row * row_count

    def _create_key(self, signature: str) -> str:
        """Calls with one signature may differ in their row count, so each has its own key."""
        self._key_counts[signature] += 1
        return f"{signature} #{self._key_counts[signature]}"

    def create_weight(self, tensor: Tensor) -> Weight:
        weight = Weight(tensor)
        gathered = self._weight_storage_ids is not None and id(tensor.untyped_storage()) not in self._weight_storage_ids
        if self._is_finished:
            weight.record_checksum()
        elif gathered and _torch.is_parameter(tensor):
            weight.back_up()
        return weight

    def evaluate(self, node: Node, related: Sequence[Node]) -> tuple[Tensor, bool] | None:
        chain = node.get_chain()
        key = self._create_key(" ".join(str(member.row_bytes) for member in reversed(chain) if not member.base))
        cost = self._select_schedule(node, related, key)
        if (choice := self._known.choices.get(key, FORCED)) <= 0:  # fewer bytes may be available now
            choice = self._choose_tile_rows(node, cost, related)
        if choice > 0 and self._is_strict:
            choice = cost.shrink_tile_rows(choice, self._get_available_bytes(node, cost, related))
        self.tiling.choices[key] = choice
        program = cost.build_program(node, choice) if choice > 0 else None
        if program and program.eager_gradients:
            self.tiling.eager_gradients.add(key)
        if self._is_finished and node.requires_grad:
            peak_bytes = (
                cost.estimate_tiled_bytes(choice)
                if program
                else cost.untiled_bytes + cost.largest_bytes * (choice == FORCED)
            )
            self.loss_bytes[node.device] = max(self.loss_bytes[node.device], peak_bytes)
            self.losses.append(Loss(node.device, cost, program))
        if choice <= 0 and node.width == 1 and node.requires_grad:
            for tiler in {self, *(lazy.owner for lazy in _find_unconsumed())}:
                tiler.untiled_loss_bytes[node.device] += cost.largest_bytes * (1 + (choice == FORCED))
        if choice == FORCED:
            return None
        if program is None:
            return run_untiled([node])[0], False
        for member in chain:
            member.rounding.is_tiled = True
        if node.release_casts():
            torch.clear_autocast_cache()  # tiles create their own temporary casts
        record_rounding(max(torch.finfo(member.meta.dtype).eps for member in chain if member.meta.is_floating_point()))
        if node.requires_grad:
            self.tiling.peak_reduction_bytes += (
                cost.saved_bytes if node.width > 1 else cost.estimate_peak_reduction(choice)
            )
        self._add_note(node, f"tiled, {choice:,} rows at a time")
        self.on_tiled(node.find_origin())
        return run_tiled(node, program, cost.estimate_backward_bytes(choice)), True

    def _select_schedule(self, node: Node, related: Sequence[Node], key: str) -> Cost:
        """Returns the cost of the schedule with which `node` would be tiled."""
        general, head = Cost(node), match_head(node)
        if head is None or (general.is_chunk and head.weight.float32_proxy is not None):  # chunks accumulate in float32
            return general
        recomputed, eager = CrossEntropyCost(node, head, False), CrossEntropyCost(node, head, True)
        # In float16 the logits' gradient underflows without the loss scale, which only backward knows.
        if node.requires_grad and head.dtype != torch.float16 and not (general.is_chunk or head.transforms):
            available_bytes = self._get_available_bytes(node, general, related)
            # Outside the forward, residuals cannot be evicted. The lower ratio for a known decision keeps it stable.
            ratio = (2 if key in self._known.eager_gradients else 3) * (2 if self._is_finished else 1)
            residuals_fit = (
                self._is_strict
                and ratio * eager.residual_bytes <= available_bytes
                and eager.estimate_tiled_bytes(0) <= available_bytes * 3 // 4
            )
            # With few rows, the fourth product costs less than recomputing the activations that the residuals evict.
            is_faster = node.is_reduced and node.row_count >= 2 * head.rows.tensor.shape[-1]
            is_lowest = node.row_count <= head.class_count or not self._is_strict
            if residuals_fit and is_faster if head.is_trained else residuals_fit or is_lowest:
                return eager
        return recomputed if node.row_count <= head.class_count or not node.requires_grad else general

    def _saves_time(self, node: Node, cost: Cost, available_bytes: int) -> bool:
        """Whether tiling a loss that also fits untiled costs less than recomputing the activations that it evicts."""
        excess_bytes = self._saved_bytes[node.device] + cost.untiled_bytes - available_bytes
        if node.width > 1 or not node.requires_grad or excess_bytes <= cost.input_bytes:
            return False
        tiled_bytes = cost.estimate_tiled_bytes(cost.select_tile_rows(available_bytes))
        freed_bytes = min(excess_bytes, cost.untiled_bytes - tiled_bytes)
        if isinstance(cost, CrossEntropyCost) and cost.eager_gradients:
            return freed_bytes > 0
        # Tiling repeats one product. About half of the saved bytes come from products of the same depth.
        return freed_bytes > 2 * max(member.nbytes for member in node.get_chain() if not member.parents)

    def _get_available_bytes(self, node: Node, cost: Cost, related: Sequence[Node]) -> int:
        available_bytes = self._available_bytes[node.device] - cost.input_bytes
        if node.width == 1:
            return available_bytes - self.untiled_loss_bytes[node.device] - _count_other_logits_bytes(related)
        # The gradients of later layers are allocated before this chain's backward.
        return available_bytes - self._gradient_bytes[node.device] + cost.gradient_bytes // 2

    def _count_block_bytes(self, node: Node, cost: Cost) -> int:
        """What backward may hold beside an untiled layer. Plain training holds it too, with all gradients."""
        if node.width == 1 or not (node.requires_grad and self._is_strict):
            return 0
        if (key := (node.device, cost.untiled_bytes)) not in self._first_block_bytes:
            self._first_block_bytes[key] = _sum_saved_bytes(node.device)
        return min(max(_BLOCK_INPUT_COUNT * cost.input_bytes, cost.untiled_bytes), self._first_block_bytes[key])

    def _choose_tile_rows(self, node: Node, cost: Cost, related: Sequence[Node]) -> int:
        available_bytes, is_loss = self._get_available_bytes(node, cost, related), node.width == 1
        block_bytes = self._count_block_bytes(node, cost)
        # A second loss on logits that stayed lazy has its own backward through the head, which rounds like a tile.
        is_exact = not (node.was_tiled() or (node.requires_grad and any(root.consumed for root in node.find_roots())))
        fits_untiled = cost.untiled_bytes + block_bytes <= available_bytes
        if fits_untiled and is_exact and not self._saves_time(node, cost, available_bytes):
            is_metric = is_loss and not node.requires_grad and any(other.requires_grad for other in related)
            if is_metric:  # the decision is left to the loss
                return UNTILED
            sizes = [other.nbytes for other in related if not other.base]
            # The caller may retain its logits, and they alone may exceed the available bytes.
            forced_bytes = max(sum(sizes) + cost.largest_bytes, cost.untiled_bytes + max(sizes, default=0))
            exceeds_if_forced = forced_bytes + _count_other_logits_bytes(related) > available_bytes
            return UNTILED if is_loss and exceeds_if_forced and not cost.is_chunk else FORCED
        rows = cost.select_tile_rows(available_bytes - min(block_bytes, available_bytes * 2 // 3), self._allowance)
        return (
            rows
            if cost.estimate_tiled_bytes(rows) < cost.untiled_bytes * 0.9 or cost.untiled_bytes <= available_bytes
            else FORCED
        )

    def on_forced(self, node: Node, cause: str) -> None:
        for member in node.get_chain():
            key = self._unforced.pop(member.call.serial, None)
            if key and not (self._is_finished or member.consumed or member.rounding.is_tiled):
                self.tiling.forced.add(key)
        self.tiling.all_forced = not self._unforced
        if cause:
            self._add_note(node, f"{_NOT_TILED}, as {cause} needed all {format_size(node.nbytes)} at once")

    def _add_note(self, node: Node, decision: str) -> None:
        if (note := f"{node.find_origin()}: {decision}") not in self.tiling.notes:
            self.tiling.notes.append(note)


_torch.hide_from_compiler(Tiler.__torch_function__)


def _sum_saved_bytes(device: torch.device) -> int:
    """What plain PyTorch would hold for backward at this point of the forward."""
    values = trace.values if (trace := get_current_trace()) else ()
    return sum(value.nbytes for value in values if value.saves and not value.external and value.device == device)


def _find_unconsumed() -> list[Lazy]:
    return [lazy for lazy in find_pending() if lazy.node.requires_grad and not lazy.node.consumed]


def _count_other_logits_bytes(related: Sequence[Node]) -> int:
    """The bytes of pending logits outside `related`. A softmax of that size will be saved for each."""
    return sum(lazy.node.nbytes for lazy in _find_unconsumed() if not lazy.node.base and lazy.node not in related)


def _modifies_first_argument(func: Any) -> bool:
    name, access = describe_function(func)
    return modifies_first_argument(name) or name == "__setitem__" or access == "__set__"


@Patch
def _hide_tiler_from_fast_paths() -> Iterator[None]:
    """Under any function mode a frozen `nn.MultiheadAttention` skips its fused path, and rounds differently."""
    original = torch.overrides.has_torch_function

    def has_torch_function(tensors: Any) -> bool:
        if torch.compiler.is_compiling() or [type(mode) for mode in _torch.get_function_modes()] != [Tiler]:
            return bool(original(tensors))
        with _torch.without_top_function_mode():
            return bool(original(tensors))

    torch.overrides.has_torch_function = has_torch_function  # type: ignore[assignment]
    yield
    torch.overrides.has_torch_function = original
