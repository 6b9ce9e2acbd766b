"""`Program`: what each pipeline stage computes and sends in one iteration. The pipeline driver runs it.

A program's `Table` has a row for each piece of a layer, and three cells in a row: forward, input gradient and weight
gradient. A `Block` lists the cells of one pass, and a `Stage` has the blocks that its schedule's passes run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints, freeze
from simfront.diagnostics import Diagnostic
from simfront.hardware import Accelerator
from simfront.ops import FORWARD, INPUT_GRADIENT, PHASES, WEIGHT_GRADIENT, Group, Op
from simfront.workload.layout import Layout
from simfront.workload.program.spread import Spread
from simfront.workload.schedules.base import Pass, Schedule, Turn, Work
from simfront.workload.simai.rows import Row

NO_CALL = NO_WAIT = -1

# A cell is one phase of one row, numbered row * PHASES + phase. A block is the cells to run, in order.
Block = Ints


class Stream(IntEnum):
    """A queue of collectives that run in the background, one at a time."""

    GRADIENTS = 0
    WEIGHTS = 1
    EXPERTS = 2


class Collective(NamedTuple):
    """A collective or a transfer that a program calls, on every process group of one kind."""

    name: str
    op: Op
    group: Group
    size_bytes: int
    blocking: bool = True
    delay_s: float = 0.0
    stream: Stream = Stream.GRADIENTS  # if it does not block
    cover_s: float = 0.0  # if it does: how much of its cell's compute overlaps it
    spread: Spread | None = None


class Segments(NamedTuple):
    """A block, reduced to the cells that wait for a stream or call a collective, and the compute between them."""

    cells: list[tuple[float, int, int, int]]  # the compute that leads up to one, its wait and its call, and the cell
    last_s: float  # compute after the last


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Table:
    """The cells of a program, as arrays. A cell computes, waits for stream `wait` to empty, then makes its `call`."""

    names: tuple[str, ...]
    lines: Ints | None  # of each row, where they come from a file
    compute_s: Floats
    call: Ints
    collectives: tuple[Collective, ...]
    wait: Ints | None = None  # None if no cell waits
    work: Floats | None = None  # where known: a row per cell, of its FLOPs and its bytes to and from memory

    @classmethod
    def of(cls, distinct: Sequence[Row], index: Ints, lines: Ints | None) -> "Table":
        """Tabulate the rows `distinct[i] for i in index`."""
        numbers: dict[Collective, int] = {}
        calls = []
        for name, phases, delay_ns in distinct:
            for _, op, group, size, blocking in phases:
                if op is None:
                    calls.append(NO_CALL)
                    continue
                collective = Collective(name, op, group, size, blocking, delay_ns / 1e9)
                calls.append(numbers.setdefault(collective, len(numbers)))
        compute_ns = np.array([phase.compute_ns for row in distinct for phase in row.phases], np.float64)
        compute_s = (compute_ns / 1e9).reshape(-1, PHASES)[index].ravel()
        call = np.array(calls, np.int32).reshape(-1, PHASES)[index].ravel()
        freeze(compute_s, call)
        names = tuple(np.array([row.name for row in distinct], object)[index].tolist())
        return cls(names=names, lines=lines, compute_s=compute_s, call=call, collectives=tuple(numbers))

    def interleave(self, first: Block, second: Block) -> Block:
        """Switch blocks after each expert all-to-all, so that one computes while the other communicates.

        A collective on a stream waits for the one before it, so waits that this order already implies are dropped.
        """
        switches = np.array(
            [not collective.blocking and collective.stream is Stream.EXPERTS for collective in self.collectives]
            + [False]
        )
        pieces = []
        for block in (first, second):  # Slices of a list are far quicker than np.split.
            numbers, ends = block.tolist(), (np.flatnonzero(switches[self.call[block]]) + 1).tolist()
            pieces.append([numbers[start:end] for start, end in pairwise([0, *ends, len(numbers)])])
        order = sorted((at, side) for side in (0, 1) for at in range(len(pieces[side])))
        cells, other_called = [], {0: False, 1: False}
        for at, side in order:
            cells += pieces[side][at][1:] if at and other_called[side] else pieces[side][at]
            other_called |= {side: False} | ({1 - side: True} if at < len(pieces[side]) - 1 else {})
        return np.array(cells, first.dtype)

    def stops(self, cells: Block) -> Segments:
        """Reduce a block to its segments."""
        call, wait = self.call[cells], np.full(len(cells), NO_WAIT) if self.wait is None else self.wait[cells]
        at = np.flatnonzero((call != NO_CALL) | (wait != NO_WAIT))
        compute_s = np.add.reduceat(np.append(self.compute_s[cells], 0), np.append(0, at + 1)).tolist()
        columns = (column[at].tolist() for column in (wait, call, cells))
        return Segments(list(zip(compute_s, *columns, strict=False)), compute_s[-1])

    def lines_of(self, calls: Sequence[int]) -> list[int]:
        """Return the file lines on which any of these collectives is called."""
        if self.lines is None:
            return []
        lines: list[int] = self.lines[np.isin(self.call, calls).reshape(-1, PHASES).any(axis=1)].tolist()
        return lines


def forward_block(first: int, end: int) -> Block:
    return np.arange(first * PHASES + FORWARD, end * PHASES, PHASES, dtype=np.int32)


def backward_block(first: int, end: int) -> Block:
    """Return the backward cells of some rows, last row first: each one's input gradient, then its weight gradient."""
    rows = np.arange(end - 1, first - 1, -1, dtype=np.int32)
    return (rows[:, None] * PHASES + np.array([INPUT_GRADIENT, WEIGHT_GRADIENT], np.int32)).ravel()


