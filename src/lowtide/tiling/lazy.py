"""The tensor subclass that represents a deferred result.

1. A lazy tensor is *pending* until a call needs all of it. Then it is *forced*, along with every pending
   tensor that shares a deferred call with it, and from then on it forwards calls to the real tensor.
2. Nodes are immutable. An in-place call assigns the tensor a new node, or forces it if it has an alias.
3. It has a real autograd node, for code that inspects the graph or calls kernels from C++.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from .. import _torch, devices
from ..errors import LowtideError
from ..functions import describe_function
from ..patches import Patch, replace_attributes
from ..runtime.torch_patches import patching_native_calls
from ..trace.tensors import get_version_alias
from ..weakset import ThreadSafeWeakSet
from . import calls, dropout, quantized, stacks, views
from .leaves import Rows, Weight
from .nodes import Call, Node, copy_argument, run_untiled
from .probe import NotRowWise
from .tiles import Program, run_tiled

Tensor = torch.Tensor
_MAX_CHAIN_LENGTH = 64  # deferred calls
_METADATA = frozenset(
    "shape dtype device layout ndim requires_grad grad_fn is_leaf output_nr retains_grad names itemsize nbytes _base "
    "_version is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_sparse_csr is_nested is_quantized is_mkldnn "
    "size dim ndimension numel nelement stride element_size get_device is_contiguous is_floating_point is_complex "
    "is_conj is_neg is_inference _is_zerotensor __len__ __hash__ __dir__".split()
)
# These read only the dtype and the device of the lazy tensor.
_FACTORIES = frozenset(("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor", "to", "type_as"))
_OBSERVERS = frozenset(("register_hook", "retain_grad"))
_ADVICE = "Pass exact=True to lowtide.fit, or a larger budget."


class Owner(Protocol):
    """Makes the tiling decisions for the lazy tensors of one forward."""

    untiled_loss_bytes: collections.Counter[torch.device]

    def create_weight(self, tensor: Tensor) -> Weight: ...

    def evaluate(self, node: Node, related: Sequence[Node]) -> tuple[Tensor, bool] | None:
        """Returns the value of a narrow node and whether it was tiled, or None if `related` must be forced."""

    def on_forced(self, node: Node, cause: str) -> None: ...


class _TilingNotNeeded(NotRowWise):
    """The owner decided that the chain needs no tiling."""


class _NodeValidity:
    """Whether the deferred calls still describe a lazy tensor's values and gradient."""

    def __init__(self) -> None:
        self.is_invalidated = self.was_consumed = False
        self.version_alias: tuple[Tensor, int] | None = None

    def is_valid(self) -> bool:
        return not self.is_invalidated and not (
            self.version_alias and _torch.get_version(self.version_alias[0]) != self.version_alias[1]
        )


