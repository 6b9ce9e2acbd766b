"""Communication patterns: which GPU sends to which in a ring or a direct exchange, before any routing."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simfront import limits
from simfront.arrays import Floats, Ints, offsets
from simfront.cluster.graph import Graph
from simfront.diagnostics import SimfrontError, input_error
from simfront.ops import Group, Op

# Given how many members each host has, in order: the members' positions along each channel, one row a channel.
RingOrder = Callable[[Ints], Ints]

_SIZE_SETTINGS = {Group.TP: "tp", Group.CP: "cp", Group.EP: "ep", Group.ETP: "etp", Group.EP_TP: "ep"}


class TooManyPairsError(SimfrontError):
    def in_groups(self, kind: Group) -> SimfrontError:
        """Return the error with the setting that made a job's groups of this kind so large."""
        (found,) = self.diagnostics
        setting = f"lower {_SIZE_SETTINGS[kind]}, or use" if kind in _SIZE_SETTINGS else "use"
        return SimfrontError((replace(found, message=f"{kind}: {found.message}", help=f"{setting} fewer GPUs"),))


class Pattern(NamedTuple):
    """The senders and receivers of a collective, as channels (such as rings) of equally many hops.

    Each hop sends once a step; in a ring it sends what the hop before it has brought.
    """

    algorithm: str
    steps: int
    source: Ints  # [channel, hop]
    target: Ints
    group: Ints  # per channel
    number: Ints  # per channel: its place among the channels of its group
    share: Floats  # per channel: what each hop carries over all steps, per byte of the buffer
    weight: Floats  # per channel: how many identical connections it stands for
    hop_load: Floats | None = None  # per hop, where they differ: what it carries, as a multiple of `share`
    switch_loads: tuple[float, float] | None = None  # factors into and out of an NVSwitch that sums or copies
    gateways: Ints | None = None  # [channel, hop, 2]: the GPUs by whose NICs it leaves and arrives, if not its own ends

    def repeated(self, times: Ints) -> "Pattern":
        """Split each channel's traffic among `times[channel]` copies of it."""
        channel = np.repeat(np.arange(len(times)), times)
        copy = np.arange(len(channel)) - offsets(times)[channel]

        def of_copies(hops: Ints) -> Ints:  # One channel can have millions of hops, which its copies then share.
            return np.broadcast_to(hops, (len(channel), *hops.shape[1:])) if len(hops) == 1 else hops[channel]

        return self._replace(
            source=of_copies(self.source),
            target=of_copies(self.target),
            group=self.group[channel],
            number=(self.number * times)[channel] + copy,
            share=(self.share / times)[channel],
            weight=self.weight[channel],
            gateways=None if self.gateways is None else of_copies(self.gateways),
        )

    def moved(self, gpus: int) -> "Pattern":
        """Return the pattern among the GPUs whose numbers are higher by `gpus`. It must have no gateways yet."""
        return self._replace(source=self.source + gpus, target=self.target + gpus) if gpus else self


def rail_aligned(counts: Ints) -> Ints:
    """Order a ring per NIC so that it enters each host on the rail by which it left the one before.

    It must leave by another GPU than it came in by, so it alternates between two rails; a third closes a ring of an
    odd number of hosts.

    >>> rail_aligned(np.array([3, 3])).tolist()
    [[1, 2, 0, 3, 5, 4], [2, 0, 1, 4, 3, 5], [0, 1, 2, 5, 4, 3]]
    """
    if len(counts) == 1:
        return np.arange(counts[0])[None, :]
    leave = np.arange(len(counts)) % 2
    leave[-1] = 2 if len(counts) % 2 else 1
    enter = np.roll(leave, 1)
    first, size, place = _places(counts)
    enter, span = np.repeat(enter, counts), np.repeat((leave - enter) % counts, counts)
    span = np.where(span == 0, size - 1, span)
    # Go round from the entry, but keep the exit for last.
    ahead = np.where(place == size - 1, span, place + (place >= span))
    order: Ints = first + (np.arange(counts.min())[:, None] + enter + ahead) % size
    return order


def rotated(counts: Ints) -> Ints:
    """Channel k visits a host's members from the k-th on, so every network hop changes rail, as in SimAI.

    >>> rotated(np.array([2, 2])).tolist()
    [[0, 1, 2, 3], [1, 0, 3, 2]]
    """
    first, size, place = _places(counts)
    order: Ints = first + (np.arange(counts.min())[:, None] + place) % size
    return order


def via_rail(op: Op, source: Ints, target: Ints, graph: Graph) -> Ints:
    """Return the GPU by which each hop leaves its host under SimAI's PXN: in a reduction, that on the target's rail."""
    if op not in (Op.ALLREDUCE, Op.REDUCESCATTER):
        return source
    neighbour = graph.on_rail(source, target)
    return np.where(neighbour != target, neighbour, source)


def _places(counts: Ints) -> tuple[Ints, Ints, Ints]:
    """For each member: its host's first member, its host's member count, and its place among them."""
    first = np.repeat(offsets(counts)[:-1], counts)
    return first, np.repeat(counts, counts), np.arange(len(first)) - first


