"""Where rank classes meet: in blocking collectives, on background streams, and over pipeline transfers."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

import simpy

from simfront.engine.drivers.pipeline.prepare import ProgramCollective
from simfront.engine.events import NONE
from simfront.engine.runtime import Call, Runtime
from simfront.workload.program.model import Stream


@dataclass(slots=True, eq=False)
class Rendezvous:
    """One call of a collective or one transfer, from the moment that the first rank class reaches it."""

    entry: ProgramCollective
    absent: int  # the rank classes that have not reached it yet
    issuer: int = 0  # the one that reached it last,
    issued_s: float = -1.0  # and when
    started_s: float = 0.0  # for a transfer: when it was sent
    number: int = NONE  # in the event log, once it has started
    _end: simpy.Event | None = None

    def start(self, runtime: Runtime, after: int) -> Call:
        call = runtime.start(self.entry.prepared, self.issuer, after)
        if self._end:
            call.callbacks.append(self._end.trigger)
        self.number, self._end = call.number, call
        return call

    def end(self, env: simpy.Environment) -> simpy.Event:
        """Return the event of its end. Events are dear, so it has one of its own only if asked before it starts."""
        self._end = self._end or env.event()
        return self._end

    @property
    def has_ended(self) -> bool:
        return self._end is not None and self._end.processed


@dataclass(slots=True, eq=False)
class StreamQueue:
    """One rank class's calls on one background stream."""

    # Those that have not ended, in the order in which it made them, each with its cell and the time when it did.
    calls: OrderedDict[Rendezvous, tuple[int, float]] = field(default_factory=OrderedDict)
    running: Rendezvous | None = None
    total_s: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # by cell: from call to end

    def head(self) -> Rendezvous:
        """Return the call that is running, or else the oldest. There must be one."""
        return self.running or next(iter(self.calls))


class Streams:
    """Starts a collective once every rank class has called it and, if it runs in the background, its stream is free."""

    def __init__(self, runtime: Runtime, rank_classes: int) -> None:
        self._runtime, self._env, self._newest_first = runtime, runtime.env, runtime.options.profile.newest_first
        self._calls_made: Counter[tuple[ProgramCollective, int]] = Counter()
        self._open: dict[tuple[ProgramCollective, int], Rendezvous] = {}
        self.queues = [[StreamQueue() for _ in Stream] for _ in range(rank_classes)]

    def call(self, entry: ProgramCollective, rank_class: int, cell: int) -> Rendezvous:
        now_s = self._env.now
        alone = len(entry.rank_classes) == 1
        call = Rendezvous(entry, 0, rank_class) if alone else self._join(entry, rank_class, now_s)
        if not entry.collective.blocking:
            queue = self.queues[rank_class][entry.collective.stream]
            queue.calls[call] = cell, now_s
            if alone and len(queue.calls) == 1:  # the usual case, which needs no search
                self._run(call, [queue], NONE, now_s)
            elif not queue.running:
                self._serve(queue, NONE)
        elif not call.absent:
            call.started_s = now_s
            call.start(self._runtime, NONE)
        return call

    def _join(self, entry: ProgramCollective, rank_class: int, now_s: float) -> Rendezvous:
        key = entry, self._calls_made[entry, rank_class]
        self._calls_made[entry, rank_class] += 1
        call = self._open.pop(key, None) or Rendezvous(entry, len(entry.rank_classes))
        if now_s > call.issued_s:
            call.issuer, call.issued_s = rank_class, now_s
        call.absent -= 1
        if call.absent:
            self._open[key] = call
        return call

    def _serve(self, queue: StreamQueue, after: int) -> None:
        """Start an idle stream's next call, if it can start. `after` is the call that has just freed the stream."""
        for call in reversed(queue.calls) if self._newest_first else queue.calls:
            if not call.absent and (queues := self._free_queues(call, queue)):
                self._run(call, queues, after, self._env.now)
                return
            if not self._newest_first:
                return

    def _run(self, call: Rendezvous, queues: list[StreamQueue], after: int, now_s: float) -> None:
        for queue in queues:
            queue.running = call
        call.started_s = now_s
        call.start(self._runtime, after).callbacks.append(partial(self._end, call, queues))

    def _free_queues(self, call: Rendezvous, own: StreamQueue) -> list[StreamQueue] | None:
        """Return the queue of each rank class of a call, if all can run it now. `own` is one that can."""
        if len(call.entry.rank_classes) == 1:
            return [own]
        queues = [self.queues[each][call.entry.collective.stream] for each in call.entry.rank_classes]
        are_free = all(not each.running and (self._newest_first or each.head() is call) for each in queues)
        return queues if are_free else None

    def _end(self, call: Rendezvous, queues: list[StreamQueue], _: Call) -> None:
        for queue in queues:
            queue.running, (cell, issued_s) = None, queue.calls.pop(call)
            queue.total_s[cell] += self._env.now - issued_s
        for queue in queues:
            if queue.calls and not queue.running:
                self._serve(queue, call.number)


class Transfers:
    """Point-to-point sends between stages. The sender does not wait, and its sends to one peer go out in order."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._outbox: defaultdict[ProgramCollective, deque[Rendezvous]] = defaultdict(deque)
        self._unmatched: dict[tuple[ProgramCollective, Hashable], Rendezvous] = {}

    def send(self, entry: ProgramCollective, tag: Hashable) -> None:
        transfer, outbox = self.match(entry, tag), self._outbox[entry]
        transfer.started_s = self._runtime.env.now
        outbox.append(transfer)
        if len(outbox) == 1:
            self._start(outbox, NONE)

    def match(self, entry: ProgramCollective, tag: Hashable) -> Rendezvous:
        """Return the transfer with this tag. The sender and the receiver each ask once, in either order."""
        transfer = self._unmatched.pop((entry, tag), None)
        if transfer is None:
            transfer = self._unmatched[entry, tag] = Rendezvous(entry, 0, entry.rank_classes[0])
        return transfer

    def backlog(self) -> tuple[int, ...]:
        """Count, for each pair of peers, the transfers that were sent and have not arrived."""
        return tuple(map(len, self._outbox.values()))

    def _start(self, outbox: deque[Rendezvous], after: int) -> None:
        outbox[0].start(self._runtime, after).callbacks.append(partial(self._arrive, outbox))

    def _arrive(self, outbox: deque[Rendezvous], call: Call) -> None:
        outbox.popleft()
        if outbox:
            self._start(outbox, call.number)
