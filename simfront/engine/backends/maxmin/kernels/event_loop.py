"""The flow event loop. Rates are constant between events, and an event is a flow that starts or ends."""

import numpy as np

from simfront.arrays import Floats, Ints, Records
from simfront.engine.backends.maxmin.kernels.event_queue import next_time, plan_start, take
from simfront.engine.backends.maxmin.kernels.heap import put
from simfront.engine.backends.maxmin.kernels.levels import mark_dirty, overfull_at, push, set_level
from simfront.engine.backends.maxmin.kernels.sharing import solve
from simfront.engine.backends.maxmin.kernels.state import AT_CEILING, IDLE, NONE
from simfront.jit import bare_kernel, inline, prefetch, wide

# Events that differ by rounding alone share one solve.
_SAME_TIME = 1 + 1e-13
# Python gets control back this often, to notice Ctrl-C.
_ROUNDS_PER_CALL = 256


@bare_kernel
def launch(
    flows: Records,
    events: Records,
    fifos: Records,
    links: int,
    offset: int,
    now: float,
    amount: Floats,
    delay: Floats,
    shortest: float,
) -> float:
    """Schedule the starts of the flows from `offset` on, and return the time of the next event."""
    for at in range(len(amount)):
        flow = flows[offset + at]
        flow["work"] = amount[at] / flow["weight"]
        flow["ceiling"] = flow["work"] / shortest if shortest > 0 else np.inf
        flow["start"] = delay[at]
        flow["awaited"] = flow["leaders"]
        if flow["leaders"] == 0:
            plan_start(flows, events, fifos[0], links, offset + at, now + delay[at])
    return next_time(events, fifos[0])


@bare_kernel
def advance(
    flows: Records,
    uses: Records,
    followers: Ints,
    links: Records,
    events: Records,
    dirty_links: Records,
    fifos: Records,
    changed_flows: Ints,
    unfinished: Ints,
    finished: Ints,
    changed: int,
    now: float,
    until: float,
) -> tuple[int, float, float]:
    """Run events up to `until`, or up to the first moment at which a batch finishes.

    `changed` is a link whose capacity changed at `now`, or NONE. Return how many batches finished (`finished` lists
    them), the time of the last event that ran, and the time of the next.
    """
    done, fifo = 0, fifos[0]
    if changed != NONE:
        mark_dirty(links[changed], dirty_links, changed, 0.0)
    for _ in range(_ROUNDS_PER_CALL):
        if not dirty_links[0]["item"]:
            if done or next_time(events, fifo) > until or next_time(events, fifo) == np.inf:
                break
            now = next_time(events, fifo)
        # `changed_flows` lists the flows that start now from its front, and those that end now from its back.
        started = 0
        while next_time(events, fifo) <= now * _SAME_TIME:
            item, ended = take(flows, events, fifo, len(links)), len(changed_flows)
            if item < len(links):
                link = links[item]
                at, latest = link["head"], link["origin"] + (link["pace"] - 1) * now + now * _SAME_TIME
                while at >= 0:
                    flow = flows[uses[at]["flow"]]
                    if flow["bottleneck"] == item and flow["due"] <= latest:
                        ended -= 1
                        changed_flows[ended] = uses[at]["flow"]
                    elif flow["virtual"]:
                        break
                    at = uses[at]["next"]
            elif flows[item - len(links)]["bottleneck"] == IDLE and _begin(flows[item - len(links)], uses, links, now):
                changed_flows[started] = item - len(links)
                started += 1
            else:
                ended -= 1
                changed_flows[ended] = item - len(links)
            for slot in range(ended, len(changed_flows)):
                flow = flows[changed_flows[slot]]
                _end(flow, uses, links, dirty_links, now)
                for at in range(flow["first_follower"], flow["end_follower"]):
                    follower = flows[followers[at]]
                    follower["awaited"] -= 1
                    if follower["awaited"] == 0:
                        plan_start(flows, events, fifo, len(links), followers[at], now + follower["start"])
                        prefetch(uses, follower["first_use"])
                unfinished[flow["batch"]] -= 1
                if unfinished[flow["batch"]] == 0:
                    finished[done] = flow["batch"]
                    done += 1
        for slot in range(started):
            flow = flows[changed_flows[slot]]
            _take_share(flow, uses, links, events, dirty_links, now)
            for at in range(flow["first_follower"], flow["end_follower"]):
                prefetch(flows, followers[at])
            if flow["bottleneck"] == AT_CEILING:
                put(events, len(links) + changed_flows[slot], flow["due"])
        solve(flows, uses, links, events, dirty_links, now)
    return done, now, next_time(events, fifo)


@inline
def _begin(flow: Records, uses: Records, links: Records, now: float) -> bool:
    """Put a flow on its links, if it has anything to move."""
    flow["start"] = flow["since"] = now
    if flow["work"] <= 0:
        return False
    for at in range(flow["first_use"], flow["end_use"]):
        link = links[uses[at]["link"]]
        push(uses, link, at)
        link["weight"] += uses[at]["weight"]
        link["quiet_solves"] = min(link["quiet_solves"], 0)
    return True


@inline
def _take_share(
    flow: Records, uses: Records, links: Records, events: Records, dirty_links: Records, now: float
) -> None:
    """Give a new flow the level that equal shares of its links would. It gets no less, and often no more."""
    level, bottleneck = float(flow["ceiling"]), wide(AT_CEILING)
    for at in range(flow["first_use"], flow["end_use"]):
        link = links[uses[at]["link"]]
        share = link["capacity"] / max(link["weight"], uses[at]["weight"])
        if share < level:
            level, bottleneck = share, uses[at]["link"]
    flow["bottleneck"] = bottleneck
    set_level(flow, uses, links, dirty_links, level, level, now)
    if bottleneck >= 0:
        link = links[bottleneck]
        link["level"] = min(link["level"], level)
        if uses[link["head"]]["next"] < 0 and link["dirty_above"] < np.inf:  # With one flow, there is nothing to solve.
            link["dirty_above"] = -np.inf
            put(events, bottleneck, float(flow["due"]))
        else:
            mark_dirty(link, dirty_links, bottleneck, link["level"])


@inline
def _end(flow: Records, uses: Records, links: Records, dirty_links: Records, now: float) -> None:
    for at in range(flow["first_use"], flow["first_use"] if flow["bottleneck"] == IDLE else flow["end_use"]):
        use = uses[at]
        link = links[use["link"]]
        if use["previous"] >= 0:
            uses[use["previous"]]["next"] = use["next"]
        else:
            link["head"] = use["next"]
        if use["next"] >= 0:
            uses[use["next"]]["previous"] = use["previous"]
        if link["head"] >= 0:
            link["weight"] -= use["weight"]
            link["used"] -= use["weight"] * flow["level"]
            if link["dirty_above"] == -np.inf:
                mark_dirty(link, dirty_links, wide(use["link"]), link["level"])
        else:
            link["weight"] = link["used"] = 0.0
            link["level"], link["dirty_above"] = np.inf, overfull_at(link)
            link["quiet_solves"], link["origin"], link["pace"] = 0, 0.0, 1.0
    flow["bottleneck"], flow["level"], flow["work"], flow["since"] = IDLE, 0.0, 0.0, now
    flow["virtual"] = False
