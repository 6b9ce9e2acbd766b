"""The flow-level back end. It owns the arrays that the compiled kernels work on."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from simfront.arrays import Floats, Ints, Records, aligned_zeros, grown, owners
from simfront.engine.backends.maxmin.kernels.event_loop import advance, launch
from simfront.engine.backends.maxmin.kernels.state import FIFO, FLOW, HEAP, IDLE, LINK, NONE, USE
from simfront.jit import entry_point, warm_up

_FLOAT = np.dtype(np.float64)
_USUAL_FLOWS = 2048  # Memory is taken only as it is written to, but growing an array writes to all of it.


class MaxMinNetwork:
    """A `Backend` in which flows share links by weighted max-min fairness, with no queues.

    >>> network = MaxMinNetwork(np.array([10.0]))
    >>> both = network.add(np.array([0, 1, 2]), np.array([0, 0]), np.ones(2), np.ones(2))
    >>> network.start(both, 0.0, amount=np.array([10.0, 30.0]), delay_s=np.zeros(2))
    >>> network.advance(math.inf), network.now_s
    ([0], 4.0)
    """

    can_fold_flows: ClassVar[bool] = True
    can_drop_links: ClassVar[bool] = True
    can_skip_calls: ClassVar[bool] = True

    # The kernels, with their arrays filled in by `add`.
    _launch: Callable[[int, float, Floats, Floats, float], float]
    _advance: Callable[[int, float, float], tuple[int, float, float]]

    def __init__(self, capacity: Floats) -> None:
        self.now_s = 0.0
        self.next_s = math.inf
        # The kernels number the links as they come into use, so that those of one flow lie together in memory.
        self._capacity, self._number, self._link_count = capacity, np.full(len(capacity), NONE, np.int32), 0
        self._links = aligned_zeros(len(capacity), LINK)
        self._flows = np.zeros(0, FLOW)
        self._uses = np.zeros(0, USE)
        # Unsigned indices spare the kernels a test for negative ones.
        self._followers: Records = np.zeros(0, np.uint32)
        self._changed_flows: Records = np.zeros(0, np.uint32)
        self._events = aligned_zeros(len(capacity) + _USUAL_FLOWS, HEAP)
        self._dirty_links = aligned_zeros(len(self._events), HEAP)
        self._fifo = np.array([(math.inf, NONE, NONE)], FIFO)
        # Python reads these two at every call, and a memoryview is several times as quick for that as an array.
        self._unfinished = self._finished = np.zeros(0, np.int32).data
        self._first_flow = [0]
        self._use_count = 0
        self._follower_count = 0

    def add(self, start: Ints, link: Ints, load: Floats, weight: Floats, order: Ints | None = None) -> int:
        order = np.zeros((0, 2), np.int64) if order is None else order[np.argsort(order[:, 0], kind="stable")]
        batch, first, count = len(self._first_flow) - 1, self._first_flow[-1], len(weight)
        end, end_use, end_follower = first + count, self._use_count + len(link), self._follower_count + len(order)
        self._flows = grown(self._flows, end)
        self._changed_flows = grown(self._changed_flows, end)
        self._events = grown(self._events, len(self._links) + end + 2)
        self._dirty_links = grown(self._dirty_links, len(self._links) + end + 2)
        self._uses = grown(self._uses, end_use)
        self._followers = grown(self._followers, end_follower)
        self._unfinished = grown(np.asarray(self._unfinished), batch + 1).data
        self._finished = grown(np.asarray(self._finished), batch + 1).data

        flows, uses = self._flows[first:end], self._uses[self._use_count : end_use]
        follower_start = self._follower_count + np.searchsorted(order[:, 0], np.arange(count + 1))
        flows["weight"], flows["batch"], flows["bottleneck"] = weight, batch, IDLE
        flows["first_use"], flows["end_use"] = self._use_count + start[:-1], self._use_count + start[1:]
        flows["first_follower"], flows["end_follower"] = follower_start[:-1], follower_start[1:]
        flows["leaders"] = np.bincount(order[:, 1], minlength=count)
        owner = owners(start)
        uses["flow"], uses["link"], uses["weight"] = first + owner, self._numbers(link), load * weight[owner]
        self._followers[self._follower_count : end_follower] = first + order[:, 1]
        self._first_flow.append(end)
        self._use_count, self._follower_count = end_use, end_follower
        self._bind()
        return batch

    def start(self, batch: int, now_s: float, amount: Floats, delay_s: Floats, shortest_s: float = 0.0) -> None:
        first, count = self._first_flow[batch], len(amount)
        if self._unfinished[batch] or not count == len(delay_s) == self._first_flow[batch + 1] - first:
            raise ValueError(f"batch {batch} is still running, or has another number of flows")
        self._unfinished[batch] = count
        amount, delay_s = np.ascontiguousarray(amount, _FLOAT), np.ascontiguousarray(delay_s, _FLOAT)
        if (next_s := self._launch(first, now_s, amount, delay_s, shortest_s)) < self.next_s:
            self.next_s = next_s

    def advance(self, until_s: float) -> list[int]:
        while self.next_s <= until_s and self.next_s < math.inf:
            count, self.now_s, self.next_s = self._advance(NONE, self.now_s, until_s)
            if count:
                return self._finished[:count].tolist()
        return []

    def set_capacity(self, link: int, capacity: float, now_s: float) -> list[int]:
        """Change a link at a time up to which the network has advanced. Return the batches that finish just then."""
        link = int(self._numbers(np.array([link]))[0])
        self._links[link]["capacity"] = self._links[link]["dirty_above"] = capacity
        self.now_s = now_s
        if not len(self._flows):
            return []
        count, self.now_s, self.next_s = self._advance(link, now_s, now_s)
        return self._finished[:count].tolist()

    def rates(self, batch: int) -> Floats:
        """Return the present rate of each flow of a batch."""
        flows = self._of(batch)
        pace = np.where(flows["virtual"], self._bottlenecks(flows)["pace"], 1.0)
        rates: Floats = flows["level"] * pace * flows["weight"]
        return rates

    def unmoved(self, batch: int, now_s: float) -> Floats:
        flows = self._of(batch)
        bottlenecks = self._bottlenecks(flows)
        clock_s = np.where(flows["virtual"], bottlenecks["origin"] + bottlenecks["pace"] * now_s, now_s)
        left: Floats = np.maximum(flows["work"] - flows["level"] * (clock_s - flows["since"]), 0) * flows["weight"]
        return left

    def times_s(self, batch: int) -> tuple[Floats, Floats]:
        flows = self._of(batch)
        return flows["start"].copy(), flows["since"].copy()

    def _numbers(self, link: Ints) -> Ints:
        """Return the kernels' numbers for some links, and set up those that are new."""
        if len(new := link[self._number[link] == NONE]):
            place = np.arange(len(new), dtype=np.int32)
            self._number[new] = place
            new = new[self._number[new] == place]  # one of each
            first, self._link_count = self._link_count, self._link_count + len(new)
            self._number[new] = first + place[: len(new)]
            links = self._links[first : self._link_count]
            links["capacity"] = links["dirty_above"] = self._capacity[new]
            links["head"], links["level"], links["pace"] = NONE, math.inf, 1.0
        return self._number.take(link)

    def _of(self, batch: int) -> Records:
        return self._flows[self._first_flow[batch] : self._first_flow[batch + 1]]

    def _bottlenecks(self, flows: Records) -> Records:
        return self._links.take(flows["bottleneck"], mode="clip")

    def _bind(self) -> None:
        some, armed = np.zeros(1), (self._flows, self._events, self._fifo, len(self._links))
        self._launch = partial(entry_point(launch, *armed, 0, 0.0, some, some, 0.0), *armed)
        arrays = (
            *(self._flows, self._uses, self._followers, self._links, self._events, self._dirty_links),
            *(self._fifo, self._changed_flows, np.asarray(self._unfinished), np.asarray(self._finished)),
        )
        self._advance = partial(entry_point(advance, *arrays, 0, 0.0, 0.0), *arrays)


@warm_up
def _compile_kernels() -> None:
    MaxMinNetwork(np.ones(1)).add(np.arange(2), np.zeros(1, np.int64), np.ones(1), np.ones(1))
