"""Routes a large direct exchange a piece at a time, so that its pairs of GPUs are never all in memory as legs.

Within a piece, equal legs are routed once, with the sum of their loads. Under PXN that is most of them, since all the
GPUs of a host reach a given target through the same neighbour. So a piece has all the hops that leave some hosts.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats, Ints, Records, exemplars, offsets, owners, take_rows
from simfront.cluster.routing.relays import RelayedHops
from simfront.cluster.routing.router import FIRST_PORT, Loads, make_legs
from simfront.collectives.patterns import Pattern

HOPS_AT_ONCE = 2**17
_FEWEST_COLUMNS = 64


class ChannelRoutes(NamedTuple):
    """What is kept of a pattern's routes."""

    loads: Loads  # a bundle for each channel
    hop_latency_s: Floats  # [channel, hop]; it may have no hops, if the routes were not to be timed


class _Piece(NamedTuple):
    """Some hops of every channel, as distinct legs."""

    columns: Ints
    hops: RelayedHops
    first: Ints  # channel c has the distinct legs `first[c]:first[c + 1]`
    source: Ints
    target: Ints
    load: Floats
    same_as: Ints  # for each leg of `hops`


def route_in_pieces(
    pattern: Pattern,
    copies: Ints,
    relay: Callable[[Pattern], RelayedHops],
    route: Callable[[Records, Ints], Loads],
    *,
    gpus_per_host: int,
    timed: bool,
    report: Callable[[float], None],
) -> ChannelRoutes | None:
    """Route `pattern.repeated(copies)`. Return None if a hop has a choice of forwarders, which each copy must make.

    `relay` is called in a second thread, for the next piece, while this one routes.
    """
    original = np.repeat(np.arange(len(copies)), copies)
    number = (pattern.number * copies - offsets(copies)[:-1])[original] + np.arange(len(original))
    latency_s, parts = np.empty((len(original), pattern.source.shape[1] if timed else 0)), list[Loads]()
    columns = _columns(pattern, gpus_per_host)
    for done, piece in enumerate(_one_ahead(partial(_piece, pattern, relay), columns)):
        report(done / len(columns))
        if piece.hops.forwarders is not None and piece.hops.forwarders.max() > 1:
            return None
        first_leg, leg = take_rows(piece.first, original)
        port = np.repeat(number, np.diff(first_leg))
        legs = make_legs(piece.source[leg], piece.target[leg], FIRST_PORT + port, port, piece.load[leg])
        parts.append(route(legs, first_leg))
        if sum(len(part.link) for part in parts[1:]) > len(parts[0].link) + HOPS_AT_ONCE:
            parts = [Loads.added(parts)]
        for nth in range(copies.max() if timed else 0):  # A channel with fewer copies has its last one again.
            copy = offsets(copies)[:-1] + np.minimum(nth, copies - 1)
            own_s = legs["latency"][take_rows(first_leg, copy)[1]]
            hops_s = np.add.reduceat(own_s[piece.same_as], piece.hops.first_leg[:-1])
            latency_s[copy[:, None], piece.columns] = hops_s.reshape(len(copy), -1)
    return ChannelRoutes(Loads.added(parts), latency_s)


def _columns(pattern: Pattern, gpus_per_host: int) -> list[Ints]:
    """Return the hops of each piece."""
    channels, hops = pattern.source.shape
    width, host = max(HOPS_AT_ONCE // channels, _FEWEST_COLUMNS), pattern.source[0] // gpus_per_host
    host = host.astype(np.min_scalar_type(host.max()))  # Short keys sort in linear time.
    return np.split(np.argsort(host, kind="stable"), range(width, hops, width))


def _one_ahead(make: Callable[[Ints], _Piece], columns: list[Ints]) -> Iterator[_Piece]:
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(make, columns[0])
        for following in columns[1:]:
            made, coming = coming.result(), thread.submit(make, following)
            yield made
        yield coming.result()


def _piece(pattern: Pattern, relay: Callable[[Pattern], RelayedHops], columns: Ints) -> _Piece:
    part = pattern._replace(
        source=pattern.source.take(columns, axis=1),
        target=pattern.target.take(columns, axis=1),
        hop_load=None if pattern.hop_load is None else pattern.hop_load[columns],
        gateways=None if pattern.gateways is None else pattern.gateways[:, columns],
    )
    hops, (channels, width) = relay(part), part.source.shape
    gpus = int(max(hops.source.max(), hops.target.max())) + 1
    chosen, same_as = exemplars((owners(hops.first_leg[::width]) * gpus + hops.target) * gpus + hops.source)
    load = None if part.hop_load is None else np.repeat(np.tile(part.hop_load, channels), np.diff(hops.first_leg))
    first, summed = np.searchsorted(chosen, hops.first_leg[::width]), np.bincount(same_as, load).astype(np.float64)
    return _Piece(columns, hops, first, hops.source[chosen], hops.target[chosen], summed, same_as)
