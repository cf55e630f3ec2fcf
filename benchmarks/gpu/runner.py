"""Runs jobs on the GPU in order, each in its own process, and reports each row as soon as it is measured."""

from __future__ import annotations

import collections
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import table
from .jobs import Job, Setup

_ROOT = Path(__file__).resolve().parents[2]
_ROW_TIMEOUT_SECONDS = 180  # a worker that has not answered by then is taken to be deadlocked

type Row = dict[str, Any]


class _WorkerProcess:
    """Starts importing at once, but uses the GPU only from the first request."""

    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            command = [sys.executable, "-m", "benchmarks.gpu.worker", str(descriptor)]
            self._process = subprocess.Popen(command, env=environment, pass_fds=[descriptor], stdout=sys.stderr)
        self._connection.send(job)

    def request_row(self, request: tuple[Any, ...], timeout: float) -> Row:
        try:
            self._connection.send(request)
            if self._connection.poll(timeout):
                return self._connection.recv()
            return {"error": f"timeout after {timeout:.0f} s", "needs_restart": True}
        except (EOFError, ConnectionError):
            return {"error": f"the worker exited with status {self._process.wait()}", "needs_restart": True}

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


class WorkloadResults:
    """What later rows of one workload need from earlier ones: peaks for budgets, and baselines."""

    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        self._plain_step_ms: float | None = None
        self._reference: tuple[str, np.ndarray] | None = None

    def add_row(self, setup: Setup, row: Row) -> None:
        """Adds the comparisons to `row`. Where plain training fails, gradients are compared with the first row's."""
        sample = row.pop("gradient_sample", None)
        if not setup.uses_lowtide:
            self.peaks.pop("same", None)
        if "peak" not in row:
            return
        self.peaks[setup.label] = row["peak"]
        if not setup.uses_lowtide:
            self.peaks["same"] = row["peak"]
        if setup.label == "plain":
            self._plain_step_ms = row["step_ms"]
        row["extra_time"] = self._plain_step_ms and row["step_ms"] / self._plain_step_ms - 1
        if sample is not None:
            if self._reference is None or setup.label == "plain":
                self._reference = (setup.label, sample)
            row["gradient_reference"], expected = self._reference
            row["gradient_error"] = float(np.linalg.norm(sample - expected) / np.linalg.norm(expected))


def _create_environment(modelled: bool) -> dict[str, str]:
    if not modelled:
        return dict(os.environ)
    sys.path.append(str(_ROOT / "tests"))
    import drycuda

    return drycuda.create_environment()


class Runner:
    def __init__(self, modelled: bool, timed_step_count: int, timeout: float, output_path: Path | None) -> None:
        self._deadline = time.monotonic() + timeout
        self._environment = _create_environment(modelled)
        self._timed_step_count, self._output_path = timed_step_count, output_path
        self._results: dict[str, WorkloadResults] = collections.defaultdict(WorkloadResults)
        self._table = table.Table(modelled)
        self._workers: collections.deque[_WorkerProcess] = collections.deque()  # the current job's comes first
        if output_path:
            output_path.parent.mkdir(parents=True, exist_ok=True)

    def run_jobs(self, jobs: list[Job]) -> None:
        worker_limit = max(len(os.sched_getaffinity(0)) - 2, 1)  # two cores stay free for the timed worker
        try:
            for index, job in enumerate(jobs):
                for upcoming_job in jobs[index + len(self._workers) : index + worker_limit]:
                    self._workers.append(_WorkerProcess(upcoming_job, self._environment))
                for setup in job.setups:
                    if time.monotonic() >= self._deadline:
                        print(f"\nTimeout: {job.workload}={setup.label} and the rows after it did not run.")
                        return
                    self._report_row(self._measure_row(job, setup))
                self._workers.popleft().stop()
        finally:
            for worker in self._workers:
                worker.stop()
            self._table.print_notes()

    def _measure_row(self, job: Job, setup: Setup) -> Row:
        start, results = time.monotonic(), self._results[job.workload]
        row: Row = {"workload": job.workload, "setup": setup.label, "varying_length": setup.varying_length}
        try:
            row["contender"] = setup.create_contender(results.peaks)
        except ValueError:
            return row | {"error": "the setup that gives its budget failed"}
        timeout = max(min(self._deadline - start, _ROW_TIMEOUT_SECONDS), 0)
        row |= self._workers[0].request_row((setup, row["contender"], self._timed_step_count), timeout)
        if "fatal_error" in row:
            raise SystemExit(row["fatal_error"])
        if row.pop("needs_restart", False):
            self._workers[0].stop()
            self._workers[0] = _WorkerProcess(job, self._environment)
        results.add_row(setup, row)
        return row | {"wall_seconds": round(time.monotonic() - start, 1)}

    def _report_row(self, row: Row) -> None:
        if self._output_path:
            with self._output_path.open("a") as output:
                print(json.dumps(row), file=output)
        self._table.print_row(row)
