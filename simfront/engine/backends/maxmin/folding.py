"""Shortcuts that shrink the max-min problem before a run: folding like flows, and dropping idle links."""

import numpy as np

from simfront.arrays import Bools, Floats, Ints, exemplars, offsets, owners, scramble, totals_by
from simfront.cluster.routing.router import Loads
from simfront.collectives.base import Flows

_CLASSES_PER_DOUBLING = 8
_ROUNDING = 1e-9


def congestion(flows: Flows, capacity: Floats) -> Floats:
    """Return, for each flow, how long its busiest link takes to carry all the flows' shares of one byte."""
    start, link = flows.loads.start, flows.loads.link.astype(np.intp)
    busy = totals_by(link, flows.payload(1.0)) / capacity[link]
    return np.maximum.reduceat(busy, start[:-1])


def fold_flows(flows: Flows, delay_s: Floats, capacity: Floats) -> tuple[Flows, Ints]:
    """Fold the flows of one sync group that are alike and equally congested. Return them, and one member of each.

    The sync group waits for the last of them anyway, and on an empty network that one ends when it did before.
    """
    start, link, load = flows.loads
    if flows.order is not None or len(start) == 2:
        return flows, np.arange(len(start) - 1)
    worst = congestion(flows, capacity)
    crowding = np.floor(np.log2(worst.max() / worst) * _CLASSES_PER_DOUBLING + _ROUNDING)
    kind = np.zeros(len(worst), np.int64)
    for trait in (crowding, flows.share, flows.weight, np.round(delay_s, 15)):
        if trait.min() < trait.max():
            kind = np.unique(kind * len(kind) + np.unique(trait, return_inverse=True)[1], return_inverse=True)[1]
    _, member, joined = np.unique(kind, return_index=True, return_inverse=True)
    # Each link is named by one of its entries here, since few of a large fabric's links are in use.
    entry, index = np.empty(link.max() + 1, np.int64), link.astype(np.intp)
    entry[index] = np.arange(len(link))
    loads = Loads.summed(joined.repeat(np.diff(start)), entry[index], load)
    loads = loads._replace(link=link[loads.link])
    group, share, weight = flows.group[member], flows.share[member], flows.weight[member]
    return Flows(loads=loads, group=group, share=share, weight=weight, stand_in=flows.stand_in), member


def links_that_matter(batches: list[Loads], capacity: Floats) -> Bools:
    """Choose links that give the same rates as all of them do.

    A link is never a bottleneck if it has room for all its flows at the top rates that their other links allow. Of
    links that are loaded in the same proportions by the same flows, one is enough.
    """
    demand, signature = np.zeros(len(capacity)), np.zeros(len(capacity), np.uint64)
    numbered = 1
    for start, link, load in batches:
        flow, fill = owners(start), load / capacity[link]
        np.add.at(demand, link, fill / np.maximum.reduceat(fill, start[:-1])[flow])
        # Sums of shares differ in their last bits, so those are rounded away.
        rounded = (fill.view(np.uint64) + np.uint64(1 << 15)) >> np.uint64(16)
        np.add.at(signature, link, scramble(scramble((numbered + flow).astype(np.uint64)) ^ rounded))
        numbered += len(start)
    can_bind = np.flatnonzero(demand >= 1 - _ROUNDING)
    can_bind = can_bind[exemplars(signature[can_bind].view(np.int64))[0]]  # This leaves far fewer to sort.
    kept = np.zeros(len(capacity), bool)
    kept[can_bind[np.unique(signature[can_bind], return_index=True)[1]]] = True
    return kept


def only_links(loads: Loads, kept: Bools) -> Loads:
    entries = kept[loads.link]
    return Loads(offsets(entries)[loads.start], loads.link[entries], loads.load[entries])
