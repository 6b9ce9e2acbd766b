"""Judges, after a run, whether its rank classes were fine enough."""

import numpy as np

from simfront.arrays import Floats
from simfront.collectives.base import Flows
from simfront.diagnostics import Findings
from simfront.engine.backends.maxmin.folding import congestion
from simfront.engine.drivers.pipeline.placed_program import (
    MOST_CALLS_BY_RANK,
    Folding,
    PlacedProgram,
    calls_per_rank,
    pipelines,
)
from simfront.engine.events import EventLog
from simfront.engine.outcome import Outcome
from simfront.ops import Group
from simfront.workload.program.model import Program

_NEGLIGIBLE, _WORTH_REPEATING, _WORTH_WARNING, _NOTABLE_TRANSFERS = 1e-4, 0.003, 0.007, 0.01  # of the iteration
_MOST_RANKS_APART = 256
_MOST_CALLS_TO_REPEAT = 100_000  # a second or two of work


def finer_folding(placed: PlacedProgram, outcome: Outcome, findings: Findings) -> Folding | None:
    """Return how to fold the ranks for a second run, if one is needed and would be quick. If it would not be, warn."""
    program, classes = placed.program, len(outcome.log.rank_classes)
    if classes == program.layout.world_size:
        return None
    if _needs_separate_pipelines(program, outcome.log):
        return Folding.PIPELINES
    waited = _wait_for_other_groups(outcome)
    if waited > _WORTH_REPEATING and calls_per_rank(program) * program.layout.world_size <= _MOST_CALLS_TO_REPEAT:
        return Folding.RANKS
    if waited > _WORTH_WARNING:
        message = (
            "ECMP collisions make some process groups slower than others, and each was made to wait for the slowest "
            "of its stage, so the time may be off by a few percent"
        )
        findings.warning("lanes-too-coarse", message, "pass --exact to simulate every rank, which is much slower")
    return None


def _needs_separate_pipelines(program: Program, log: EventLog) -> bool:
    """Return whether each pipeline should have rank classes of its own, and that is quick enough.

    ECMP makes some transfers slower than others. A class for a whole stage waits for the slowest at every step, which
    overstates the time, since no one pipeline has all the slow ones.
    """
    classes = log.rank_classes
    if program.layout.pp == 1 or program.layout.world_size > _MOST_RANKS_APART:
        return False
    unequal_s = sum(
        exposed_s
        for rank in classes
        for each, exposed_s in rank.exposed_s.items()
        if each.spec.communicator.category is Group.PP and each.traffic and len(each.traffic.wire_bytes) > 1
    )
    needed = len(np.unique(pipelines(program))) * program.layout.pp
    matters = unequal_s > _NOTABLE_TRANSFERS * sum(sum(rank.breakdown_s.values()) for rank in classes)
    return matters and len(classes) < needed <= MOST_CALLS_BY_RANK / calls_per_rank(program)


def _wait_for_other_groups(outcome: Outcome) -> float:
    """Return the share of the iteration that ranks waited for other process groups of their class.

    ECMP makes some groups slower than others, and a class waits for its slowest at every call. Without a pipeline, the
    error is at most the wait of the rank that waited least. With one, quicker ranks would also meet the other stages'
    traffic at other times, which can cost or gain time, so the mean wait is the measure.
    """
    log, total_s = outcome.log, {calls.collective: calls.total_s for calls in outcome.calls}
    waited_s, group_times = np.zeros(len(log.gpus)), dict[Flows, Floats]()
    for rank in log.rank_classes:
        for collective, exposed_s in rank.exposed_s.items():
            if exposed_s < _NEGLIGIBLE * outcome.iteration_s or not (batch := collective.batch):
                continue
            rows, ranks = collective.groups, collective.spec.communicator.ranks
            if min(len(rows), len(batch.flows.share)) == 1:  # Groups whose flows were all folded into one are alike.
                continue
            if batch.whole not in group_times:
                group_times[batch.whole] = times = np.zeros(len(ranks))
                np.maximum.at(times, batch.whole.group, congestion(batch.whole, log.epochs[0].capacity))
            times = group_times[batch.whole][rows]
            quicker_s = np.minimum(total_s.get(collective, exposed_s) * (1 - times / times.max()), exposed_s)
            waited_s[ranks[rows]] += quicker_s[:, None] * np.isin(ranks[rows], rank.ranks)
    has_pipeline = any(rank.stage for rank in log.rank_classes)
    return float(waited_s.mean() if has_pipeline else waited_s.min()) / (outcome.iteration_s or 1)
