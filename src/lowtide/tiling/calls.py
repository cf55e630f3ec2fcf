"""Builds the node of a matrix product, a row-wise function or a classification loss.

The arguments have nodes in place of lazy tensors. A call that cannot be deferred raises `NotRowWise`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .. import _torch
from ..trace.tensors import flatten
from .leaves import Leaf, Rows, Weight, WideRows
from .nodes import FLOAT_DTYPES, Call, Node, bind_arguments, create_meta, get_meta
from .probe import SAMPLE_ROWS, NotRowWise, RowWiseProbe
from .products import project

Tensor = torch.Tensor
WeightFactory = Callable[[Tensor], Weight]

#: For each product: its parameter names, and whether its weight is [in, out].
PRODUCTS: dict[str, tuple[tuple[str, ...], bool]] = {
    "linear": (("input", "weight", "bias"), False),
    "addmm": (("bias", "input", "weight"), True),
    **dict.fromkeys(("mm", "matmul", "__matmul__"), (("input", "weight"), True)),
}
FULL_REDUCTIONS = frozenset(("sum", "mean", "any", "all"))
LOSSES = (F.cross_entropy, F.nll_loss)
ELEMENTWISE_LOSSES = (F.kl_div, F.mse_loss)
# The operand-sized tensors that an operator's untiled backward holds at once. The default is 2: saved and gradient.
_COPIES = {"add": 0, "sub": 0, "_to_copy": 1, "clone": 0, "gather": 1, "sum": 1, "mean": 1, "pow": 4, "logsumexp": 4}
_REDUCTIONS = ("none", "mean", "sum")
_LAYOUT_PRESERVING = frozenset(("float", "double", "to", "mul", "div", "tanh"))
_ADDITIVE = frozenset(("add", "sub", "clone", "_to_copy"))


def is_tileable(tensor: object, device: torch.device) -> bool:
    """Whether `tensor` supports slicing into tiles and computing on `device`."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    can_be_read = not (tensor.is_inference() and torch.is_grad_enabled())  # autograd cannot save it
    return _torch.has_plain_storage(tensor) and can_be_read and (tensor.device == device or not tensor.ndim)


def create_wide_operand(tensor: Tensor, device: torch.device) -> WideRows:
    if not (is_tileable(tensor, device) and _is_constant(tensor)):
        raise NotRowWise
    leaf = WideRows(tensor)
    leaf.record_checksum()
    return leaf


class Product(NamedTuple):
    rows: Any  # a tensor or a node
    weight: Tensor
    bias: Tensor | None
    width: int  # of the result
    dtype: torch.dtype


def parse_product(call: Call) -> Product:
    names, transposed = PRODUCTS[call.func.__name__]
    arguments = dict(zip(names, call.args)) | call.kwargs
    rows, weight, bias = arguments.get("input"), arguments.get("weight"), arguments.get("bias")
    if len(call.args) > len(names) or arguments.keys() - set(names) or not is_tileable(weight, call.device):
        raise NotRowWise
    assert weight is not None
    meta = get_meta(rows)
    if (
        weight is rows
        or weight.is_inference()
        or weight.dim() != 2
        or (call.func.__name__.endswith("mm") and meta.dim() != 2)
    ):
        raise NotRowWise
    width, depth = reversed(weight.shape) if transposed else weight.shape
    if bias is not None and not (is_tileable(bias, call.device) and bias.shape == (width,)):
        raise NotRowWise
    dtypes = {tensor.dtype for tensor in (meta, weight, bias) if tensor is not None}
    if call.autocast and dtypes.issubset(FLOAT_DTYPES[:3]):
        dtypes = {call.autocast}
    if call.autocast and isinstance(rows, Tensor) and rows.is_leaf and rows.requires_grad and {rows.dtype} != dtypes:
        raise NotRowWise  # its uses share autocast's cached cast, and a copy would not
    if meta.shape[-1] != depth or len(dtypes) > 1 or not dtypes.issubset(FLOAT_DTYPES):
        raise NotRowWise
    return Product(rows, weight, bias, width, dtypes.pop())


def create_product_node(call: Call, arguments: Product, create_weight: WeightFactory) -> Node:
    rows, weight, bias, width, dtype = arguments
    leading_shape, call.kernel_flags = get_meta(rows).shape[:-1], _torch.get_kernel_flags()
    replacements: dict[int, Any] = {
        id(rows): rows if isinstance(rows, Node) else Rows(rows),
        id(weight): create_weight(weight),
    }
    replacements[id(bias)] = None if bias is None else create_weight(bias)
    operands = [replacements[id(operand)] for operand in (rows, weight, bias)]
    for operand in filter(None, operands[1:]) if call.autocast else ():
        operand.share_cast(dtype)
    transposed = PRODUCTS[call.func.__name__][1]
    tile = dataclasses.replace(call, func=project, args=(*operands, transposed, dtype), kwargs={})
    call.args, call.kwargs = call.bind(lambda arg: replacements[id(arg)])
    meta = create_meta((*leading_shape, width), dtype)
    return Node(call, tile, meta, _needs_grad(call), len(leading_shape), copies=2, is_product=True)


