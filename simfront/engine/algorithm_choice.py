"""Times routed collectives on an idle network, and gives each its fastest algorithm."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints, totals_by
from simfront.collectives.base import Flows, Traffic, TrafficBySize
from simfront.engine.backends.base import Backend
from simfront.engine.congestion.base import Copies
from simfront.engine.isolated import run_together
from simfront.engine.prepared import Batch

_ROUNDING = 1e-12


@dataclass(slots=True, kw_only=True, eq=False)
class SplitFlows:
    """The flows of one algorithm on one communicator, split among its sync groups. Each list has an entry for each."""

    label: str
    planned: Flows
    whole: Flows  # the same, without what would keep the router alive in a result
    parts: list[Flows]
    kept: list[Ints]  # the flows of `whole` that are simulated
    owned: list[Ints]  # and all the flows that those stand for
    batches: list[Batch] = field(default_factory=list)

    def run(self, traffic: list[Traffic], idle: Backend) -> list[float]:
        """Return when each sync group ends, if all start at once."""
        return run_together(idle, [batch.number for batch in self.batches], traffic)


class OneSize(NamedTuple):
    """Collectives of one size on one communicator, and the algorithms that could run them."""

    collectives: list[Copies]
    options: list[tuple[SplitFlows, Traffic]]

    @property
    def splits(self) -> list[SplitFlows]:
        return [split for split, _ in self.options]

    def ceilings(self) -> Iterator[tuple[Flows, Floats | float]]:
        """Yield each sync group's flows under each algorithm, with the rates that they cannot exceed."""
        for split, whole in self.options:
            for part, own in zip(split.parts, map(whole.of_flows, split.kept, split.owned), strict=True):
                yield part, own.wire_bytes / own.shortest_s if own.shortest_s else math.inf

    def choose(self, idle: Backend) -> tuple[Flows, Traffic]:
        """Give the collectives the algorithm that ends first when all the sync groups run it at once, and return it."""
        trials = []
        for split, whole in self.options:
            traffic = list(map(whole.of_flows, split.kept, split.owned))
            trials.append((split.run(traffic, idle), split, traffic, whole))
        ends_s, split, traffic, whole = min(trials, key=lambda trial: max(trial[0]))
        for group, (batch, part, end_s) in enumerate(zip(split.batches, traffic, ends_s, strict=True)):
            _assign([self.collectives], group, batch, [part], [end_s])
        return split.planned, whole


class ManySizes(NamedTuple):
    """Collectives of many sizes on one communicator, whose algorithm is the same and is known."""

    collectives: list[list[Copies]]  # of each size
    split: SplitFlows
    traffic: TrafficBySize

    @property
    def splits(self) -> list[SplitFlows]:
        return [self.split]

    def ceilings(self) -> Iterator[tuple[Flows, Floats | float]]:
        """Yield each sync group's flows, with the rates that they exceed at no size."""
        for part, owned in zip(self.split.parts, self.split.owned, strict=True):
            yield part, part.share * (self.traffic.wire_sizes / self.traffic.shortest_for(owned)).max()

    def time(self, idle: Backend, capacity: Floats) -> None:
        """Time the collectives. Flows that all keep their pace end together, so only the other sizes are simulated."""
        split, whole = self.split, self.traffic
        traffic = list(map(whole.of_flows, split.kept, split.owned))  # [sync group][size]
        shortest_s = np.array(list(map(whole.shortest_for, split.owned)))
        ends_s = shortest_s + np.array([[whole.delay_s[kept].max()] for kept in split.kept])
        busy_s = whole.wire_sizes * _busiest_s_per_byte(split.parts, capacity)
        is_paced = (busy_s <= shortest_s.min(axis=0) * (1 + _ROUNDING)) & (split.whole.order is None)
        for at in np.flatnonzero(~is_paced).tolist():
            ends_s[:, at] = split.run([own[at] for own in traffic], idle)
        for group, (batch, own, own_ends_s) in enumerate(zip(split.batches, traffic, ends_s.tolist(), strict=True)):
            _assign(self.collectives, group, batch, own, own_ends_s)


def _busiest_s_per_byte(parts: list[Flows], capacity: Floats) -> float:
    link = np.concatenate([part.loads.link for part in parts])
    return float((totals_by(link, np.concatenate([part.payload(1.0) for part in parts])) / capacity[link]).max())


def _assign(by_size: list[list[Copies]], group: int, batch: Batch, traffic: list[Traffic], ends_s: list[float]) -> None:
    for collectives, own, end_s in zip(by_size, traffic, ends_s, strict=True):
        for copies in collectives:
            collective = copies[group]
            collective.batch, collective.traffic, collective.algorithm = batch, own, own.algorithm
            collective.isolated_s = end_s + collective.spec.delay_s
