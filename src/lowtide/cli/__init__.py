"""`lowtide plan` and `lowtide bench`. Their arguments are declared in `_lowtide_command`."""

from __future__ import annotations

import argparse
import contextlib
import sys

from . import bench, plan


def run(options: argparse.Namespace) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # keep the model's own prints out of the command's output
        output = {"plan": plan.run, "bench": bench.run}[options.command](options)
    print(output, flush=True)
