"""SimAI's rings and all-to-all, in which every flow is a new connection with a path of its own.

A chunk goes round a ring without waiting for other chunks, so a collective lasts as long as its slowest chunk or its
busiest link, whichever is longer. Both are worked out from the paths that SimAI's hash gives each step.
"""

from functools import cached_property

import numpy as np

from simfront.arrays import Floats, Ints, Records, owners
from simfront.cluster import paths
from simfront.cluster.relays import Relayed
from simfront.cluster.routing import FIRST_PORT, Loads, Router, make_legs
from simfront.collectives import stepwise
from simfront.collectives.packets import REDUCTION_S, Packets, forwarding_s_per_byte
from simfront.collectives.patterns import Pattern, chain_sums
from simfront.collectives.traffic import Flows, Request, Traffic
from simfront.workload.rows import Op

# Steps are drawn one by one up to these bounds; the spread of the others is inferred from them.
_MOST_DRAWS = 128
_MOST_CALLS = 16
_MOST_LEGS = 2**19


class RehashedPlan:
    def __init__(
        self,
        request: Request,
        pattern: Pattern,
        hops: Relayed,
        router: Router,
        packets: Packets,
        capacity: Floats,
        *,
        step_by_step: bool,
    ) -> None:
        self._pattern, self._hops, self._router, self._packets, self._capacity = (
            pattern,
            hops,
            router,
            packets,
            capacity,
        )
        self._step_by_step = step_by_step
        self._channel = owners(hops.first_leg) // pattern.source.shape[1]  # per leg
        self._reduction_s = REDUCTION_S * (1 - 1 / pattern.steps) if request.op is Op.REDUCESCATTER else 0.0
        legs, routes = self._draw(1)
        self._forks = bool(legs["forks"].any())
        self._calls = request.calls
        fixed_s = self._per_hop(packets.fixed_s(legs) + self._reduction_s)
        forwarding = self._per_hop(forwarding_s_per_byte(routes, capacity))
        self._hop_fixed_s, self._hop_forwarding = float(fixed_s.max()), float(forwarding.max())
        self._chain_forwarding = float(chain_sums(forwarding, pattern.steps).max())
        self.latency_s = float(chain_sums(fixed_s, pattern.steps).max())

    @cached_property
    def flows(self) -> Flows:
        pattern = self._pattern
        if self._step_by_step:
            return stepwise.expand(pattern, self._every_step[1], self._hops.first_leg, in_order=False)
        return Flows(loads=self._sample[0], group=pattern.group, share=pattern.share, weight=pattern.weight)

    def options(self, size_bytes: int) -> list[Traffic]:
        pattern, packets = self._pattern, self._packets
        flow_bytes = size_bytes * float(pattern.share.min()) / pattern.steps
        packet_bytes = min(packets.wire_bytes(flow_bytes), packets.full_bytes)
        buffer_bytes = size_bytes * packets.wire_bytes(flow_bytes) / flow_bytes
        wire_bytes = self.flows.share * buffer_bytes
        if self._step_by_step:
            legs, routes = self._every_step
            forwarding_s = packet_bytes * forwarding_s_per_byte(routes, self._capacity)
            return [Traffic(pattern.algorithm, wire_bytes, packets.fixed_s(legs) + self._reduction_s + forwarding_s)]
        _, link_s_per_byte, chunk_s_per_byte = self._sample
        first_s = self._hop_fixed_s + packet_bytes * self._hop_forwarding
        chunk_s = self.latency_s + packet_bytes * self._chain_forwarding + buffer_bytes * chunk_s_per_byte
        moving_s = float(np.maximum(buffer_bytes * link_s_per_byte, chunk_s - first_s).mean())
        return [Traffic(pattern.algorithm, wire_bytes, np.full(len(wire_bytes), first_s), moving_s)]

    def _per_hop(self, per_leg: Floats) -> Floats:
        summed = np.add.reduceat(per_leg, self._hops.first_leg[:-1], axis=-1)
        return summed.reshape(*per_leg.shape[:-1], *self._pattern.source.shape)

    def _draw(self, steps: int) -> tuple[Records, Loads]:
        """Route every leg in each of the first steps. A pair of GPUs takes the next source port for each flow."""
        hops = self._hops
        _, pair, uses = np.unique(hops.source * 2**32 + hops.target, return_inverse=True, return_counts=True)
        order = np.argsort(pair, kind="stable")
        turn = np.empty(len(pair), np.int64)
        turn[order] = np.arange(len(pair)) - np.searchsorted(pair[order], pair[order])
        port = FIRST_PORT + np.arange(steps)[:, None] * uses[pair] + turn
        legs = make_legs(np.tile(hops.source, steps), np.tile(hops.target, steps), port.ravel() % 2**16)
        return legs, self._router.route(legs, np.arange(len(legs) + 1), paths.HASH)

    @cached_property
    def _every_step(self) -> tuple[Records, Loads]:
        stepwise.check_size(self._pattern, int(self._draw(1)[0]["length"].sum()))
        return self._draw(self._pattern.steps)

    @cached_property
    def _sample(self) -> tuple[Loads, Floats, Floats]:
        """Each channel's mean loads and, per call drawn, the busiest link's and slowest chunk's seconds per byte."""
        pattern, legs = self._pattern, len(self._channel)
        budget = max(min(_MOST_DRAWS, _MOST_LEGS // legs), 4) if self._forks else 1
        span = min(pattern.steps, budget)
        calls = min(self._calls, budget // span, _MOST_CALLS)
        # The sum of `steps` independent draws strays from its mean sqrt(steps / span) times as far as that of `span`.
        trust = (span / pattern.steps) ** 0.5 if self._forks else 1.0
        routes = self._draw(calls * span)[1]
        draw, leg = np.divmod(owners(routes.start), legs)
        channel, link, load = self._channel[leg], routes.link, np.full(len(leg), trust / (calls * span))

        used, slot = np.unique(link, return_inverse=True)
        slot += draw * len(used)
        busy = np.bincount(slot, pattern.share[channel] / self._capacity[link], calls * span * len(used))
        leg_s = np.maximum.reduceat(busy[slot], routes.start[:-1]).reshape(calls, span, legs) / pattern.steps
        link_s = np.zeros((calls, len(self._capacity)))
        link_s[:, used] = trust * busy.reshape(calls, span, -1).mean(axis=1)
        if trust < 1:
            first_leg = self._hops.first_leg[:: pattern.source.shape[1]]
            mean = self._router.route(make_legs(self._hops.source, self._hops.target), first_leg, paths.EVEN)
            mean_channel, mean_load = owners(mean.start), (1 - trust) * mean.load
            link_s += np.bincount(mean.link, mean_load * pattern.share[mean_channel], link_s.shape[1]) / self._capacity
            channel, link = np.concatenate([channel, mean_channel]), np.concatenate([link, mean.link])
            load = np.concatenate([load, mean_load])
        chunk_s = np.array([_slowest_chunk(hop_s, pattern.steps) for hop_s in self._per_hop(leg_s)])
        return _merged(channel, link, load, len(self._capacity)), link_s.max(axis=1), chunk_s


def _slowest_chunk(hop_s: Floats, steps: int) -> float:
    """`hop_s[step, channel, hop]` covers the first steps. The chunk that starts at hop h is at h + s in step s."""
    mean_s = hop_s.mean(axis=0)
    luck_s = sum(np.roll(step_s - mean_s, -step, axis=1) for step, step_s in enumerate(hop_s))
    return float((chain_sums(mean_s, steps) + (steps / len(hop_s)) ** 0.5 * luck_s).max())


def _merged(channel: Ints, link: Ints, load: Floats, links: int) -> Loads:
    keys, entry = np.unique(channel * links + link, return_inverse=True)
    start = np.searchsorted(keys, np.arange(channel.max() + 2) * links)
    return Loads(start, keys % links, np.bincount(entry, load).astype(np.float64, copy=False))
