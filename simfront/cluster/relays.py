"""Forwarding inside a host. Routes never pass through a GPU, but a collective library can copy via a neighbour."""

from typing import NamedTuple

import numpy as np

from simfront.arrays import Bools, Ints, offsets
from simfront.cluster.paths import NO_PATH
from simfront.cluster.routing import Router

_MOST_TRIES = 4096


class Relayed(NamedTuple):
    """Hop h travels as the legs `first_leg[h]:first_leg[h + 1]`, one after another."""

    source: Ints
    target: Ints
    first_leg: Ints
    forced: bool  # some hop had no path of its own


def chain(source: Ints, near: Ints, far: Ints, target: Ints, *, forced: bool = False) -> Relayed:
    """Send each hop from source to near to far to target, leaving out the legs that go nowhere."""
    if np.array_equal(source, near) and np.array_equal(far, target):
        return Relayed(source, target, np.arange(len(source) + 1), forced)
    stops = np.column_stack([source, near, far, target])
    moves = stops[:, :-1] != stops[:, 1:]
    return Relayed(stops[:, :-1][moves], stops[:, 1:][moves], offsets(moves.sum(axis=1)), forced)


def relay(router: Router, source: Ints, target: Ints, *, keep_to_rail: bool) -> Relayed:
    """Forward through a neighbour where a hop has no path.

    With `keep_to_rail`, also where the neighbour on the target's rail has a shorter one (NCCL's PXN).
    """
    per_host, gpus = router.cluster.gpus_per_host, router.cluster.gpus
    near, far = source.copy(), target.copy()
    length = router.measure(source, target)["length"]
    forced = bool((length == NO_PATH).any())

    def on_rail(gpu: Ints, rail: Ints) -> Ints:
        neighbour = gpu - gpu % per_host + rail % per_host
        return np.where(neighbour < gpus, neighbour, gpu)

    def joined(a: Ints, b: Ints) -> Bools:
        return np.asarray((a == b) | (router.measure(a, b)["length"] != NO_PATH))

    if keep_to_rail:
        hops = np.flatnonzero((length != 2) & (source // per_host != target // per_host))
        via = on_rail(source[hops], target[hops])
        hops, via = hops[via != source[hops]], via[via != source[hops]]
        onward = router.measure(via, target[hops])["length"]
        better = router.measure(source[hops], via)["on_nvlink"] & (onward != NO_PATH) & (onward < length[hops])
        near[hops[better]] = via[better]

    lost = np.flatnonzero(length == NO_PATH)
    # Try the target's rail first, then the other pairs of neighbours; each GPU starts at its own, to spread the load.
    for shift in range(min(per_host * per_host, _MOST_TRIES)):
        if not len(lost):
            break
        a = on_rail(source[lost], target[lost] + shift % per_host)
        b = on_rail(target[lost], target[lost] + shift % per_host + shift // per_host)
        works = joined(source[lost], a) & joined(a, b) & joined(b, target[lost])
        near[lost[works]], far[lost[works]] = a[works], b[works]
        lost = lost[~works]
    if len(lost):
        raise router.no_path(int(source[lost[0]]), int(target[lost[0]]))
    return chain(source, near, far, target, forced=forced)
