"""Runs the same training with and without lowtide on the CPU, in this process or in a pair of gloo ranks."""

import contextlib
import gc
import itertools
import logging.handlers
import multiprocessing.connection
import os
import sys
import traceback
import warnings
from dataclasses import dataclass, field
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import MIB, assert_identical

import lowtide

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
_TIMEOUT_SECONDS = 200  # DeepSpeed compiles an operator on first use
_TOLERANCE_BYTES = MIB  # the CPU has no allocator statistics, so lowtide may miss a short-lived temporary


def count_tensor_bytes():
    with lowtide.measure("cpu") as measured:
        pass
    return measured.start


@dataclass
class Run:
    """One training run. `fit` applies lowtide, and `track_memory` surrounds each forward and backward."""

    budget: object = None
    options: dict = field(default_factory=dict)
    peak: int = 0
    baseline: int = 0  # the maximum bytes allocated between steps
    product_count: int = 0  # matrix products in the last tracked block, including replays
    weights: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    def __post_init__(self):
        gc.collect()
        gc.freeze()  # excludes what earlier runs leaked from measurements and collections
        torch.manual_seed(0)

    def fit(self, model):
        return model if self.budget is None else lowtide.fit(model, self.budget, **{"exact": True, **self.options})

    @contextlib.contextmanager
    def track_memory(self):
        """The profiler reports every allocation, so unlike a sampler it misses no peak."""
        gc.collect()
        start = count_tensor_bytes()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            yield
        events = profile.kineto_results.events()
        changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
        self.peak = max(self.peak, start + max(itertools.accumulate(nbytes for _, nbytes in changes)))
        self.baseline = max(self.baseline, start)
        spans = sorted((event.start_ns(), event.duration_ns()) for event in events if event.name() in _PRODUCTS)
        # A recorded operator shows twice, one inside the other.
        self.product_count = sum(after[0] >= sum(before) for before, after in itertools.pairwise([(0, 0), *spans]))

    def count_messages(self, words):
        return sum(words in message for message in self.warnings)


def run_training(train, budget=None, **options):
    """`train(run)` returns the tensors to compare."""
    run = Run(budget, options)
    logger, log = logging.getLogger("lowtide"), logging.handlers.BufferingHandler(100)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        logger.addHandler(log)
        stack.callback(logger.removeHandler, log)
        run.weights = [tensor.detach().clone() for tensor in train(run)]
    run.warnings = [str(warning.message) for warning in caught] + [line.getMessage() for line in log.buffer]
    return run


def assert_fits_with_same_bits(train, share=0.6, plain=None, **options):
    """Asserts identical bits under a budget at `share` of the range from plain's baseline to its peak."""
    plain = plain or run_training(train)
    fitted = run_training(train, int(plain.baseline + (plain.peak - plain.baseline) * share), **options)
    assert_identical(fitted.weights, plain.weights)
    assert fitted.peak <= fitted.budget + _TOLERANCE_BYTES < plain.peak, (fitted.peak, fitted.budget, plain.peak)
    return plain, fitted


class RankPair:
    """Two ranks on loopback. Starting them takes longer than a test, so they are reused across tests."""

    def __init__(self, tmp_path_factory):
        self._tmp_path_factory, self._ranks = tmp_path_factory, []

    def run(self, case, *args):
        if not self._ranks:
            self._start()
        for _, pipe in self._ranks:
            pipe.send((case, args))
        pipes = [pipe for _, pipe in self._ranks]
        while pipes:
            ready = multiprocessing.connection.wait(pipes, _TIMEOUT_SECONDS)
            failure = None if ready else "The ranks timed out."
            try:
                failure = failure or ready[0].recv()
            except EOFError:
                failure = "A rank died."
            if failure:
                self.stop()
                pytest.fail(failure, pytrace=False)
            pipes.remove(ready[0])

    def _start(self):
        context, store = multiprocessing.get_context("spawn"), self._tmp_path_factory.mktemp("ranks") / "store"
        for rank in range(2):
            parent_pipe, child_pipe = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, child_pipe), daemon=True)
            process.start()
            child_pipe.close()
            self._ranks.append((process, parent_pipe))

    def stop(self):
        while self._ranks:
            process, _ = self._ranks.pop()
            process.kill()
            process.join()


def _serve(rank, store, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", LOCAL_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # DeepSpeed builds an operator with ninja
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=_TIMEOUT_SECONDS), world_size=2, rank=rank)
    linear = torch.nn.functional.linear
    while True:
        case, args = pipe.recv()
        torch.nn.functional.linear = linear  # ZeRO-3 replaces it permanently
        try:
            case(rank, *args)
        except BaseException:
            pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)
