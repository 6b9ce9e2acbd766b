"""The runtime, on which every driver runs its collectives."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence

import numpy as np
import simpy
from simpy.events import NORMAL

from simfront.arrays import Floats
from simfront.cluster.health import ClusterState, ClusterStates, would_hang
from simfront.diagnostics import Findings, input_error
from simfront.diagnostics.phrases import plural, quote, spans
from simfront.engine.congestion.log import CongestionLog
from simfront.engine.events import NONE, Calls, Epoch, Unfinished
from simfront.engine.flow_log import FlowLog
from simfront.engine.options import EngineOptions
from simfront.engine.prepared import CollectiveSpec, Communicator, PreparedCollective
from simfront.engine.routed_states import RoutedStates
from simfront.ops import Group, Op
from simfront.units import format_time

Process = Generator[simpy.Event, object, None]

_EVENTS_PER_TICK = 64
_MOST_CHANGES = 100_000
_WHOLE = Unfinished(1.0, 1.0)
_FIELDS, _START, _END = len(Calls._fields), Calls._fields.index("start_s"), Calls._fields.index("end_s")


class Call(simpy.Event):
    """One call of a collective: a SimPy event that fires when the call ends."""

    launched_s: float  # when it was last put on a network,
    left: Unfinished  # and what was left of it then

    def __init__(self, env: simpy.Environment, number: int, collective: PreparedCollective) -> None:
        self.env, self.callbacks, self._ok = env, [], True
        self.number = number  # in the event log
        self.collective = collective


class Runtime:
    """Prepares collectives on any groups of GPUs, starts them on a shared network, and logs each start.

    A driver is a set of SimPy processes on `env` that start collectives and wait for them. When a fault changes the
    network, the calls move to the routes of the new state. One that has none there waits, if the fault is to end.
    """

    def __init__(self, states: ClusterStates, options: EngineOptions, findings: Findings) -> None:
        self.env, self.options = simpy.Environment(0.0), options
        self.until_s = math.inf
        self._states = states.where(lambda fault: len(fault.cables) > 0)
        self.changes = self._states.changes  # whether the network does
        self.epochs: list[Epoch] = []
        self.carried = defaultdict[PreparedCollective, float](float)  # with `changes`: calls, by the route they took
        self.flow_log: FlowLog | None = None
        self.calls_started = 0
        self._state, self._findings = self._states.constant, findings
        self._stalled: list[Call] = []
        self._stalled_s = defaultdict[int, float](float)  # by call
        self._running: dict[int, Call] = {}  # by batch
        self._calls = array("d")  # the rows of `Calls`, end to end. An end is written as soon as it is known.

    def prepare(
        self, op: Op, members: Sequence[int], size_bytes: int, category: Group = Group.WORLD
    ) -> PreparedCollective:
        """Prepare a collective on one process group of any GPUs. This works at any time, even while others run."""
        gpus = np.array([members])
        communicator = Communicator(members=gpus, ranks=gpus, category=category, sync_groups=[np.zeros(1, np.int64)])
        return self.prepare_all([CollectiveSpec(op.value, op, communicator, size_bytes)])[0][0]

    def prepare_all(self, specs: Sequence[CollectiveSpec], *, closed: bool = False) -> list[list[PreparedCollective]]:
        """Return each spec's prepared collectives, one for each sync group of its communicator.

        A driver that knows all its collectives beforehand passes them at once, with `closed`, and runs faster.
        """
        if not self.epochs:
            self._open(closed=closed)
        elif closed or self._routed.closed:
            raise RuntimeError("a closed set of collectives must be the only one that a runtime prepares")
        prepared = self._routed.add(specs)
        self._routed.collectives(self._state)
        if self.options.stepwise and not self.flow_log and any(first.batch for first, *_ in prepared):
            self.flow_log = FlowLog(self.epochs[-1].capacity, self._findings)
        return prepared

    def start(self, collective: PreparedCollective, issuer: int = 0, after: int = NONE, *, share: float = 1.0) -> Call:
        """Start a call now, and return the event of its end. The last call of this collective must have ended.

        The log keeps what released the call, for the critical path: `issuer` is the rank class that reached it last,
        and `after` the call that it was queued behind, if that is what held it back. A collective that makes
        flows may move only a `share` of the size that it was prepared for.
        """
        call, now_s = Call(self.env, self.calls_started, collective), self.env.now
        self.calls_started += 1
        self._calls.fromlist([collective.number, now_s, math.inf, issuer, after])
        self._launch(call, _WHOLE if share == 1 else Unfinished(share, 1.0), now_s)
        return call

    def run(self, tick: Callable[[], None] = lambda: None) -> None:
        """Run to `until_s` or until nothing more can happen, calling `tick` now and then.

        The network never runs past SimPy's next event, since that event may start flows that slow the others.
        """
        if not self.epochs:
            self._open(closed=False)
        if self.changes:
            self._change_to(next(self._states.periods()).state)
            self.env.process(self._follow_faults())
        while self._advance():
            tick()

    def report(self) -> None:
        """Add what the profile assumed to the findings, and how long calls waited for faults."""
        self._routed.report()
        if longest_s := max(self._stalled_s.values(), default=0.0):
            message = (
                f"{plural(len(self._stalled_s), 'call')} stood still until a fault ended or was detected, "
                f"for up to {format_time(longest_s)}"
            )
            self._findings.note("stalled", message, "a real job resumes only if its timeouts are longer than that")

    def congestion_log(self) -> CongestionLog:
        """Return which back end ran what, and what the packets met."""
        logs = [each.congestion.log(counts_starts=self.changes) for each in self._routed.preparers.values()]
        return CongestionLog.joined(logs)

    def calls(self, first: int = 0) -> Calls:
        """Return the log of the calls so far, from number `first` on."""
        collective, start_s, end_s, issuer, after = np.array(self._calls[first * _FIELDS :]).reshape(-1, _FIELDS).T
        end_s[end_s > self.env.now] = math.inf
        return Calls(collective.astype(np.int64), start_s, end_s, issuer.astype(np.int64), after.astype(np.int64))

    def unmoved(self) -> dict[PreparedCollective, Floats]:
        """Return the bytes that each flow has yet to move, for the collectives that are on the network now."""
        return {call.collective: self._network.unmoved(batch, self.env.now) for batch, call in self._running.items()}

    def _advance(self) -> bool:
        """Run some of the network's and SimPy's events, and return whether the run goes on."""
        env, peek, step = self.env, self.env.peek, self.env.step
        for _ in range(_EVENTS_PER_TICK):
            network, horizon_s = self._network, peek()
            if horizon_s > self.until_s:
                if self.flow_log and self._running:
                    self.flow_log.cut(env.now, "the longest job ends then")
                return False
            if network.next_s <= horizon_s and (finished := network.advance(horizon_s)):
                now_s = env.now
                ahead_s = network.now_s - now_s if network.now_s > now_s else 0.0
                for batch in finished:
                    call = self._running.pop(batch)
                    if self.flow_log and self.flow_log.is_open:
                        called_s = self._calls[call.number * _FIELDS + _START]
                        self.flow_log.add(call.collective, called_s, *network.times_s(batch))
                    self._end(call, now_s, ahead_s + call.collective.spec.delay_s)
            elif horizon_s < math.inf:
                step()
            else:
                return False
        return True

    def _launch(self, call: Call, left: Unfinished, now_s: float) -> None:
        """Put what is left of a call on the present network."""
        live = self._live[call.collective.number]
        call.launched_s, call.left = now_s, left
        if live.blocked:
            if for_good := self._routed.collectives(self._state.lasting())[live.number].blocked:
                raise self._hang(live.spec, *for_good)
            self._stalled.append(call)
            return
        if live.batch is None or (traffic := live.traffic) is None or self.options.uncontended:
            self._end(call, now_s, live.isolated_s)
            return
        if self.changes:
            self.carried[live] += left.share
        batch = live.batch.number
        if left is _WHOLE:
            self._network.start(batch, now_s, traffic.wire_bytes, traffic.delay_s, traffic.shortest_s)
        else:
            self._network.start(batch, now_s, *left.of(traffic))
        self._running[batch] = call
        self._congestion.note_start(live, now_s, left.share)

    def _end(self, call: Call, now_s: float, delay_s: float) -> None:
        """Have a call end after a delay."""
        call._value, self._calls[call.number * _FIELDS + _END] = None, now_s + delay_s
        self.env.schedule(call, NORMAL, delay_s)

    def _open(self, *, closed: bool) -> None:
        self._routed = RoutedStates(self._state, self.options, self._findings, closed=closed)
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        preparer = self._routed.preparer(self._state)
        self._congestion = preparer.congestion
        self._network, self._live = preparer.backend, self._routed.collectives(self._state)
        self.epochs.append(Epoch(self.env.now, preparer.planner.capacity, self._live, self.calls_started, []))

    def _follow_faults(self) -> Process:
        """Change the network whenever a fault begins, ends or is detected, for as long as anything else happens."""
        for since_s, _, state in self._states.periods():
            yield self.env.timeout(max(since_s - self.env.now, 0.0))
            if not (self._running or self._stalled or self.env.peek() < math.inf):
                return
            self._change_to(state)
            if len(self.epochs) > _MOST_CHANGES:
                stuck = f", and {quote(self._stalled[0].collective.spec.name)} still waits" if self._stalled else ""
                message = f"the faults changed the network {_MOST_CHANGES:,} times in {format_time(since_s)}{stuck}"
                raise input_error("too-large", message, "flap more slowly, and leave a time when every path is up")

    def _change_to(self, state: ClusterState) -> None:
        """Go on in another state, to whose network the calls in flight move."""
        if state is self._state:
            return
        if self.flow_log:
            self.flow_log.cut(self.env.now, "a fault changes the network then")
        unfinished = [(call, self._interrupt(batch, call)) for batch, call in self._running.items()]
        for call in self._stalled:
            self._stalled_s[call.number] += self.env.now - call.launched_s
            unfinished.append((call, call.left))
        self._congestion.stop()  # The state may return, and its network must then be idle.
        self._state, self._running, self._stalled = state, {}, []
        self._begin_epoch()
        for call, left in unfinished:
            self.epochs[-1].resumed.append((call.collective.number, left))
            self._launch(call, left, self.env.now)

    def _interrupt(self, batch: int, call: Call) -> Unfinished:
        """Return what is left of a running call."""
        live = self._live[call.collective.number]
        left = call.left.after(live, self._network.unmoved(batch, self.env.now), self.env.now - call.launched_s)
        self.carried[live] -= left.share
        return left

    def _hang(self, spec: CollectiveSpec, row: int, cause: str) -> Exception:
        communicator = spec.communicator
        whose = f" of job {communicator.job + 1}" if any(other.communicator.job for other in self._routed.specs) else ""
        group = f"the {communicator.category} group of ranks {spans(communicator.ranks[row].tolist())}{whose}"
        return would_hang(f"{spec.op} {quote(spec.name)} in {group}", cause, f" at {format_time(self.env.now)}")
