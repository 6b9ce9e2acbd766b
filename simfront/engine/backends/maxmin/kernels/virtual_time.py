"""Virtual time for a link that is the bottleneck of all its flows, as in an incast.

Such a link would have to visit every flow whenever one ends. Instead its flows keep a fixed level, which is too high
but which their other links have room for, and the link gets a virtual clock that runs slow to make up for it. The
clock reads `origin + pace * now`, and the flows' `since` and `due` are on it. They end in a fixed order, so the link's
list is sorted once. The link returns to real time when the true level reaches the fixed one, when a flow joins, or
when one of the other links fills.
"""

import numpy as np

from simfront.arrays import Records
from simfront.engine.backends.maxmin.kernels.heap import first, put
from simfront.engine.backends.maxmin.kernels.levels import push, set_level
from simfront.engine.backends.maxmin.kernels.state import NONE, VIRTUAL
from simfront.jit import helper

FEWEST_FLOWS = 16
# An attempt costs about as much as this many solves, so a link first waits for as many with no flow joining.
_QUIET_SOLVES = 4
# The level that is kept, over the true one.
_LEAST_ROOM, _MOST_ROOM = 1.1, 2.0


@helper
def try_start(
    flows: Records, uses: Records, links: Records, index: int, events: Records, dirty_links: Records, now: float
) -> None:
    """Put a link that has just been solved on virtual time, if no flow has joined lately and there is room."""
    link = links[index]
    link["quiet_solves"] += 1
    if link["quiet_solves"] < _QUIET_SOLVES or link["level"] == 0:
        return
    link["quiet_solves"] = 0
    room, at = _MOST_ROOM, link["head"]
    while at >= 0 and room >= _LEAST_ROOM:
        flow = flows[uses[at]["flow"]]
        room = min(room, flow["ceiling"] / link["level"])
        for use in range(flow["first_use"], flow["end_use"]):
            if use != at:
                other = links[uses[use]["link"]]
                room = min(room, other["capacity"] / other["used"] if other["level"] == np.inf else 0.0)
        at = uses[at]["next"]
    if room < _LEAST_ROOM:
        return

    link["quiet_solves"], link["weight"], link["level"] = VIRTUAL, 0.0, link["level"] * room
    at, last_due, is_sorted = link["head"], 0.0, True
    while at >= 0:
        flow = flows[uses[at]["flow"]]
        set_level(flow, uses, links, dirty_links, link["level"], np.inf, now)
        flow["virtual"] = True
        link["weight"] += uses[at]["weight"]
        at, last_due, is_sorted = uses[at]["next"], flow["due"], is_sorted and last_due <= flow["due"]
    if not is_sorted:  # It is, if no flow has joined since the last time.
        _sort(flows, uses, links, index, dirty_links)
    update_pace(flows, uses, link, index, events, dirty_links, now)


@helper
def _sort(flows: Records, uses: Records, links: Records, index: int, dirty_links: Records) -> None:
    """Order a link's flows by their ends, in the dirty links' heap. Negative keys come before all of its own."""
    link = links[index]
    at, link["head"] = link["head"], NONE
    while at >= 0:
        put(dirty_links, len(links) + uses[at]["flow"], -flows[uses[at]["flow"]]["due"])
        at = uses[at]["next"]
    while dirty_links[0]["item"] and first(dirty_links) >= len(links):
        item = first(dirty_links)
        put(dirty_links, item, np.inf)
        flow = flows[item - len(links)]
        for use in range(flow["first_use"], flow["end_use"]):
            if uses[use]["link"] == index:
                push(uses, link, use)


@helper
def update_pace(
    flows: Records, uses: Records, link: Records, index: int, events: Records, dirty_links: Records, now: float
) -> bool:
    """Solve a link on virtual time by setting its pace. Return whether that could be done."""
    head = flows[uses[link["head"]]["flow"]]
    pace = link["capacity"] / (link["weight"] * link["level"])
    if not (head["virtual"] and 0 < pace <= 1):
        return False
    link["origin"] += (link["pace"] - pace) * now
    link["pace"], link["dirty_above"] = pace, -np.inf
    put(events, index, max((head["due"] - link["origin"]) / pace, now))
    put(dirty_links, index, np.inf)
    return True


@helper
def stop(flows: Records, uses: Records, link: Records, now: float) -> None:
    """Put a link's flows back on real time. Their level is still too high, so the link must then be solved."""
    lag = now - (link["origin"] + link["pace"] * now)
    link["quiet_solves"], link["origin"], link["pace"] = 0, 0.0, 1.0
    at = link["head"]
    while at >= 0:
        flow = flows[uses[at]["flow"]]
        if flow["virtual"] and flow["bottleneck"] == uses[at]["link"]:
            flow["since"] += lag
            flow["due"] += lag
            flow["virtual"] = False
        at = uses[at]["next"]
