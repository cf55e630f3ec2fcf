"""`OffloadModel`, which replaces FairScale's: weight streaming with a fixed policy, and micro-batches."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from ..attach import get_attachment
from ..errors import LowtideError
from ..streaming.model_state import StreamedModelState, create_model_state
from ..streaming.placement import parse_device


class OffloadModel(nn.Module):
    """Trains `model` on `device` while its weights, and their gradients, stay in host memory.

    Args:
        model: An `nn.Sequential`, a list of modules that are the slices, or any other module. A tuple
            that one of a list returns is unpacked into the next one's arguments.
        offload_device: Where the weights stay. Only the CPU is supported.
        num_slices: Weights in flight take at most half of such a slice. It also names the keys of
            `state_dict` as FairScale does.
        checkpoint_activation: Keep as few activations on the device as possible. Otherwise they are
            kept there if they fit.
        num_microbatches: Each layer runs on this many parts of the batch, with one transfer for all.
    """

    def __init__(
        self,
        model: nn.Module | list[nn.Module],
        device: torch.device | str,
        offload_device: torch.device | str = "cpu",
        num_slices: int = 3,
        checkpoint_activation: bool = False,
        num_microbatches: int = 1,
    ) -> None:
        super().__init__()
        self.device = parse_device(device, "device")
        self.offload_device = parse_device(offload_device, "offload_device")
        if self.offload_device.type != "cpu":
            raise LowtideError(f'offload_device={offload_device!r} is not supported: weights are stored on "cpu".')
        for name, count in (("num_slices", num_slices), ("num_microbatches", num_microbatches)):
            if not isinstance(count, int) or isinstance(count, bool) or count < 1:
                raise LowtideError(f"{name}={count!r} must be an integer, 1 or more.")
        self.model_slices = [_Slice(part) for part in _split_model(model, num_slices)]
        self._model = nn.Sequential(*self.model_slices).to(self.offload_device)
        self._chain, self._num_microbatches = _is_plain_sequential(model), num_microbatches
        budget = "min" if checkpoint_activation else "auto"
        settings = {"budget": budget, "offload": "auto", "offload_dir": None, "host_limit": None, "exact": True}
        create_model_state(self.device, self, settings, num_slices).attach()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Keywords go to the first layer."""
        batches = _split_batch(inputs, kwargs, self._num_microbatches)
        streamed = get_attachment(self)
        layers = [
            layer for part in self.model_slices for layer in (part.model_shard if self._chain else [part.model_shard])
        ]
        # Sharing the weights of a model that is one layer would hold all of them.
        shares_weights = len(batches) > 1 and len(layers) > 1
        mode = streamed.mode if shares_weights and isinstance(streamed, StreamedModelState) else None
        results: list[Any] = [None] * len(batches)
        for layer in layers:
            with mode.share_copies() if mode else contextlib.nullcontext():
                for index in range(len(batches)):
                    result = results[index] = layer(*batches[index][0], **batches[index][1])
                    batches[index] = result if isinstance(result, tuple) and not self._chain else (result,), {}
        return results[0] if len(results) == 1 else _concatenate_outputs(results)


class _Slice(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.model_shard: Any = module

    def forward(self, *inputs: Any) -> Any:
        return self.model_shard(*inputs)


def _is_plain_sequential(module: object) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _split_model(model: Any, count: int) -> list[nn.Module]:
    if isinstance(model, (list, tuple, nn.ModuleList)) and len(model) and all(isinstance(m, nn.Module) for m in model):
        return list(model)
    if not isinstance(model, nn.Module) or (isinstance(model, (nn.Sequential, nn.ModuleList)) and not len(model)):
        raise LowtideError(f"model must be a torch.nn.Module or a list of them, and not empty, but got {model!r}.")
    if not _is_plain_sequential(model):
        return [model]
    # A slice ends before the layer that would make it exceed an equal share of the parameters, as FairScale's do.
    layers = [(layer, sum(p.numel() for p in layer.parameters())) for layer in model]  # type: ignore[attr-defined]
    count = min(count, len(layers))
    slice_numel, slices, current_numel = sum(size for _, size in layers) // count, [nn.Sequential()], 0
    for layer, size in layers:
        if current_numel and current_numel + size > slice_numel and len(slices) < count:
            slices.append(nn.Sequential())
            current_numel = 0
        slices[-1].append(layer)
        current_numel += size
    return list(slices)


def _split_batch(inputs: tuple[Any, ...], kwargs: dict[str, Any], count: int) -> list[tuple[Any, dict[str, Any]]]:
    """Each micro-batch's arguments. Tensors with as many rows as the first are split, and the rest are shared."""
    tensors = [item for item in (*inputs, *kwargs.values()) if torch.is_tensor(item) and item.dim()]
    if count == 1 or not tensors:
        return [(inputs, kwargs)]
    chunks = {id(tensor): tensor.chunk(count) for tensor in tensors if len(tensor) == len(tensors[0])}

    def get_chunk(item: Any, index: int) -> Any:
        return chunks[id(item)][index] if id(item) in chunks else item

    return [
        ([get_chunk(item, index) for item in inputs], {name: get_chunk(item, index) for name, item in kwargs.items()})
        for index in range(len(chunks[id(tensors[0])]))
    ]


def _concatenate_outputs(parts: list[Any]) -> Any:
    first = parts[0]
    if torch.is_tensor(first) and first.dim():
        return torch.cat(parts)
    if type(first) in (tuple, list):
        return type(first)(_concatenate_outputs(list(column)) for column in zip(*parts))
    if first is None:
        return None
    kind = "scalar" if torch.is_tensor(first) else type(first).__name__
    raise LowtideError(
        f"With num_microbatches, the results are joined along their first dimension, which a {kind} does not have. "
        "Return tensors with a row for each example, and compute the loss outside."
    )
