"""Runs one class of ranks through its stage's schedule."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import simpy

from simfront.arrays import Ints
from simfront.engine.drivers.pipeline.labels import OUTSIDE, PAIRED, pass_labels
from simfront.engine.drivers.pipeline.placed_program import PlacedProgram
from simfront.engine.drivers.pipeline.prepare import PreparedProgram, ProgramCollective
from simfront.engine.drivers.pipeline.steps import Steps
from simfront.engine.drivers.pipeline.streams import Rendezvous, StreamQueue, Streams, Transfers
from simfront.engine.events import NONE, RankLog
from simfront.engine.runtime import Process, Runtime
from simfront.ops import BUBBLE, COMPUTE
from simfront.workload.program.model import NO_CALL, NO_WAIT, Block
from simfront.workload.schedules.base import Pass, Schedule, Work


class RankClass:
    """Ranks of one stage that behave alike and are simulated once, as one SimPy process.

    Work that nothing else can affect (compute, and calls that can skip the network) is added up, and SimPy hears of it
    in one timeout. Waiting beyond a call's isolated time goes into `waited_s` by cause and `late_s` by cell.
    """

    def __init__(
        self,
        number: int,
        ranks: Ints,
        stage: int,
        placed: PlacedProgram,
        prepared: PreparedProgram,
        runtime: Runtime,
        shared: tuple[Steps, Streams, Transfers],
    ) -> None:
        self.number, self.stage, self.finished = number, stage, False
        self.log = RankLog(
            ranks=ranks,
            representative=placed.representatives.get(number, int(ranks[0])),
            stage=stage,
            pass_labels=partial(pass_labels, placed.program.schedule, stage),
        )
        self.calls, self.sends = prepared.calls[number], prepared.sends[number]
        self.receives: defaultdict[tuple[bool, int], list[ProgramCollective]] = defaultdict(list)  # by direction
        self.waited_s: defaultdict[str, float] = defaultdict(float)
        self.late_s: defaultdict[int, float] = defaultdict(float)
        self.in_transit_s: defaultdict[ProgramCollective, float] = defaultdict(float)
        self.waiting_for: ProgramCollective | None = None
        self.turn, self._step = NONE, NONE  # the last turn that it began, and the last step in it that it stopped at
        self.counted_s = 0.0  # the time up to which its totals reach
        self.on_period: Callable[[], None] | None = None  # to be called as it begins each period of the steady state
        self._program, self._env, self._flow_log = placed.program, runtime.env, runtime.flow_log
        self._steps, self._streams, self._transfers = shared
        self.queues = self._streams.queues[number]
        self._queued = [queue.calls for queue in self.queues]
        self._turns = enumerate(placed.program.schedule.turns(stage))
        self._ahead_s = 0.0  # work done beyond SimPy's clock; with a straggler, in a healthy GPU's seconds
        self._slowdown = placed.slowdowns.get(number)
        self._may_skip = self._slowdown is None and not runtime.changes  # if no fault can change what a call costs

    @property
    def totals(self) -> tuple[defaultdict[Any, float], ...]:
        """Everything that it adds up as it runs."""
        return self.waited_s, self.late_s, self.in_transit_s, *(queue.total_s for queue in self.queues)

    def place(self) -> tuple[Hashable, ...]:
        """Return where it is in its turn: its step, what it waits for, and the calls on each of its streams."""
        has_worked = len(self.log.passes) // 3 - self.turn
        return (
            has_worked,
            self._step,
            self.waiting_for,
            *(tuple(call.entry for call in queue) for queue in self._queued),
        )

    def shorten(self, schedule: Schedule) -> None:
        """Go on with a schedule of fewer micro-batches, whose turns so far are the same."""
        self._program = replace(self._program, schedule=schedule)
        self._turns = enumerate(islice(schedule.turns(self.stage), self.turn + 1, None), self.turn + 1)

    def run(self) -> Process:
        program, started_s = self._program, self._env.now
        schedule, stage = program.schedule, program.stages[self.stage]
        # A workload that is not cut into passes goes forward before the schedule, and backward after it.
        has_passes = any(len(block) for chunk in stage.chunks for blocks in chunk for block in blocks.usual)
        yield from self._work(OUTSIDE if has_passes else Work.FORWARD, (stage.before,))
        periods = schedule.steady_state(self.stage)
        while following := next(self._turns, None):
            (self.turn, turn), self._step = following, NONE
            if self.on_period and self.turn in periods:
                yield self._catch_up()
                self.on_period()
            for each_pass in turn:
                if source := schedule.source(self.stage, each_pass):
                    yield from self._receive(each_pass, source.stage)
            yield from self._work(PAIRED if len(turn) > 1 else turn[0].work, self._program.blocks(self.stage, turn))
            for each_pass in turn:
                if target := schedule.target(self.stage, each_pass):
                    if self._ahead_s:
                        yield self._catch_up()
                    for entry in self.sends[each_pass.backward, target.stage]:
                        self._transfers.send(entry, (target.chunk, each_pass.micro_batch))
        yield from self._work(OUTSIDE if has_passes else Work.BACKWARD, (stage.after,))
        yield self._catch_up()
        for queue in self.queues:
            yield from self._drain(queue)
        self.finished, self.log.end_s = True, self._env.now - started_s

    def _work(self, kind: int, blocks: tuple[Block, ...]) -> Process:
        """Run one pass. Each streak of skipped calls takes one row in the log."""
        calls, queues, flow_log, start_s = self.calls, self._queued, self._flow_log, self._time_s()
        skipped = self.log.skipped
        for first, (cells, last_s) in self._steps.of(blocks):
            streak_s, streak_first, may_skip = 0.0, None, self._may_skip and not (flow_log and flow_log.is_open)
            for step, (compute_s, wait, number, cell) in enumerate(cells, first):
                self._ahead_s += compute_s
                if wait != NO_WAIT and queues[wait]:
                    if streak_first is not None:
                        skipped.fromlist([streak_s, streak_first, step])
                    streak_first, self._step = None, step
                    yield self._catch_up()
                    if queues[wait]:
                        yield from self._drain(self.queues[wait])
                if number == NO_CALL:
                    continue
                entry = calls[number]
                if may_skip and entry.skippable and not (entry.meets_background and any(queues)):
                    if streak_first is None:
                        streak_s, streak_first = self._env.now + self._ahead_s, step
                    self._ahead_s += entry.exposed_s
                    continue
                if streak_first is not None:
                    skipped.fromlist([streak_s, streak_first, step])
                streak_first, self._step, collective = None, step, entry.collective
                if self._ahead_s > collective.cover_s:  # A blocking call may start beside the last of the compute.
                    self._ahead_s -= collective.cover_s
                    yield self._catch_up()
                self._ahead_s = 0.0
                call = self._streams.call(entry, self.number, cell)
                if collective.blocking:
                    since_s = self._env.now
                    yield self._await(call, since_s)
                    self._count_blocking(call, cell, since_s)
                may_skip = self._may_skip and not (flow_log and flow_log.is_open)  # It needs every flow's times.
            if streak_first is not None:
                skipped.fromlist([streak_s, streak_first, first + len(cells)])
            self._ahead_s += last_s
        self.log.passes.fromlist([start_s, self._time_s(), kind])

    def _time_s(self) -> float:
        now_s = self._env.now
        return now_s + (self._slowdown.time_for(now_s, self._ahead_s) if self._slowdown else self._ahead_s)

    def _drain(self, queue: StreamQueue) -> Process:
        while queue.calls:
            call, since_s = queue.head(), self._env.now
            cell, _ = queue.calls[call]
            yield self._await(call, since_s)
            self.late_s[cell] += self._count_wait(call, since_s)

    def _receive(self, each_pass: Pass, source: int) -> Process:
        if self._ahead_s:
            yield self._catch_up()
        for entry in self.receives[each_pass.backward, source]:
            transfer = self._transfers.match(entry, (each_pass.chunk, each_pass.micro_batch))
            if not transfer.has_ended:
                before_s, since_s = self.waited_s["pp"], self._env.now
                yield self._await(transfer, since_s)
                self._count_wait(transfer, since_s)
                self.in_transit_s[entry] += self.waited_s["pp"] - before_s

    def _await(self, call: Rendezvous, now_s: float) -> simpy.Event:
        """Return the event of a call's end. Once that has come, the wait is to be counted."""
        self.waiting_for, self.counted_s = call.entry, now_s
        return call.end(self._env)

    def _count_wait(self, call: Rendezvous, since_s: float, covered_s: float = 0.0) -> float:
        """Count a wait and return its length. Until another stage reaches the call it is bubble, then communication."""
        waited_s, group = self._env.now - since_s, call.entry.collective.group
        if waited_s > covered_s:
            self.log.awaited.append(call.number)
        idle_s = call.started_s - since_s if group.spans_stages and call.started_s > since_s else 0.0
        self.waited_s[BUBBLE] += idle_s
        self.waited_s[group.cause] += waited_s - idle_s
        return waited_s

    def _count_blocking(self, call: Rendezvous, cell: int, since_s: float) -> None:
        """Count the wait for a blocking call, whose first `cover_s` ran beside compute."""
        entry, cover_s = call.entry, call.entry.collective.cover_s
        covered_s = self._slowdown.time_for(since_s, cover_s) if self._slowdown else cover_s
        waited_s = self._count_wait(call, since_s, covered_s)
        hidden_s = done_s = min(waited_s, covered_s)
        if self._slowdown:
            done_s = self._slowdown.work_in(since_s, hidden_s)
            self.waited_s[COMPUTE] += hidden_s - done_s
        self._ahead_s = max(cover_s - done_s, 0.0)
        self.waited_s[entry.collective.group.cause] -= hidden_s + entry.exposed_s
        self.late_s[cell] += waited_s - hidden_s - entry.exposed_s

    def _catch_up(self) -> simpy.Event:
        """Return the timeout that brings SimPy's clock up to the work that is done."""
        ahead_s, self._ahead_s = self._ahead_s, 0.0
        if self._slowdown:
            work_s, ahead_s = ahead_s, self._slowdown.time_for(self._env.now, ahead_s)
            self.waited_s[COMPUTE] += ahead_s - work_s
        self.waiting_for, self.counted_s = None, self._env.now + ahead_s
        return self._env.timeout(ahead_s)