class Lazy(Tensor):
    node: Node
    owner: Owner
    real_tensor: Tensor | None
    validity: _NodeValidity

    def lowtide_materialize(self, cause: str) -> Tensor:
        return force(self, cause)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _handle_call(func, tuple(args), kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Runs below autograd, so the values serve one operator. Its gradient goes to the lazy tensor's node."""
        if _torch.get_schema(func).is_mutable:
            raise LowtideError(f"{func} was called from C++ on a tensor whose computation lowtide deferred. {_ADVICE}")
        args, kwargs = _torch.map_instances(Lazy, _compute_values, (args, kwargs or {}))
        return func(*args, **kwargs)


_torch.hide_from_compiler(Lazy.__torch_function__)
_torch.hide_from_compiler(Lazy.__torch_dispatch__)
_PENDING: ThreadSafeWeakSet[Lazy] = ThreadSafeWeakSet()


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Node, validity: _NodeValidity, *leaves: Tensor) -> Any:
        ctx.node, ctx.validity, ctx.dtypes = (
            node,
            validity,
            dict(zip(node.get_leaves(), (leaf.dtype for leaf in leaves))),
        )
        return _torch.create_storageless_tensor(Lazy, node.meta, node.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        node: Node = ctx.node
        if not ctx.validity.is_valid():
            _raise_for_stale_node()
        for root in node.find_roots():
            root.rounding.check_single_gradient()
        required = [leaf for leaf, needs_grad in zip(node.get_leaves(), ctx.needs_input_grad[2:]) if needs_grad]
        with torch.enable_grad():  # the full gradient already exists, so tiling would save little
            aliases = {leaf: torch.ops.aten.alias.default(leaf.get_value().to(ctx.dtypes[leaf])) for leaf in required}
            result = run_untiled([node], overrides=aliases)
        gradients = torch.autograd.grad(result, [*aliases.values()], gradient, create_graph=torch.is_grad_enabled())
        return None, None, *map(dict(zip(required, gradients)).get, node.get_leaves())


def create_lazy(node: Node, owner: Owner) -> Lazy:
    validity = _NodeValidity()
    with _torch.disable_modes(), torch.inference_mode(False), torch.set_grad_enabled(node.requires_grad):
        lazy: Lazy = _Deferred.apply(node, validity, *node.get_inputs(lambda leaf: leaf.gradient_target))
    lazy.node, lazy.owner, lazy.real_tensor, lazy.validity = node, owner, None, validity
    _PENDING.add(lazy)
    _global_hooks.retain(lazy)
    return lazy


@Patch
def _global_hooks() -> Iterator[None]:
    """In effect while any lazy tensor exists, which may be long after the forward."""
    load_state_dict = torch.nn.Module.load_state_dict

    @functools.wraps(load_state_dict)
    def back_up_and_load(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        loaded_ids = set(map(id, module.parameters()))
        for weight in find_pending_weights():
            if id(_torch.get_base(weight.original)) in loaded_ids:
                weight.back_up(on_host=True)
        return load_state_dict(module, *args, **kwargs)

    replacements = [
        (torch.nn.Module, "load_state_dict", back_up_and_load),
        _torch.replace_function_arguments(Lazy, lambda lazy: force(lazy, "a custom autograd Function")),
        _torch.bypass_ddp_sink(lambda output, is_only: _is_pending(output) and (is_only or output.node.consumed)),
    ]
    optimizer_hook = _torch.on_optimizer_step(lambda *_: back_up_weights(), before=True)
    with optimizer_hook, replace_attributes(replacements), patching_native_calls:
        yield


def find_pending(owner: Owner | None = None) -> Iterator[Lazy]:
    return (lazy for lazy in _PENDING if lazy.real_tensor is None and (owner is None or lazy.owner is owner))


def find_pending_weights(owner: Owner | None = None) -> list[Weight]:
    leaves = (leaf for lazy in find_pending(owner) for leaf in lazy.node.get_leaves())
    return [leaf for leaf in dict.fromkeys(leaves) if isinstance(leaf, Weight)]


def back_up_weights(available_bytes: float = math.inf) -> None:
    """Logits that are still referenced must keep the forward's values. CPU copies may use `available_bytes`."""
    for lazy in list(find_pending()):  # a few rows retained for logging must not cause a copy of the weight
        node = lazy.node
        was_tiled = node.was_tiled()  # otherwise an existing backup gives exact bits
        weights = (leaf for leaf in node.get_leaves() if isinstance(leaf, Weight))
        backup_bytes = sum(w.tensor.nbytes for w in weights if w.needs_backup() or (was_tiled and w.has_backup))
        if node.nbytes < backup_bytes and not (node.requires_grad or _has_alias(lazy) or stacks.is_stack(node)):
            assert node.axis is not None
            _set_real_tensor(lazy, run_tiled(node, Program(node, node.row_count)).movedim(-1, node.axis))
    for (
        lazy
    ) in find_pending():  # a tensor whose loss is still to be computed needs autocast's casts for exact gradients
        if lazy.node.consumed or not lazy.node.requires_grad:
            lazy.node.release_casts()
    for weight in filter(Weight.needs_backup, find_pending_weights()):
        if devices.has_dedicated_memory(weight.tensor.device):
            weight.back_up(on_host=True)
        elif weight.tensor.nbytes <= available_bytes:
            weight.back_up()
            available_bytes -= weight.tensor.nbytes


def start_weight_backups() -> None:
    """Start the copies for `back_up_weights` as backward begins, so that they overlap with it."""
    for leaf in dict.fromkeys(leaf for lazy in find_pending() if lazy.node.consumed for leaf in lazy.node.get_leaves()):
        if isinstance(leaf, Weight) and leaf.needs_backup():
            leaf.start_backup()


def force_readers(tensor: Tensor) -> None:
    """Force the lazy tensors that read `tensor`'s storage, before it is modified."""
    storage = tensor.untyped_storage()
    for lazy in list(find_pending()):
        if any(leaf.tensor.untyped_storage() is storage for leaf in lazy.node.get_leaves()):
            force(lazy, "a write to a weight")


def get_real_tensors(tensor: Tensor) -> list[Tensor]:
    """`tensor` itself, or the real tensors that receive a lazy tensor's gradient."""
    if not isinstance(tensor, Lazy):
        return [tensor]
    if tensor.real_tensor is not None:
        return [tensor.real_tensor]
    return [leaf.tensor for leaf in tensor.node.get_leaves() if isinstance(leaf, Rows)]


def _handle_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    func, args, kwargs = stacks.unpack_arguments(func, args, kwargs)
    name, access = describe_function(func)
    name = f"setting {name}" if access not in (None, "__get__") else name
    lazies = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Lazy)]
    if name in _OBSERVERS or func in (torch.autograd.grad, torch.autograd.backward):
        observed = args[:1] if name in _OBSERVERS else args[1] if name == "grad" else kwargs.get("inputs")
        if name == "register_hook" and _is_engine_hook(hook := kwargs.get("hook") or args[1]) and _is_pending(args[0]):
            args[0].node.engine_hooks.append(hook)
            return RemovableHandle(collections.OrderedDict())
        _torch.map_instances(Lazy, _mark_observed, observed)
    elif name == "grad":
        with _torch.no_torch_function():
            if args[0].retains_grad:  # in older versions, `backward(inputs=...)` sets this from C++
                raise _create_unobservable_error()
        if _is_pending(args[0]):
            return None
    elif lazies and all(map(_is_pending, lazies)):
        if name in _METADATA:
            with _torch.no_torch_function():
                return func(*args, **kwargs)
        if name in _FACTORIES and len(lazies) == 1 and (lazies[0] is args[0]) == name.startswith("new_"):
            like = torch.empty(0, dtype=lazies[0].node.meta.dtype, device=lazies[0].node.device)
            args, kwargs = _torch.map_instances(Lazy, lambda _: like, (args, kwargs))
        elif not _torch.is_in_graph_function():  # there, autograd would replace a lazy result's grad_fn
            try:
                with _torch.as_no_grad():
                    return _defer(func, name, args, kwargs, lazies)
            except _TilingNotNeeded:
                name = ""
            except NotRowWise:
                pass
    real_args, kwargs = _torch.map_instances(Lazy, functools.partial(force, cause=name.strip("_")), (args, kwargs))
    result = func(*real_args, **kwargs)
    if args and isinstance(args[0], Lazy):
        _match_requires_grad(args[0])
    return args[0] if name == "requires_grad_" else result  # nn.Parameter expects the type that it was given


