"""How the process groups of one collective are spread over hosts: what an algorithm knows before it is routed."""

from functools import cached_property

import numpy as np

from simfront.arrays import Floats, Ints
from simfront.cluster.host.advice import describe_host, ring_order
from simfront.cluster.model import Cluster
from simfront.cluster.routing.pcie_paths import Hop
from simfront.collectives.base import CollectiveRequest
from simfront.collectives.gateways import find_gateways
from simfront.collectives.nccl.tuning import architecture
from simfront.collectives.patterns import by_host, shapes
from simfront.collectives.routed import PatternRouter
from simfront.ops import Op

_MOST_RINGS = 16


class ProcessGroups:
    """The `count` groups, of `ranks` members each, that run a collective at once. Arrays have an entry per group.

    Attributes
    ----------
    hosts, most_per_host, rails
        A group's hosts, and the most and the fewest members in one of them. The fewest is the rails that it can use.
    inside_cable_s, network_cable_s, farthest_cable_s
        The cables' latency from a member to the next: the mean in a host, the mean between hosts, and the most.
    on_pcie
        The share of the hops in a host that are not on NVLink.
    """

    def __init__(self, request: CollectiveRequest, router: PatternRouter, turn: Ints | None) -> None:
        self.request, self.op, self.cluster = request, request.op, router.cluster
        per_host = self.cluster.gpus_per_host
        self.members, self.turn = by_host(request.members, per_host, turn), turn
        self.count, self.ranks = self.members.shape
        self.shapes = shapes(self.members, per_host)
        self.hosts, self.most_per_host, self.rails = np.zeros((3, self.count), np.int64)
        for rows, counts in self.shapes:
            self.hosts[rows], self.most_per_host[rows], self.rails[rows] = len(counts), counts.max(), counts.min()

        self._following = np.roll(self.members, -1, axis=1)
        cable_s, hop = self._cables = router.probe(self.members, self._following)
        inside = self.members // per_host == self._following // per_host
        self.inside_cable_s, self.network_cable_s = _mean(cable_s, inside), _mean(cable_s, ~inside)
        self.farthest_cable_s: Floats = cable_s.max(axis=1)
        self.on_pcie = _mean(hop != Hop.NVL, inside)

    def distance_to(self, request: CollectiveRequest) -> int:
        """Return by how many GPUs another request's groups lie ahead, if they are these moved by whole hosts."""
        return int(request.members[0, 0] - self.request.members[0, 0])

    def are_cabled_like(self, request: CollectiveRequest, router: PatternRouter) -> bool:
        """Return whether such a request's groups have cables like these, and so all the same attributes."""
        gpus = self.distance_to(request)
        return all(map(np.array_equal, self._cables, router.probe(self.members + gpus, self._following + gpus)))

    @property
    def is_even(self) -> bool:
        """Whether the hosts have the same number of members each, and at least three."""
        return len(self.shapes) == 1 and 2 < self.rails[0] == self.most_per_host[0]

    @cached_property
    def on_mesh(self) -> bool:
        """Whether the groups are even, and every two members in a host have a direct link."""
        direct = self.cluster.host.wiring in ("mesh", "mixed") and not self.cluster.graph.is_nvswitch.any()
        if not (direct and self.is_even and self.all_on_nvlink):
            return False
        in_hosts = np.unique((self.members % self.cluster.gpus_per_host).reshape(-1, self.rails[0]), axis=0)
        return bool((self.cluster.host.hop[in_hosts[:, :, None], in_hosts[:, None, :]] == Hop.NVL).all())

    @cached_property
    def spans_hosts(self) -> bool:
        return bool((self.hosts > 1).any())

    @cached_property
    def all_on_nvlink(self) -> bool:
        return not self.on_pcie.any()

    @cached_property
    def lacks_ll128(self) -> bool:
        """LL128 needs 128-byte stores to stay whole, which only NVLink, and a NIC on the GPU's PCIe switch, ensure.

        From Hopper on, a gateway's NIC will do.
        """
        if not (self.all_on_nvlink and self.spans_hosts):
            return not self.all_on_nvlink
        host = self.cluster.host
        far_ranks = np.flatnonzero((host.nic_hop > Hop.PXB) & (host.nic >= 0))
        far = self.members[np.isin(self.members % self.cluster.gpus_per_host, far_ranks)]
        if len(far) and architecture(self.cluster) in ("hopper", "blackwell"):
            gateways = find_gateways(self.request, self.cluster)
            return gateways is None or not gateways[1][far].all()
        return len(far) > 0

    @cached_property
    def on_partial_mesh(self) -> bool:
        """Whether direct NVLinks join each host's members in a ring, but not every pair of them, as in a DGX-1."""
        direct = self.cluster.host.wiring == "mixed" and not self.cluster.graph.is_nvswitch.any()
        return direct and self.is_even and self.all_on_nvlink and not self.on_mesh

    @cached_property
    def mesh_rings(self) -> list[list[tuple[Ints, float]]]:
        """Per group: the rings that fill a partial mesh within one host, with their rates. Otherwise it is empty."""
        if not self.on_partial_mesh or self.spans_hosts or self.op is Op.BROADCAST:
            return []
        host = self.cluster.host
        sets, which = np.unique(self.members % self.cluster.gpus_per_host, axis=0, return_inverse=True)
        rate = np.where(host.hop == Hop.NVL, host.rate_bytes_per_s, 0)
        rings = [_pack_rings(rate[np.ix_(local, local)]) for local in sets]
        return [rings[index] for index in which.ravel()] if all(rings) else []


def _pack_rings(spare: Floats) -> list[tuple[Ints, float]]:
    """Take the widest ring out of the links' `spare` rates, again and again until no ring is left."""
    rings: list[tuple[Ints, float]] = []
    while len(rings) < _MOST_RINGS:
        ring = np.array(ring_order(-spare))
        links = ring, np.roll(ring, -1)
        if not (width := float(spare[links].min())):
            break
        spare[links] -= width
        rings.append((ring, width))
    return rings


def ring_turns(cluster: Cluster) -> Ints | None:
    """Return each local rank's position in the host's best ring, as NCCL would find it; None for ascending order."""
    if cluster.host.wiring not in ("pcie", "pairs", "mixed"):
        return None
    order = describe_host(cluster.host)["rank_order"]
    return None if order == sorted(order) else np.argsort([*order, *range(len(order), cluster.gpus_per_host)])


def _mean(values: np.ndarray, counted: np.ndarray) -> Floats:
    return np.asarray((values * counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1))
