"""The profiles of one call signature, for its different batch shapes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ..planner.graph import Bytes
from .layout import ModelLayout
from .profile import Profile, Shapes

_MIN_SHARED_SCALE = 0.85  # a batch with this fraction of a profiled one's elements shares its plan
_MAX_PROFILES = 32
#: With `create_graph=True` in backward, a step takes up to this multiple of its peak without.
BACKWARD_GRAPH_FACTOR = 6


class FailureWatch(NamedTuple):
    """A step that is in its loss or in its backward, and the allocations that had failed as it entered that."""

    failure_count: int
    shapes: Shapes
    in_backward: bool


class ProfileCache:
    def __init__(self, label: str) -> None:
        self.label = label  # identifies the call signature in a saved plan
        self.layout: ModelLayout | None = None  # the latest
        self.profiles: list[Profile] = []  # the newest first
        self.varies = False  # steps have differed in ways that their inputs' shapes do not explain
        self.needs_smaller_tiles = False  # a step that could have been tiled further did not fit
        self.requires_recording = False  # an unrecorded step exceeded the budget
        self.overrun_bytes: Counter[torch.device] = Counter()  # what recorded steps allocated beyond their plans
        self.variation_bytes: Counter[torch.device] = Counter()  # the margin for steps that vary
        self.has_backward_graph = False  # a backward has run with `create_graph=True`
        self.failure_watch: FailureWatch | None = None
        self._failed_loss_shapes: Shapes | None = None  # of the latest step that ran out of memory in its loss
        self.schedule_delay = 0  # steps that must match their profile before another follows a recording schedule
        self._schedule_backoff = 1
        self.has_integer_shapes = True
        self._is_quadratic = False  # some tensors grow with the square of a length

    def get_shapes(self, inputs: Sequence[torch.Tensor], arguments: Iterable[object]) -> Shapes:
        """An integer argument may be a length or an iteration count, so it is included until it proves irrelevant."""
        counts = [(argument,) for argument in arguments if type(argument) is int and self.has_integer_shapes]
        return (*(() if tensor.is_nested else tuple(tensor.shape) for tensor in inputs), *counts)

    def find_nearest(self, shapes: Shapes) -> Profile | None:
        """The tightest profile that bounds `shapes`, or else the one that they exceed least."""
        if exact := [profile for profile in self.profiles if profile.shapes == shapes]:
            return exact[0]
        if bounding := [profile for profile in self.profiles if profile.dominates(shapes)]:
            tightest = max(bounding, key=lambda profile: profile.get_scale(shapes))
            if tightest.get_scale(shapes) >= _MIN_SHARED_SCALE:
                return tightest
        if close := [profile for profile in self.profiles if self.is_close(profile, shapes)]:
            return max(close, key=lambda profile: profile.get_scale(shapes))
        if bounding:
            return tightest
        return min(self.profiles, key=lambda profile: profile.get_growth(shapes), default=None)

    def __contains__(self, profile: Profile) -> bool:
        return profile in self.profiles

    def is_close(self, profile: Profile, shapes: Shapes) -> bool:
        """Includes fewer but longer rows with no more elements. The forward verifies the match."""
        return _MIN_SHARED_SCALE <= profile.get_scale(shapes) <= 1 and not (
            self._is_quadratic and profile.get_growth(shapes) > 1
        )

    def get_safety_factor(self, profile: Profile, shapes: Shapes) -> float:
        """The multiple of `profile`'s peak that must fit for a step to run unrecorded."""
        too_far = profile.get_scale(shapes) * _MIN_SHARED_SCALE > 1  # the report would describe another batch
        if self.requires_recording or not profile.tiling.is_plain or too_far or not profile.is_confirmed:
            return math.inf
        if profile.input_counts is None:
            return math.inf
        factor = profile.get_max_growth(shapes) * (BACKWARD_GRAPH_FACTOR if self.has_backward_graph else 1)
        if profile.dynamic or self.varies or profile.gradients.repeated_nodes:
            return factor * 4
        return factor * (1.1 if profile.tiling.deferred else 1)  # a head's peak is an estimate

    def detect_failure(self, failure_count: int, available_bytes: Bytes, device_list: Sequence[torch.device]) -> None:
        """A step starts. If the previous one ran out of memory after its forward, leave more for that phase."""
        watch, self.failure_watch = self.failure_watch, None
        if watch is None or failure_count <= watch.failure_count:
            return
        if watch.in_backward:
            self.reserve_after_failure(device_list, available_bytes)
        else:
            self._failed_loss_shapes = watch.shapes

    def reserve_after_failure(self, device_list: Sequence[torch.device], available_bytes: Bytes) -> None:
        for device, nbytes in zip(device_list, available_bytes.tolist()):
            self.overrun_bytes[device] = max(2 * self.overrun_bytes[device], nbytes // 16)

    def may_fail_in_loss(self, profile: Profile) -> bool:
        """The failed loss may be one that runs only in some steps. It fits beside a much smaller batch."""
        return self._failed_loss_shapes is not None and profile.get_scale(self._failed_loss_shapes) < 2

    def count_matching_step(self) -> None:
        self.schedule_delay = max(self.schedule_delay - 1, 0)

    def postpone_schedules(self) -> None:
        """A step deviated from its schedule. Only a fully recorded step can become a profile."""
        self.schedule_delay = self._schedule_backoff = 4 * self._schedule_backoff

    def increase_margin(self, device_list: Sequence[torch.device], excess_bytes: Bytes, available_bytes: Bytes) -> None:
        """A step held `excess_bytes` more than its reference profile's plan allows."""
        for device, excess, limit in zip(device_list, excess_bytes.tolist(), (available_bytes // 10).tolist()):
            self.variation_bytes[device] = max(min(self.variation_bytes[device] + 2 * max(excess, 0), limit), 0)

    def add(self, profile: Profile, reference: Profile | None, has_evicted: bool, input_count: int) -> None:
        """Add `profile`, unless `reference`, whose plan its step followed, is the better one for later steps."""
        # Of several first forwards, only the last measures their common loss. Its backward starts first.
        if not reference and any(
            other.shapes == profile.shapes and other.op_kinds == profile.op_kinds for other in self.profiles
        ):
            return
        if (
            reference
            and reference.shapes != profile.shapes
            and reference.shapes[:input_count] == profile.shapes[:input_count]
        ):
            self.has_integer_shapes &= (reference.op_kinds, reference.nbytes) != (profile.op_kinds, profile.nbytes)
        if reference and self.is_close(reference, profile.shapes):
            if not reference.dominates(profile.shapes):
                self._is_quadratic |= (
                    reference.get_growth(profile.shapes) > 1 and reference.op_kinds == profile.op_kinds
                )
            elif self._prefers_reference(reference, profile, has_evicted or reference.input_counts is None):
                if reference.input_counts is None and reference.shapes == profile.shapes:
                    reference.input_counts = profile.input_counts
                return
            elif reference.shapes == profile.shapes and reference in self.profiles:
                self.profiles.remove(reference)
        profile.measured_transfer_cost = reference.measured_transfer_cost if reference else None
        self.profiles = [profile, *self.profiles[: _MAX_PROFILES - 1]]

    def _prefers_reference(self, reference: Profile, profile: Profile, has_grown: bool) -> bool:
        """For a step that differed from `reference`, although its input shapes did not."""
        same_operators = reference.op_kinds == profile.op_kinds and reference.graph.flow == profile.graph.flow
        if reference.tiling == profile.tiling:
            self.varies |= reference.op_kinds != profile.op_kinds or (
                same_operators and reference.nbytes != profile.nbytes
            )
        if len(profile.parameter_positions) < len(reference.parameter_positions):  # it skipped layers or experts
            return True
        rerouted = sum(profile.nbytes) <= sum(reference.nbytes) * 1.01  # the same tokens, distributed differently
        return (
            same_operators
            and reference.backward_signature == profile.backward_signature
            and (not has_grown or rerouted)
        )