def _match_requires_grad(lazy: Lazy) -> None:
    """C++ reads only `lazy.requires_grad`, and would drop the gradient of a real tensor that now requires one."""
    with _torch.no_torch_function():
        if lazy.real_tensor is not None and lazy.real_tensor.requires_grad and not lazy.requires_grad:
            lazy.requires_grad_().register_hook(_raise_for_stale_node)


def _raise_for_stale_node(*_: object) -> None:
    raise LowtideError(
        "A tensor whose computation lowtide deferred was modified in place or given a hook, and also used from C++ "
        f"or TorchScript. {_ADVICE}"
    )


def _defer(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], lazies: list[Lazy]) -> Any:
    first, parent = lazies[0], lazies[0].node
    owner = max(lazies, key=lambda lazy: lazy.node.requires_grad).owner  # a student's, rather than its teacher's
    if any(lazy.node.is_postponed and not _has_wide_source(lazy.node) for lazy in lazies):
        raise NotRowWise
    call = Call.capture(parent.device, func, *args, **kwargs)
    capture = (lambda arg: arg) if func is quantized.call_layer else copy_argument
    call.args, call.kwargs = call.bind(lambda arg: arg.node if isinstance(arg, Lazy) else capture(arg))
    nodes = [arg for arg in call.get_operands() if isinstance(arg, Node)]
    if len(parent.get_chain()) > _MAX_CHAIN_LENGTH or any(node.device != parent.device for node in nodes):
        raise NotRowWise
    if any(map(stacks.is_stack, nodes)):
        reduction = stacks.create_reduction_node(call, name)
        parent.consumed = parent.requires_grad  # the reduction's tiles bypass its gradient
        return create_lazy(reduction, owner)
    if func is stacks.stack:
        return create_lazy(stacks.create_stack_node(call), owner)
    is_loss = calls.is_row_loss(call)
    if is_loss or (name in calls.FULL_REDUCTIONS and len(call.get_operands()) == len(args) == 1):
        node, reduce = calls.create_loss_node(call) if is_loss else calls.create_reduction_node(call)
        result, tiled = _evaluate(node, owner)
        return reduce(result) if tiled else result
    writes = False
    if name in views.NAMES:
        if parent.is_narrow:
            raise NotRowWise
        results: Any = views.create_view_nodes(call, name)
    elif name in calls.PRODUCTS:
        results = calls.create_product_node(call, calls.parse_product(call), owner.create_weight)
    elif func is quantized.call_layer:
        results = quantized.create_layer_node(call, owner.create_weight)
    elif dropout.is_random_dropout(call):
        if parent.is_narrow:
            raise NotRowWise
        return create_lazy(dropout.create_dropout_node(call), owner)
    else:
        if name in ("to", "type_as") and len(args) == 2 and type(args[1]) is Tensor and not kwargs:
            call.func, call.args = Tensor.to, (parent, args[1].device, args[1].dtype)
        results, writes = calls.create_row_wise_nodes(call, owner.create_weight, _get_input_row_size(parent)[1])
    if writes:
        if _has_alias(first):
            raise NotRowWise
        first.node, first.validity.is_invalidated, results.is_postponed = results, True, parent.is_postponed
        return first
    if results is parent:
        return first
    if isinstance(results, Node):
        return _evaluate_or_defer(results, owner)
    return type(results)([_evaluate_or_defer(node, owner) for node in results])