def create_row_wise_nodes(
    call: Call, create_weight: WeightFactory, max_row_bytes: int, first: Tensor | None = None
) -> tuple[Any, bool]:
    """Returns the nodes of the call's results, in the same container, and whether it modified its first argument.

    A real operand is copied if its rows have at most `max_row_bytes`. `first` is one to treat as deferred.
    """
    deferred = [arg for arg in call.get_operands() if isinstance(arg, Node) or (arg is first and first is not None)]
    if len(deferred) == 1 and isinstance(deferred[0], Node) and not _has_descending_strides(deferred[0].meta):
        return _create_transposed_node(call, deferred[0], create_weight), False
    leading_shape = get_meta(deferred[0]).shape[:-1]
    if any(get_meta(arg).shape[:-1] != leading_shape or not _has_descending_strides(get_meta(arg)) for arg in deferred):
        raise NotRowWise
    samples: dict[int, Tensor] = {}
    broadcasts = False

    def is_wide(tensor: Tensor) -> bool:
        return tensor is not first and tensor.shape[-1] * tensor.element_size() > max_row_bytes

    for arg in call.get_operands():
        if isinstance(arg, (list, tuple)) and any(isinstance(item, (Tensor, Node)) for item in arg):
            raise NotRowWise
        if isinstance(arg, Tensor) and arg is not first:
            if not is_tileable(arg, call.device) or arg.dim() > len(leading_shape) + 1:
                raise NotRowWise
            if not _has_rows(arg):
                continue
            fits = all(size in (1, full) for size, full in zip(reversed(arg.shape[:-1]), reversed(leading_shape)))
            if not fits or (is_wide(arg) and not _is_constant(arg)) or not _has_descending_strides(arg):
                raise NotRowWise
            broadcasts |= arg.shape[:-1] != leading_shape
        if isinstance(arg, (Tensor, Node)):
            meta = arg.meta if isinstance(arg, Node) else arg
            shape = (*[1] * (len(leading_shape) - 1), SAMPLE_ROWS, meta.shape[-1])
            with _torch.disable_modes():
                samples[id(arg)] = torch.zeros(shape, dtype=meta.dtype, device=call.device)
    probe = RowWiseProbe([samples[id(arg)] for arg in dict.fromkeys(deferred)])
    result = probe.run(call.func, *call.bind(lambda arg: samples.get(id(arg), arg)))
    if broadcasts and not probe.elementwise:
        raise NotRowWise
    if not probe.names and not call.func.__name__.endswith("_"):  # such as `float()` of float32
        return deferred[0], False
    if not probe.names or not {"alias", "detach"}.isdisjoint(probe.names[-1:]):  # only sets a flag, or returns an alias
        raise NotRowWise
    if probe.writes and (call.get_operands()[0] is not deferred[0] or deferred[0].requires_grad > call.grad):
        raise NotRowWise

    @functools.cache
    def get_leaf(key: int) -> Leaf:
        tensor = next(arg for arg in call.get_operands() if id(arg) == key)
        if key in samples:
            return create_wide_operand(tensor, call.device) if is_wide(tensor) else Rows(tensor)
        return create_weight(tensor) if _torch.is_parameter(tensor) else Leaf(tensor)

    args, kwargs = call.bind(lambda arg: get_leaf(id(arg)) if isinstance(arg, Tensor) else arg)
    func = functools.partial(_call_on_copy, call.func) if probe.writes else call.func
    call = dataclasses.replace(call, func=func, args=args, kwargs=kwargs)
    copies = max(_COPIES.get(name, 2) for name in probe.names)
    differentiable = _needs_grad(call) and "detach" not in probe.names

    def create_node(untiled: Call, tile: Call, sample: Tensor) -> Node:
        rank = len(leading_shape) + 1
        if sample.shape[: rank - 1] != (*[1] * (rank - 2), SAMPLE_ROWS) or sample.dim() > rank or sample.is_complex():
            raise NotRowWise
        meta = (
            get_meta(deferred[0])
            if probe.writes
            else create_meta((*leading_shape, *sample.shape[rank - 1 :]), sample.dtype)
        )
        axis = rank - 1 if sample.dim() == rank else None
        return Node(untiled, tile, meta, differentiable and sample.is_floating_point(), axis, rank, copies=copies)

    if isinstance(result, Tensor):
        single = create_node(call, call, result)
        is_copy = set(probe.names) <= {"_to_copy", "clone"} and len(single.parents) == 1
        single.preserves_values = (
            is_copy and torch.promote_types(get_meta(deferred[0]).dtype, result.dtype) == result.dtype
        )
        single.is_pointwise = (
            probe.elementwise and sum(isinstance(arg, (Node, Leaf)) for arg in call.get_operands()) == 1
        )
        if probe.elementwise and all(leaf.tensor.dim() <= 2 or leaf.has_rows for leaf in _get_leaves(call)):
            single.rank = 2  # saves a view of each operand in each tile
        single.is_additive = _ADDITIVE.issuperset(probe.names)
        return single, probe.writes
    tile_calls = [
        dataclasses.replace(call, func=functools.partial(_call_and_select, func, index)) for index in range(len(result))
    ]
    items = [Call.capture(call.device, operator.getitem, call, index) for index in range(len(result))]
    return type(result)(list(map(create_node, items, tile_calls, flatten(result)))), False


