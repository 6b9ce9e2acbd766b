"""Prepares a program for the timeline: routes each collective once, and times it on an empty network."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints
from simfront.collectives.traffic import Plan, Planner, Request, Traffic
from simfront.engine.kernels.network import Network
from simfront.engine.lanes import Party, channels, parties
from simfront.progress import Progress
from simfront.workload.layout import Group
from simfront.workload.program import Collective, Program
from simfront.workload.rows import Op

FREE, SMALL = "none", "fixed latency"  # the algorithms of collectives that make no flows
_UNUSED, _SHARED = -1, -2


class Shortcuts(NamedTuple):
    exact: bool
    small_bytes: int
    small_latency_s: float | None


@dataclass(slots=True, kw_only=True, eq=False)
class Site:
    """One collective as one party runs it. For a transfer, `lanes` are the sender and the receiver."""

    collective: Collective
    lanes: tuple[int, ...]
    count: int  # calls in an iteration
    algorithm: str = FREE
    alone_s: float = 0.0  # on an empty network, with the collective's own delay
    batch: int | None = None  # in the network; None if it makes no flows
    traffic: Traffic | None = None
    private: bool = False  # no other lane or transfer uses its links, so its lane need not ask the network
    meets_background: bool = False  # but its own lane's background stream does
    excess_s: float = 0.0  # filled in by the timeline: what contention added to all its calls


class _Route(NamedTuple):
    """Collectives that differ only in name and size share their flows."""

    stage: int
    op: Op
    group: Group
    blocking: bool
    towards: int = 0  # for a transfer: +1 forward, -1 backward


@dataclass(kw_only=True)
class Sites:
    """`calls[lane][call]` and `sends[lane][backward]` are what a lane runs; `link_bytes` is what all of it moves."""

    network: Network
    link_bytes: Floats
    calls: defaultdict[int, dict[int, Site]] = field(default_factory=lambda: defaultdict(dict))
    sends: defaultdict[int, tuple[list[Site], list[Site]]] = field(
        default_factory=lambda: defaultdict(lambda: ([], []))
    )
    every: list[Site] = field(default_factory=list)


def prepare(program: Program, lane_of: Ints, planner: Planner, shortcuts: Shortcuts, progress: Progress) -> Sites:
    builder = _Builder(program, lane_of, planner, shortcuts)
    routes = _routes(program)
    for done, (route, uses) in enumerate(routes.items()):
        progress.update("routing", done / len(routes))
        builder.add(route, uses)
    if not shortcuts.exact:
        builder.mark_private()
    return builder.sites


def _routes(program: Program) -> dict[_Route, dict[int, tuple[Collective, int]]]:
    """Return, for each route, its collectives by call number, with how often each is called."""
    routes: dict[_Route, dict[int, tuple[Collective, int]]] = defaultdict(dict)
    counted: dict[object, dict[int, int]] = {}
    for index, stage in enumerate(program.stages):
        if stage not in counted:
            counted[stage] = program.call_counts(program.cell_runs(index))
        for call, count in counted[stage].items():
            made = program.table.collectives[call]
            home = 0 if made.group.spans_stages else index  # Its stages all meet in one call.
            routes[_Route(home, made.op, made.group, made.blocking)][call] = made, count
        for backward in (False, True):
            if count := program.schedule.sends(index, backward=backward):
                route = _Route(index, Op.SENDRECV, Group.PP, False, -1 if backward else 1)
                routes[route][backward] = program.transfer(backward=backward), count
    return routes


class _Builder:
    def __init__(self, program: Program, lane_of: Ints, planner: Planner, shortcuts: Shortcuts) -> None:
        self._layout, self._lane_of, self._planner, self._shortcuts = program.layout, lane_of, planner, shortcuts
        self.sites = Sites(network=Network(planner.capacity), link_bytes=np.zeros(len(planner.capacity)))
        self._links: dict[int, Ints] = {}  # by batch

    def add(self, route: _Route, uses: dict[int, tuple[Collective, int]]) -> None:
        members = self._members(route)
        found = (channels if route.towards else parties)(self._lane_of[members])
        by_size: dict[int, list[Site]] = defaultdict(list)
        calls: Counter[int] = Counter()
        for call, (collective, count) in uses.items():
            row = [Site(collective=collective, lanes=party.lanes, count=count) for party in found]
            self._file(route, call, row)
            if members.shape[1] > 1 and collective.size_bytes:
                by_size[collective.size_bytes] += row
                calls[collective.size_bytes] += count
        if not by_size:
            return

        plan = self._planner.plan(Request(route.op, route.group, members, calls.total()))
        small_s = plan.latency_s if self._shortcuts.small_latency_s is None else self._shortcuts.small_latency_s
        for size in [size for size in by_size if size < self._shortcuts.small_bytes]:
            for site in by_size.pop(size):
                site.algorithm, site.alone_s = SMALL, small_s + site.collective.delay_s
        if by_size:
            payload = sum(size * calls[size] for size in by_size)
            self.sites.link_bytes += plan.flows.link_bytes(float(payload), len(self.sites.link_bytes))
            self._time(plan, found, by_size)

    def _members(self, route: _Route) -> Ints:
        """Ranks are packed onto the cluster: rank r is GPU r."""
        if not route.towards:
            return self._layout.groups(route.group, route.stage)
        stages = route.stage, (route.stage + route.towards) % self._layout.pp
        return np.column_stack([self._layout.stage_ranks(stage) for stage in stages])

    def _file(self, route: _Route, call: int, row: list[Site]) -> None:
        self.sites.every += row
        for site in row:
            if route.towards:
                self.sites.sends[site.lanes[0]][call].append(site)
            else:
                for lane in site.lanes:
                    self.sites.calls[lane][call] = site

    def _time(self, plan: Plan, found: list[Party], by_size: dict[int, list[Site]]) -> None:
        """Pick each size's fastest option with all groups running at once, and share it out among the parties."""
        network = self.sites.network
        parts = []
        for party in found:
            flows, kept = plan.flows.of_groups(party.groups)
            batch = network.add(*flows.loads, flows.weight, flows.order)
            self._links[batch] = flows.loads.link
            parts.append((batch, kept))
        for size, sites in by_size.items():
            tried = []
            for option in plan.options(size):
                shares = [
                    option._replace(wire_bytes=option.wire_bytes[kept], delay_s=option.delay_s[kept])
                    for _, kept in parts
                ]
                for (batch, _), share in zip(parts, shares, strict=True):
                    network.start(batch, 0.0, share.wire_bytes, share.delay_s, share.shortest_s)
                ends: dict[int, float] = {}
                while finished := network.advance(math.inf):
                    ends |= dict.fromkeys(finished, network.now_s)
                tried.append(([ends.get(batch, math.inf) for batch, _ in parts], shares))
            times, shares = min(tried, key=lambda attempt: max(attempt[0]))
            for index, site in enumerate(sites):
                part = index % len(parts)
                site.batch, site.traffic, site.algorithm = parts[part][0], shares[part], shares[part].algorithm
                site.alone_s = times[part] + site.collective.delay_s

    def mark_private(self) -> None:
        """Find the blocking collectives that can only ever meet their own lane's background stream."""
        users = {site.batch: site for site in self.sites.every if site.batch is not None}
        owner = np.full(len(self.sites.link_bytes), _UNUSED)
        in_background = np.zeros(len(owner), bool)
        for batch, site in users.items():
            links = self._links[batch]
            lane = site.lanes[0] if len(site.lanes) == 1 else _SHARED
            owner[links] = np.where((owner[links] == _UNUSED) | (owner[links] == lane), lane, _SHARED)
            in_background[links] |= not site.collective.blocking
        verdicts: dict[int | None, tuple[bool, bool]] = {None: (True, False)}
        for batch in users:
            links = self._links[batch]
            verdicts[batch] = bool((owner[links] != _SHARED).all()), bool(in_background[links].any())
        for site in self.sites.every:
            if site.collective.blocking and len(site.lanes) == 1:
                site.private, site.meets_background = verdicts[site.batch]
