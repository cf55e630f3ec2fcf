"""Compares peak memory and step time of lowtide and its peers: on a GPU, on a modelled H100 or on the CPU."""

from __future__ import annotations

import argparse
import math
import os
from pathlib import Path

# Nothing here imports torch, so that the GPU workers' imports do not wait for this process's.
from .gpu import jobs, runner

_SUITE_HELP = """gpu: the jobs below, the default with --modelled, a GPU job or a GPU. On the CPU, fit: several
budgets, the default; quick: checkpointing's peak only; dropins: each beside what it replaces; compile: quick, and
torch.compile's activation_memory_budget; floor: the lowest peaks"""


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=jobs.SYNTAX,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", help="GPU jobs or CPU workloads (default: all of the suite's)")
    parser.add_argument("--suite", choices=("gpu", "fit", "quick", "dropins", "compile", "floor"), help=_SUITE_HELP)
    parser.add_argument("--modelled", action="store_true", help="run on tests/drycuda: real allocator, modelled times")
    parser.add_argument("--rounds", type=int, help="timed steps per row (default: 3 on a GPU, 5 on the CPU)")
    parser.add_argument("--timeout", type=float, default=math.inf, help="stop the gpu suite after this many seconds")
    parser.add_argument("--json", type=Path, help="add the results to this file (JSON lines for the gpu suite)")
    return parser


def _has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def main() -> None:
    parser = _create_parser()
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {options.rounds}")
    options.modelled |= "DRYCUDA_BUILD_DIRECTORY" in os.environ  # started by drycuda's launcher
    has_gpu_input = options.modelled or any("@" in name for name in options.workloads)
    if has_gpu_input and options.suite not in (None, "gpu"):
        parser.error(f"--suite {options.suite} runs on the CPU, so it takes neither --modelled nor GPU jobs")
    if has_gpu_input or options.suite == "gpu" or (not options.suite and not options.workloads and _has_cuda()):
        try:
            parsed = jobs.parse_jobs(options.workloads or jobs.DEFAULT_JOBS)
        except ValueError as error:
            parser.error(str(error))
        runner.Runner(options.modelled, options.rounds or 3, options.timeout, options.json).run_jobs(parsed)
        return

    from .cpu import run_suite
    from .workloads import CPU

    if unknown := set(options.workloads) - set(CPU):
        parser.error(f"unknown workload {', '.join(unknown)}; choose from {', '.join(CPU)}, or see --help for GPU jobs")
    run_suite(options.suite or "fit", options.workloads or list(CPU), options.rounds or 5, options.json)


if __name__ == "__main__":
    main()
