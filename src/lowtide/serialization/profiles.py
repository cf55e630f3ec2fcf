"""Converts profiles to and from their `plan_v1` structs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from ..offload.manager import OffloadManager
from ..profiling.cache import ProfileCache
from ..profiling.profile import Profile
from ..profiling.timings import Timings
from ..profiling.topology import Topology
from . import converters, plan_v1


def encode_profile_cache(profile_cache: ProfileCache, model: torch.nn.Module, timings: Timings) -> plan_v1.Library:
    names, profiles = {id(parameter): name for name, parameter in model.named_parameters()}, profile_cache.profiles
    return plan_v1.Library(
        [_encode_profile(profile, names, timings) for profile in profiles],
        profile_cache.varies,
        profile_cache.requires_recording,
        profile_cache.has_integer_shapes,
        [profile_cache.overrun_bytes[device] for device in profiles[0].devices] if profiles else [],
    )


def decode_profile_cache(
    label: str,
    stored: plan_v1.Library,
    stored_profiles: Sequence[plan_v1.Profile],
    model: torch.nn.Module,
    device_list: Sequence[torch.device],
    offload_manager: OffloadManager,
    has_same_backends: bool,
) -> ProfileCache:
    """Restore only `stored_profiles`. Unless `has_same_backends`, their plans and transfer rates are discarded."""
    profile_cache = ProfileCache(label)
    profile_cache.varies, profile_cache.requires_recording = stored.varies, stored.needs_guard
    profile_cache.has_integer_shapes = stored.counts_matter
    profile_cache.overrun_bytes = Counter(dict(zip(device_list, stored.overshoot)))
    parameter_ids = {name: id(parameter) for name, parameter in model.named_parameters()}
    for stored_profile in stored_profiles:
        profile_cache.profiles.append(profile := _decode_profile(stored_profile, parameter_ids, device_list))
        if has_same_backends:
            profile.saved_transfer_cost = (
                converters.decode_transfer_cost(link) if (link := stored_profile.link) else None
            )
            for stored_conditions, stored_solution in stored_profile.plans:
                conditions = converters.decode_conditions(stored_conditions)
                profile.restore_plan(conditions, converters.decode_solution(stored_solution), offload_manager)
    return profile_cache


def _encode_profile(profile: Profile, names: Mapping[int, str], timings: Timings) -> plan_v1.Profile:
    link = profile.saved_transfer_cost or profile.measured_transfer_cost
    return plan_v1.Profile(
        [str(device) for device in profile.devices],
        profile.shapes,
        {names[key]: position for key, position in profile.parameter_positions.items() if key in names},
        [str(kind) for kind in profile.op_kinds],
        profile.modules,
        profile.nbytes,
        profile.operator_bytes,
        profile.dynamic,
        profile.forward_nodes,
        converters.encode_graph(profile.apply_timings(timings)),
        [converters.encode_node(node) for node in profile.topology.nodes],
        profile.topology.roots,
        profile.topology.ctx_values,
        converters.encode_gradients(profile.gradients),
        converters.encode_loss_memory(profile.loss_memory),
        converters.encode_origins(profile.origins),
        converters.encode_tiling(profile.tiling),
        converters.encode_transfer_cost(link) if link else None,
        [
            (converters.encode_conditions(entry.conditions), converters.encode_solution(entry.solution))
            for entry in profile.plan_entries
        ],
    )


class _Operator:
    """Equal to the operator or Function of its name. Nothing that a file names is ever looked up or called."""

    def __init__(self, text: str) -> None:
        self._text, self._match = text, object()
        self.__name__ = text.removeprefix("aten.") if text.startswith("aten.") else text.rpartition(".")[2].strip("'>")

    def __eq__(self, other: object) -> bool:
        if other is not self._match and str(other) == self._text:
            self._match = other
        return other is self._match

    def __str__(self) -> str:
        return self._text


def _decode_profile(
    stored: plan_v1.Profile, parameter_ids: Mapping[str, int], device_list: Sequence[torch.device]
) -> Profile:
    """Without its plans."""
    operators = {text: _Operator(text) for text in set(stored.operators)}
    positions = {parameter_ids[name]: position for name, position in stored.anchors.items() if name in parameter_ids}
    device_map = dict(zip(stored.devices, device_list))
    nodes = [converters.decode_node(stored_node, device_map) for stored_node in stored.nodes]
    return Profile(
        device_list,
        stored.shapes,
        positions,
        [operators[text] for text in stored.operators],
        stored.modules,
        stored.nbytes,
        stored.needs,
        stored.dynamic,
        stored.forward_stages,
        converters.decode_graph(stored.graph),
        Topology(nodes, stored.roots, stored.stashed),
        converters.decode_gradients(stored.gradients),
        converters.decode_loss_memory(stored.turn),
        converters.decode_origins(stored.origins),
        converters.decode_tiling(stored.tiling),
        op_signatures=None,
        is_confirmed=False,
    )
