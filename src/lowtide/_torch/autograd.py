"""Autograd's nodes, its engine and custom Functions."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import _C

from .distributed import get_local_tensor
from .modes import enable_modes

Node = torch.autograd.graph.Node
disable_saved_tensors_hooks = torch.autograd.graph.disable_saved_tensors_hooks
get_current_node: Callable[[], Node | None] = _C._current_autograd_node
get_next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
#: The class on which to wrap `apply`. Until 2.14 `Function.apply` delegates to its base, so that even a
#: name that was bound to it earlier is intercepted.
FunctionBase: Any = torch.autograd.function._SingleLevelFunction
APPLY_IS_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
if APPLY_IS_NATIVE:
    FunctionBase = torch.autograd.Function


def get_grad_fn(tensor: torch.Tensor) -> Node | None:
    """`tensor.grad_fn`. None too for one of `split`'s views whose base was written since, which has no backward."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def get_sequence_number(node: Node) -> int:
    return node._sequence_nr()


Sizes = list[tuple[torch.device, int]]
#: In 2.4 a node does not expose its gradients' shapes, so they are recorded during the forward.
NODES_KNOW_SHAPES = hasattr(_C._functions.AddBackward0, "_input_metadata")


def get_sizes(tensors: Iterable[torch.Tensor]) -> Sizes:
    return [(tensor.device, tensor.numel() * tensor.element_size()) for tensor in map(get_local_tensor, tensors)]


def get_gradient_sizes(leaves: Iterable[torch.Tensor]) -> Sizes:
    """From torch 2.10, a leaf's gradient may have another dtype."""
    dtypes = [(get_local_tensor(leaf), getattr(leaf, "grad_dtype", None) or leaf.dtype) for leaf in leaves]
    return [(tensor.device, tensor.numel() * dtype.itemsize) for tensor, dtype in dtypes]


def get_incoming_gradient_sizes(node: Node, recorded_sizes: dict[int, Sizes]) -> Sizes:
    """The device and bytes of each gradient that `node` receives. `recorded_sizes` is by sequence number."""
    if hasattr(node, "variable") and not node.variable.is_nested:
        return get_gradient_sizes([node.variable])
    if (
        not hasattr(node, "_input_metadata") or get_sequence_number(node) in recorded_sizes
    ):  # for a DTensor, the metadata has the global shape
        return recorded_sizes.get(get_sequence_number(node), [])
    return [
        (meta.device, 0 if meta.is_nested_tensor else torch.Size(meta.shape).numel() * meta.dtype.itemsize)
        for meta in node._input_metadata
    ]


def free_without_recursion(edges: dict[Node, Any]) -> None:
    """Nodes that Python has seen are destroyed recursively, which overflows the stack in a deep graph.

    With each node's `edges` in its metadata, the recursion passes through Python, which bounds it.
    """
    for node, targets in edges.items() if len(edges) > 4000 else ():
        node.metadata["lowtide"] = targets  # type: ignore[index]


def find_nodes(roots: Iterable[Node | None]) -> list[Node]:
    """`roots` and all nodes below them, starting with the last root."""
    pending, edges = list(roots), dict[Node, Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in edges:
            edges[node] = node.next_functions
            pending += [target for target, _ in edges[node]]
    free_without_recursion(edges)
    return list(edges)


def is_in_function_forward() -> bool:
    """Whether `apply` is running a Function's forward, which it does with both modes of autograd off."""
    return not torch.is_grad_enabled() and not _C._is_fwd_grad_enabled()


def will_run(node: Node) -> bool:
    """Whether the running backward may run `node`. The engine does not list its own roots, so their edges decide."""
    if node is _C._current_autograd_node():
        return True
    try:
        below = [target for target, _ in node.next_functions if target is not None]
        return _C._will_engine_execute_node(node) or all(map(_C._will_engine_execute_node, below))
    except RuntimeError:  # raised for a leaf under `autograd.grad`
        return True


KNOWS_GRAPH_RETENTION = hasattr(_C._autograd, "_get_current_graph_task_keep_graph")


def retains_graph() -> bool:
    """Whether the running backward retains its graph. False where torch does not expose that."""
    return getattr(_C._autograd, "_get_current_graph_task_keep_graph", bool)()


def will_reach(leaf: torch.Tensor) -> bool:
    """Whether the running backward computes a gradient for `leaf`."""
    with enable_modes(), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # it is one of the inputs of `autograd.grad`
        return True


def get_backward_id() -> int | None:
    """Identifies the backward pass that is running on this thread, if one is."""
    task = _C._current_graph_task_id()
    return None if task == -1 else task


#: Calls its argument before the running backward pass returns. Older versions have only the engine's method.
queue_callback: Callable[[Callable[[], None]], None] = getattr(
    torch.autograd.graph, "queue_callback", torch.autograd.Variable._execution_engine.queue_callback
)


def get_checkpoint_module() -> Any:
    """`torch.utils.checkpoint`, imported late: in 2.4 it imports sympy, which loads slower than all of lowtide."""
    import torch.utils.checkpoint

    return torch.utils.checkpoint


def get_checkpoint_setup_name() -> str:
    """In that module, the generator that sets up a region's hooks."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(get_checkpoint_module(), f"{name}_impl") else name


def find_checkpoint_modules() -> list[Any]:
    """The imported modules that bind that generator. The composable `checkpoint` imports it by name."""
    composable = sys.modules.get("torch.distributed._composable.checkpoint_activation")
    return [module for module in (get_checkpoint_module(), composable) if hasattr(module, get_checkpoint_setup_name())]


def has_saved_tensor_hooks() -> bool:
    if hasattr(_C._autograd, "_top_saved_tensors_default_hooks"):  # 2.8
        return _C._autograd._top_saved_tensors_default_hooks(True) is not None
    try:  # disabling them raises if there are any
        with disable_saved_tensors_hooks("probing"):
            return False
    except RuntimeError:
        return True


def is_top_hook(pack: Callable[..., Any]) -> bool:
    """Whether `pack` is the innermost saved-tensor hook. Before 2.8 torch does not expose that, so it is assumed."""
    top = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: (pack,))(True)
    return top is not None and top[0] is pack


def create_selective_context(result: Any) -> Any:
    """The first argument of a selective checkpointing policy."""
    context = get_checkpoint_module().SelectiveCheckpointContext(is_recompute=False)
    context.op_output = result
    return context
