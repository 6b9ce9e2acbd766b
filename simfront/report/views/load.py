"""The load on each tier of links: over the whole iteration, and in the course of it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints, first_largest
from simfront.cluster.graph import NVSWITCH, TIER_NAMES, Graph
from simfront.collectives.traffic import Flows
from simfront.report.views.activity import Activity


class Tier(NamedTuple):
    name: str
    links: int  # each direction of a cable is one
    used: Ints  # those that carried anything
    bytes_per_s: float  # over all of them
    mean: float  # utilization of the used links
    busiest: int
    most: float


class Course(NamedTuple):
    """Utilization in each of equal intervals."""

    tier: Tier
    mean: Floats
    busiest: Floats


def tiers(graph: Graph, utilization: Floats) -> list[Tier]:
    found, tier_of = [], np.maximum(graph.link_tier, NVSWITCH)
    for number in np.unique(tier_of).tolist():
        links = np.flatnonzero(tier_of == number)
        used = links[utilization[links] > 0]
        busiest = int(links[first_largest(utilization[links])])
        rate = float(utilization[used] @ graph.link_rate[used])
        mean = rate / graph.link_rate[used].sum() if len(used) else 0.0
        found.append(Tier(TIER_NAMES[number], len(links), used, rate, mean, busiest, float(utilization[busiest])))
    return found


def courses(activity: Activity, graph: Graph, loaded: list[Tier], intervals: int) -> tuple[Floats, list[Course]]:
    """Return the intervals' edges, and each used tier's load. A call moves its bytes evenly from start to end."""
    loaded, calls = [tier for tier in loaded if len(tier.used)], activity.calls
    edges = np.linspace(0, activity.end_s, intervals + 1)
    if not loaded or not activity.end_s:
        return edges, []
    numbers: defaultdict[Flows | None, int] = defaultdict(lambda: len(numbers))
    flows_of = np.array([numbers[site.flows] for site in activity.sites])[calls.site]
    size_bytes = np.array([site.part * site.collective.size_bytes for site in activity.sites])[calls.site]
    order = np.argsort(flows_of, kind="stable")
    groups = np.split(order, np.searchsorted(flows_of[order], np.arange(1, len(numbers))))

    busy_s, rate = np.zeros((len(loaded), 2, intervals)), graph.link_rate
    capacity = [rate[tier.used].sum() for tier in loaded]
    for flows, own in zip(numbers, groups, strict=True):
        if flows is not None and len(own):
            moved = spread(calls.start_s[own], calls.end_s[own], size_bytes[own], edges)
            per_byte = flows.link_bytes(1.0, len(rate))
            for at, tier in enumerate(loaded):
                shares = per_byte[tier.used].sum() / capacity[at], per_byte[tier.busiest] / rate[tier.busiest]
                busy_s[at] += np.outer(shares, moved)
    return edges, [Course(tier, *both) for tier, both in zip(loaded, busy_s / edges[1], strict=True)]


def spread(start_s: Floats, end_s: Floats, amount: Floats, edges: Floats) -> Floats:
    """Share out amounts that flow evenly over their spans among equal intervals, which start at zero.

    >>> spread(np.array([0.5, 1.25]), np.array([2.5, 1.5]), np.array([8.0, 1.0]), np.arange(4.0)).tolist()
    [2.0, 5.0, 2.0]
    """
    count, start, end = len(edges) - 1, start_s / edges[1], end_s / edges[1]
    first, last = (np.clip(place, 0, count).astype(np.int64) for place in (start, end))
    rate, within = amount / np.maximum(end - start, 1e-300), first == last
    head = np.where(within, amount, rate * (first + 1 - start))
    tail, between = np.where(within, 0, rate * (end - last)), np.where(last > first + 1, rate, 0)
    whole = np.cumsum(np.bincount(first + 1, between, count + 2) - np.bincount(last, between, count + 2))
    parts = np.bincount(first, head, count + 2) + np.bincount(last, tail, count + 2) + whole
    return np.asarray(np.maximum(parts[:count], 0))
