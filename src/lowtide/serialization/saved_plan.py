"""A fitted model's measurements and plans, as a file that `fit` can start from.

The file is JSON with a version and a checksum. Every step still records its own operators, so the
one choice in it that affects results is tiling, which changes rounding.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from ..errors import LowtideError
from ..files import read_text, write_text
from ..fitting.budget import Budget
from ..fitting.model_state import ModelState
from ..offload.manager import OffloadSettings
from ..profiling.cache import ProfileCache
from ..profiling.identity import create_outline, find_difference
from ..sizes import MIB
from . import plan_v1
from .profiles import decode_profile_cache, encode_profile_cache

_FORMAT, _VERSION = "lowtide plan", 1
_MAX_FILE_BYTES = 256 * MIB


class SavedPlan:
    """Pass it, or the path that it was saved to, as `fit`'s `plan`."""

    def __init__(self, stored: plan_v1.Content) -> None:
        self.stored = stored

    @property
    def later_forward_count(self) -> int:
        return self.stored.followers

    @classmethod
    def of(cls, model_state: ModelState) -> SavedPlan:
        model, budget = model_state.module, model_state.budget
        if model is None or model_state.last_result is None:
            raise LowtideError("There is no plan yet. Run a forward and a backward first, while the model is alive.")
        stored_caches = (
            dict(model_state.saved_plan.stored.libraries) if isinstance(model_state.saved_plan, SavedPlan) else {}
        )
        for state in (model_state, *model_state.submodule_states):
            for profile_cache in state.profile_caches.values():
                if state.module is not None:
                    stored_caches[profile_cache.label] = encode_profile_cache(
                        profile_cache, state.module, state.timings
                    )
        offload = model_state.offload_manager.settings
        stored = plan_v1.Content(
            model_state.outline or create_outline(model),
            f"{budget.amount:.0f}B" if budget.form == "bytes" else str(budget),
            plan_v1.Offload(offload.backend, str(offload.directory) if offload.directory else None, offload.host_limit),
            model_state.exact,
            max(model_state.history.later_forward_counts),
            stored_caches,
        )
        return cls(stored)

    def save(self, path: str | os.PathLike[str]) -> None:
        content = msgspec.to_builtins(self.stored, str_keys=True, enc_hook=_encode)
        document = {"format": _FORMAT, "version": _VERSION, "sha256": _compute_checksum(content), "plan": content}
        write_text(path, json.dumps(document, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, plan: object, model: torch.nn.Module) -> SavedPlan:
        """`plan` is what the user passed to `fit`."""
        if not isinstance(plan, (SavedPlan, str, os.PathLike)):
            raise LowtideError(f"plan is a {type(plan).__name__}. Pass the path given to report(model).plan.save.")
        loaded, name = (plan, "The plan") if isinstance(plan, SavedPlan) else (cls._read(Path(plan)), plan)
        if cause := find_difference(loaded.stored.outline, create_outline(model)):
            raise LowtideError(f"{name} belongs to another model: {cause}.")
        return loaded

    @classmethod
    def _read(cls, path: Path) -> SavedPlan:
        advice = "Save it again with report(model).plan.save."
        try:
            text = read_text(path, _MAX_FILE_BYTES, "plan")
            # Parsing takes up to 25 times the text's size, so a large file of another kind is not parsed.
            document = json.loads(text) if len(text) < MIB or _FORMAT in text else None
        except (ValueError, RecursionError) as error:
            raise LowtideError(f"{path} is damaged, or is no plan: it is not JSON ({error}). {advice}") from error
        if not isinstance(document, dict) or document.get("format") != _FORMAT:
            raise LowtideError(f"{path} is not a lowtide plan. Save one with report(model).plan.save.")
        if (version := document.get("version")) != _VERSION:
            raise LowtideError(f"{path} has format version {version!r}, and this lowtide reads {_VERSION}. {advice}")
        try:
            stored = msgspec.convert(document.get("plan"), plan_v1.Content, str_keys=True)
        except msgspec.ValidationError as error:
            raise LowtideError(f"{path} is damaged: {error}. {advice}") from error
        if _compute_checksum(document["plan"]) != document.get("sha256"):
            raise LowtideError(f"{path} is damaged or was edited: its checksum does not match. {advice}")
        return cls(stored)

    def merge_settings(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """`fit`'s keywords, with the plan's in place of those that were left at their defaults."""
        stored, stored_offload = self.stored, self.stored.offload
        settings = keywords | {"exact": keywords["exact"] or stored.exact}
        if keywords["budget"] == "auto":
            settings["budget"] = stored.budget
        if keywords["offload"] == "auto":
            settings["offload"] = stored_offload.tier
        if keywords["offload_dir"] is None and OffloadSettings.parse(settings["offload"], None, None).backend == "disk":
            settings["offload_dir"] = stored_offload.folder
        if keywords["host_limit"] is None:
            settings["host_limit"] = stored_offload.host_limit
        return settings

    def load_profile_cache(
        self, label: str, model_state: ModelState, model: torch.nn.Module, device_list: Sequence[torch.device]
    ) -> ProfileCache:
        stored, stored_offload = self.stored, self.stored.offload
        stored_cache = stored.libraries.get(label)
        stored_profiles = stored_cache.profiles if stored_cache else []
        if stored_profiles and (model_state.exact or model_state.budget != Budget.parse(stored.budget)):
            # Tile sizes are valid only for the budget that they were chosen for.
            stored_profiles = [
                stored_profile for stored_profile in stored_profiles if not _is_tiled(stored_profile.tiling)
            ]
        if stored_cache and stored_profiles:
            offload = model_state.offload_manager.settings
            has_same_backends = (offload.backend, offload.host_limit) == (
                stored_offload.tier,
                stored_offload.host_limit,
            )
            return decode_profile_cache(
                label, stored_cache, stored_profiles, model, device_list, model_state.offload_manager, has_same_backends
            )
        warnings.warn(
            "lowtide: the saved plan has no step like this one, so it is measured. The device, the dtypes, "
            "the frozen weights, train() or eval(), autocast or the call's arguments differ; "
            "or the plan tiles, and the budget or exact differs.",
            stacklevel=1,
        )
        return ProfileCache(label)

    def __repr__(self) -> str:
        steps = sum(len(stored_cache.profiles) for stored_cache in self.stored.libraries.values())
        return f"A lowtide plan for {steps} batch shape{'s' * (steps != 1)}. Keep it with .save(path)."


def _is_tiled(stored: plan_v1.Tiling) -> bool:
    return bool(stored.deferred)


def _compute_checksum(content: Any) -> str:
    """Independent of whitespace, of key order, and of whether 1.0 is written as 1."""
    plain = json.loads(json.dumps(content), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _encode(item: object) -> object:
    if isinstance(item, (np.ndarray, np.generic)):
        return item.tolist()
    if isinstance(item, torch.Size):
        return list(item)
    raise NotImplementedError(f"A plan cannot hold a {type(item).__name__}.")
