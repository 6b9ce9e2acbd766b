"""What each pipeline stage does in one iteration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from simfront.arrays import Floats, Ints, freeze
from simfront.diagnostics import Diagnostic
from simfront.workload.layout import Group, Layout
from simfront.workload.rows import FORWARD, INPUT_GRADIENT, PHASES, WEIGHT_GRADIENT, Op, Row
from simfront.workload.schedule import Pass, Schedule

NO_CALL = -1

# A cell is one phase of one row, numbered row * PHASES + phase. A block is the cells to run, in order.
Block = Ints


@dataclass(frozen=True, slots=True, kw_only=True)
class Collective:
    name: str
    op: Op
    group: Group
    size_bytes: int
    blocking: bool = True
    delay_s: float = 0.0


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Table:
    """Rows as columns. Each cell computes for `compute_s`, then calls `collectives[call]` unless that is NO_CALL."""

    names: tuple[str, ...]
    lines: Ints | None  # of each row, where they come from a file
    compute_s: Floats
    call: Ints
    collectives: tuple[Collective, ...]

    @classmethod
    def of(cls, distinct: Sequence[Row], index: Ints, lines: Ints | None) -> "Table":
        """Tabulate the rows `distinct[i] for i in index`."""
        numbers: dict[Collective, int] = {}
        calls = []
        for row in distinct:
            for _, op, group, size, blocking in row.phases:
                if op is None:
                    calls.append(NO_CALL)
                    continue
                delay_s = row.delay_ns / 1e9
                made = Collective(
                    name=row.name, op=op, group=group, size_bytes=size, blocking=blocking, delay_s=delay_s
                )
                calls.append(numbers.setdefault(made, len(numbers)))
        compute_ns = np.array([phase.compute_ns for row in distinct for phase in row.phases], np.float64)
        compute_s = (compute_ns / 1e9).reshape(-1, PHASES)[index].ravel()
        call = np.array(calls, np.int32).reshape(-1, PHASES)[index].ravel()
        freeze(compute_s, call)
        names = tuple(np.array([row.name for row in distinct], object)[index].tolist())
        return cls(names=names, lines=lines, compute_s=compute_s, call=call, collectives=tuple(numbers))

    def lines_of(self, calls: Sequence[int]) -> list[int]:
        """Return the file lines on which any of these collectives is called."""
        if self.lines is None:
            return []
        lines: list[int] = self.lines[np.isin(self.call, calls).reshape(-1, PHASES).any(axis=1)].tolist()
        return lines


def forward_block(first: int, end: int) -> Block:
    return np.arange(first * PHASES + FORWARD, end * PHASES, PHASES, dtype=np.int32)


def backward_block(first: int, end: int) -> Block:
    """Last row to first; in each, the input gradient and then the weight gradient."""
    rows = np.arange(end - 1, first - 1, -1, dtype=np.int32)
    return (rows[:, None] * PHASES + np.array([INPUT_GRADIENT, WEIGHT_GRADIENT], np.int32)).ravel()


NOTHING = forward_block(0, 0)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Stage:
    """`before`, then the schedule's passes, then `after`, then a wait for the background stream.

    `forward[chunk]` and `backward[chunk]` hold a block per micro-batch, or one block that all of them share.
    """

    before: Block
    forward: tuple[tuple[Block, ...], ...] = ((NOTHING,),)
    backward: tuple[tuple[Block, ...], ...] = ((NOTHING,),)
    after: Block

    def block(self, step: Pass) -> Block:
        blocks = (self.backward if step.backward else self.forward)[step.chunk]
        return blocks[step.micro_batch % len(blocks)]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Program:
    """The work of one iteration. `diagnostics` say what was assumed in building it."""

    layout: Layout
    table: Table
    stages: tuple[Stage, ...]
    schedule: Schedule
    transfer_bytes: int = 0  # from each rank to its peer in the next or the previous stage
    file: str | None = None
    tokens: int | None = None
    time_at_peak_s: float | None = None  # the model's FLOPs over the peak rate of all its GPUs
    diagnostics: tuple[Diagnostic, ...] = ()

    def cell_runs(self, index: int) -> Floats:
        """Return how many times a stage runs each cell in an iteration."""
        stage = self.stages[index]
        blocks, repeats = [stage.before, stage.after], [1, 1]
        for variants in stage.forward + (() if self.schedule.forward_only else stage.backward):
            blocks += variants
            repeats += [self.schedule.micro_batches // len(variants)] * len(variants)
        weights = np.repeat(repeats, [len(block) for block in blocks])
        return np.bincount(np.concatenate(blocks), weights, len(self.table.call)).astype(np.float64, copy=False)

    def call_counts(self, cell_runs: Floats) -> dict[int, int]:
        """Return how many times each collective is called, given a stage's `cell_runs`."""
        counts = np.bincount(self.table.call - NO_CALL, cell_runs)[1:]
        return {call: int(counts[call]) for call in np.flatnonzero(counts).tolist()}

    def ranks(self, made: Collective) -> int:
        return 2 if made.op is Op.SENDRECV else self.layout.size(made.group)

    def transfer(self, *, backward: bool) -> Collective:
        name = "pipeline_backward" if backward else "pipeline_forward"
        return Collective(name=name, op=Op.SENDRECV, group=Group.PP, size_bytes=self.transfer_bytes, blocking=False)