def _evaluate_or_defer(node: Node, owner: Owner) -> Tensor:
    """Returns the value of a node whose rows are narrow again, and a lazy tensor for any other node."""
    width, row_bytes = _get_input_row_size(node)
    narrowed = node.is_product and 3 * node.width <= 2 * max(member.width for member in node.get_chain())
    narrow = narrowed or node.axis is None or (node.width <= width and node.row_bytes <= row_bytes)
    # A per-row statistic stays deferred, since the rows are likely to be scaled by it.
    statistic = node.width == 1 and node.axis is not None and node.requires_grad
    if not narrow and any(parent.is_postponed for parent in node.parents):
        raise NotRowWise  # the next layer starts its own chain
    if node.base or statistic or not narrow:
        return create_lazy(node, owner)
    if node.width > 1 and _may_be_in_adapter(node) and _has_wide_source(node):
        node.is_postponed = True
        return create_lazy(node, owner)
    return _evaluate(node, owner)[0]


def _may_be_in_adapter(node: Node) -> bool:
    """An adapter adds two projections of one wide tensor, and evaluating each would compute that tensor twice.

    One is expected where the wide tensor itself comes from a sum of two deferred results.
    """
    if not node.is_product:
        return any(parent.is_postponed for parent in node.parents)
    return any(member.is_additive and len(member.parents) > 1 for member in node.get_chain())


