"""Shortcuts that shrink the max-min problem before a run: folding like flows, and dropping idle links."""

from collections.abc import Sequence

import numpy as np

from simfront.arrays import Bools, Floats, Ints, exemplars, owners, renumbered, scramble, totals_by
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
    used, number = renumbered(link)  # which are few of a large fabric's
    loads = Loads.summed(joined.repeat(np.diff(start)), number, load)
    loads = loads._replace(link=used[loads.link])
    group, share, weight = flows.group[member], flows.share[member], flows.weight[member]
    return Flows(loads=loads, group=group, share=share, weight=weight, stand_in=flows.stand_in), member


def links_that_matter(batches: list[Loads], ceilings: Sequence[Floats | float], capacity: Floats) -> Bools:
    """Choose links that give the same rates as all of them do. A batch's flows never move faster than its `ceilings`.

    Each flow keeps one of its tightest links. Any other link is never a bottleneck if it has room for all its flows at
    the top rates that those and their ceilings allow. Of links that are loaded in the same proportions by the same
    flows, one is enough.
    """
    demand, is_needed = np.zeros(len(capacity)), np.zeros(len(capacity), bool)
    for (start, link, load), ceiling in zip(batches, ceilings, strict=True):
        fill, lengths = load / capacity[link], start[1:] - start[:-1]
        tightest = np.maximum.reduceat(fill, start[:-1])
        np.add.at(demand, link, fill * np.minimum(1 / tightest, ceiling).repeat(lengths))
        entries = np.flatnonzero(fill == tightest.repeat(lengths))
        is_needed[link[entries[np.searchsorted(entries, start[:-1])]]] = True
    is_needed |= demand >= 1 - _ROUNDING
    signature, numbered = np.zeros(len(capacity), np.uint64), 1
    for start, link, load in (only_links(loads, is_needed) for loads in batches):
        # Sums of shares differ in their last bits, so those are rounded away.
        rounded = ((load / capacity[link]).view(np.uint64) + np.uint64(1 << 15)) >> np.uint64(16)
        np.add.at(signature, link, scramble(scramble((numbered + owners(start)).astype(np.uint64)) ^ rounded))
        numbered += len(start)
    needed = np.flatnonzero(is_needed)
    needed = needed[exemplars(signature[needed].view(np.int64))[0]]  # This leaves far fewer to sort.
    kept = np.zeros(len(capacity), bool)
    kept[needed[np.unique(signature[needed], return_index=True)[1]]] = True
    return kept


def only_links(loads: Loads, kept: Bools) -> Loads:
    entries = np.flatnonzero(kept[loads.link])
    return Loads(np.searchsorted(entries, loads.start), loads.link[entries], loads.load[entries])
