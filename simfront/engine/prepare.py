"""Prepares a program for the timeline: routes each collective once, and times it on an empty network."""

import math
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints
from simfront.collectives.traffic import Flows, Planner, Request, Traffic
from simfront.engine.folding import fold_flows, links_that_matter, only_links
from simfront.engine.kernels.network import Network
from simfront.engine.lanes import channels, parties
from simfront.engine.sites import SMALL, Shortcuts, Site, Sites
from simfront.progress import Progress
from simfront.workload.layout import Group
from simfront.workload.program import Collective, Program
from simfront.workload.rows import Op

_UNUSED, _SHARED = -1, -2
_Uses = dict[int, tuple[Collective, int]]  # by call number: the collective, and how often it is called


class _Route(NamedTuple):
    """Collectives that differ only in name and size share their flows."""

    stage: int
    op: Op
    group: Group
    blocking: bool
    towards: int = 0  # for a transfer: +1 forward, -1 backward


class _Size(NamedTuple):
    sites: list[list[Site]]  # [collective][party]
    options: list[list[Traffic]]  # [option][party]


class _Routed(NamedTuple):
    flows: list[Flows]  # per party
    sizes: list[_Size]


def prepare(program: Program, lane_of: Ints, planner: Planner, shortcuts: Shortcuts, progress: Progress) -> Sites:
    capacity = planner.capacity
    sites = Sites(network=Network(capacity), link_bytes=np.zeros(len(capacity)))
    routes, routed = _routes(program), []
    for done, (route, uses) in enumerate(routes.items()):
        progress.update("routing", done / len(routes))
        if found := _route(route, uses, _members(program, route), lane_of, planner, shortcuts, sites):
            routed.append(found)

    batches = [flows.loads for found in routed for flows in found.flows]
    if not shortcuts.exact:
        kept = links_that_matter(batches, capacity)
        batches = [only_links(loads, kept) for loads in batches]
    pending = iter(batches)
    for done, found in enumerate(routed):
        numbers = [sites.network.add(*next(pending), flows.weight, flows.order) for flows in found.flows]
        for index, size in enumerate(found.sizes):
            progress.update("timing collectives", (done + index / len(found.sizes)) / len(routed))
            _choose(size, numbers, sites.network)
    if not shortcuts.exact:
        _mark_private(sites, [loads.link for loads in batches])
    return sites


def _routes(program: Program) -> dict[_Route, _Uses]:
    routes: dict[_Route, _Uses] = defaultdict(dict)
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


def _members(program: Program, route: _Route) -> Ints:
    """Ranks are packed onto the cluster: rank r is GPU r."""
    layout = program.layout
    if not route.towards:
        return layout.groups(route.group, route.stage)
    stages = route.stage, (route.stage + route.towards) % layout.pp
    return np.column_stack([layout.stage_ranks(stage) for stage in stages])


def _route(
    route: _Route, uses: _Uses, members: Ints, lane_of: Ints, planner: Planner, shortcuts: Shortcuts, sites: Sites
) -> _Routed | None:
    """Add a route's sites and bytes to `sites`. Return its flows, if any of its collectives makes some."""
    found = (channels if route.towards else parties)(lane_of[members])
    by_size: dict[int, list[list[Site]]] = defaultdict(list)
    calls: Counter[int] = Counter()
    for call, (collective, count) in uses.items():
        row = [Site(collective=collective, lanes=party.lanes, count=count) for party in found]
        for site in row:
            if route.towards:
                sites.sends[site.lanes[0]][call].append(site)
            else:
                for lane in site.lanes:
                    sites.calls[lane][call] = site
        if members.shape[1] > 1 and collective.size_bytes:
            by_size[collective.size_bytes].append(row)
            calls[collective.size_bytes] += count
    if not by_size:
        return None

    with_flows = sum(count for size, count in calls.items() if size >= shortcuts.small_bytes)
    plan = planner.plan(Request(route.op, route.group, members, with_flows or 1), partial(stopwatch, planner.capacity))
    small_s = plan.latency_s if shortcuts.small_latency_s is None else shortcuts.small_latency_s
    for size in [size for size in by_size if size < shortcuts.small_bytes]:
        for site in (site for row in by_size.pop(size) for site in row):
            site.algorithm, site.alone_s = SMALL, small_s + site.collective.delay_s
    if not by_size:
        return None

    sites.link_bytes += plan.flows.link_bytes(float(sum(size * calls[size] for size in by_size)), len(sites.link_bytes))
    parts = [plan.flows.of_groups(party.groups) for party in found]
    owned = [kept for _, kept in parts]
    if not shortcuts.exact:
        delay_s = np.sum([option.delay_s for option in plan.options(max(by_size))], axis=0)
        folded = [fold_flows(flows, delay_s[kept], planner.capacity) for flows, kept in parts]
        parts = [(flows, kept[member]) for (flows, member), (_, kept) in zip(folded, parts, strict=True)]
    sizes = [
        _Size(
            rows,
            [
                [option.of_flows(kept, own) for (_, kept), own in zip(parts, owned, strict=True)]
                for option in plan.options(size)
            ],
        )
        for size, rows in by_size.items()
    ]
    return _Routed([flows for flows, _ in parts], sizes)


def _time(network: Network, batches: list[int], traffic: list[Traffic]) -> list[float]:
    """Run batches together on an idle network, and return when each ends."""
    for batch, part in zip(batches, traffic, strict=True):
        network.start(batch, 0.0, part.wire_bytes, part.delay_s, part.shortest_s)
    ends: dict[int, float] = {}
    while finished := network.advance(math.inf):
        ends |= dict.fromkeys(finished, network.now_s)
    return [ends[batch] for batch in batches]


def stopwatch(capacity: Floats, flows: Flows, traffic: Traffic) -> float:
    """Return how long flows take on an empty network."""
    network = Network(capacity)
    return _time(network, [network.add(*flows.loads, flows.weight, flows.order)], [traffic])[0]


def _choose(size: _Size, batches: list[int], network: Network) -> None:
    """Give the sites of one size the option that ends first, with all parties running at once."""
    tried = ((_time(network, batches, option), option) for option in size.options)
    ends, option = min(tried, key=lambda attempt: max(attempt[0]))
    for row in size.sites:
        for site, batch, traffic, end_s in zip(row, batches, option, ends, strict=True):
            site.batch, site.traffic, site.algorithm = batch, traffic, traffic.algorithm
            site.alone_s = end_s + site.collective.delay_s


def _mark_private(sites: Sites, links_of_batch: list[Ints]) -> None:
    """Find the blocking collectives that can only ever meet their own lane's background stream."""
    calls = [site for of_lane in sites.calls.values() for site in of_lane.values()]
    sends = [site for directions in sites.sends.values() for outgoing in directions for site in outgoing]
    users = {site.batch: site for site in calls + sends if site.batch is not None}
    owner = np.full(len(sites.link_bytes), _UNUSED)
    in_background = np.zeros(len(owner), bool)
    for batch, site in users.items():
        links = links_of_batch[batch]
        lane = site.lanes[0] if len(site.lanes) == 1 else _SHARED
        owner[links] = np.where((owner[links] == _UNUSED) | (owner[links] == lane), lane, _SHARED)
        in_background[links] |= not site.collective.blocking
    verdicts: dict[int | None, tuple[bool, bool]] = {None: (True, False)}
    for batch in users:
        links = links_of_batch[batch]
        verdicts[batch] = bool((owner[links] != _SHARED).all()), bool(in_background[links].any())
    for site in calls:
        if site.collective.blocking and len(site.lanes) == 1:
            site.private, site.meets_background = verdicts[site.batch]
