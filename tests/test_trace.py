"""The immutable trace, profiler ranges, and checks that depend on when a value is dropped or skipped."""

import copy
import dataclasses
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import Transformer, assert_identical, observe, tokens, train_step
from torch import nn

import lowtide
from lowtide.planner.graph import Placement, Plan
from lowtide.profiler import record_range
from lowtide.runtime.policy import Policy
from lowtide.runtime.step import Step
from lowtide.trace.builder import TraceBuilder
from lowtide.trace.schedule import Detail, Entry
from lowtide.trace.values import Op

aten = torch.ops.aten


def record(function, policy=None, skipped=()):
    """Returns the builder and the result. The schedule skips the leading operators if they are `skipped`."""
    builder = TraceBuilder()
    if skipped:
        builder.follow_schedule([Entry(Op(operator), Detail.SKIP) for operator in skipped], [])
    return builder, Step(builder, None, policy or Policy()).record(function)


def test_a_trace_is_immutable_and_references_no_storage():
    x = torch.randn(128, 128, requires_grad=True)
    builder, result = record(lambda x=x: x.sin().cos())
    trace, storage_ref = builder.build(), weakref.ref(x.untyped_storage())
    assert [(op.kind, op.reads, op.writes) for op in trace.operators] == [
        (aten.sin.default, (0,), (1,)),
        (aten.cos.default, (1,), (2,)),
    ]
    assert [value.nbytes for value in trace.values] == [x.nbytes] * 3
    assert trace.create_flow() == builder.flow
    builder.mark_source(builder.values[1])
    assert trace.values[1].producer == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        trace.dynamic = True
    del x, builder, result
    assert storage_ref() is None


def test_a_profiled_step_has_ranges_and_the_same_bits():
    model, ids = Transformer(depth=2, width=32), tokens("cpu", 2, 32)
    fitted = lowtide.fit(copy.deepcopy(model), "min", offload=None, exact=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = observe(fitted, lambda m: train_step(m, ids), 2)
    assert {"lowtide::replay", "lowtide::checksum"} <= {event.name for event in profile.events()}
    assert_identical(actual, observe(model, lambda m: train_step(m, ids), 2))


def test_a_range_is_not_recorded():
    def compute_sine():
        with record_range("test"):
            return x.sin()

    x = torch.ones(4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        builder, _ = record(compute_sine)
    assert [op.kind for op in builder.ops] == [aten.sin.default]
    assert record_range("first") is record_range("second")


class DropInBackward(Policy):
    def choose_placement(self, value, source):
        return Placement.KEEP

    def plan(self, step):
        return Plan()


def test_a_padded_value_that_is_dropped_after_its_source_changed_raises():
    """`logsigmoid` saves a buffer that has no checksum of its own."""
    weight = nn.Parameter(torch.randn(128, 128))
    _, loss = record(lambda: F.logsigmoid(weight).sum(), DropInBackward())
    weight.data.mul_(2)
    with pytest.raises(lowtide.LowtideError, match="modified in place"):
        loss.backward()


def test_a_skipped_linear_does_not_call_a_users_wrapper_twice(monkeypatch):
    x, weight, linear = torch.randn(8, 4), nn.Parameter(torch.randn(4, 4)), F.linear
    monkeypatch.setattr(F, "linear", lambda *args: linear(*args) * 2)
    builder, result = record(lambda: F.linear(x, weight), skipped=[aten.mm.default])
    assert builder.ops[0] is builder.schedule[0].op
    assert torch.equal(result, linear(x, weight) * 2)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_linear_takes_a_sparse_input_under_a_schedule():
    x, weight = torch.randn(8, 4).to_sparse_csr(), nn.Parameter(torch.randn(4, 4))
    _, result = record(lambda: F.linear(x, weight), skipped=[aten.mm.default])
    assert torch.equal(result, F.linear(x, weight))
