"""A linear head followed by cross-entropy: the most common chain, with an explicit derivative.

Autograd would make six more passes over each tile of logits, and sum the weight's gradient in a float32 copy.
There are two schedules:

    eager gradients   forward, by rows:      logits, loss, input gradient, weight gradient
                      backward:              scale both by the incoming gradient
    recomputed        forward, by rows:      logits, loss, logsumexp
                      backward, by columns:  logits, input gradient, weight gradient

The first has three products and a float32 weight gradient. The second has four, but each block of the weight's
gradient comes from a single product, so it needs no accumulator of the weight's size. Only the second
allows pointwise transforms of the logits, such as soft-capping.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .. import _torch
from .leaves import Rows, Weight
from .nodes import Call, Node, use_kernel_flags
from .products import add_product, project
from .softmax import select_implementation
from .tiles import Program, ProgramInput, flatten_rows

Tensor = torch.Tensor
_MIN_COLUMNS, _COLUMN_ALIGNMENT = 128, 64
_LOGITS = object()


class Head(NamedTuple):
    """The operands of the product that a cross-entropy loss reads."""

    rows: Rows
    weight: Weight
    bias: Weight | None
    transposed: bool
    dtype: torch.dtype
    class_count: int
    kernel_flags: _torch.KernelFlags
    transforms: list[Node]  # the pointwise calls between the product and the loss, in order

    @property
    def logits_dtype(self) -> torch.dtype:
        return self.transforms[-1].meta.dtype if self.transforms else self.dtype

    @property
    def is_trained(self) -> bool:
        return self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)

    @property
    def accumulator_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)


def match_head(loss: Node) -> Head | None:
    """Returns None unless only views and pointwise calls separate one product from an unweighted cross-entropy."""
    if loss.ignore_index is None:
        return None
    node, transforms = loss.parents[0], list[Node]()
    while node.parents and (node.preserves_values or node.is_pointwise):
        if node.is_pointwise and (transforms or not node.preserves_values):  # the loss does a final upcast itself
            transforms.insert(0, node)
        node = node.parents[0]
    if node.tile.func is not project or node.parents:
        return None
    rows, weight, bias, transposed, dtype = node.tile.args
    assert node.call.kernel_flags
    head = Head(rows, weight, bias, transposed, dtype, node.width, node.call.kernel_flags, transforms)
    return head if torch.promote_types(loss.meta.dtype, torch.float32) == head.accumulator_dtype else None


def count_columns(tile_rows: int, row_count: int, class_count: int) -> int:
    """The width of a block in the recomputed backward. It has at most half a tile's elements, unless that is tiny."""
    column_count = min(4 * tile_rows, tile_rows * class_count // (2 * row_count))
    return min(max(column_count // _COLUMN_ALIGNMENT * _COLUMN_ALIGNMENT, _MIN_COLUMNS), class_count)


def _unbind_parent(call: Call) -> Call:
    """`call` with `_LOGITS` for its node, so that a program holds no leaves."""
    args, kwargs = call.bind(lambda arg: _LOGITS if isinstance(arg, Node) else arg)
    return dataclasses.replace(call, args=args, kwargs=kwargs)


class CrossEntropyProgram(Program):
    uses_proxies = False

    def __init__(self, node: Node, tile_rows: int, workspace: int, eager_gradients: bool) -> None:
        super().__init__(node, tile_rows, workspace)
        head = match_head(node)
        assert head and node.ignore_index is not None
        leaves, program_inputs = (
            node.get_leaves(),
            {item.position: item for item in self.instructions if isinstance(item, ProgramInput)},
        )
        self._rows, self._targets = (program_inputs[leaves.index(leaf)] for leaf in (head.rows, node.tile.args[1]))
        self._weight_index, self._bias_index = leaves.index(head.weight), leaves.index(head.bias) if head.bias else None
        self._transposed, self._ignore_index = head.transposed, node.ignore_index
        self._product_dtype, self._accumulator_dtype = head.dtype, head.accumulator_dtype
        self.eager_gradients, self._softmax = eager_gradients, select_implementation(self.device, head.logits_dtype)
        self._transforms = [_unbind_parent(transform.tile) for transform in head.transforms]
        self._kernel_flags, self._logits_dtype = head.kernel_flags, head.logits_dtype
        self._needs_logsumexp = node.requires_grad and not eager_gradients
        #: The indices of the inputs whose gradients the forward computes.
        self._eager_indices = [index for index, leaf in enumerate(leaves) if eager_gradients and leaf.requires_grad]

    def _read_operands(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The rows, the weight as [classes, depth] and the bias, in the product's dtype."""
        rows, weight = self._select_rows(inputs, self._rows), self._to_class_major(inputs[self._weight_index])
        bias = None if self._bias_index is None else inputs[self._bias_index].to(self._product_dtype)
        return rows.to(self._product_dtype), weight.to(self._product_dtype), bias

    def _select_rows(self, inputs: Sequence[Tensor], program_input: ProgramInput) -> Tensor:
        rows = flatten_rows(inputs[program_input.position])
        return rows if program_input.rows is None else rows[program_input.rows.to(self.device, non_blocking=True)]

    def _project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        with use_kernel_flags(self._kernel_flags), torch.no_grad():
            return F.linear(rows, weight, bias)

    def _transform(self, logits: Tensor, with_grad: bool = False) -> Tensor:
        for call in self._transforms:
            args, kwargs = call.bind(lambda arg: logits if arg is _LOGITS else arg)  # noqa: B023
            with call.restore_modes(with_grad):
                logits = call.func(*args, **kwargs)
        return logits

    def _to_class_major(self, weight: Tensor) -> Tensor:
        return weight.T if self._transposed else weight

    def _allocate_residuals(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Each row's logsumexp and loss for the recomputed schedule, or the eager gradients' accumulators."""
        rows, dtype = inputs[self._rows.position], self._accumulator_dtype
        if self._needs_logsumexp:
            return [rows.new_empty(self.row_count, 1, dtype=dtype), rows.new_empty(self.row_count, dtype=dtype)]
        return [
            rows.new_zeros(self.row_count, rows.shape[-1], dtype=dtype)
            if index == self._rows.position
            else torch.zeros_like(inputs[index], dtype=dtype)
            for index in self._eager_indices
        ]

    def allocate_outputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return *super().allocate_outputs(inputs), *self._allocate_residuals(inputs)

    def run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        (rows, weight, bias), targets = self._read_operands(inputs), self._select_rows(inputs, self._targets)
        is_ignored = targets == self._ignore_index
        classes = targets.masked_fill(is_ignored, 0)
        residuals = self._allocate_residuals(inputs)
        sums, logsumexp = dict(zip(self._eager_indices, residuals)), None
        if self._needs_logsumexp:
            logsumexp, losses = residuals
        else:
            losses = rows.new_empty(self.row_count, dtype=self._accumulator_dtype)
        for tile in self.iterate_tiles(self.tile_rows):
            logits = self._transform(self._project(rows[tile], weight, bias))
            tile_logsumexp = None if logsumexp is None else logsumexp[tile]
            self._softmax.compute_row_losses(
                logits, targets[tile, 0], self._ignore_index, losses[tile], tile_logsumexp, bool(sums)
            )
            if sums:
                logits.scatter_(1, classes[tile], losses[tile, None].neg().expm1_().to(logits.dtype))
                if (total := sums.get(self._rows.position)) is not None:
                    add_product(total[tile], logits, weight)
                if (total := sums.get(self._weight_index)) is not None:
                    add_product(self._to_class_major(total), logits.T, rows[tile].masked_fill(is_ignored[tile], 0))
                if self._bias_index in sums:
                    add_product(sums[self._bias_index][None], (~is_ignored[tile]).T.to(logits.dtype), logits)
            del logits
        return losses.view(self.result_shape).to(self.dtype, copy=self._needs_logsumexp), *residuals

    def run_backward(
        self, inputs: Sequence[Tensor], residuals: Sequence[Tensor], needs_grad: Sequence[bool], gradient: Tensor
    ) -> Sequence[Tensor | None]:
        targets = self._select_rows(inputs, self._targets)
        is_ignored = targets == self._ignore_index
        scales = gradient.to(self._accumulator_dtype).masked_fill(is_ignored, 0)
        if self.eager_gradients:
            gradients = self._scale_gradients(inputs, residuals, scales, is_ignored)
        else:
            gradients = self._compute_gradients(inputs, residuals, needs_grad, scales, targets)
        if (selected := gradients.get(index := self._rows.position)) is not None:
            if self._rows.rows is not None:
                total = torch.zeros_like(flatten_rows(inputs[index]), dtype=selected.dtype)
                selected = total.index_add_(0, self._rows.rows.to(self.device, non_blocking=True), selected)
            gradients[index] = selected.reshape(inputs[index].shape)
        return [gradients.get(index) for index in range(len(inputs))]

    def _scale_gradients(
        self, inputs: Sequence[Tensor], sums: Sequence[Tensor], scales: Tensor, is_ignored: Tensor
    ) -> dict[int, Tensor]:
        """Out of place, since a retained graph reads `sums` again."""
        # A trained head has eager gradients only under a sum or a mean, so all rows that are not ignored share a scale.
        common_scale = scales.gather(0, is_ignored.to(torch.uint8).argmin(0, keepdim=True))[0]
        return {
            index: total * scales
            if index == self._rows.position
            else torch.mul(total, common_scale, out=torch.empty_like(inputs[index]))
            for index, total in zip(self._eager_indices, sums, strict=True)
        }

    def _compute_gradients(
        self,
        inputs: Sequence[Tensor],
        residuals: Sequence[Tensor],
        needs_grad: Sequence[bool],
        scales: Tensor,
        targets: Tensor,
    ) -> dict[int, Tensor]:
        (rows, weight, bias), (logsumexp, losses) = self._read_operands(inputs), residuals
        gradients = {index: torch.empty_like(inputs[index]) for index in self.weights if needs_grad[index]}
        if needs_grad[self._rows.position]:
            gradients[self._rows.position] = torch.zeros_like(rows, dtype=scales.dtype)
        width = count_columns(self.backward_rows, self.row_count, len(weight))
        target_gradients = (losses[:, None].neg().expm1_() * scales).to(self._logits_dtype)
        target_blocks, target_columns = targets // width, targets % width
        for block_index, start in enumerate(range(0, len(weight), width)):
            block = slice(start, start + width)
            logits = self._project(rows, weight[block], None if bias is None else bias[block])
            if self._transforms:
                transformed = self._transform(raw_logits := logits.requires_grad_(), with_grad=True)
                logits = transformed.detach().clone()  # the last transform may have saved its result
            self._softmax.scale_softmax(logits, logsumexp, scales)
            columns = target_columns.clamp(max=logits.shape[1] - 1)
            logits.scatter_(1, columns, target_gradients.where(target_blocks == block_index, logits.gather(1, columns)))
            if self._transforms:
                (logits,) = torch.autograd.grad(transformed, raw_logits, logits)
                del transformed, raw_logits
            if (total := gradients.get(self._rows.position)) is not None:
                add_product(total, logits, weight[block])
            if (total := gradients.get(self._weight_index)) is not None:
                if total.dtype == rows.dtype:
                    torch.mm(logits.T, rows, out=self._to_class_major(total)[block])
                else:
                    self._to_class_major(total)[block] = logits.T @ rows
            if self._bias_index in gradients:
                gradients[self._bias_index][block] = logits.sum(0, dtype=scales.dtype)
            del logits
        return gradients
