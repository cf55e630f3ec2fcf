"""Selects the operators that a step must record, given a plan and an earlier step with the same operators.

Most operators of a planned step are never replayed, and recording them is most of lowtide's host time. A step
that skips them still has a valid trace: the results of a skipped operator are sources. So a schedule affects
memory and time, and never results.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..planner.graph import SOURCE
from .operator_info import OPERATOR_INFOS
from .trace import Trace, TracedOperator
from .values import Op


class Detail(enum.Enum):
    SKIP = enum.auto()  # only call the operator
    POLL = enum.auto()  # first notify the observer, which is due to release a value
    TRACK = enum.auto()  # also track the results, as sources
    RECORD = enum.auto()  # also record the arguments, for replay


class Entry(NamedTuple):
    op: Op  # without arguments, so that steps can share it
    detail: Detail


def select_details(
    trace: Trace, held: Collection[int], required_ops: Iterable[int], released: Iterable[int]
) -> list[Detail]:
    """The detail for each operator of `trace`.

    Args:
        held: The values that the plan holds. Everything between them and a recorded operator is recorded too.
        required_ops: The operators to record in any case, such as those that the plan replays.
        released: The held values that are offloaded as soon as the model releases them.
    """
    ops, values = trace.operators, trace.values
    details = [Detail.SKIP] * len(ops)
    pending = [*required_ops, *(index for index, op in enumerate(ops) if not _can_skip(op))]
    pending += [value.producer for value in values if value.overwritten]
    while pending:
        if 0 <= (index := pending.pop()) < len(ops) and details[index] is Detail.SKIP:
            details[index] = Detail.RECORD
            pending += [values[read].producer for read in ops[index].reads if read not in held]

    polled = set(released)
    for index, writes in enumerate(op.writes for op in ops):
        if details[index] is Detail.RECORD:
            polled.update(write for write in writes if write not in held)
        elif any(
            write in held or values[write].release_index is None or values[write].producer == SOURCE for write in writes
        ):
            details[index] = Detail.TRACK
            polled.update(write for write in writes if write not in held)
    for release in (values[value].release_index for value in polled):
        if release is not None and release < len(ops) and details[release] is Detail.SKIP:
            details[release] = Detail.POLL
    return details


def _can_skip(op: TracedOperator) -> bool:
    """Only a pure operator can be called again after it has run out of memory."""
    op_info = OPERATOR_INFOS.get(id(op.kind))
    return op.is_replayable and op_info is not None and not (op_info.writes or op_info.random or op_info.foreign)


def create_entry(op: TracedOperator, detail: Detail) -> Entry:
    shared = Op(op.kind)
    shared.module, shared.line, shared.seconds = op.module, op.line, op.seconds
    return Entry(shared, detail)
