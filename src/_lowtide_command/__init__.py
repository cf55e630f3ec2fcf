"""The `lowtide` command's arguments. This is outside the package so that `--help` does not wait for torch."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

_DTYPES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_MAX_MESSAGE_LENGTH = 300
_MODEL_HELP = (
    "a Hugging Face model id, a directory with a config.json, or FILE.py:FUNCTION, "
    "where the function returns (model, inputs) or (model, inputs, loss)"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {textwrap.shorten(message, _MAX_MESSAGE_LENGTH)}\n")


def _parse_count(text: str, maximum: int) -> int:
    match = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d+)(k?)", text.strip().lower())
    if not match or not (number := float(re.sub("[,_]", "", match[1])) * (1024 if match[2] else 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number, such as 8, 2048 or 4k")
    if number > maximum:
        raise argparse.ArgumentTypeError(f"the limit is {maximum:,}, but got {text}")
    return int(number)


_parse_size = functools.partial(_parse_count, maximum=1 << 24)  # of a batch or a sequence
_parse_small_count = functools.partial(_parse_count, maximum=1 << 16)


def _parse_dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def _parse_quantization(text: str) -> str:
    name = text.strip().lower().replace("-", "")
    return {"nf4": "4bit", "4": "4bit", "int8": "8bit", "8": "8bit"}.get(name, name)


def _add_common_arguments(parser: argparse.ArgumentParser, budget: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--batch", "--batch-size", type=_parse_size, metavar="B", help="examples in a step (default: 1)")
    add(
        "--seq", "--seq-len", type=_parse_size, metavar="N", help="tokens in each (default: 1024, or the model's limit)"
    )
    add("--budget", metavar="SIZE", help=f"such as 24GiB, 80%% or min (default: {budget})")
    add(
        "--dtype",
        type=_parse_dtype,
        choices=sorted(set(_DTYPES.values())),
        help="of the weights (default: the model's)",
    )
    add("--autocast", type=_parse_dtype, choices=("bfloat16", "float16"), help="run the forward in mixed precision")
    add(
        "--lora",
        type=_parse_small_count,
        nargs="?",
        const=16,
        metavar="RANK",
        help="train adapters on every linear layer (16)",
    )
    add("--device", help="such as cpu or cuda (default: this machine's accelerator, or else the CPU)")
    add("--offload", default="auto", metavar="BACKEND", help="auto, host, disk or none (default: auto)")
    add("--exact", action="store_true", help="forbid tiling, which changes rounding")
    add("--json", action="store_true", help="print JSON, in bytes and seconds")


def _create_parser() -> argparse.ArgumentParser:
    parser = _Parser("lowtide", description="Train any PyTorch model inside a memory budget.")
    parser.add_argument("--version", action="store_true", help="print lowtide's version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    plan = commands.add_parser(
        "plan",
        help="estimate whether a training step fits, and at what cost",
        description="Estimate whether a training step fits, at what cost, and the largest batch and sequence that "
        "would. It reads only the model's config, so the model need not fit here, and --device cuda needs no GPU.",
        epilog="example: lowtide plan HuggingFaceTB/SmolLM2-135M --batch 8 --seq 2048 --budget 12GiB --device cuda",
    )
    _add_common_arguments(plan, "the device's available memory")
    optimizers = ("adamw", "adamw-fused", "adamw-8bit", "adafactor", "sgd", "none")
    plan.add_argument("--optimizer", type=str.lower, choices=optimizers, default="adamw", help="(default: adamw)")
    plan.add_argument(
        "--quantize",
        type=_parse_quantization,
        choices=("4bit", "8bit"),
        help="the frozen weights, as bitsandbytes does",
    )
    plan.add_argument(
        "--accumulate", type=_parse_small_count, default=1, metavar="N", help="forwards per optimizer step (default: 1)"
    )
    placement = plan.add_mutually_exclusive_group()
    placement.add_argument("--fsdp", type=_parse_small_count, metavar="N", help="shard with FSDP2 over N devices")
    placement.add_argument("--stream", action="store_true", help="leave the weights in host memory, as stream_to does")
    plan.add_argument("--host-limit", metavar="SIZE", help="host memory to offload to (default: half of what is free)")
    plan.add_argument("--html", metavar="FILE", help="also write the report as one offline page")
    plan.add_argument("--no-search", action="store_true", help="do not look for the largest batch and sequence")
    plan.add_argument("--measure", action="store_true", help="also run real steps here, and give their peak")

    bench = commands.add_parser(
        "bench",
        help="measure plain PyTorch, checkpointing and lowtide side by side",
        description="Measure the peak memory and step time of plain PyTorch, checkpointing and lowtide on this "
        "machine, and compare their results bit for bit. A step is a forward and a backward.",
        epilog="example: lowtide bench HuggingFaceTB/SmolLM2-135M --batch 2 --seq 512",
    )
    _add_common_arguments(bench, "the peak of checkpointing every block")
    bench.add_argument(
        "--rounds", type=_parse_small_count, default=5, help="timed steps for each contender (default: 5)"
    )
    return parser


def format_error(error: Exception) -> str:
    """One line. torch appends a C++ stack trace to some messages."""
    if type(error).__module__ == "lowtide":
        return " ".join(str(error).split())
    message = str(error).partition("Exception raised from")[0]
    return textwrap.shorten(f"{type(error).__name__}: {message}", _MAX_MESSAGE_LENGTH)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _create_parser()
    options = parser.parse_args(arguments)
    if options.version:
        print(f"lowtide {metadata.version('lowtide')}")
        return 0
    if options.command is None:
        parser.error("choose a command, plan or bench; --help says more")
    try:
        from lowtide.cli import run

        run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:  # the model's own code runs here, and may raise any type
        if os.environ.get("LOWTIDE_TRACEBACK"):
            raise
        print(f"lowtide: error: {format_error(error)}", file=sys.stderr)
        return 1
    return 0