def _has_wide_source(node: Node) -> bool:
    """Whether the model still references a wide tensor from which `node` is computed."""
    chain = set(node.get_chain())
    return any(lazy.node in chain and not lazy.node.is_narrow for lazy in find_pending())


def _get_input_row_size(node: Node) -> tuple[int, int]:
    """The maximum width and row bytes of the chain's floating-point inputs."""
    starts = [leaf.tensor for leaf in node.get_leaves() if isinstance(leaf, Rows) and leaf.tensor.is_floating_point()]
    return max(t.shape[-1] for t in starts), max(t.shape[-1] * t.element_size() for t in starts)


def _evaluate(node: Node, owner: Owner) -> tuple[Tensor, bool]:
    evaluated = owner.evaluate(node, [lazy.node for lazy in _find_related(node)])
    if evaluated is None:
        raise _TilingNotNeeded
    for earlier in node.get_chain(with_grad=True):
        earlier.consumed |= node.requires_grad and earlier is not node
    _register_engine_hooks(node, evaluated[0])
    return evaluated


def _find_related(node: Node) -> list[Lazy]:
    related, nodes, others = [], set(node.get_chain()), [(lazy, set(lazy.node.get_chain())) for lazy in find_pending()]
    while connected := [pair for pair in others if not nodes.isdisjoint(pair[1])]:
        others = [pair for pair in others if nodes.isdisjoint(pair[1])]
        for lazy, chain in connected:
            related.append(lazy)
            nodes |= chain
    return related


def force(lazy: Lazy, cause: str) -> Tensor:
    if lazy.real_tensor is None and lazy.node.is_narrow:
        try:
            _set_real_tensor(lazy, _evaluate(lazy.node, lazy.owner)[0])
        except _TilingNotNeeded:
            cause = ""
    if lazy.real_tensor is None:
        related = _find_related(lazy.node)
        lazy.owner.on_forced(lazy.node, cause)
        for member, real in zip(related, run_untiled([member.node for member in related])):
            _register_engine_hooks(member.node, real)
            _set_real_tensor(member, real)
    assert lazy.real_tensor is not None
    return lazy.real_tensor


def _set_real_tensor(lazy: Lazy, real: Tensor) -> None:
    lazy.real_tensor, lazy.validity.was_consumed = real, lazy.node.consumed
    del lazy.node, lazy.owner
    with _torch.disable_modes():
        lazy.validity.version_alias = get_version_alias(real)


def _compute_values(lazy: Lazy) -> Tensor:
    if lazy.real_tensor is not None:
        return lazy.real_tensor.detach()
    lazy.owner.on_forced(lazy.node, "a call from C++")
    return run_untiled([lazy.node], grad=False)[0]


def _has_alias(lazy: Lazy) -> bool:
    base = lazy.node.base or lazy.node
    return any((other.node.base or other.node) is base for other in find_pending() if other is not lazy)


def _is_pending(tensor: object) -> bool:
    return isinstance(tensor, Lazy) and tensor.real_tensor is None


def _mark_observed(lazy: Lazy) -> None:
    if lazy.validity.was_consumed or (_is_pending(lazy) and lazy.node.consumed):
        raise _create_unobservable_error()
    lazy.validity.is_invalidated = True


def _create_unobservable_error() -> LowtideError:
    return LowtideError(
        "lowtide tiles the loss to meet the budget, so this tensor's gradient is never materialized, and cannot be "
        f"hooked, retained or requested. Request it before the loss is computed. Alternatively: {_ADVICE}"
    )


def _is_engine_hook(hook: Any) -> bool:
    """FSDP and DeepSpeed hook outputs only to detect the start of backward, or to scale the whole gradient."""
    module = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return module.startswith(("torch.distributed.fsdp", "deepspeed.runtime.utils"))


def _register_engine_hooks(node: Node, result: Tensor) -> None:
    for hook in [hook for earlier in node.get_chain() for hook in earlier.engine_hooks] if result.requires_grad else ():
        result.register_hook(hook)
