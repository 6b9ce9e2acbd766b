"""Routes a pattern over the cluster's links, for the profiles whose connections keep their paths: `nccl`, `ideal`."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Unpack

import numpy as np
from cachetools import LRUCache

from simfront.arrays import Bools, Floats, Ints, Records, contents, offsets, owners
from simfront.cluster.model import Cluster
from simfront.cluster.routing.kernels import paths
from simfront.cluster.routing.relays import RelayedHops, relay
from simfront.cluster.routing.router import FIRST_PORT, Loads, Router, make_legs
from simfront.collectives import in_pieces, stepwise
from simfront.collectives.base import CollectiveRequest, Flows, Routing
from simfront.collectives.gateways import through_gateways
from simfront.collectives.patterns import Pattern
from simfront.diagnostics import Findings

_MOST_FORWARDERS = 16
_REMEMBERED = 8


class PatternRouter:
    """Routes patterns on one cluster, and remembers which assumptions it must report."""

    def __init__(self, cluster: Cluster, *, spray: bool = False, **routing: Unpack[Routing]) -> None:
        self.cluster, self._router = cluster, Router(cluster, **routing)
        self._policy = routing.get("policy")
        self.mode = paths.HASH_NETWORK if self._policy else paths.SPRAY if spray else self._router.mode
        self._seed, self._forwarded, self._used_gateways = routing["seed"], False, False
        # A stage's collectives often connect the same GPUs, as its reduce-scatter and its all-gather do.
        self._routes = LRUCache[Hashable, RoutedPattern](_REMEMBERED)
        self._probes = LRUCache[Hashable, tuple[Floats, Ints]](_REMEMBERED)

    def route(
        self,
        pattern: Pattern,
        request: CollectiveRequest,
        connections: int = 1,
        *,
        keep_to_rail: bool,
        timed: bool = True,
    ) -> "RoutedPattern":
        """Route a pattern with `connections` per hop or one per NIC port, whichever is more, times the queue pairs.

        Unless it is `timed`, a large one comes without its hops' latencies, which take time and memory.
        """
        pattern = through_gateways(pattern, request, self.cluster)
        self._used_gateways |= pattern.gateways is not None
        if self._policy or pattern.source.size > in_pieces.HOPS_AT_ONCE:
            return self._route(pattern, connections, keep_to_rail=keep_to_rail, timed=timed)
        if (key := contents(*pattern, connections, keep_to_rail)) not in self._routes:
            self._routes[key] = self._route(pattern, connections, keep_to_rail=keep_to_rail)
        return self._routes[key]

    def _route(self, pattern: Pattern, connections: int, *, keep_to_rail: bool, timed: bool = True) -> "RoutedPattern":
        per_host = self.cluster.gpus_per_host
        leaves_host = _leave_hosts(pattern, per_host)
        # One channel represents the connections that would all take the same links.
        copies = np.ones(len(leaves_host), np.int64)
        if self.mode != paths.SPRAY:
            connections = max(connections, int(self.cluster.host.ports.max()))
            connections *= self.cluster.transport.queue_pairs if self.cluster.transport else 1
            copies[leaves_host] = connections
        relayed, pieces = partial(self._relayed, self._router, keep_to_rail=keep_to_rail), None
        if (
            pattern.algorithm == "direct"
            and pattern.source.size > in_pieces.HOPS_AT_ONCE
            and self._router.adds_up(self.mode)
        ):
            route = partial(self._router.route_merged, mode=self.mode)
            beside = partial(self._relayed, self._router.measurer, keep_to_rail=keep_to_rail)
            pieces = in_pieces.route_in_pieces(
                pattern, copies, beside, route, gpus_per_host=per_host, timed=timed, report=self._router.report
            )
        pattern = pattern._replace(weight=pattern.weight * connections / copies).repeated(copies)
        if pieces:
            return RoutedPattern(pattern, partial(relayed, pattern), self._router, self.mode, pieces)
        hops = relayed(pattern)
        if hops.forwarders is not None:  # Split the channels that need forwarding among all the neighbours that can.
            copies = np.clip(hops.forwarders.reshape(pattern.source.shape).max(axis=1), 1, _MOST_FORWARDERS)
            pattern = pattern._replace(weight=pattern.weight / copies).repeated(copies)
            hops = relayed(pattern)
        return RoutedPattern(pattern, lambda: hops, self._router, self.mode)

    def probe(self, source: Ints, target: Ints) -> tuple[Floats, Ints]:
        """Return the latency of the cables between pairs of GPUs, and the farthest `Hop` on the way."""
        if (key := contents(source, target)) not in self._probes:
            self._probes[key] = self._probe(source, target)
        return self._probes[key]

    def _probe(self, source: Ints, target: Ints) -> tuple[Floats, Ints]:
        hops = relay(self._router, source.ravel(), target.ravel(), np.zeros(source.size, np.int64), keep_to_rail=True)
        (latency_s, hop), first = self._router.probe(hops.source, hops.target), hops.first_leg[:-1]
        latency_s, hop = np.add.reduceat(latency_s, first), np.maximum.reduceat(hop, first)
        return latency_s.reshape(source.shape), hop.reshape(source.shape)

    def report(self, findings: Findings) -> None:
        if self._router.asked_policy:
            findings.note("plugin", f"{self._policy} chose the path of each connection between hosts")
        elif self._policy:
            findings.note("no-effect", f"{self._policy} has no effect, since no traffic crosses the network")
        if self._router.forked and self.mode == paths.BALANCED:
            findings.note("balanced-paths", "each connection took the shortest path that its collective loaded least")
        elif self._router.forked:
            message = f"each connection was hashed onto one of its shortest paths, with seed {self._seed}"
            findings.note("hashed-paths", message, "try another --seed to see how much the draw matters")
        if self._forwarded:
            message = "some GPUs have no path of their own, so a neighbour in the host forwarded their traffic"
            findings.note("forwarded", message)
        if self._used_gateways:
            message = "GPUs that are far from every NIC reached the network through NVLink peers beside one, as in NCCL"
            findings.note("forwarded", message)

    def _relayed(self, router: Router, pattern: Pattern, *, keep_to_rail: bool) -> RelayedHops:
        turn = np.repeat(pattern.number, pattern.source.shape[1])
        source, target = pattern.source.ravel(), pattern.target.ravel()
        gateways = None if pattern.gateways is None else pattern.gateways.reshape(-1, 2)
        hops = relay(router, source, target, turn, gateways, keep_to_rail=keep_to_rail)
        self._forwarded |= hops.forwarders is not None
        return hops


def _leave_hosts(pattern: Pattern, gpus_per_host: int) -> Bools:
    """Return whether each channel has a hop between hosts. Of very many hops, the first few usually tell."""
    for hops in (in_pieces.HOPS_AT_ONCE, None):
        leaves = (pattern.source[:, :hops] // gpus_per_host != pattern.target[:, :hops] // gpus_per_host).any(axis=1)
        if leaves.all() or pattern.source.shape[1] <= in_pieces.HOPS_AT_ONCE:
            break
    return np.asarray(leaves)


class RoutedPattern:
    """A pattern with its link loads. `pipelined` has a flow per channel; `step_by_step`, one per hop and step."""

    def __init__(
        self,
        pattern: Pattern,
        relayed: Callable[[], RelayedHops],
        router: Router,
        mode: int,
        pieces: in_pieces.ChannelRoutes | None = None,
    ) -> None:
        """Route a pattern, unless that was done in `pieces`. Its legs take much memory, and so are not kept."""
        self.pattern, self._relayed, self._router, self._mode = pattern, relayed, router, mode
        loads, self.hop_latency_s = pieces or self._route_channels()  # per channel and hop: that of its cables
        self.pipelined = Flows(
            loads=loads,
            group=pattern.group,
            share=pattern.share,
            weight=pattern.weight,
            stand_in=router.stand_in(mode),
            legs=lambda: (self._route(np.arange(len(self._hops.source) + 1)), owners(self._channel_legs)),
        )

    @cached_property
    def step_by_step(self) -> Flows:
        pattern, lengths = self.pattern, self._router.measure(self._hops.source, self._hops.target)["length"]
        stepwise.check_size(pattern, max(len(self.pipelined.loads.link), int(lengths.sum())))
        start, link, load = self._route(self._hops.first_leg)
        stepwise.check_size(pattern, len(link))
        every_step = Loads(
            offsets(np.tile(np.diff(start), pattern.steps)), np.tile(link, pattern.steps), np.tile(load, pattern.steps)
        )
        return stepwise.expand(pattern, every_step, np.arange(pattern.source.size + 1), in_order=True)

    @cached_property
    def _hops(self) -> RelayedHops:
        return self._relayed()

    @property
    def _channel_legs(self) -> Ints:
        return self._hops.first_leg[:: self.pattern.source.shape[1]]

    def _legs(self) -> Records:
        pattern, hops = self.pattern, self._hops
        number = np.repeat(pattern.number, np.diff(self._channel_legs))
        load: Floats | float = 1.0
        if pattern.hop_load is not None:
            load = np.repeat(np.tile(pattern.hop_load, len(pattern.source)), np.diff(hops.first_leg))
        return make_legs(hops.source, hops.target, FIRST_PORT + number, number, load)

    def _route_channels(self) -> in_pieces.ChannelRoutes:
        legs = self._legs()
        loads = self._at_switches(self._router.route_merged(legs, self._channel_legs, self._mode))
        latency_s = np.add.reduceat(legs["latency"], self._hops.first_leg[:-1])
        return in_pieces.ChannelRoutes(loads, latency_s.reshape(self.pattern.source.shape))

    def _route(self, first_leg: Ints) -> Loads:
        return self._at_switches(self._router.route(self._legs(), first_leg, self._mode))

    def _at_switches(self, loads: Loads) -> Loads:
        if self.pattern.switch_loads is None:
            return loads
        graph = self._router.cluster.graph
        upward = graph.is_nvswitch[graph.link_target[loads.link]]
        return loads._replace(load=loads.load * np.where(upward, *self.pattern.switch_loads))
