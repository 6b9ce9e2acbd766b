"""The interface between a profile and the engine.

A `Profile` is one model of a collective library. For a cluster it gives a `Planner`, which turns a `CollectiveRequest`
into a `Plan`: its `Flows` over the links, and for each buffer size the `Traffic` on those flows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple, NotRequired, Protocol, TypedDict, Unpack, runtime_checkable

import numpy as np

from simfront.arrays import Bools, Floats, Ints, take_rows
from simfront.cluster.model import Cluster
from simfront.cluster.routing.cache import RouteCache
from simfront.cluster.routing.router import Loads
from simfront.diagnostics import Findings
from simfront.ops import Group, Op
from simfront.plugins import Plugin


class Rehash(NamedTuple):
    """How flows behave that are new connections at every step of every call, as SimAI's are."""

    # Routes connections between pairs of GPUs, given how many each pair has had before. Returns the links of their
    # paths end to end, and those of their ACKs.
    route: Callable[[Ints, Ints, Ints], tuple[Ints, Ints]]
    steps: int  # The flows are so many equal blocks. A receiver takes each flow only after that of the block before.


@dataclass(frozen=True, kw_only=True, eq=False)
class Flows:
    """The flows of one collective in all its groups, whatever its size.

    By default a flow is a whole ring channel, or a group's all-to-all. Its hops advance together, so it has one rate,
    and its load on a link is the number of its hops that cross there. With `--flows`, a flow is one hop in one step.
    """

    loads: Loads
    group: Ints  # per flow: the group that it belongs to
    share: Floats  # per flow: the payload of each of its hops, per byte of the buffer
    weight: Floats
    order: Ints | None = None  # rows (a, b): flow b waits for flow a
    stand_in: Ints | None = None  # per link, if `loads` leaves some out: the listed one that carries the same
    # For packets, which need to know who sends to whom:
    legs: Callable[[], tuple[Loads, Ints]] | None = None  # each transfer's loads and its flow, if a flow has several
    rehash: Rehash | None = None  # if each flow is a new connection at each call

    @cached_property
    def by_leg(self) -> tuple["Flows", Ints]:
        """A flow for each transfer between two GPUs, and the flow here that it is a part of."""
        if self.legs is None:
            return self, np.arange(len(self.group))
        loads, flow = self.legs()
        return Flows(loads=loads, group=self.group[flow], share=self.share[flow], weight=np.ones(len(flow))), flow

    def payload(self, size_bytes: float) -> Floats:
        """Return the payload of each entry of `loads`."""
        return self.loads.load * (self.share * size_bytes).repeat(self.loads.start[1:] - self.loads.start[:-1])

    def link_bytes(self, size_bytes: float, links: int) -> Floats:
        """Return the payload that crosses each link."""
        listed = np.bincount(self.loads.link, self.payload(size_bytes), links).astype(np.float64, copy=False)
        return listed if self.stand_in is None else listed[self.stand_in]

    def listed_as(self, links: Ints) -> Ints:
        """Return the link under which `loads` has each of some links."""
        return links if self.stand_in is None else self.stand_in[links]

    def of_groups(self, groups: Ints) -> tuple["Flows", Ints]:
        """Return the flows of some groups, and their numbers here."""
        by_group, first = self._by_group
        if len(groups) == len(first) - 1:
            return self, np.arange(len(self.group))
        kept = np.sort(by_group[take_rows(first, groups)[1]])
        start, entries = take_rows(self.loads.start, kept)
        order = None if self.order is None else np.searchsorted(kept, self.order[np.isin(self.order[:, 0], kept)])
        loads = Loads(start, self.loads.link[entries], self.loads.load[entries])
        part = Flows(loads=loads, group=self.group[kept], share=self.share[kept], weight=self.weight[kept], order=order)
        return replace(part, stand_in=self.stand_in, rehash=self.rehash), kept

    @cached_property
    def _by_group(self) -> tuple[Ints, Ints]:
        order = np.argsort(self.group, kind="stable")
        return order, np.searchsorted(self.group[order], np.arange(self.group.max() + 2))


class StepByStep(NamedTuple):
    """The same traffic with a flow for each transfer of each step, where packets need that."""

    steps: int
    make: Callable[[], "Traffic"]