NOTHING = forward_block(0, 0)


class Blocks(NamedTuple):
    """The blocks of one kind of pass over a chunk: one per micro-batch, or one for all but the first or last."""

    usual: tuple[Block, ...] = (NOTHING,)
    first: Block | None = None
    last: Block | None = None

    def of(self, micro_batch: int, count: int) -> Block:
        if micro_batch == 0 and self.first is not None:
            return self.first
        if micro_batch == count - 1 and self.last is not None:
            return self.last
        return self.usual[micro_batch % len(self.usual)]

    def runs(self, count: int) -> list[tuple[Block, int]]:
        """Return each block with the number of times that `count` micro-batches run it."""
        special = [block for block in (self.first, self.last) if block is not None]
        return [(block, 1) for block in special] + [
            (block, (count - len(special)) // len(self.usual)) for block in self.usual
        ]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Stage:
    """One pipeline stage: it runs `before`, the schedule's passes over `chunks[chunk][work]`, and `after`.

    It then waits for every stream.
    """

    before: Block
    chunks: tuple[tuple[Blocks, ...], ...] = ((Blocks(), Blocks()),)
    after: Block


class StageMemory(NamedTuple):
    """The peak GPU memory of a stage's fullest rank, and what that rank keeps in host memory."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    host_bytes: int
    reserve_bytes: int  # what the device is expected to show beyond the tensors

    @property
    def total_bytes(self) -> int:
        """The tensors."""
        return self.weights_bytes + self.gradients_bytes + self.optimizer_bytes + self.activations_bytes

    @property
    def device_bytes(self) -> int:
        return self.total_bytes + self.reserve_bytes


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Program:
    """The work of one iteration, for every pipeline stage. `diagnostics` say what was assumed in building it."""

    layout: Layout
    table: Table
    stages: tuple[Stage, ...]
    schedule: Schedule
    transfer_bytes: int = 0  # from each rank to its peer in the next or the previous stage
    file: str | None = None
    tokens: int | None = None
    time_at_peak_s: float | None = None  # the model's FLOPs over the peak rate of all its GPUs
    flops_per_gpu: float | None = None  # as Megatron-LM counts them
    spread: float | None = None  # the true time is expected within a factor of 1 plus this; None if times were given
    accelerators: tuple[Accelerator, ...] = ()  # of each stage, which its times and its memory are for
    memory: tuple[StageMemory, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def has_equal_micro_batches(self) -> bool:
        """Whether all micro-batches but the first and the last run the same blocks."""
        return all(len(blocks.usual) == 1 for stage in self.stages for chunk in stage.chunks for blocks in chunk)

    def blocks(self, stage: int, turn: Turn) -> tuple[Block, ...]:
        """Return the block of each pass of a turn."""
        return tuple(self._block(stage, step) for step in turn)

    def joined(self, blocks: tuple[Block, ...]) -> Block:
        """Return the cells of a turn, in the order in which they run."""
        if len(blocks) == 1:
            return blocks[0]
        forward, backward = blocks
        return self.table.interleave(backward, forward) if self.schedule.paired else np.concatenate(blocks)

    def _block(self, stage: int, step: Pass) -> Block:
        return self.stages[stage].chunks[step.chunk][step.work].of(step.micro_batch, self.schedule.passes_per_chunk)

    def cell_runs(self, index: int) -> Floats:
        """Return how many times a stage runs each cell in an iteration."""
        stage = self.stages[index]
        runs = [(stage.before, 1), (stage.after, 1)]
        for chunk in stage.chunks:  # INPUTS and WEIGHTS together have the cells of BACKWARD.
            for work in (Work.FORWARD,) if self.schedule.forward_only else (Work.FORWARD, Work.BACKWARD):
                runs += chunk[work].runs(self.schedule.passes_per_chunk)
        blocks, repeats = zip(*runs, strict=True)
        weights = np.repeat(repeats, [len(block) for block in blocks])
        return np.bincount(np.concatenate(blocks), weights, len(self.table.call)).astype(np.float64, copy=False)

    def call_counts(self, cell_runs: Floats) -> dict[int, int]:
        """Return how many times each collective is called, given a stage's `cell_runs`."""
        counts = np.bincount(self.table.call - NO_CALL, cell_runs)[1:]
        called = np.flatnonzero(counts)
        return dict(zip(called.tolist(), counts[called].astype(np.int64).tolist(), strict=True))

    def ranks(self, collective: Collective) -> int:
        return (
            2 if collective.op is Op.SENDRECV and collective.group is Group.PP else self.layout.size(collective.group)
        )

    def transfer(self, *, backward: bool) -> Collective:
        name = "pipeline_backward" if backward else "pipeline_forward"
        return Collective(name=name, op=Op.SENDRECV, group=Group.PP, size_bytes=self.transfer_bytes, blocking=False)
