"""Parses the GPU suite's command line into workloads and the contenders of `benchmarks.contenders`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

SYNTAX = """\
A GPU job is WORKLOAD[=SETUP,SETUP,...], such as '8b@4096=plain,ckpt,fit:ckpt'. Jobs and setups run in order.

WORKLOAD
  NAME[+lora]@[BATCHx]LENGTH  135m, 1b, 8b (Llamas), moe, bert
  NAME[+lora]@BATCH           vit, resnet, unet

SETUP (join several with +, as in ckpt+trl)
  plain                       the baseline for extra time and gradient error
  ckpt[:SHARE], sac[:SHARE]   per-block or selective checkpointing, on the first SHARE of the blocks
  liger, chunked              ckpt with Liger's fused loss, or with torch's linear_cross_entropy
  cpu, trl, hf-offload        save_on_cpu, TRL's offloader, transformers' checkpointing with offload
  fairscale[:offload]         FairScale's checkpoint_wrapper
  compile:SHARE               torch.compile with activation_memory_budget=SHARE
  dropin[:SHARE], offload     lowtide.checkpoint, lowtide.OffloadActivations
  wrapper[:offload]           lowtide.checkpoint_wrapper
  fit[:BUDGET[:OPTION...]]    lowtide.fit. BUDGET is auto, min, a size, an earlier setup such as ckpt for its
                              peak, or same for the latest peer's. OPTION is exact, or none, host or disk for offload
  SETUP~                      with a new sequence length at each step
  SETUP!                      with a kernel profile of one more step
