"""Runs a row-wise chain tile by tile, forward and backward.

A tile's activations are freed with it, and backward recomputes them. Every row gets the same arithmetic
as in the untiled program. Only weight gradients are summed in another order, and in float32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch, devices
from ..errors import LowtideError
from ..memory.tracker import STORAGE_TRACKER
from ..trace.checksum import DISCARD_ADVICE, ChecksumVerifier, compute_checksum
from ..trace.operator_info import OperatorInfo
from ..trace.recorder import get_current_trace
from ..trace.tensors import flatten
from .leaves import Leaf, Weight
from .nodes import Call, Node
from .products import Project, project

Tensor = torch.Tensor
MIN_TILE_ROWS = 16


class ProgramInput(NamedTuple):
    """An input of the program. If it `has_rows`, `rows` maps the program's row indices to its own."""

    position: int
    has_rows: bool
    rows: Tensor | None


class _Slot(NamedTuple):
    """The value of an earlier instruction."""

    instruction_index: int
    has_rows: bool


class Program:
    """A chain as instructions for one tile. It does not reference its inputs, which are the node's leaves in order."""

    uses_proxies = True  # 16-bit weights get float32 gradients
    eager_gradients = False  # the forward computes the gradients, and backward recomputes nothing

    def __init__(self, node: Node, tile_rows: int, workspace: int = 0) -> None:
        self.shape, self.dtype, self.device = (*node.leading_shape, node.width), node.meta.dtype, node.device
        self.row_count, self.tile_rows, self.workspace = node.row_count, tile_rows, workspace
        self.backward_rows = tile_rows  # reduced if fewer bytes are available in backward
        self.result_shape = node.leading_shape if node.axis is None else self.shape
        self.weights = [position for position, leaf in enumerate(node.get_leaves()) if isinstance(leaf, Weight)]
        self.instructions: list[ProgramInput | tuple[Call, int]] = []
        self.has_run = False
        self._additive_indices: set[int] = set()
        with _torch.disable_modes():
            self._compile(node, None, {leaf: position for position, leaf in enumerate(node.get_leaves())}, {})
        calls = [
            (instruction_index, item[0])
            for instruction_index, item in enumerate(self.instructions)
            if not isinstance(item, ProgramInput)
        ]
        self.last_use = {
            arg.instruction_index: instruction_index
            for instruction_index, call in calls
            for arg in call.get_operands()
            if type(arg) is _Slot
        }
        #: The instructions whose results backward reads. The last product of an MLP is not among them.
        self.read_in_backward: set[int] = set()
        for instruction_index, call in reversed(calls):
            if instruction_index in self.read_in_backward or instruction_index not in self._additive_indices:
                self.read_in_backward.update(arg.instruction_index for arg in call.get_operands() if type(arg) is _Slot)

    def _compile(self, node: Node, rows: Tensor | None, leaves: dict[Leaf, int], compiled: dict[Any, _Slot]) -> _Slot:
        """`rows` maps the program's row indices to the node's. Views compile to such maps."""
        key = node, None if rows is None else rows.numpy().tobytes()
        if key in compiled:
            return compiled[key]

        def resolve(arg: Any) -> Any:
            if isinstance(arg, Node):
                return self._compile(arg, _compose_row_maps(node.rows, rows), leaves, compiled)
            if not isinstance(arg, Leaf):
                return arg
            broadcast_rows = None
            if (has_rows := arg.has_rows) and (leading_shape := arg.tensor.shape[:-1]) != node.leading_shape:
                broadcast_rows = (
                    torch.arange(leading_shape.numel(), device=devices.CPU)
                    .view(leading_shape)
                    .expand(node.leading_shape)
                    .reshape(-1)
                )
            self.instructions.append(
                ProgramInput(leaves[arg], has_rows, _compose_row_maps(broadcast_rows, rows) if has_rows else None)
            )
            return _Slot(len(self.instructions) - 1, has_rows)

        args, kwargs = node.tile.bind(resolve)
        self.instructions.append((dataclasses.replace(node.tile, args=args, kwargs=kwargs), node.rank))
        compiled[key] = _Slot(len(self.instructions) - 1, True)
        if node.is_additive:
            self._additive_indices.add(len(self.instructions) - 1)
        return compiled[key]

    def iterate_tiles(self, rows: int) -> Iterator[slice]:
        return (slice(start, start + rows) for start in range(0, self.row_count, rows))

    def allocate_outputs(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Tensors like those that `run_forward` returns, on the device of `inputs`."""
        device = next(tensor.device for tensor in inputs if tensor.dim())  # a scalar may be on the CPU
        return (torch.empty(self.result_shape, dtype=self.dtype, device=device),)

    def run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The result, followed by the residuals that `run_backward` needs."""
        runner = _TileRunner(self, inputs, [False] * len(inputs))
        runner.cast_weights()
        (result,) = self.allocate_outputs(inputs)
        for tile in self.iterate_tiles(self.tile_rows):
            result.view(self.row_count, -1)[tile] = runner.run(tile)
        return (result,)

    def run_backward(
        self, inputs: Sequence[Tensor], residuals: Sequence[Tensor], needs_grad: Sequence[bool], gradient: Tensor
    ) -> Sequence[Tensor | None]:
        runner = _TileRunner(self, inputs, needs_grad)
        runner.cast_weights()
        for tile in self.iterate_tiles(self.backward_rows):
            runner.accumulate_gradients(tile, gradient[tile])
        return runner.get_gradients()

    def __repr__(self) -> str:
        return f"tiles of {self.tile_rows} rows"


def _compose_row_maps(mapping: Tensor | None, rows: Tensor | None) -> Tensor | None:
    return rows if mapping is None else mapping if rows is None else mapping[rows]


class _TileRunner:
    """One iteration over a program's tiles. It accumulates the gradients of the inputs with `needs_grad`."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], needs_grad: Sequence[bool]) -> None:
        self._program, self._inputs, self._needs_grad = program, inputs, needs_grad
        self._program_inputs = {
            n: item for n, item in enumerate(program.instructions) if isinstance(item, ProgramInput)
        }
        self._row_maps = {
            n: program_input.rows.to(program.device, non_blocking=True)
            for n, program_input in self._program_inputs.items()
            if program_input.rows is not None
        }
        self._sources = {n: inputs[item.position] for n, item in self._program_inputs.items()}
        for n, item in self._program_inputs.items():
            # Flattening a wide operand that is a slice, such as shifted logits, would copy it.
            if item.has_rows and (item.position not in program.weights or _can_flatten_rows(self._sources[n])):
                self._sources[n] = flatten_rows(self._sources[n])
            elif item.has_rows and n not in self._row_maps:
                self._row_maps[n] = torch.arange(program.row_count, device=program.device)
        self._sums: dict[int, Tensor] = {}

    def run(self, tile: slice, graph_inputs: dict[int, Tensor] | None = None) -> Tensor:
        """Returns the tile's result. With `graph_inputs`, fills that, and only the result's graph is valid."""
        program, values = self._program, dict[int, Tensor]()
        for instruction_index, item in enumerate(program.instructions):
            if not isinstance(item, ProgramInput):
                is_unused = instruction_index not in program.read_in_backward
                values[instruction_index] = self._call(*item, values, graph_inputs is not None, is_unused)
                values = {
                    n: value
                    for n, value in values.items()
                    if program.last_use.get(n, instruction_index + 1) > instruction_index
                }
                continue
            source, row_map = self._sources[instruction_index], self._row_maps.get(instruction_index)
            if row_map is not None:
                values[instruction_index] = _gather_rows(source, row_map[tile])
            else:
                values[instruction_index] = source[tile] if item.has_rows else source
            if graph_inputs is not None and self._needs_grad[item.position]:
                values[instruction_index] = graph_inputs[instruction_index] = (
                    values[instruction_index].detach().requires_grad_()
                )
        return values.popitem()[1]

    def _call(self, call: Call, rank: int, values: dict[int, Tensor], is_backward: bool, is_unused: bool) -> Tensor:
        def resolve(arg: Any) -> Any:
            if type(arg) is not _Slot:
                return arg
            return (
                values[arg.instruction_index][(None,) * (rank - 2)]
                if arg.has_rows and rank > 2
                else values[arg.instruction_index]
            )

        args, kwargs = call.bind(resolve)
        with call.restore_modes(torch.is_grad_enabled()):
            if call.func is project and is_backward:
                rows, weight, bias, transposed, dtype = args
                sums = [
                    self._get_accumulator(slot.instruction_index) if slot and call.grad else None
                    for slot in call.args[1:3]
                ]
                # The weight is also an input, so that autograd runs the node.
                return Project.apply(rows.to(dtype), weight, bias, transposed, sums, is_unused)  # type: ignore[no-any-return]
            result: Tensor = call.func(*args, **kwargs)
            return result if rank == result.dim() == 2 else result.reshape(result.shape[rank - 2], -1)

    def cast_weights(self) -> None:
        """Cast once, since autocast would cast for every tile."""
        for item in self._program.instructions:
            if not isinstance(item, ProgramInput) and item[0].func is project:
                for slot in filter(None, item[0].args[1:3]):
                    self._sources[slot.instruction_index] = self._sources[slot.instruction_index].to(item[0].args[4])

    def _get_accumulator(self, instruction_index: int) -> Tensor | None:
        """The accumulator for the gradient of an input instruction."""
        program_input = self._program_inputs[instruction_index]
        if self._needs_grad[program_input.position] and program_input.position not in self._sums:
            tensor = self._inputs[program_input.position]
            is_written_once = program_input.has_rows and instruction_index not in self._row_maps
            # torch sums a vector's gradient pairwise, which float32 cannot match tile after tile.
            wider = torch.float64 if tensor.dim() < 2 and not tensor.is_mps else torch.float32
            dtype = tensor.dtype if is_written_once else torch.promote_types(tensor.dtype, wider)
            layout = torch.contiguous_format if program_input.has_rows else torch.preserve_format
            self._sums[program_input.position] = torch.zeros_like(tensor, dtype=dtype, memory_format=layout)
        return self._sums.get(program_input.position)

    def accumulate_gradients(self, tile: slice, gradient: Tensor) -> None:
        graph_inputs: dict[int, Tensor] = {}
        with torch.enable_grad():
            result = self.run(tile, graph_inputs)
        if not result.requires_grad:
            return
        for instruction_index, part in zip(
            graph_inputs, torch.autograd.grad(result, list(graph_inputs.values()), gradient, allow_unused=True)
        ):
            if part is not None and (total := self._get_accumulator(instruction_index)) is not None:
                if instruction_index in self._row_maps:
                    flatten_rows(total).index_add_(0, self._row_maps[instruction_index][tile], part.to(total.dtype))
                else:
                    (flatten_rows(total)[tile] if self._program_inputs[instruction_index].has_rows else total).add_(
                        part
                    )

    def get_gradients(self) -> list[Tensor | None]:
        """Not rounded yet: autograd casts each to the dtype of its edge."""
        return [self._sums.get(position) for position in range(len(self._inputs))]


def flatten_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _can_flatten_rows(tensor: Tensor) -> bool:
    return all(tensor.stride(dim) == tensor.stride(dim + 1) * tensor.shape[dim + 1] for dim in range(tensor.dim() - 2))


def _gather_rows(tensor: Tensor, row_indices: Tensor) -> Tensor:
    indices = [row_indices]
    for size in reversed(tensor.shape[1:-1]):
        indices[:1] = indices[0] // size, indices[0] % size
    return tensor[tuple(indices)]


def _retry_with_smaller_tiles[Result](program: Program, attribute: str, run: Callable[[], Result]) -> Result:
    """Halve the row count in `program`'s `attribute` after each allocation failure. `run` has no side effects."""
    rows = initial_rows = getattr(program, attribute)
    while True:
        try:
            return run()
        except RuntimeError as error:
            if not devices.is_out_of_memory(error) or rows <= MIN_TILE_ROWS:
                setattr(program, attribute, initial_rows)  # the caller may free memory and call again
                raise
        setattr(program, attribute, rows := max(rows // 2, MIN_TILE_ROWS))


class _Operator:
    """Runs a program's forward. Reports and saved plans identify it by name, like torch's operators."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __str__(self) -> str:
        return self.__name__

    def __call__(self, program: Program, *inputs: Tensor) -> tuple[Tensor, ...]:
        with _torch.disable_modes(), torch.no_grad():
            if program.has_run:  # replay must give the same bits, which another tile size may not
                return program.run_forward(inputs)
            outputs = _retry_with_smaller_tiles(program, "tile_rows", lambda: program.run_forward(inputs))
        program.has_run, program.backward_rows = True, min(program.backward_rows, program.tile_rows)
        return outputs


def _run_differentiable_backward(
    program: Program, inputs: Sequence[Tensor], needs_grad: Sequence[bool], gradient: Tensor
) -> Sequence[Tensor | None]:
    """Untiled, since a graph of the backward would hold every tile."""
    aliases = [tensor.view_as(tensor) for tensor in inputs]
    result = _TileRunner(program, aliases, needs_grad).run(slice(None))
    required = [alias for alias, needed in zip(aliases, needs_grad) if needed]
    gradients = iter(torch.autograd.grad(result, required, gradient, create_graph=True, allow_unused=True))
    return [next(gradients) if needed else None for needed in needs_grad]


#: By `Program.eager_gradients`. Reports count "tiles" as recomputed.
_OPERATOR_INFOS = {
    eager_gradients: OperatorInfo(_Operator(name), name, replayable=True, tuned=True, own_workspace=True)
    for eager_gradients, name in ((False, "tiles"), (True, "tiles_with_gradients"))
}


class Tiled(torch.autograd.Function):
    """Takes the program's inputs, and then each one's float32 proxy or None."""

    @staticmethod
    def forward(ctx: Any, program: Program, trace: Any, *tensors: Any) -> Tensor:
        ctx.program, inputs = program, tensors[: len(tensors) // 2]
        ctx.checksums = {position: compute_checksum(inputs[position].untyped_storage()) for position in program.weights}
        op_info, args = _OPERATOR_INFOS[program.eager_gradients], (program, *inputs)
        result, *residuals = flatten(trace.record(op_info, args, {}) if trace else op_info.func(*args))
        for residual in () if trace else residuals:  # the trace tracks its own results
            STORAGE_TRACKER.track(storage := residual.untyped_storage(), residual.device, storage.nbytes())
        ctx.save_for_backward(*inputs, *residuals)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        program, saved, verifier = ctx.program, ctx.saved_tensors, ChecksumVerifier()
        input_count = len(ctx.needs_input_grad) // 2 - 1
        inputs, residuals, gradient = saved[:input_count], saved[input_count:], gradient.reshape(program.row_count, -1)
        with _torch.disable_modes():
            for position, expected in ctx.checksums.items():
                verifier.expect(
                    expected, compute_checksum(inputs[position].untyped_storage()), _create_modified_weight_error
                )
        _torch.queue_callback(verifier.verify_all)
        needs_grad, is_proxied = ctx.needs_input_grad[2 : 2 + input_count], ctx.needs_input_grad[2 + input_count :]
        if torch.is_grad_enabled():
            gradients = _run_differentiable_backward(program, inputs, needs_grad, gradient)
        else:
            with _torch.disable_modes():
                gradients = _retry_with_smaller_tiles(
                    program, "backward_rows", lambda: program.run_backward(inputs, residuals, needs_grad, gradient)
                )
        pairs = list(zip(gradients, is_proxied))
        return (
            None,
            None,
            *(None if has_proxy else grad for grad, has_proxy in pairs),
            *(grad if has_proxy else None for grad, has_proxy in pairs),
        )


def run_tiled(node: Node, program: Program, backward_bytes: int = 0) -> Tensor:
    """Compute `node` as one trace operator and one autograd node, whose backward needs `backward_bytes`."""
    trace = get_current_trace()
    with _torch.no_dispatch(), torch.inference_mode(False), torch.set_grad_enabled(node.requires_grad):
        inputs = node.get_inputs(lambda leaf: leaf.get_value())
        proxies = [
            leaf.float32_proxy if tensor.requires_grad and program.uses_proxies else None
            for leaf, tensor in zip(node.get_leaves(), inputs)
        ]
        result: Tensor = Tiled.apply(program, trace, *inputs, *proxies)
    if result.grad_fn is not None:
        vars(result.grad_fn)["lowtide_workspace"] = backward_bytes
    return result


def _create_modified_weight_error() -> LowtideError:
    return LowtideError(
        f"A weight or operand was modified between the forward and the backward of a tiled layer. {DISCARD_ADVICE}"
    )