def by_host(members: Ints, gpus_per_host: int, turn: Ints | None = None) -> Ints:
    """Sort each group so that a host's members are adjacent. Hosts keep the order in which they first appear.

    Within a host they ascend, or follow `turn`, which gives each local rank's position in the host's ring.

    >>> by_host(np.array([[5, 0, 4, 1]]), 2).tolist()
    [[4, 5, 0, 1]]
    """
    if turn is None and (np.diff(members, axis=1) > 0).all():
        return members
    host = members // gpus_per_host
    key = np.arange(len(members))[:, None] * (host.max() + 1) + host
    _, first, same = np.unique(key.ravel(), return_index=True, return_inverse=True)
    place = members if turn is None else turn[members % gpus_per_host]
    return members.ravel()[np.lexsort((place.ravel(), first[same]))].reshape(members.shape)


def shapes(members: Ints, gpus_per_host: int) -> list[tuple[Ints, Ints]]:
    """Partition groups by how they are spread over hosts. Return each part's groups and its members per host."""
    alike: dict[bytes, list[int]] = {}
    new_host = np.diff(members // gpus_per_host, axis=1, prepend=-1) != 0
    if (new_host == new_host[0]).all():
        alike[b""] = list(range(len(members)))
    else:
        for index, row in enumerate(new_host):
            alike.setdefault(row.tobytes(), []).append(index)
    return [
        (np.array(groups), np.diff(np.flatnonzero(new_host[groups[0]]), append=members.shape[1]))
        for groups in alike.values()
    ]


def pattern(op: Op, members: Ints, gpus_per_host: int, ring_order: RingOrder, turn: Ints | None = None) -> Pattern:
    """Return the rings or direct sends of a collective. A broadcast's root is the first member. See `by_host`."""
    groups, ranks = members.shape
    hops = ranks - 1 if op is Op.ALLTOALL else min(ranks, gpus_per_host)
    check_size(op, members, groups * ranks * hops)
    if op is Op.SENDRECV:
        return _direct(members[:, :1], members[:, 1:], 1.0)
    if op is Op.ALLTOALL:
        senders = np.where(np.tri(ranks, ranks - 1, -1, bool), members[:, None, :-1], members[:, None, 1:])
        return _direct(senders.reshape(groups, -1), members.repeat(ranks - 1, axis=1), 1 / ranks)
    return _rings(op, members, gpus_per_host, ring_order, turn)


def uneven(members: Ints, shares: Floats) -> Pattern:
    """Return a direct exchange in which member i of each group sends `shares[i, j]` of the buffer to member j."""
    receiver, sender = np.nonzero(shares.T * ~np.eye(len(shares), dtype=bool))
    check_size("a direct exchange", members, len(members) * len(sender))
    sent = shares[sender, receiver]
    return _direct(members[:, sender], members[:, receiver], sent.max())._replace(hop_load=sent / sent.max())


def check_size(what: str, members: Ints, pairs: int) -> None:
    if pairs > limits.HOPS:
        pairs_allowed = f"{limits.HOPS:,} pairs of GPUs"
        message = f"{what} in groups of {members.shape[1]:,} connects over {pairs_allowed}, which is the limit"
        raise TooManyPairsError(input_error("too-large", message, "use fewer ranks").diagnostics)


def equal_channels(groups: Ints, channels: int, share: float, weight: float = 1.0) -> tuple[Ints, Ints, Floats, Floats]:
    """Return a pattern's `group`, `number`, `share` and `weight`, for groups whose channels all carry the same."""
    total = len(groups) * channels
    return np.repeat(groups, channels), np.arange(total) % channels, np.full(total, share), np.full(total, weight)


def _direct(source: Ints, target: Ints, share: float) -> Pattern:
    return Pattern("direct", 1, source, target, *equal_channels(np.arange(len(source)), 1, share))


def _rings(op: Op, members: Ints, gpus_per_host: int, ring_order: RingOrder, turn: Ints | None = None) -> Pattern:
    ranks, roots = members.shape[1], members[:, :1]
    members = by_host(members, gpus_per_host, turn)
    parts = []
    for groups, counts in shapes(members, gpus_per_host):
        order = ring_order(counts)
        rings, channels = members[groups][:, order].reshape(-1, ranks), len(order)
        part = op.bus_factor(ranks) / channels
        parts.append((rings, *equal_channels(groups, channels, part, counts.min() / channels)))
    ring, group, number, share, weight = map(np.concatenate, zip(*parts, strict=True))
    rest = group, number, share, weight
    if op is Op.BROADCAST:
        start = (ring == roots[group]).argmax(axis=1)
        ring = np.take_along_axis(ring, (start[:, None] + np.arange(ranks)) % ranks, axis=1)
        return Pattern("ring", 1, ring[:, :-1], ring[:, 1:], *rest)
    return Pattern("ring", (2 if op is Op.ALLREDUCE else 1) * (ranks - 1), ring, np.roll(ring, -1, axis=1), *rest)


def chain_sums(cost: Floats, steps: int) -> Floats:
    """Return, per channel and first hop, the cost of the `steps` hops that a chunk crosses from there round the ring.

    >>> chain_sums(np.array([[1.0, 10.0, 100.0]]), 4).tolist()
    [[112.0, 121.0, 211.0]]
    """
    hops = cost.shape[1]
    laps, rest = divmod(steps, hops)
    running = np.cumsum(np.concatenate([np.zeros((len(cost), 1)), cost, cost[:, :rest]], axis=1), axis=1)
    sums: Floats = laps * running[:, [hops]] + running[:, rest : rest + hops] - running[:, :hops]
    return sums