def _create_transposed_node(call: Call, parent: Node, create_weight: WeightFactory) -> Node:
    """A cast or a scaling is independent of the dimension order, and preserves it."""
    if (
        any(isinstance(arg, Tensor) and arg.dim() for arg in call.get_operands())
        or call.func.__name__ not in _LAYOUT_PRESERVING
    ):
        raise NotRowWise
    columns_last = dataclasses.replace(
        parent, meta=create_meta((*parent.leading_shape, parent.width), parent.meta.dtype)
    )
    columns_last.axis = len(parent.leading_shape)
    args, kwargs = call.bind(lambda arg: columns_last if arg is parent else arg)
    node, writes = create_row_wise_nodes(dataclasses.replace(call, args=args, kwargs=kwargs), create_weight, 0)
    if node is columns_last:
        return parent
    assert isinstance(node, Node) and not writes
    node.call.args, node.call.kwargs = node.call.bind(lambda arg: parent if arg is columns_last else arg)
    with _torch.disable_modes():
        node.meta, node.axis = torch.empty_like(parent.meta, dtype=node.meta.dtype), parent.axis
    return node


def create_loss_node(call: Call) -> tuple[Node, Callable[[Tensor], Tensor]]:
    """Returns a node for the per-row losses, and a function that applies the call's reduction to them."""
    arguments = bind_arguments(call)
    scores, target, weight = arguments.pop("input"), arguments.pop("target"), arguments.pop("weight", None)
    reduction, ignored = arguments.pop("reduction"), arguments.get("ignore_index", -100)
    if arguments["size_average"] is not None or arguments["reduce"] is not None:
        raise NotRowWise
    if flatten(list(arguments.values())):  # an option that is a tensor could change before backward
        raise NotRowWise
    if call.func is not F.nll_loss and weight is None and _get_shape(scores) == _get_shape(target):
        return _create_dense_loss_node(call, [scores, target], reduction, arguments)
    if not isinstance(scores, Node) or scores.axis != 1 or call.func not in LOSSES or reduction not in _REDUCTIONS:
        raise NotRowWise
    if not is_tileable(target, call.device) or target.dtype != torch.int64 or target.shape != scores.leading_shape:
        raise NotRowWise
    if weight is not None and (not is_tileable(weight, call.device) or weight.requires_grad):
        raise NotRowWise
    dtype = torch.float32 if call.autocast and scores.meta.dtype in FLOAT_DTYPES[:2] else scores.meta.dtype
    operands = (scores, Rows(target.unsqueeze(-1)), None if weight is None else Leaf(weight))
    tile = dataclasses.replace(
        call, func=functools.partial(_compute_row_losses, call.func), args=operands, kwargs=arguments
    )

    def reduce(losses: Tensor) -> Tensor:
        if reduction == "none":
            return losses
        total = losses.sum(dtype=torch.float32 if losses.is_mps else torch.float64)
        if reduction == "mean":
            is_valid = target != ignored
            total = total / (is_valid if weight is None else weight[target * is_valid] * is_valid).sum(
                dtype=total.dtype
            )
        return total.to(dtype)

    copies = 3 * dtype.itemsize // scores.meta.element_size() + bool(arguments.get("label_smoothing"))
    copies = copies if call.func is F.cross_entropy else 1
    node = Node(call, tile, create_meta(scores.leading_shape, dtype), _needs_grad(tile), None, copies=copies)
    node.is_reduced = reduction != "none"
    if call.func is F.cross_entropy and weight is None and not arguments.get("label_smoothing"):
        node.ignore_index = ignored
    return node, reduce


def is_row_loss(call: Call) -> bool:
    """Whether `create_loss_node` applies. An elementwise loss without a reduction is like any row-wise call."""
    return call.func in LOSSES or (call.func in ELEMENTWISE_LOSSES and bind_arguments(call)["reduction"] != "none")


