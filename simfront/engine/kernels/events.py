"""The flow event loop. Rates are constant between events, and an event is a flow that starts or finishes."""

import numpy as np

from simfront.arrays import Floats, Ints, Records
from simfront.engine.kernels.heap import lowest, pop, put
from simfront.engine.kernels.sharing import solve
from simfront.engine.kernels.state import NOBODY
from simfront.jit import helper, kernel

# Events that differ by rounding alone share one solve.
_SAME_TIME = 1 + 1e-13
# Python gets control back this often, to notice Ctrl-C.
_ROUNDS_PER_CALL = 256


@kernel
def launch(
    flows: Records, events: Records, first: int, now: float, amount: Floats, delay: Floats, shortest_s: float
) -> float:
    """Arm the flows from `first` on, and return the time of the next event."""
    for at in range(len(amount)):
        flow = flows[first + at]
        flow["remaining"] = amount[at]
        flow["delay"] = delay[at]
        flow["limit"] = amount[at] / shortest_s if shortest_s > 0 else np.inf
        flow["awaited"] = flow["leaders"]
        if flow["leaders"] == 0:
            put(events, first + at, now + delay[at])
    return lowest(events)


@kernel
def advance(
    flows: Records,
    uses: Records,
    followers: Ints,
    links: Records,
    events: Records,
    levels: Records,
    queue: Ints,
    found: Ints,
    unfinished: Ints,
    finished: Ints,
    queued: int,
    now: float,
    until: float,
) -> tuple[int, float, float]:
    """Run events up to `until`, or up to the first moment at which a batch finishes.

    `queue[:queued]` are links whose capacity changed at `now`. Return how many batches finished (`finished` lists
    them), the time of the last event that ran, and the time of the next.
    """
    done = 0
    for _ in range(_ROUNDS_PER_CALL):
        if queued == 0:
            if done or lowest(events) > until or lowest(events) == np.inf:
                break
            now = lowest(events)
        while lowest(events) <= now * _SAME_TIME:
            index = pop(events)
            flow = flows[index]
            queued = _toggle(flows, uses, links, index, queue, queued)
            if flow["moving"]:
                flow["since"] = now
                flow["rate"] = 0.0
                put(events, index, np.inf if flow["remaining"] > 0 else now)
                continue
            for follower in followers[flow["first_follower"] : flow["end_follower"]]:
                flows[follower]["awaited"] -= 1
                if flows[follower]["awaited"] == 0:
                    put(events, follower, now + flows[follower]["delay"])
            unfinished[flow["batch"]] -= 1
            if unfinished[flow["batch"]] == 0:
                finished[done] = flow["batch"]
                done += 1
        _retime(flows, events, found[: solve(flows, uses, links, levels, queue, queued, found)], now)
        queued = 0
    return done, now, lowest(events)


@helper
def _toggle(flows: Records, uses: Records, links: Records, index: int, queue: Ints, queued: int) -> int:
    """Put a flow on its links or take it off them, and queue those links for the solver."""
    flow = flows[index]
    flow["moving"] = not flow["moving"]
    for at in range(flow["first_use"], flow["end_use"]):
        use = uses[at]
        link = links[use["link"]]
        if flow["moving"]:
            use["previous"] = NOBODY
            use["next"] = link["head"]
            if link["head"] != NOBODY:
                uses[link["head"]]["previous"] = at
            link["head"] = at
            link["users"] += 1
        else:
            if use["previous"] == NOBODY:
                link["head"] = use["next"]
            else:
                uses[use["previous"]]["next"] = use["next"]
            if use["next"] != NOBODY:
                uses[use["next"]]["previous"] = use["previous"]
            link["users"] -= 1
        if link["users"] and not link["queued"]:
            link["queued"] = True
            queue[queued] = use["link"]
            queued += 1
    return queued


@helper
def _retime(flows: Records, events: Records, solved: Ints, now: float) -> None:
    for index in solved:
        flow = flows[index]
        if flow["share"] != flow["rate"]:
            flow["remaining"] = max(flow["remaining"] - flow["rate"] * (now - flow["since"]), 0.0)
            flow["since"] = now
            flow["rate"] = flow["share"]
            put(events, index, now + flow["remaining"] / flow["rate"] if flow["rate"] > 0 else np.inf)
