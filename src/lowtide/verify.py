"""`verify`: compares a user's training step with and without lowtide."""

from __future__ import annotations

import contextlib
import numbers
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from . import _torch, devices
from .attach import check_module
from .errors import LowtideError
from .switch import SWITCH, Switch

Results = dict[str, torch.Tensor | None]
_NOISE_TOLERANCE = 4  # times the difference between two plain runs


@dataclass(frozen=True, repr=False)
class Verified:
    """`unrepeatable` names what differed between two runs of plain PyTorch too, and by about as much.

    `rounded` names what differs within rounding, because the step was tiled.
    """

    compared: int
    unrepeatable: tuple[str, ...]
    rounded: tuple[str, ...] = ()

    def __repr__(self) -> str:
        identical = self.compared - len(self.unrepeatable) - len(self.rounded)
        text = f"{identical} tensors are bit-identical with and without lowtide."
        if self.rounded:
            text += f" {len(self.rounded)} are equal within rounding, as the step is tiled."
        if self.unrepeatable:
            text += f" {len(self.unrepeatable)} vary as much without it, such as {self.unrepeatable[0]}."
        return text


def verify(model: torch.nn.Module, step: Callable[[], Any]) -> Verified:
    """Run `step()` with and without lowtide, and raise `LowtideError` if the results differ.

    `step` runs one forward and backward, and does not update the weights. What it returns, the
    gradients, the buffers and the random state are compared. Plain PyTorch has to fit, so use a
    small batch. Afterwards the model and the generators are as they were.
    """
    check_module(model)
    if not callable(step):
        raise LowtideError(f"step must be a function that runs one forward and backward, not {type(step).__name__}.")
    if any(map(torch.nn.parameter.is_lazy, _get_named_tensors(model).values())):
        raise LowtideError("The model has lazy layers whose weights do not exist yet. Run one forward first.")
    state = _State(model)
    try:
        # lowtide's first step uses a low-memory plan and its second a solved one, so both are compared.
        plain, first, second, repeated = (state.run(step, is_enabled) for is_enabled in (False, True, True, False))
    finally:
        state.restore()
    unrepeatable = [name for name in plain if _compute_distance(plain[name], repeated.get(name))]
    gradients = [name for name in plain if name.startswith("the gradient")]
    largest = max(_compute_magnitude(plain[name]) for name in gradients)
    if (
        largest
        and max(_compute_distance(plain[name], repeated[name]) for name in gradients) * _NOISE_TOLERANCE > largest
    ):
        raise LowtideError(
            "step() gives quite different gradients each time, even without lowtide, so there is nothing to compare. "
            "It must use the same batch in every call, and no separate generator whose state advances between calls."
        )
    rounded = []
    for name, expected in plain.items():
        distance = max(_compute_distance(expected, results.get(name)) for results in (first, second))
        if distance > _NOISE_TOLERANCE * _compute_distance(expected, repeated.get(name)):
            # A gradient that is zero in theory is only rounding error, so the largest one bounds the scale below.
            if not (scale := _compute_magnitude(expected)) or distance > state.rounding**0.5 * max(
                scale, largest / 100
            ):
                raise LowtideError(f"With lowtide, {name} differs from plain PyTorch's by up to {distance:.3g}.")
            rounded.append(name)
    unrepeatable = [name for name in unrepeatable if name not in rounded]
    return Verified(sum(tensor is not None for tensor in plain.values()), tuple(unrepeatable), tuple(rounded))


class _State:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.rounding = model, 0.0
        self._gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
        self._tensors = {
            name: _copy_to_host(tensor)
            for name, tensor in _get_named_tensors(model).items()
            if _is_plain_tensor(tensor)
        }
        sources = {devices.CPU, *_torch.get_initialized_accelerators(), *(p.device for p in model.parameters())}
        self._generators = [(source, devices.get_rng_state(source)) for source in sorted(sources, key=str)]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    def restore(self) -> None:
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        # A forward may write weights as well as buffers: a codebook, or an embedding with `max_norm`.
        for name, tensor in _get_named_tensors(self._model).items():
            old = self._tensors.get(name)
            if (
                old is not None
                and _is_plain_tensor(tensor)
                and old.shape == tensor.shape
                and _compute_distance(old, _copy_to_host(tensor))
            ):
                tensor.detach().copy_(old)
        for source, state in self._generators:
            devices.set_rng_state(source, state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def run(self, step: Callable[[], Any], is_enabled: bool) -> Results:
        model, switch = self._model, Switch(is_enabled)
        self.restore()
        model.zero_grad()
        with contextlib.ExitStack() as stack:
            stack.callback(SWITCH.reset, SWITCH.set(switch))
            stack.callback(_torch.on_optimizer_step(_raise_on_optimizer_step, before=True).remove)
            result = step()
        self.rounding = max(self.rounding, switch.rounding)
        if not switch.was_queried:
            raise LowtideError("step() did not go through lowtide. Call lowtide.fit(model) first, with gradients on.")
        results = {f"the gradient of {name}": _copy_to_host(p.grad) for name, p in model.named_parameters()}
        if all(gradient is None for gradient in results.values()):
            raise LowtideError(
                "step() left no gradients to compare. It must call backward, and not zero_grad after it."
            )
        results |= {f"the buffer {name}": _copy_to_host(buffer) for name, buffer in model.named_buffers()}
        results |= {
            f"result {index} of step()": _copy_to_host(t) for index, t in enumerate(_find_result_tensors(result))
        }
        return results | {
            f"the random state of {source}": devices.get_rng_state(source) for source, _ in self._generators
        }


def _get_named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def _is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Sharded and quantized weights are subclasses, which a copy would gather or convert."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_quantized)


def _find_result_tensors(result: Any) -> list[torch.Tensor]:
    """The tensors in what `step` returned, and its numbers, such as `loss.item()`."""
    return _torch.find_tensors(
        _torch.map_instances(numbers.Real, lambda n: torch.tensor(n, dtype=torch.float64), result)
    )


def _raise_on_optimizer_step(*_: Any) -> None:
    raise LowtideError("step() must not call optimizer.step(): verify runs it several times on the same weights.")


def _copy_to_host(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else _torch.get_local_tensor(tensor.detach()).to(devices.CPU, copy=True).to_dense()


def _compute_magnitude(tensor: torch.Tensor | None) -> float:
    """The maximum absolute value, or 0 if rounding cannot explain a change in `tensor`."""
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    return max(float(tensor.double().abs().nan_to_num(0, 0).max()), 5e-324)


def _compute_distance(a: torch.Tensor | None, b: torch.Tensor | None) -> float:
    """The maximum absolute difference. It is 0 only for identical bits."""
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        return 0.0 if a is b else float("inf")
    if torch.equal(*(t.reshape(-1).contiguous().view(torch.uint8) for t in (a, b))):
        return 0.0
    wide = torch.complex128 if a.is_complex() else torch.float64
    return max(float((a.to(wide) - b.to(wide)).abs().nan_to_num(float("inf")).max()), 5e-324)
