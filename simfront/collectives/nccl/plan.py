"""Chooses among NCCL's algorithms and protocols for each size, and hands the fastest to the engine."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints, totals_by
from simfront.collectives.base import CollectiveRequest, Flows, Traffic, TrafficBySize
from simfront.collectives.nccl.base import Algorithm
from simfront.collectives.nccl.curve import TimeCurve
from simfront.collectives.nccl.tuning import Tuning
from simfront.collectives.routed import PatternRouter, RoutedPattern

_TIMES_AT_ONCE = 2**18  # sizes times groups


class Choice(NamedTuple):
    """An algorithm with a protocol, and all that is known of its time before it is routed."""

    algorithm: Algorithm
    protocol: str
    curve: TimeCurve
    least_busy: Floats  # a lower bound on `Candidate.busy`


class Candidate:
    """An algorithm that may be chosen, and is routed only on demand."""

    def __init__(self, choice: Choice, request: CollectiveRequest, router: PatternRouter, medium: Ints) -> None:
        self._algorithm, self._least_busy = choice.algorithm, choice.least_busy
        self._request, self._router, self._medium = request, router, medium

    @cached_property
    def routed(self) -> RoutedPattern:
        pattern, connections = self._algorithm.pattern_for(self._request), self._algorithm.connections
        return self._router.route(pattern, self._request, connections, keep_to_rail=True, timed=False)

    @cached_property
    def busy(self) -> Floats:
        """As `TimeCurve.link_s_per_byte` defines it: on the real routes, with all groups running at once."""
        flows, rate = self.routed.pipelined, self._router.cluster.graph.link_rate
        busy, link = self._least_busy.copy(), flows.loads.link.astype(np.intp)
        slot = self._medium[link].astype(np.int64) * busy.shape[1] + flows.group.repeat(np.diff(flows.loads.start))
        np.maximum.at(busy.ravel(), slot, totals_by(link, flows.payload(1.0)) / rate[link])
        return busy


class NcclPlan:
    """The candidate algorithms of one collective. Flows are paced to the modelled time; only contention adds to it."""

    def __init__(
        self,
        request: CollectiveRequest,
        choices: list[Choice],
        router: PatternRouter,
        medium: Ints,
        tuning: Tuning,
        *,
        stepwise: bool,
    ) -> None:
        self._choices, self._medium, self._tuning, self._stepwise = choices, medium, tuning, stepwise
        self._groups, self._link_rate = len(request.members), router.cluster.graph.link_rate
        self._candidates = {each.algorithm: Candidate(each, request, router, medium) for each in choices}

    @cached_property
    def latency_s(self) -> float:
        return float(self._lower_bounds_s(np.zeros(1)).min())

    @property
    def flows(self) -> Flows:
        return self._flows(self._choices[0])

    def options(self, size_bytes: int) -> list[Traffic]:
        return list(next(self.fastest([size_bytes])))

    def fastest(self, sizes: Sequence[int]) -> Iterator[TrafficBySize]:
        """Yield the traffic of each size's fastest algorithm."""
        at_once = max(_TIMES_AT_ONCE // self._groups, 1)
        for first in range(0, len(sizes), at_once):
            some = np.array(sizes[first : first + at_once], np.float64)
            best, times_s = self._choose(some)
            changes = (np.flatnonzero(best[1:] != best[:-1]) + 1).tolist()
            for start, end in pairwise([0, *changes, len(some)]):
                yield self._traffic(self._choices[best[start]], some[start:end], times_s[start:end])

    def retuned_s(self, sizes: Floats, tuning: Tuning) -> Floats:
        """Return each size's time on an idle network under other constants. This routes every algorithm."""
        times_s = [
            algorithm.curve(protocol, tuning).time_s(sizes[:, None], self._candidates[algorithm].busy).max(axis=1)
            for algorithm, protocol, *_ in self._choices
        ]
        return np.asarray(np.min(times_s, axis=0))

    def _lower_bounds_s(self, sizes: Floats) -> Floats:
        """Return a bound for each choice and size, which needs no routes."""
        return np.array([each.curve.time_s(sizes[:, None], each.least_busy).max(axis=1) for each in self._choices])

    def _flows(self, choice: Choice) -> Flows:
        routed = self._candidates[choice.algorithm].routed
        return routed.step_by_step if self._stepwise else routed.pipelined

    def _choose(self, sizes: Floats) -> tuple[Ints, Floats]:
        """Return each size's fastest choice, and its time in each group. Only those that could win are routed."""
        bounds_s, best = self._lower_bounds_s(sizes), np.zeros(len(sizes), np.int64)
        times_s = np.full((len(sizes), self._groups), np.inf, order="F")
        while (is_open := (bounds_s < (best_s := times_s.max(axis=1))).any(axis=0)).any():
            at = int(bounds_s[:, is_open.argmax()].argmin())
            algorithm, _, curve, _ = self._choices[at]
            routed_s = curve.time_s(sizes[:, None], self._candidates[algorithm].busy)
            wins = routed_s.max(axis=1) < best_s
            best[wins], bounds_s[at] = at, np.inf
            np.copyto(times_s, routed_s, where=wins[:, None])
        return best, times_s

    def _traffic(self, choice: Choice, sizes: Floats, times_s: Floats) -> TrafficBySize:
        (algorithm, protocol, curve, _), candidate = choice, self._candidates[choice.algorithm]
        flows, steps = self._flows(choice), candidate.routed.pattern.steps if self._stepwise else 1
        name, fixed_s = f"{algorithm.name}/{protocol}", float(curve.fixed_s.min())
        slowest, moving_s = times_s.argmax(axis=1), times_s.max(axis=1) - fixed_s
        by_channels, by_links = curve.channel_s_per_byte[slowest], curve.link_s_per_byte(candidate.busy)[slowest]
        is_held = (by_channels > by_links) & (sizes * by_channels > times_s.max(axis=1) / 2)
        limits = zip(is_held.tolist(), by_channels.tolist(), by_links.tolist(), strict=True)
        return TrafficBySize(
            algorithm=name,
            flows=flows,
            wire_sizes=sizes / self._tuning.protocols[protocol].payload_share,
            delay_s=np.full(len(flows.share), fixed_s / steps),
            shortest_s=moving_s / steps,
            pace=(times_s - fixed_s) / moving_s[:, None],
            held_by=[_held_by_channels(name, channels, links) if held else "" for held, channels, links in limits],
            payload_rates=partial(_payload_rates, self._link_rate, self._medium, curve.overhead),
        )


@lru_cache
def _held_by_channels(algorithm: str, channel_s_per_byte: float, link_s_per_byte: float) -> str:
    return (
        f"the GPUs' channels for {algorithm} hold algbw to {1e-9 / channel_s_per_byte:.4g} GB/s, "
        f"where the links would allow {1e-9 / link_s_per_byte:.4g}"
    )


def _payload_rates(link_rate: Floats, medium: Ints, overhead: Floats) -> Floats:
    return link_rate / overhead[medium]
