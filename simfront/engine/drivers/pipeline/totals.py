"""Adds up where the time of a finished iteration went."""

import numpy as np

from simfront.arrays import Floats
from simfront.engine.drivers.pipeline.labels import BLOCKING, PASS_KINDS, STREAMS
from simfront.engine.drivers.pipeline.rank_class import RankClass
from simfront.engine.drivers.pipeline.timeline import Timeline
from simfront.engine.events import EventLog
from simfront.engine.outcome import CallTotals, CellTotals, Outcome
from simfront.engine.prepared import PreparedCollective
from simfront.ops import BUBBLE, CAUSES, COMPUTE
from simfront.workload.program.model import Program


def outcome_of(timeline: Timeline, job: int, link_bytes: Floats, first_log: EventLog | None) -> Outcome:
    """Return an iteration's totals. Only a job's first iteration gets a log, so the later ones pass that in."""
    program, classes, runtime = timeline.program, timeline.rank_classes, timeline.runtime
    calls = timeline.close_log()
    iteration_s = max(each.log.end_s for each in classes)
    distinct = {stage: index for index, stage in enumerate(program.stages)}
    compute_s = {stage: float(program.cell_runs(at) @ program.table.compute_s) for stage, at in distinct.items()}
    waits_s = [_breakdown(each, iteration_s) for each in classes]
    for each, parts in zip(classes, map(dict, waits_s), strict=True):
        parts[COMPUTE] += compute_s[program.stages[each.stage]]
        each.log.breakdown_s = {cause: max(seconds, 0.0) for cause, seconds in parts.items()}
        each.log.slowed_s, each.log.exposed_s = each.waited_s[COMPUTE], _exposed(each, program)
        each.log.streams = _streams(each)

    def lateness(each: RankClass) -> tuple[float, float]:
        return round(each.log.end_s / (iteration_s or 1), 9), -each.waited_s["dp"]

    # A stage is represented by the rank class that finishes last; of several, by the one that the others waited for.
    last = {each.stage: each.log for each in sorted(classes, key=lateness)}.values()
    isolated_s = np.array([collective.isolated_s for collective in runtime.epochs[0].collectives])
    delays_s = calls.end_s - calls.start_s - isolated_s[calls.collective]
    delay_s = np.bincount(calls.collective, delays_s, len(isolated_s)).tolist()
    first = timeline.placed.class_of[0]
    return Outcome(
        iteration_s=float(iteration_s),
        breakdown_s={cause: sum(log.breakdown_s[cause] for log in last) / len(last) for cause in CAUSES},
        calls=[
            CallTotals(each.number, own, own.spec.calls * own.isolated_s + delay_s[own.number])
            for each in classes
            for own in _started_by(each)
        ],
        link_bytes=link_bytes,
        log=first_log
        or EventLog(
            backend=runtime.options.backend,
            epochs=list(runtime.epochs),
            started_calls=calls,
            gpus=timeline.placed.gpus,
            rank_classes=[each.log for each in classes],
            job=job,
            steps=timeline.steps.table(),
            pass_kinds=PASS_KINDS,
        ),
        rank0=_cells(classes[first], program, waits_s[first]),
    )


def _breakdown(rank_class: RankClass, iteration_s: float) -> dict[str, float]:
    """Return a rank class's time by cause. Of compute, that is only what a straggler added."""
    parts = dict.fromkeys(CAUSES, 0.0) | rank_class.waited_s
    parts[BUBBLE] += iteration_s - rank_class.log.end_s
    for entry in rank_class.calls.values():
        parts[entry.collective.group.cause] += entry.prepared.spec.calls * entry.exposed_s
    return parts


def _exposed(rank_class: RankClass, program: Program) -> dict[PreparedCollective, float]:
    """Return how long a rank class waited for each collective, and for the transfers that it receives."""
    calls, late_s = rank_class.calls, rank_class.late_s
    exposed_s = {entry: entry.prepared.spec.calls * entry.exposed_s for entry in calls.values()}
    exposed_s |= rank_class.in_transit_s
    for call, time_s in zip(program.table.call[list(late_s)].tolist(), late_s.values(), strict=True):
        if not calls[call].collective.group.spans_stages:  # Waiting for another stage is bubble.
            exposed_s[calls[call]] += time_s
    return {entry.prepared: time_s for entry, time_s in exposed_s.items()}


def _started_by(rank_class: RankClass) -> list[PreparedCollective]:
    """A rank has one peer in each stage, so one transfer stands for those to all the rank classes there."""
    sends = (outgoing[0] for outgoing in rank_class.sends.values())
    return [entry.prepared for entry in (*rank_class.calls.values(), *sends)]


def _streams(rank_class: RankClass) -> dict[str, list[PreparedCollective]]:
    streams: dict[str, list[PreparedCollective]] = {name: [] for name in (BLOCKING, *STREAMS.values())}
    for entry in rank_class.calls.values():
        streams[BLOCKING if entry.collective.blocking else STREAMS[entry.collective.stream]].append(entry.prepared)
    for (backward, stage), outgoing in sorted(rank_class.sends.items()):
        streams[f"{'gradients' if backward else 'activations'} to stage {stage}"] = [outgoing[0].prepared]
    return streams


def _cells(rank_class: RankClass, program: Program, parts: dict[str, float]) -> CellTotals:
    table, runs = program.table, program.cell_runs(rank_class.stage)
    isolated_s, hidden_s = np.zeros((2, len(table.collectives) + 1))  # The last entry serves NO_CALL.
    calls, entries = list(rank_class.calls), rank_class.calls.values()
    isolated_s[calls] = [entry.exposed_s for entry in entries]
    hidden_s[calls] = np.minimum(
        [each.prepared.isolated_s for each in entries], [each.collective.cover_s for each in entries]
    )
    exposed_s = runs * isolated_s[table.call]
    exposed_s[list(rank_class.late_s)] += list(rank_class.late_s.values())
    total_s = exposed_s + runs * hidden_s[table.call]
    for queue in rank_class.queues:
        total_s[list(queue.total_s)] = list(queue.total_s.values())
    return CellTotals(runs, exposed_s, total_s, parts["pp"], parts[BUBBLE] if program.layout.pp > 1 else 0.0)
