"""Estimates, from sizes alone, the memory that a row-wise chain needs with and without tiling."""

from __future__ import annotations

import math
from collections import Counter

from .cross_entropy import CrossEntropyProgram, Head, count_columns
from .leaves import Rows, Weight
from .nodes import Node
from .softmax import CHUNK_COUNT, UNFUSED, select_implementation
from .tiles import MIN_TILE_ROWS, Program

_EFFICIENT_ROWS = 512
_MAX_HEAD_ROWS = 2048  # a GPU's products get no faster beyond this, so the memory is better used for activations


class Cost:
    """In bytes. `untiled_bytes` is the untiled backward's peak, and `saved_bytes` is what autograd saves for it."""

    def __init__(self, node: Node) -> None:
        chain, leaves = node.get_chain(), node.get_leaves()
        weights = [leaf for leaf in leaves if isinstance(leaf, Weight)]
        self.input_bytes = max(leaf.tensor.nbytes for leaf in leaves if isinstance(leaf, Rows))
        reached = node.get_leaves(with_grad=True) if node.requires_grad else ()
        trained = [weight for weight in weights if weight.requires_grad and weight in reached]
        self.gradient_bytes = sum(weight.tensor.nbytes for weight in trained)
        self.largest_bytes = max(member.nbytes for member in chain)
        self.saved_bytes = sum(parent.nbytes for member in chain if member.copies > 1 for parent in set(member.parents))

        row_peaks = [
            member.row_bytes + member.copies * sum(p.row_bytes for p in set(member.parents)) for member in chain
        ]
        readers = Counter(parent for member in chain for parent in set(member.parents))
        shared_gradient_bytes = max((member.nbytes for member, count in readers.items() if count > 1), default=0)
        self.untiled_bytes = shared_gradient_bytes + max(
            need * member.row_count for need, member in zip(row_peaks, chain)
        )
        count = max(member.row_count for member in chain)
        self._row_fraction = node.row_count / count
        self.is_chunk = self._row_fraction <= 0.5  # as in a loop over row chunks, whose other iterations need as much
        if self.is_chunk:
            self.untiled_bytes = max(row_peaks) * count + self.largest_bytes
        if node.width == 1 and node.requires_grad and all(member.copies < 2 for member in chain if member.parents):
            # A gather from raw logits: their logsumexp will follow.
            self.untiled_bytes = max(self.untiled_bytes, 6 * self.largest_bytes)
        self.untiled_bytes = max(self.untiled_bytes, self.largest_bytes + self.gradient_bytes)
        if not node.requires_grad:
            self.untiled_bytes = _estimate_untiled_forward_bytes(chain)
        workspace_bytes = max(member.workspace_bytes for member in chain)
        self.untiled_bytes += workspace_bytes

        self._requires_grad = node.requires_grad
        self._row_count, self._max_rows = node.row_count, _MAX_HEAD_ROWS if node.width == 1 else node.row_count
        self._row_bytes = max(row_peaks) + sum(member.row_bytes for member in chain if not member.base) // 2
        # Calls on a wide operand have temporaries of its size.
        self._row_bytes += 2 * sum(w.tensor.shape[-1] * w.tensor.element_size() for w in weights if w.has_rows)
        self._autocast = any(member.call.autocast for member in chain)
        self._cast_bytes = sum(2 * w.tensor.numel() for w in weights if self._autocast and w.tensor.element_size() > 2)
        self._cast_bytes += workspace_bytes
        self._proxied_bytes = sum(weight.tensor.nbytes for weight in trained if weight.float32_proxy is not None)

    def build_program(self, node: Node, rows: int) -> Program:
        return Program(node, rows, self.estimate_forward_bytes(rows))

    def select_tile_rows(self, available_bytes: int, allowance: int = 0) -> int:
        """Larger tiles are faster, up to a quarter of `available_bytes`. A tile may always use `allowance` bytes."""
        if allowance and self.input_bytes >= _EFFICIENT_ROWS * self._row_bytes:
            allowance = max(allowance, self.input_bytes)  # a long sequence needs several tensors of this size anyway
        nbytes = max(
            self.gradient_bytes,
            self.input_bytes,
            allowance,
            min(available_bytes - self.estimate_tiled_bytes(0), self.untiled_bytes) // 4,
        )
        rows = 1 << max(min(nbytes // self._row_bytes, 2 * self._max_rows - 1), MIN_TILE_ROWS).bit_length() - 1
        available_bytes = (
            max(available_bytes, self.estimate_tiled_bytes(0) + allowance)
            if allowance >= MIN_TILE_ROWS * self._row_bytes
            else available_bytes
        )
        if self._proxied_bytes < self.gradient_bytes and not self._autocast:
            # These accumulators have the products' precision, so many tiles would round more than one product does.
            rows = max(rows, -(-3 * math.isqrt(self._row_count) // MIN_TILE_ROWS) * MIN_TILE_ROWS)
        return min(
            self.shrink_tile_rows(rows, available_bytes)
            if self.estimate_tiled_bytes(MIN_TILE_ROWS) <= available_bytes
            else rows,
            self._row_count,
        )

    def shrink_tile_rows(self, rows: int, available_bytes: int) -> int:
        """Halves `rows` until the tile fits. If none fits, until it adds at most a quarter to the fixed bytes."""
        if available_bytes < self.estimate_tiled_bytes(MIN_TILE_ROWS):
            available_bytes = self.estimate_tiled_bytes(0) + max(self.estimate_tiled_bytes(0), self.input_bytes) // 4
        while rows > MIN_TILE_ROWS and self.estimate_tiled_bytes(rows) > available_bytes:
            rows = max(rows // 2, MIN_TILE_ROWS)
        return rows

    def estimate_peak_reduction(self, rows: int) -> int:
        """By how much tiling a loss lowers the peak."""
        return int((self.untiled_bytes - self.estimate_tiled_bytes(rows)) * self._row_fraction)

    def estimate_forward_bytes(self, rows: int) -> int:
        return self._cast_bytes + rows * self._row_bytes * 2 // 3

    def estimate_backward_bytes(self, rows: int) -> int:
        """Excludes the gradients on the autograd node's edges. Those of weights with a proxy are allocated later."""
        return max(self._cast_bytes + rows * self._row_bytes - self._proxied_bytes, 0)

    def estimate_tiled_bytes(self, rows: int) -> int:
        """The tiled counterpart of `untiled_bytes`."""
        return self.gradient_bytes + 2 * self._proxied_bytes + self.estimate_backward_bytes(rows)


def _estimate_untiled_forward_bytes(chain: list[Node]) -> int:
    """Without autograd: a call's operands, temporaries and result, and one tensor that the model still references."""
    peak_bytes = 0
    for member in chain:
        operand_bytes = [parent.nbytes for parent in set(member.parents)]
        has_temporaries = member.width == 1 and member.copies > 1  # such as a log-softmax
        temporary_bytes = max(member.copies - 2, 1) * max(operand_bytes, default=0) * has_temporaries
        peak_bytes = max(peak_bytes, member.nbytes * (not member.base) + sum(operand_bytes) + temporary_bytes)
    roots = sorted(member.nbytes for member in chain if not member.parents)
    has_intermediates = any(member.parents and not member.base for member in chain[1:])
    return peak_bytes + roots[-1] * has_intermediates


class CrossEntropyCost(Cost):
    """For a `CrossEntropyProgram` with one of its two schedules."""

    def __init__(self, node: Node, head: Head, eager_gradients: bool) -> None:
        super().__init__(node)
        # `head` is not kept: a step outlives its loss, and would form a reference cycle through the autograd graph.
        self.eager_gradients, self._class_count, self._proxied_bytes = eager_gradients, head.class_count, 0
        rows, itemsize = head.rows.tensor, head.accumulator_dtype.itemsize
        temporary_itemsize = itemsize * (select_implementation(node.device, head.logits_dtype) is UNFUSED)
        self._row_bytes = head.class_count * (head.dtype.itemsize + 2 * temporary_itemsize // CHUNK_COUNT)
        # On the CPU, an operator on mixed dtypes makes full-size casts of its operands and its result.
        cast_count = 2 * (rows.is_cpu and head.dtype != head.accumulator_dtype)
        self._block_itemsize = head.dtype.itemsize + (1 + cast_count) * temporary_itemsize
        if head.transforms:  # a result or two at a time in the forward; all of them and their gradients in backward
            itemsizes = [transform.meta.element_size() for transform in head.transforms]
            self._row_bytes += 2 * max(itemsizes) * head.class_count
            self._block_itemsize += sum(itemsizes) + 3 * max(itemsizes)
        element_count = node.row_count * rows.shape[-1]
        is_gathered = any(member.rows is not None for member in node.get_chain())
        self._cast_bytes += element_count * rows.element_size() * (is_gathered or rows.dtype != head.dtype)
        self._input_gradient_bytes = (element_count + rows.numel() * is_gathered) * itemsize
        trained = (leaf.tensor.numel() for leaf in (head.weight, head.bias) if leaf and leaf.requires_grad)
        #: The bytes that the forward saves for the backward.
        self.residual_bytes = (element_count + sum(trained)) * itemsize * eager_gradients

    def build_program(self, node: Node, rows: int) -> Program:
        return CrossEntropyProgram(node, rows, self.estimate_forward_bytes(rows), self.eager_gradients)

    def estimate_forward_bytes(self, rows: int) -> int:
        return self._cast_bytes + rows * self._row_bytes

    def estimate_backward_bytes(self, rows: int) -> int:
        if self.eager_gradients:
            return self._input_gradient_bytes
        block_size = self._row_count * count_columns(rows, self._row_count, self._class_count)
        return self._cast_bytes + self._input_gradient_bytes + block_size * self._block_itemsize

    def estimate_tiled_bytes(self, rows: int) -> int:
        if not self._requires_grad:
            return self.estimate_forward_bytes(rows)
        return self.residual_bytes + max(
            self.estimate_forward_bytes(rows), self.gradient_bytes + self.estimate_backward_bytes(rows)
        )
