"""Weighted max-min fairness, by progressive filling (Bertsekas and Gallager, Data Networks, section 6.5.2).

All flows rise together, each at its weight times a common level. A flow stops rising when it reaches its own limit,
or when one of its links is full.
"""

from simfront.arrays import Ints, Records
from simfront.engine.kernels.heap import pop, put
from simfront.engine.kernels.state import NOBODY
from simfront.jit import helper


@helper
def solve(flows: Records, uses: Records, links: Records, levels: Records, queue: Ints, queued: int, found: Ints) -> int:
    """Set `share` for each flow that a chain of shared links connects to the links in `queue[:queued]`.

    No other flow can be affected. Return how many there are; `found` lists them.
    """
    count = 0
    at = 0
    while at < queued:
        link = links[queue[at]]
        link["spare"] = link["capacity"]
        link["demand"] = 0.0
        link["rising"] = link["users"]
        use = link["head"]
        while use != NOBODY:
            flow = flows[uses[use]["flow"]]
            link["demand"] += uses[use]["load"] * flow["weight"]
            if not flow["rising"]:
                flow["rising"] = True
                found[count] = uses[use]["flow"]
                count += 1
                flow["share"] = flow["limit"]
                for other in range(flow["first_use"], flow["end_use"]):
                    crossed = links[uses[other]["link"]]
                    if crossed["users"] == 1:  # A link to itself is just one more limit.
                        flow["share"] = min(flow["share"], crossed["capacity"] / uses[other]["load"])
                    elif not crossed["queued"]:
                        crossed["queued"] = True
                        queue[queued] = uses[other]["link"]
                        queued += 1
            use = uses[use]["next"]
        at += 1
    _fill(flows, uses, links, levels, queue[:queued], found[:count])
    for index in queue[:queued]:
        links[index]["queued"] = False
    return count


@helper
def _fill(flows: Records, uses: Records, links: Records, levels: Records, shared: Ints, found: Ints) -> None:
    # The heap's items are the shared links, then the flows, each keyed by the level at which it binds.
    for at in range(len(shared)):
        link = links[shared[at]]
        if link["users"] > 1:
            put(levels, at, link["spare"] / link["demand"])
    for at in range(len(found)):
        put(levels, len(shared) + at, flows[found[at]]["share"] / flows[found[at]]["weight"])

    rising = len(found)
    while rising:
        level = levels[1]["key"]
        item = pop(levels)
        if item >= len(shared):
            if flows[found[item - len(shared)]]["rising"]:
                _hold(flows, uses, links, found[item - len(shared)], level)
                rising -= 1
            continue
        link = links[shared[item]]
        if link["rising"] == 0:
            continue
        if link["spare"] / link["demand"] > level:  # Keys only ever grow, so they are corrected when they come up.
            put(levels, item, link["spare"] / link["demand"])
            continue
        use = link["head"]
        while use != NOBODY:
            if flows[uses[use]["flow"]]["rising"]:
                _hold(flows, uses, links, uses[use]["flow"], level)
                rising -= 1
            use = uses[use]["next"]

    for at in range(1, levels[0]["item"] + 1):
        levels[levels[at]["item"]]["place"] = 0
    levels[0]["item"] = 0


@helper
def _hold(flows: Records, uses: Records, links: Records, index: int, level: float) -> None:
    flow = flows[index]
    flow["rising"] = False
    flow["share"] = level * flow["weight"]
    for use in range(flow["first_use"], flow["end_use"]):
        link = links[uses[use]["link"]]
        link["spare"] -= uses[use]["load"] * flow["share"]
        link["demand"] -= uses[use]["load"] * flow["weight"]
        link["rising"] -= 1
