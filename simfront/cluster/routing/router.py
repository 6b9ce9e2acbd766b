"""Finds the shortest paths between GPUs and their link loads, by calling the kernels in kernels/paths.py."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simfront.arrays import Bools, Floats, Ints, Records, exemplars, offsets, owners, renumbered, take_rows
from simfront.cluster.model import Cluster
from simfront.cluster.routing.cache import RouteCache
from simfront.cluster.routing.kernels import paths
from simfront.cluster.routing.pcie_paths import Hop, pcie_paths
from simfront.cluster.routing.symmetry import alike_switches, merge_links
from simfront.cluster.routing.tables import measuring_tables, merged_tables, routing_tables
from simfront.diagnostics import SimfrontError, input_error
from simfront.diagnostics.phrases import plural, spans
from simfront.plugins import Plugin

FIRST_PORT = 10000  # where SimAI starts counting source ports
_DENSE_ENOUGH = 64
_USUAL_LINKS = 8  # room for a leg's links, at first
_BALANCED_AT_ONCE = 2**17  # legs
_WORTH_SAMPLING = 1024  # pairs
_MEASURES = np.dtype([("length", "i4"), ("hop", "i1"), ("staged", "?"), ("on_nvlink", "?")], align=True)
_SEED_STRIDE = 0x9E3779B1  # seed 0 is SimAI's own hash

_MODES = {"ecmp": paths.HASH_NETWORK, "balanced": paths.BALANCED, "spray": paths.SPRAY}


class NoPathError(SimfrontError):
    source: int
    target: int

    @property
    def cause(self) -> str:
        """The cause in words, for when a hardware fault is to blame."""
        return f"no path is left from GPU {self.source} to GPU {self.target}"


class Loads(NamedTuple):
    """Link loads, as sparse rows. Bundle b puts `load[i]` on `link[i]`, for i in `range(start[b], start[b + 1])`.

    A leg is one GPU-to-GPU transfer and a bundle is a set of legs, such as a ring's. A load of 1 is one whole leg.
    """

    start: Ints
    link: Ints
    load: Floats

    @classmethod
    def summed(cls, bundle: Ints, link: Ints, load: Floats) -> "Loads":
        """Gather entries in any order, adding up those of one bundle on one link."""
        links = int(link.max()) + 1
        key, bundles = bundle.astype(np.int64) * links + link, int(bundle.max()) + 1
        if bundles * links <= _DENSE_ENOUGH * len(key):  # Then counting is quicker than sorting.
            keys, entry = renumbered(key)
        else:
            keys, entry = np.unique(key, return_inverse=True)
        total = np.bincount(entry, load).astype(np.float64, copy=False)
        start = np.searchsorted(keys, np.arange(bundles + 1) * links)
        return cls(start, keys % links, total)

    @classmethod
    def added(cls, parts: Sequence["Loads"]) -> "Loads":
        """Add up the loads that several sets of legs give the same bundles."""
        entries = ((owners(start), link, load) for start, link, load in parts)
        return cls.summed(*map(np.concatenate, zip(*entries, strict=True)))


def make_legs(
    source: Ints, target: Ints, port: Ints | int = FIRST_PORT, egress: Ints | int = -1, load: Floats | float = 1.0
) -> Records:
    legs = np.zeros(len(source), paths.LEG)
    legs["source"], legs["target"], legs["port"], legs["egress"] = source, target, port, egress
    legs["load"] = load
    return legs


class Router:
    """Shortest paths in a cluster, or those that a user's `policy` picks, over all its cables or the `usable` ones."""

    def __init__(
        self,
        cluster: Cluster,
        seed: int = 0,
        usable: Bools | None = None,
        cache: RouteCache | None = None,
        policy: Plugin | None = None,
        exact: bool = False,
        report: Callable[[float], None] = lambda _: None,
    ) -> None:
        self.cluster, self.report = cluster, report
        self.forked = False  # whether a hash has chosen between paths
        self.asked_policy = False
        self._seed = seed * _SEED_STRIDE % 2**32
        self._pcie = cluster.pcie_paths if usable is None else pcie_paths(cluster.graph, usable)
        self._cache = cache if usable is None else None
        self._alike, self._exact = alike_switches(cluster.graph, self._pcie.exits), exact
        self._tables = routing_tables(cluster.graph, self._pcie, self._alike)
        self._twin = self._tables.nodes["twin"][: cluster.gpus].copy()
        self._policy_paths = None
        if policy:
            from simfront.cluster.routing.policy import PolicyPaths  # It imports networkx.

            self._policy_paths = PolicyPaths(policy, cluster.graph, self._pcie.exits)

    @property
    def mode(self) -> int:
        """The mode of `route` that the cluster's `routing` asks for."""
        return _MODES[self.cluster.routing]

    def route(self, legs: Records, first_leg: Ints, mode: int, *, in_order: bool = True) -> Loads:
        """Route bundles of legs, and fill in each leg's length and latency. Every leg must have a path.

        BALANCED evens out the legs of one call, so route together what runs together. Calls do not affect each other.
        A bundle's links are listed in the order of its paths, unless `in_order` is false.
        """
        if self._policy_paths and mode != paths.HASH:
            loads = self._route_by_policy(legs, first_leg)
        else:
            room = self._count_forced_legs(legs) if mode == paths.BALANCED else _USUAL_LINKS * len(legs)
            is_long = mode == paths.BALANCED and len(legs) > _BALANCED_AT_ONCE and not in_order
            loads = self._balance_in_turns(legs, first_leg) if is_long else self._call(legs, first_leg, mode, room)
            self._check_reached(legs)
            if mode in (paths.HASH, paths.HASH_NETWORK, paths.BALANCED):
                self.forked |= bool((legs["forks"] & ~legs["on_nvlink"]).any())
        return self._on_real_links(loads) if len(self._pcie.link) and len(loads.link) else loads

    def _balance_in_turns(self, legs: Records, first_leg: Ints) -> Loads:
        """Route very many legs a few at a time, so as to report the progress. Each sees the load of those before it."""
        parts = []
        for first in range(0, len(legs), _BALANCED_AT_ONCE):
            self.report(first / len(legs))
            some = legs[first : first + _BALANCED_AT_ONCE]
            room = int(some["length"].sum())  # A second try would count their load twice.
            parts.append(self._find(some, (first_leg - first).clip(0, len(some)), paths.BALANCED, room))
        return Loads.added(parts)

    def _check_reached(self, legs: Records) -> None:
        if (lost := np.flatnonzero(legs["length"] == paths.NO_PATH)).size:
            raise self.no_path(int(legs[lost[0]]["source"]), int(legs[lost[0]]["target"]))

    def _route_by_policy(self, legs: Records, first_leg: Ints) -> Loads:
        """Put the legs that cross the network on the policy's paths, and stripe the others over their host's links."""
        assert self._policy_paths is not None
        self._call(legs, np.array([0, len(legs)]), paths.MEASURE, 0)
        self._check_reached(legs)
        bundle, is_asked = owners(first_leg), legs["hop"] == Hop.NET
        inside, asked = legs[~is_asked], legs[is_asked]
        own = self._call(inside, offsets(~is_asked)[first_leg], paths.HASH_NETWORK, 4 * len(inside))
        lengths, link, asked["latency"] = self._policy_paths.route(asked)
        asked["length"] = lengths
        legs[~is_asked], legs[is_asked] = inside, asked
        self.asked_policy |= len(asked) > 0
        return Loads.summed(
            np.concatenate([owners(own.start), np.repeat(bundle[is_asked], lengths)]),
            np.concatenate([own.link, link]),
            np.concatenate([own.load, np.repeat(asked["load"], lengths)]),
        )

    def route_merged(self, legs: Records, first_leg: Ints, mode: int) -> Loads:
        """Route as `route` does, but list only the links that stand for others: see `stand_in`."""
        router = self._merged[0] if mode == paths.SPRAY and self._merged else self
        return router.route(legs, first_leg, mode, in_order=False)

    def stand_in(self, mode: int) -> Ints | None:
        """Return the link that stands for each link in `route_merged`, or None if each stands for itself.

        A sprayed leg crosses thousands of links in a large fabric, but only a few sets of links that are alike.
        """
        return self._merged[1] if mode == paths.SPRAY and self._merged else None

    def adds_up(self, mode: int) -> bool:
        """Return whether legs may be routed in several calls, and equal ones as one."""
        return mode != paths.BALANCED and not (self._exact or self._policy_paths)

    @cached_property
    def measurer(self) -> "Router":
        """A router on which another thread can call `measure` while this one routes."""
        router = copy(self)
        router._tables, router._cache = measuring_tables(self._tables), None
        return router

    @cached_property
    def _merged(self) -> tuple["Router", Ints] | None:
        graph = self.cluster.graph
        if self._exact or not (merged := merge_links(graph, self._pcie.exits, self._alike)):
            return None
        router = copy(self)
        router._tables = merged_tables(self._tables, merged, graph.gpus)
        return router, merged.stand_in

    def _count_forced_legs(self, legs: Records) -> int:
        """Load the links with the legs that have no choice, so that others avoid them. Return the total length."""
        self._call(legs, np.array([0, len(legs)]), paths.MEASURE, 0)
        forced = legs[(legs["length"] <= 2) & (legs["egress"] >= 0)]
        _, link, load = self._call(forced, np.array([0, len(forced)]), paths.HASH, 2 * len(forced))
        self._tables.usage[:] = np.bincount(link, load, len(self._tables.usage))
        return int(legs["length"].sum())

    def _on_real_links(self, loads: Loads) -> Loads:
        start, entries = take_rows(self._pcie.start, loads.link)
        times = np.diff(start)
        real = Loads.summed(
            np.repeat(owners(loads.start), times), self._pcie.link[entries], np.repeat(loads.load, times)
        )
        start = np.pad(real.start, (0, len(loads.start) - len(real.start)), "edge")
        return Loads(start, real.link.astype(np.int32), real.load)

    def measure(self, source: Ints, target: Ints) -> Records:
        """Return the `length`, `hop`, `staged` and `on_nvlink` of legs between pairs of GPUs."""
        legs, same_as = self._sample_legs(source, target)
        self._call(legs, np.array([0, len(legs)]), paths.MEASURE, 0)
        return legs[list(_MEASURES.names or ())].astype(_MEASURES).take(same_as)

    def probe(self, source: Ints, target: Ints) -> tuple[Floats, Ints]:
        """Return the latency and the `hop` of one path between each pair of GPUs. Every pair must have one."""
        legs, same_as = self._sample_legs(source, target)
        self._call(legs, np.array([0, len(legs)]), paths.HASH, _USUAL_LINKS * len(legs))
        self._check_reached(legs)
        return legs["latency"][same_as], legs["hop"][same_as]

    def _sample_legs(self, source: Ints, target: Ints) -> tuple[Records, Ints]:
        """Return legs that stand for some pairs, and each pair's leg. Between hosts, one stands for all its twins."""
        if len(source) < _WORTH_SAMPLING or self._exact:
            return make_legs(source, target), np.arange(len(source))
        gpus, per_host = self.cluster.gpus, self.cluster.gpus_per_host
        across = self._twin.take(source) * gpus + self._twin.take(target)
        chosen, same_as = exemplars(
            np.where(source // per_host == target // per_host, ~(source * gpus + target), across)
        )
        return make_legs(source[chosen], target[chosen]), same_as

    def no_path(self, source: int, target: int) -> SimfrontError:
        """Explain why two GPUs cannot reach each other."""
        islands = self.cluster.graph.islands()
        smaller = min((next(gpus for gpus in islands if gpu in gpus) for gpu in (source, target)), key=len)
        if source in smaller and target in smaller:
            cause = "every way between them passes through another GPU, and GPUs do not forward"
        else:
            cause = f"{plural(len(smaller), 'GPU')} ({spans(smaller)}) cut off from the rest"
        message = f"there is no path from GPU {source} to GPU {target}: {cause}"
        lines = [self.cluster.line] if self.cluster.line else []
        remedy = "add links that join them through switches"
        error = NoPathError(input_error("no-path", message, remedy, self.cluster.file, lines).diagnostics)
        error.source, error.target = source, target
        return error

    def _call(self, legs: Records, first_leg: Ints, mode: int, room: int) -> Loads:
        if self._cache is None:
            return self._find(legs, first_leg, mode, room)
        settings = self.cluster, len(self._tables.exits), mode, self._seed  # Merged tables have fewer exits.
        return Loads(*self._cache.get(settings, legs, first_leg, lambda: self._find(legs, first_leg, mode, room)))

    def _find(self, legs: Records, first_leg: Ints, mode: int, room: int) -> Loads:
        """`room` is a first guess at the number of entries in the result."""
        bundles = len(first_leg) - 1
        first_leg = np.ascontiguousarray(first_leg, np.int64)
        start = np.zeros(bundles + 1, np.int64)
        room = min(room, bundles * len(self._tables.load))
        link, load = np.empty(room, np.int32), np.empty(room)
        done = 0
        while True:
            done = paths.route(self._tables, legs, first_leg, mode, self._seed, done, start, link, load)
            if done == bundles:
                return Loads(start, link[: start[-1]].copy(), load[: start[-1]].copy())
            room = 4 * room + _USUAL_LINKS
            link, load = np.resize(link, room), np.resize(load, room)
