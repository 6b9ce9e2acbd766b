"""A close lower bound on an iteration's time: the longest path through its passes, with nothing contending.

It runs the program's own cells in the schedule's own order, and gives each collective and transfer its least time.
Besides, the NICs must carry all that leaves a host. Contention, faults and stragglers can only add to this.
"""

from collections.abc import Iterator
from functools import cache
from math import floor

from simfront.sweeps.lower_bounds.collectives import CollectiveBounds
from simfront.workload.program.model import NO_CALL, NO_WAIT, Block, Program, Segments, Stream
from simfront.workload.schedules.base import Pass, Place, Work

_TICK_S = 1e-9  # A stream's backlog is rounded down to this, so that equal turns are recognised.
_Backlog = tuple[float, ...]  # how long each background stream still has to run
_IDLE: _Backlog = (0.0,) * len(Stream)
_Input = tuple[int, bool, int, int]  # a stage, and its pass: whether it is backward, its chunk and its micro-batch


class LongestPath:
    """The bound for the program of a job, whose micro-batches are all alike."""

    def __init__(self, program: Program, collectives: CollectiveBounds) -> None:
        self._program, layout = program, program.layout
        self._bounds = [
            collectives.close(each.op, each.group, each.spread, each.size_bytes, layout)
            for each in program.table.collectives
        ]
        self._transfer_s = collectives.transfer_s(program.transfer_bytes, layout)
        self._arrivals_s: dict[_Input, float] = {}
        self._segments: dict[tuple[bytes, ...], Segments] = {}  # by the cells of a turn's blocks
        self._turns: dict[tuple[object, ...], tuple[float, _Backlog]] = {}  # by those and the backlog
        self._end_s = 0.0

    def time_s(self) -> float:
        running = [self._run(stage) for stage in range(self._program.layout.pp)]
        while running:
            running = [stage for stage in running if next(stage, False)]
        return self._end_s

    def _run(self, stage: int) -> Iterator[bool]:
        """Run a stage, and pause wherever its next input is not known yet."""
        program, arrivals_s = self._program, self._arrivals_s
        schedule, own = program.schedule, program.stages[stage]

        @cache
        def neighbours(work: Work, chunk: int) -> tuple[bool, bool, Place | None]:
            step = Pass(work, chunk, 0)
            return step.backward, bool(schedule.source(stage, step)), schedule.target(stage, step)

        now_s, backlog = self._turn((own.before,), _IDLE)
        ends = 0, schedule.passes_per_chunk - 1  # Only these micro-batches may run other blocks.
        known: dict[tuple[object, ...], tuple[float, _Backlog]] = {}
        for turn in schedule.turns(stage):
            ready_s, kinds, sends = now_s, [], []
            for work, chunk, micro_batch in turn:
                backward, has_source, target = neighbours(work, chunk)
                if has_source:
                    while (arrival_s := arrivals_s.pop((stage, backward, chunk, micro_batch), None)) is None:
                        yield True
                    if arrival_s > ready_s:
                        ready_s = arrival_s
                if target:
                    sends.append((target.stage, backward, target.chunk, micro_batch))
                kinds.append((work, chunk, micro_batch if micro_batch in ends else None))
            if backlog != _IDLE:
                backlog = _after(backlog, ready_s - now_s)
            if not (timed := known.get(key := (*kinds, backlog))):
                timed = known[key] = self._turn(program.blocks(stage, turn), backlog)
            turn_s, backlog = timed
            now_s = ready_s + turn_s
            for send in sends:
                arrivals_s[send] = now_s + self._transfer_s
        after_s, backlog = self._turn((own.after,), backlog)
        calls = program.call_counts(program.cell_runs(stage))
        network_s = sum(count * self._bounds[call].network_s for call, count in calls.items())
        self._end_s = max(self._end_s, now_s + after_s + max(backlog), network_s)

    def _turn(self, blocks: tuple[Block, ...], backlog: _Backlog) -> tuple[float, _Backlog]:
        """Return how long some blocks take, and the backlog that they leave."""
        if (key := tuple(block.tobytes() for block in blocks)) not in self._segments:
            self._segments[key] = self._program.table.stops(self._program.joined(blocks))
        if (key, backlog) not in self._turns:
            self._turns[key, backlog] = self._follow(self._segments[key], backlog)
        return self._turns[key, backlog]

    def _follow(self, segments: Segments, backlog: _Backlog) -> tuple[float, _Backlog]:
        (cells, last_s), table, now_s, free_s = segments, self._program.table, 0.0, list(backlog)
        for compute_s, wait, call, _ in cells:
            now_s += compute_s
            if wait != NO_WAIT:
                now_s = max(now_s, free_s[wait])
            if call == NO_CALL:
                continue
            collective, call_s = table.collectives[call], self._bounds[call].time_s
            if collective.blocking:
                now_s += max(call_s - collective.cover_s, 0.0)
            else:
                free_s[collective.stream] = max(now_s, free_s[collective.stream]) + call_s
        return now_s + last_s, _after(tuple(free_s), now_s + last_s)


def _after(backlog: _Backlog, elapsed_s: float) -> _Backlog:
    return tuple(max(floor((each_s - elapsed_s) / _TICK_S), 0) * _TICK_S for each_s in backlog)
