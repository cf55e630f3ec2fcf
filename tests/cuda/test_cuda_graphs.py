"""CUDA graphs. Each test has its own process, since a failed capture can invalidate the CUDA context."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from cuda_comparison import (
    apply_mode,
    assert_matches_plain,
    copy_model,
    make_batch,
    make_stack,
    requires_cuda,
    run_in_subprocess,
    run_step,
    run_steps,
)
from helpers import assert_identical

import lowtide

pytestmark = requires_cuda


def check_graphed_block():
    def graph_block(model):
        torch.cuda.make_graphed_callables(model[1], (batch.clone().requires_grad_(),))
        return model

    template, batch = make_stack(F.gelu, "cuda"), make_batch("cuda", 2048, 256)
    for mode, options in [("min", {}), ("min", {"offload": "host"}), ("checkpoint", {})]:
        assert_matches_plain(template, batch, mode, wrap=graph_block, **options)


def check_graphed_fitted_model():
    template, batch = make_stack(F.gelu, "cuda"), make_batch("cuda", 2048, 256)
    for mode in ("min", "checkpoint"):
        model = torch.cuda.make_graphed_callables(apply_mode(copy_model(template), mode), (batch,))
        assert_identical([run_steps(model, batch)], [run_steps(template, batch)])


class LazilyGraphed(torch.nn.Module):
    """Captures its function during the first forward."""

    graph = None

    def forward(self, x):
        if self.graph is None:
            self.graph, self.static_input = torch.cuda.CUDAGraph(), torch.empty_like(x)
            with torch.cuda.graph(self.graph):
                self.static_output = self.static_input.cos() * 2
        self.static_input.copy_(x.detach())
        self.graph.replay()
        return x * self.static_output


def check_capture_inside_the_forward():
    template = torch.nn.Sequential(*(make_stack(LazilyGraphed(), "cuda", depth=1) for _ in range(3)))
    for mode, options in [("min", {}), ("min", {"offload": "host"}), ("checkpoint", {})]:
        assert_matches_plain(template, make_batch("cuda", 2048, 256), mode, **options)


@contextlib.contextmanager
def mark_step():
    torch.compiler.cudagraph_mark_step_begin()
    yield


def check_reduce_overhead(whole_model):
    """lowtide goes first, so that warm-up and capture happen while it records."""

    def compile_model(model):
        for module in [model] if whole_model else model:
            module.compile(mode="reduce-overhead")
        return model

    template, batch = make_stack(F.gelu, "cuda", depth=2), make_batch("cuda", 2048, 256).requires_grad_()
    batch.grad = torch.zeros_like(batch)
    results = []
    for mode, options in [("min", {}), ("min", {"offload": "host"}), ("auto", {}), ("checkpoint", {})]:
        model = compile_model(apply_mode(copy_model(template), mode, **options))
        results.append(run_steps(model, batch, mark_step))
    assert torch._inductor.cudagraph_trees.get_container(0).tree_manager.new_graph_id().id > 0
    assert_identical(results, [run_steps(compile_model(template), batch, mark_step)] * len(results))


def check_capture_of_a_whole_step():
    def offload_activations(model):
        def forward(x):
            with lowtide.OffloadActivations():
                return model(x)

        return forward

    entry_points = [
        lambda model: lambda x: lowtide.checkpoint(model, x),
        lowtide.checkpoint_wrapper,
        offload_activations,
        lambda model: apply_mode(model, "auto"),
        lambda model: apply_mode(model, "min", offload="host"),
    ]
    template, batch = make_stack(F.gelu, "cuda"), make_batch("cuda", 2048, 256)
    for prepare in entry_points:
        model, stream, graph = copy_model(template), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        forward = prepare(model)
        stream.wait_stream(torch.cuda.current_stream())
        for context in (*(torch.cuda.stream(stream) for _ in range(3)), torch.cuda.graph(graph, stream=stream)):
            model.zero_grad()
            with context:
                forward(batch).square().mean().backward()
        batch.add_(1)
        graph.replay()
        gradients = torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])
        assert_identical([gradients], [run_step(template, batch)])


def test_make_graphed_callables_on_a_block():
    run_in_subprocess(check_graphed_block)


def test_make_graphed_callables_on_a_fitted_model():
    run_in_subprocess(check_graphed_fitted_model)


@pytest.mark.parametrize("whole_model", [False, True], ids=["blocks", "whole_model"])
def test_reduce_overhead(whole_model):
    run_in_subprocess(check_reduce_overhead, whole_model)


def test_capture_inside_the_forward():
    run_in_subprocess(check_capture_inside_the_forward)


def test_capture_of_a_whole_step():
    run_in_subprocess(check_capture_of_a_whole_step)