"""

_HEADLINE = "plain,ckpt,fit:ckpt"
_RESTRICTED = "fit:ckpt:exact,fit:ckpt:none"
_OTHER_PEAKS = "liger,fit:liger,sac,fit:sac"
DEFAULT_SETUPS = f"{_HEADLINE},dropin,sac,fit:sac"
#: In order of importance, since a timeout cuts off the end.
DEFAULT_JOBS = (
    f"8b@4096={_HEADLINE},{_OTHER_PEAKS},dropin,{_RESTRICTED}",
    f"1b@4x4096={_HEADLINE},{_OTHER_PEAKS},dropin,{_RESTRICTED}",
    f"vit@128={DEFAULT_SETUPS},{_RESTRICTED}",
    f"bert@32x512={_HEADLINE},dropin",
    f"135m@8x1024={_HEADLINE},dropin",
    f"1b@4096={_HEADLINE},dropin,fit:auto,ckpt~,fit:ckpt~,ckpt+cpu,ckpt+trl,dropin+offload,trl,offload,"
    "fairscale,wrapper,fit:min",
    f"8b+lora@8192={_HEADLINE},liger,fit:liger",
    f"moe@4x2048={_HEADLINE}",
    f"resnet@256={_HEADLINE}",
    f"unet@16={_HEADLINE}",
    "8b@4096=ckpt~,fit:ckpt~,fit:auto,ckpt+cpu,ckpt+trl,trl,offload",
    f"8b+lora@8192=sac,fit:sac,{_RESTRICTED},fit:min",
)

TEXT_MODELS = ("135m", "1b", "8b", "moe", "bert")
IMAGE_MODELS = ("vit", "resnet", "unet")
_FIXED_CONTENDERS: dict[str, list[Any]] = {
    "plain": ["plain"],
    "ckpt": ["checkpoint"],
    "sac": ["selective"],
    "liger": ["checkpoint + Liger loss"],
    "chunked": ["checkpoint + chunked loss", {}],
    "cpu": ["save_on_cpu"],
    "trl": ["TRL offload"],
    "hf-offload": ["transformers offload"],
    "fairscale": ["checkpoint_wrapper", "fairscale.nn", False],
    "fairscale:offload": ["checkpoint_wrapper", "fairscale.nn", True],
    "dropin": ["lowtide.checkpoint"],
    "offload": ["OffloadActivations", "auto"],
    "wrapper": ["checkpoint_wrapper", "lowtide", False],
    "wrapper:offload": ["checkpoint_wrapper", "lowtide", True],
}
_OFFLOAD_OPTIONS = {"none": None, "host": "host", "disk": "disk"}


@dataclass(frozen=True)
class WorkloadSpec:
    model: str
    lora: bool
    batch_size: int
    length: int | None  # None for an image model


@dataclass(frozen=True)
class Setup:
    name: str  # without the suffixes
    varying_length: bool = False
    profile: bool = False

    @property
    def label(self) -> str:
        return self.name + "~" * self.varying_length

    @property
    def kinds(self) -> set[str]:
        """The parts without their options: {"ckpt", "trl"} for "ckpt:0.5+trl"."""
        return {"fit"} if self.name.startswith("fit") else {part.split(":")[0] for part in self.name.split("+")}

    @property
    def uses_lowtide(self) -> bool:
        return bool(self.kinds & {"fit", "dropin", "offload", "wrapper"})

    def create_contender(self, peaks: Mapping[str, int]) -> list[Any]:
        """`peaks` has the peak in bytes of each setup that a budget may name."""
        if self.kinds == {"fit"}:
            return _parse_fit(self.name, peaks)
        parts = [_parse_part(part) for part in self.name.split("+")]
        return parts[0] if len(parts) == 1 else ["stack", *parts]


@dataclass(frozen=True)
class Job:
    workload: str
    setups: tuple[Setup, ...]


def _parse_part(text: str) -> list[Any]:
    if text in _FIXED_CONTENDERS:
        return _FIXED_CONTENDERS[text]
    if match := re.fullmatch(r"(ckpt|sac|dropin|compile):(0?\.\d+|[01](?:\.0*)?)", text):
        kind, share = match[1], float(match[2])
        return ["activation_memory_budget", share] if kind == "compile" else ["share", share, _FIXED_CONTENDERS[kind]]
    raise ValueError(f"unknown setup {text!r}; --help lists the setups")


def _parse_fit(text: str, peaks: Mapping[str, int]) -> list[Any]:
    kind, *options = text.split(":")
    offload, exact = "auto", False
    while options and options[-1] in ("exact", *_OFFLOAD_OPTIONS):
        option = options.pop()
        offload, exact = _OFFLOAD_OPTIONS.get(option, offload), exact or option == "exact"
    budget = ":".join(options) or "auto"
    if kind != "fit" or not (budget in (*peaks, "auto", "min") or re.fullmatch(r"\d[^:]*", budget)):
        raise ValueError(
            f"in {text!r}, expected fit:BUDGET[:exact][:none|host|disk], where BUDGET is auto, min, a size "
            f"or a setup that has already run on this workload ({', '.join(peaks) or 'none has'})"
        )
    return ["lowtide", int(budget) if budget.isdigit() else peaks.get(budget, budget), offload, exact]


def parse_workload(text: str) -> WorkloadSpec:
    if match := re.fullmatch(r"(\w+)(\+lora)?@(?:([1-9]\d*)x)?([1-9]\d*)", text.lower()):
        model, lora, batch_size, size = match.groups()
        if model in TEXT_MODELS:
            return WorkloadSpec(model, bool(lora), int(batch_size or 1), int(size))
        if model in IMAGE_MODELS and not batch_size:
            return WorkloadSpec(model, bool(lora), int(size), None)
    raise ValueError(
        f"unknown workload {text!r}; expected NAME[+lora]@[BATCHx]LENGTH for {', '.join(TEXT_MODELS)}, "
        f"or NAME[+lora]@BATCH for {', '.join(IMAGE_MODELS)}"
    )


def parse_jobs(texts: Iterable[str]) -> list[Job]:
    """Raises ValueError for any mistake, before time on the GPU is spent."""
    jobs = []
    earlier_setups: dict[str, dict[str, int]] = {}
    for text in texts:
        workload, _, names = text.partition("=")
        spec, peaks, setups = parse_workload(workload), earlier_setups.setdefault(workload, {}), []
        for name in map(str.strip, (names or DEFAULT_SETUPS).split(",")):
            setup = Setup(name.rstrip("~!"), varying_length="~" in name, profile="!" in name)
            if setup.varying_length and spec.length is None:
                raise ValueError(f"{name!r} varies the sequence length, but {workload} has none")
            setup.create_contender(peaks)
            peaks |= dict.fromkeys([setup.label] if setup.uses_lowtide else [setup.label, "same"], 0)
            setups.append(setup)
        jobs.append(Job(workload, tuple(setups)))
    return jobs