@dataclass(slots=True, eq=False)  # It is never changed, but a frozen one takes four times as long to make.
class Traffic:
    """The bytes and delays of a collective of one size under one algorithm. Each array has an entry per flow."""

    algorithm: str
    wire_bytes: Floats  # per hop, with headers and flags
    delay_s: Floats  # between being ready and moving
    shortest_s: float = 0.0  # no flow moves for less time than this, however free its links are
    pace: Floats | None = None  # the share of `shortest_s` that each flow needs, where groups differ
    flows: Flows | None = None  # None for the plan's own; options that share an object share batches in the network
    held_by: str = ""  # in words: what limits the rate more than the links do, if anything
    payload_rates: Callable[[], Floats] | None = None  # per link, where this algorithm gets less than its capacity
    step_by_step: StepByStep | None = None

    def of_flows(self, flows: Ints, standing_for: Ints) -> "Traffic":
        """Return the traffic of some flows, paced by the slowest of the flows that they represent."""
        shortest_s = self.shortest_s
        if self.pace is not None and len(standing_for) < len(self.pace):  # The slowest of all has a pace of 1.
            shortest_s *= float(self.pace[standing_for].max())
        wire_bytes, delay_s = self.wire_bytes[flows], self.delay_s[flows]
        return Traffic(self.algorithm, wire_bytes, delay_s, shortest_s, None, None, self.held_by, self.payload_rates)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class TrafficBySize:
    """The traffic of one algorithm at several sizes. `Traffic` explains the fields."""

    algorithm: str
    flows: Flows
    wire_sizes: Floats  # per size: the buffer with its headers and flags, of which each flow moves its share
    delay_s: Floats  # per flow
    shortest_s: Floats  # per size
    pace: Floats  # [size, group]
    held_by: list[str]  # per size
    payload_rates: Callable[[], Floats]

    def __iter__(self) -> Iterator[Traffic]:
        flows, name, rates = self.flows, self.algorithm, self.payload_rates
        sizes = zip(self.wire_sizes.tolist(), self.shortest_s.tolist(), self.pace, self.held_by, strict=True)
        for size, shortest_s, pace, held_by in sizes:
            yield Traffic(name, flows.share * size, self.delay_s, shortest_s, pace[flows.group], flows, held_by, rates)

    def shortest_for(self, flows: Ints) -> Floats:
        """Return, for each size, the shortest time of the slowest of some flows."""
        return np.asarray(self.shortest_s * self.pace[:, np.unique(self.flows.group[flows])].max(axis=1))

    def of_flows(self, flows: Ints, standing_for: Ints) -> list[Traffic]:
        """Return `Traffic.of_flows` for each size."""
        shortest_s = self.shortest_for(standing_for)
        name, delay_s, rates = self.algorithm, self.delay_s[flows], self.payload_rates
        sizes = zip(np.outer(self.wire_sizes, self.flows.share[flows]), shortest_s.tolist(), self.held_by, strict=True)
        return [Traffic(name, amounts, delay_s, own_s, None, None, held_by, rates) for amounts, own_s, held_by in sizes]


# Runs flows on an idle network, and returns when the last one finishes.
Stopwatch = Callable[[Flows, Traffic], float]


class Plan(Protocol):
    """A collective that is routed on given groups, for any buffer size."""

    @property
    def latency_s(self) -> float:
        """Its time as the size goes to zero."""

    @property
    def flows(self) -> Flows: ...

    def options(self, size_bytes: int) -> Sequence[Traffic]:
        """Return the candidate algorithms. The engine uses the one that is fastest on an idle network."""


@runtime_checkable
class ArrayPlan(Protocol):
    """A plan that is quicker for many sizes at once."""

    def fastest(self, sizes: Sequence[int]) -> Iterator[TrafficBySize]:
        """Yield each size's only option, together with those of the next sizes that have the same algorithm."""


def options_by_size(plan: Plan, sizes: Sequence[int]) -> Iterator[Sequence[Traffic]]:
    """Return `plan.options` of each size."""
    return zip(chain.from_iterable(plan.fastest(sizes))) if isinstance(plan, ArrayPlan) else map(plan.options, sizes)


class CollectiveRequest(NamedTuple):
    """A collective to plan: its operation, and the process groups that run it at the same time."""

    op: Op
    group: Group
    members: Ints  # a row of GPUs per group; for a transfer, a sender and a receiver
    calls: int  # how often it is simulated in an iteration
    shares: Floats | None = None  # [sender, receiver], where members send each other given shares of the buffer
    among: Ints | None = None  # for transfers: the GPUs of a communicator that they are part of, if more than the pair


class Planner(Protocol):
    """Plans one profile's collectives on one cluster."""

    @property
    def capacity(self) -> Floats:
        """Bytes per second that each link can carry."""

    def plan(self, request: CollectiveRequest, stopwatch: Stopwatch) -> Plan: ...

    def report(self) -> None:
        """Add what was assumed in the plans so far to the findings."""


class Routing(TypedDict):
    """How a planner routes its flows."""

    seed: int  # of ECMP's hash
    usable: NotRequired[Bools | None]  # per cable; routes avoid the others
    cache: NotRequired[RouteCache | None]
    policy: NotRequired[Plugin | None]  # a user's, in place of the cluster's `routing`
    exact: NotRequired[bool]  # take no shortcuts
    report: NotRequired[Callable[[float], None]]  # hears what share of a very large collective has been routed


class Profile(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def newest_first(self) -> bool:
        """Whether the background stream takes the last collective that was issued, not the first."""

    def planner(self, cluster: Cluster, findings: Findings, *, stepwise: bool, **routing: Unpack[Routing]) -> Planner:
        """Return a planner for one cluster. `stepwise` is `--flows`."""
