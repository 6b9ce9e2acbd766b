"""Collectives as the runtime sees them: what a driver asks for, and what it gets back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints
from simfront.cluster.routing.router import Loads
from simfront.collectives.base import Flows, Traffic
from simfront.ops import Group, Op
from simfront.workload.program.spread import Spread

FREE, SMALL = "none", "fixed latency"  # the algorithms of collectives that make no flows


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Communicator:
    """One process group, or several of the same size that are routed together, such as all TP groups of a stage."""

    members: Ints  # a row of GPUs for each process group; for point-to-point, a sender and a receiver
    ranks: Ints  # the same members, as ranks of their job
    category: Group  # the kind of parallelism that it serves
    sync_groups: Sequence[Ints]  # the rows of `members`, split into the sets that start their calls together
    spread: Spread | None = None  # who sends what share to whom, where the members do not all send the same
    parent: Ints | None = None  # for point-to-point: the GPUs of the larger communicator that it runs in, if any
    job: int = 0


@dataclass(slots=True, eq=False)
class CollectiveSpec:
    """A collective that a driver is going to call.

    Specs with the same communicator and operation share their flows, so one sync group runs only one at a time.
    """

    name: str
    op: Op
    communicator: Communicator
    size_bytes: int
    delay_s: float = 0.0  # added to the end of each call
    calls: int = 1  # in an iteration
    tag: int | None = None  # the driver's own number for it
    uneven_calls: float | None = None  # the mean that `calls` is rounded from, if a trace's steps differ

    @property
    def mean_calls(self) -> float:
        return self.uneven_calls or self.calls

    @property
    def label(self) -> str:
        groups, ranks = self.communicator.members.shape
        return f"{self.op} in the {self.communicator.category} groups" if groups > 1 else f"{self.op} of {ranks:,} GPUs"


class Batch(NamedTuple):
    """The flows that the back end runs for one sync group."""

    number: int  # in the back end
    flows: Flows  # on all their links
    loads: Loads  # only on the links that the back end was told of
    whole: Flows  # those of all the communicator's sync groups


@dataclass(slots=True, eq=False)
class PreparedCollective:
    """A collective that is routed and timed once, and then started at each call.

    It covers one sync group of its communicator: the process groups that start their calls together.
    """

    number: int  # in the runtime and in its event log
    spec: CollectiveSpec
    groups: Ints  # the rows of the communicator that are in this sync group
    algorithm: str = FREE
    isolated_s: float = 0.0  # the time of a call that meets no other traffic, with its delay
    batch: Batch | None = None  # None if it makes no flows
    traffic: Traffic | None = None  # the bytes and delays of the batch's flows
    blocked: tuple[int, str] | None = None  # if a fault would hang it: a row of the communicator, and the cause


def link_bytes(calls: Mapping[PreparedCollective, float], links: int) -> Floats:
    """Return the payload that so many calls of some collectives put on each link."""
    buffers: defaultdict[Flows, float] = defaultdict(float)
    for collective, count in calls.items():
        if collective.batch:
            share = len(collective.groups) / len(collective.spec.communicator.members)
            buffers[collective.batch.whole] += count * share * collective.spec.size_bytes
    total = np.zeros(links)
    for flows, size in buffers.items():
        if flows.stand_in is None:  # This is quicker where the flows use few of the links.
            np.add.at(total, flows.loads.link, flows.payload(size))
        else:
            total += flows.link_bytes(size, links)
    return total
