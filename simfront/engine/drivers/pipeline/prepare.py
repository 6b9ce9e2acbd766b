"""Prepares the collectives of placed programs, and finds the calls that can skip the network."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from simfront.engine.drivers.pipeline.placed_program import PlacedProgram
from simfront.engine.drivers.pipeline.sync_groups import SyncGroup, sync_groups, transfer_groups
from simfront.engine.prepared import CollectiveSpec, Communicator, PreparedCollective
from simfront.engine.runtime import Runtime
from simfront.ops import Group, Op
from simfront.workload.program.model import NO_CALL, Collective, Program, Stream
from simfront.workload.program.spread import Spread

_UNUSED, _SHARED = -1, -2
Direction = tuple[bool, int]  # of a pipeline transfer: whether it is backward, and the stage that it goes to


@dataclass(slots=True, eq=False)
class ProgramCollective:
    """A prepared collective with its place in a program: how it is called, and by which rank classes."""

    collective: Collective
    prepared: PreparedCollective
    rank_classes: tuple[int, ...]  # for a transfer: the sender and the receiver
    exposed_s: float  # how long a call holds up its callers, on an empty network
    skippable: bool = False  # no other rank class uses its links, so a call need not go through the network,
    meets_background: bool = False  # unless the class's own background streams use them too, and are busy


@dataclass(kw_only=True)
class PreparedProgram:
    """A program's prepared collectives. Rank class c makes `calls[c][call number]` and `sends[c][direction]`."""

    every: list[ProgramCollective] = field(default_factory=list)
    calls: defaultdict[int, dict[int, ProgramCollective]] = field(default_factory=lambda: defaultdict(dict))
    sends: defaultdict[int, dict[Direction, list[ProgramCollective]]] = field(default_factory=lambda: defaultdict(dict))
    meets_others: bool = False  # whether another job uses any of its links


class _Queue(NamedTuple):
    """What collectives have in common if they never run at the same time, and so can share a communicator."""

    stage: int
    op: Op
    group: Group
    stream: Stream | None
    spread: Spread | None = None
    direction: Direction | None = None


_Calls = dict[int, tuple[Collective, int]]  # by call number, with how often each is called. A transfer has NO_CALL.


class _Use(NamedTuple):
    """The collectives of one queue."""

    specs: list[CollectiveSpec]
    calls: _Calls
    direction: Direction | None
    groups: list[SyncGroup]


def prepare_programs(placed: Sequence[PlacedProgram], runtime: Runtime) -> list[PreparedProgram]:
    """Prepare every collective and pipeline transfer of some jobs, on the runtime that they share."""
    programs = [PreparedProgram() for _ in placed]
    uses = [use for job, program in enumerate(placed) for use in _uses(program, job)]
    all_copies = iter(runtime.prepare_all([spec for use in uses for spec in use.specs], closed=True))
    for use in uses:
        _enter(programs[use.specs[0].communicator.job], use, list(islice(all_copies, len(use.specs))))
    links = len(runtime.epochs[0].capacity)
    if len(programs) > 1:
        _mark_neighbours(programs, links)
    if runtime.options.may_skip_calls:
        _mark_skippable(programs, links)
    return programs


def _enter(program: PreparedProgram, use: _Use, all_copies: list[list[PreparedCollective]]) -> None:
    for at, (classes, _) in enumerate(use.groups):
        entries = {}
        for (tag, (collective, _)), copies in zip(use.calls.items(), all_copies, strict=True):
            exposed_s = max(copies[at].isolated_s - collective.cover_s, 0.0) if collective.blocking else 0.0
            entries[tag] = ProgramCollective(collective, copies[at], classes, exposed_s)
        program.every += entries.values()
        if use.direction:
            program.sends[classes[0]].setdefault(use.direction, []).extend(entries.values())
        else:
            for number in classes:
                program.calls[number] |= entries


def _uses(placed: PlacedProgram, job: int) -> Iterator[_Use]:
    layout = placed.program.layout
    for queue, calls in _queues(placed.program).items():
        if queue.direction:
            ranks = np.column_stack([layout.stage_ranks(stage) for stage in (queue.stage, queue.direction[1])])
            groups, parent = transfer_groups(placed.class_of[ranks]), placed.gpus[layout.first_pipeline()]
        else:
            ranks = layout.groups(queue.group, queue.stage)
            groups, parent = sync_groups(placed.class_of[ranks]), None
        communicator = Communicator(
            members=placed.gpus[ranks],
            ranks=ranks,
            category=queue.group,
            sync_groups=[group.rows for group in groups],
            spread=queue.spread,
            parent=parent,
            job=job,
        )
        specs = [
            CollectiveSpec(each.name, each.op, communicator, each.size_bytes, each.delay_s, count, tag)
            for tag, (each, count) in zip([None] if queue.direction else calls, calls.values(), strict=True)
        ]
        yield _Use(specs, calls, queue.direction, groups)


def _queues(program: Program) -> dict[_Queue, _Calls]:
    """Return each queue's collectives."""
    queues: dict[_Queue, _Calls] = defaultdict(dict)
    counted: dict[object, dict[int, int]] = {}
    for index, stage in enumerate(program.stages):
        if stage not in counted:
            counted[stage] = program.call_counts(program.cell_runs(index))
        own: dict[tuple[object, ...], _Calls] = {}
        for call, count in counted[stage].items():
            each = program.table.collectives[call]
            if (kind := (each.op, each.group, None if each.blocking else each.stream, each.spread)) not in own:
                home = program.layout.stages(each.group, index)[0]  # A group's stages all meet in one call.
                own[kind] = queues[_Queue(home, *kind)]
            own[kind][call] = each, count
        for direction, count in program.schedule.sends(index).items():
            queue = _Queue(index, Op.SENDRECV, Group.PP, None, direction=direction)
            queues[queue][NO_CALL] = program.transfer(backward=direction[0]), count
    return queues


def _mark_neighbours(programs: list[PreparedProgram], links: int) -> None:
    used = np.zeros((len(programs), links), bool)
    for own, program in zip(used, programs, strict=True):
        for batch in {batch.number: batch for entry in program.every if (batch := entry.prepared.batch)}.values():
            own[batch.loads.link] = True
    for own, program in zip(used, programs, strict=True):
        program.meets_others = bool((used.sum(axis=0)[own] > 1).any())


def _mark_skippable(programs: list[PreparedProgram], links: int) -> None:
    """Find the blocking collectives that can only ever meet their own rank class's background streams."""
    every = [entry for program in programs for entry in program.every]
    users = {batch.number: (batch.loads.link, entry) for entry in every if (batch := entry.prepared.batch)}
    owner, in_background = np.full(links, _UNUSED), np.zeros(links, bool)
    for used, entry in users.values():
        first, *others = entry.rank_classes
        user = _SHARED if others else first * len(programs) + entry.prepared.spec.communicator.job
        owner[used] = np.where((owner[used] == _UNUSED) | (owner[used] == user), user, _SHARED)
        in_background[used] |= not entry.collective.blocking
    verdicts = {
        batch: (bool((owner[used] != _SHARED).all()), bool(in_background[used].any()))
        for batch, (used, _) in users.items()
    }
    for entry in every:
        if entry.collective.blocking and len(entry.rank_classes) == 1 and not entry.prepared.blocked:
            batch = entry.prepared.batch
            entry.skippable, entry.meets_background = verdicts[batch.number] if batch else (True, False)