def _create_dense_loss_node(
    call: Call, operands: list[Any], reduction: str, options: dict[str, Any]
) -> tuple[Node, Callable[[Tensor], Tensor]]:
    """For a loss whose target is as wide as its input. Either may be a real tensor without a gradient."""
    first = next(operand for operand in operands if isinstance(operand, Node))
    divisors = {"none": 1, "sum": 1, "mean": first.row_count * (1 if call.func in LOSSES else first.width)}
    divisors |= {"batchmean": len(first.meta)} if call.func is F.kl_div else {}
    if reduction not in divisors or first.is_narrow or (call.func in LOSSES and first.axis != 1):
        raise NotRowWise
    assert first.axis is not None
    samples = []
    for index, operand in enumerate(operands):
        if not isinstance(operand, Node):
            operands[index] = create_wide_operand(operand.movedim(first.axis, -1), call.device)
        elif operand.axis != first.axis:
            raise NotRowWise
        dtype = operand.meta.dtype if isinstance(operand, Node) else operand.dtype
        with _torch.disable_modes():
            samples.append(torch.ones(1, 2, dtype=dtype, device=call.device))
    if not all(sample.is_floating_point() for sample in samples):
        raise NotRowWise
    with _torch.no_dispatch():  # autocast may choose the result's dtype. This also warns as the real call would
        result_dtype = call.func(*samples, reduction=reduction, **options).dtype
    func = functools.partial(_compute_dense_row_losses, call.func)
    tile = dataclasses.replace(call, func=func, args=tuple(operands), kwargs=options)
    meta = create_meta(first.leading_shape, torch.promote_types(result_dtype, torch.float32))
    copies = 4 * result_dtype.itemsize // first.meta.element_size()

    def reduce(losses: Tensor) -> Tensor:
        return (losses if reduction == "none" else losses.sum() / divisors[reduction]).to(result_dtype)

    return Node(call, tile, meta, _needs_grad(tile), None, copies=copies), reduce


def create_reduction_node(call: Call) -> tuple[Node, Callable[[Tensor], Tensor]]:
    """As `create_loss_node`, for a reduction over all elements."""
    scores, name = call.args[0], call.func.__name__
    is_numeric = name in ("sum", "mean")
    if scores.width == 1 or scores.meta.is_floating_point() != is_numeric:
        raise NotRowWise
    dtype = torch.promote_types(scores.meta.dtype, torch.float32) if is_numeric else torch.bool
    tile = dataclasses.replace(call, args=(scores, 1), kwargs={"dtype": dtype} if is_numeric else {})
    with _torch.no_dispatch():  # autocast may choose the result's dtype
        result_dtype = call.func(torch.zeros(1, dtype=scores.meta.dtype, device=call.device)).dtype
    node = Node(call, tile, create_meta(scores.leading_shape, dtype), is_numeric and _needs_grad(tile), None)
    return node, lambda rows: call.func(rows).to(result_dtype)


def _compute_row_losses(func: Any, scores: Tensor, target: Tensor, weight: Tensor | None, **options: Any) -> Tensor:
    losses: Tensor = func(scores, target[:, 0], weight, reduction="none", **options)
    return losses


def _compute_dense_row_losses(func: Any, scores: Tensor, target: Tensor, **options: Any) -> Tensor:
    losses: Tensor = func(scores, target, reduction="none", **options)
    return losses.view(len(scores), -1).sum(1, dtype=torch.promote_types(losses.dtype, torch.float32))


def _call_on_copy(func: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The copy keeps the strides, even non-dense ones: they decide whether `contiguous` and `reshape` alias."""
    copy = first.clone() if first.is_contiguous() else first.new_empty_strided(first.shape, first.stride()).copy_(first)
    return func(copy, *args, **kwargs)


def _call_and_select(func: Callable[..., Any], index: int, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)[index]


def _get_leaves(call: Call) -> list[Leaf]:
    return [operand for operand in call.get_operands() if isinstance(operand, Leaf)]


def _get_shape(operand: object) -> torch.Size | None:
    return operand.meta.shape if isinstance(operand, Node) else getattr(operand, "shape", None)


def _is_constant(tensor: Tensor) -> bool:
    """Whether `WideRows` can refer to `tensor`: it needs no gradient, and has a version counter."""
    return not (tensor.requires_grad or tensor.is_inference())


def _has_rows(tensor: Tensor) -> bool:
    return any(size != 1 for size in tensor.shape[:-1])


def _has_descending_strides(tensor: Tensor) -> bool:
    """Whether an elementwise result would be contiguous. Otherwise it would inherit `tensor`'s stride order."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape) if stride and size > 1]
    return strides == sorted(strides, reverse=True)


def _needs_grad(call: Call) -> bool:
    return call.grad and any(arg.requires_grad for arg in call.get_operands() if isinstance(arg, (Node, Leaf)))
