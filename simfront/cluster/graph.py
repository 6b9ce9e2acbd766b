"""A cluster's topology: its nodes and cables, in flat arrays."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from simfront.arrays import Bools, Floats, Ints, freeze

# A node's kind. From PCIE on they are the parts of a host's PCIe tree: a switch, a CPU socket (or a NUMA node of one),
# that socket's memory, and a NIC. A GPU with a cable straight into the network has a NIC of its own, which is no node.
GPU, NVSWITCH, TOR, AGGREGATION, CORE, PCIE, SOCKET, MEMORY, NIC = range(9)
KIND_NAMES = ("gpu", "nvswitch", "tor", "agg", "core", "pcie", "cpu", "memory", "nic")
SWITCH = CORE  # the role of any network switch, whose kind follows from the cables

# A cable's tier has the number of a kind. GPU and NVSWITCH are NVLink or the like, direct or switched. TOR is a NIC's
# port, and the two tiers above are named after their upper ends. SOCKET joins two sockets; MEMORY, one to its memory.
TIER_NAMES = ("nvlink", "nvlink", "nic", "aggregation", "core", "pcie", "socket", "memory")


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    """The nodes and cables of a cluster. GPUs are the first nodes.

    Cable c is two directed links: 2c from `ends[c, 0]` to `ends[c, 1]`, and 2c + 1 back.
    """

    gpus: int
    gpus_per_host: int
    role: Ints  # per node: its kind, but SWITCH for every network switch
    ends: Ints
    rate_bytes_per_s: Floats  # per cable, in each direction
    latency_s: Floats
    p2p: str = "auto"  # where PCIe copies skip host memory: "on", "off", or "auto" for below a PCIe switch, as in NCCL

    def __post_init__(self) -> None:
        freeze(self.role, self.ends, self.rate_bytes_per_s, self.latency_s)

    @property
    def nodes(self) -> int:
        return len(self.role)

    @property
    def hosts(self) -> int:
        return -(-self.gpus // self.gpus_per_host)

    @cached_property
    def is_nvswitch(self) -> Bools:
        return np.asarray(self.role == NVSWITCH)

    @cached_property
    def has_pcie(self) -> bool:
        return bool((self.role >= PCIE).any())

    @cached_property
    def link_source(self) -> Ints:
        return self.ends.ravel()

    @cached_property
    def link_target(self) -> Ints:
        return self.ends[:, ::-1].ravel()

    @cached_property
    def link_rate(self) -> Floats:
        return np.repeat(self.rate_bytes_per_s, 2)

    @cached_property
    def kind(self) -> Ints:
        """Per node. A network switch is a ToR if a host is plugged into it, aggregation if a ToR is, or else core."""
        kind = self.role.astype(np.int8)
        for below, above in ((GPU, TOR), (NIC, TOR), (TOR, AGGREGATION)):
            reached = self.link_target[kind[self.link_source] == below]
            kind[reached[kind[reached] == CORE]] = above
        return kind

    @cached_property
    def link_tier(self) -> Ints:
        kinds, hosts = self.kind[self.ends].T, self.ends.T // self.gpus_per_host
        low, high = np.minimum(*kinds), np.maximum(*kinds)
        between_hosts = (high == GPU) & (hosts[0] != hosts[1])
        cases = [between_hosts, high < PCIE, low == TOR, high == MEMORY, (low == SOCKET) & (high == SOCKET)]
        return np.repeat(np.select(cases, [TOR, high, TOR, MEMORY, SOCKET], PCIE).astype(np.int8), 2)

    @cached_property
    def link_is_nvlink(self) -> Bools:
        """NVLink, HCCS or Infinity Fabric."""
        return self.link_tier <= NVSWITCH

    @cached_property
    def link_in_host(self) -> Bools:
        """NVLink, PCIe, between sockets, or to memory: any link but the network's."""
        return self.link_is_nvlink | (self.link_tier >= PCIE)

    @cached_property
    def node_host(self) -> Ints:
        """The host of each GPU, and of each part of a PCIe tree that leads to one; -1 for the other nodes."""
        host = np.full(self.nodes, -1)
        host[: self.gpus] = np.arange(self.gpus) // self.gpus_per_host
        inward = self.role[self.link_target] >= PCIE
        source, target = self.link_source[inward], self.link_target[inward]
        while (new := (host[source] >= 0) & (host[target] < 0)).any():
            host[target[new]] = host[source[new]]
        return host

    @cached_property
    def last_between_its_ends(self) -> Bools:
        """Per cable: whether no later one joins the same two nodes."""
        pair = self.ends.min(axis=1).astype(np.int64) * self.nodes + self.ends.max(axis=1)
        last = np.zeros(len(pair), bool)
        last[len(pair) - 1 - np.unique(pair[::-1], return_index=True)[1]] = True
        return last

    def on_rail(self, gpu: Ints, rail: Ints) -> Ints:
        """Return the GPU on `rail` (modulo the host size) in each GPU's host, or the GPU itself if there is none."""
        neighbour = gpu - gpu % self.gpus_per_host + rail % self.gpus_per_host
        return np.where(neighbour < self.gpus, neighbour, gpu)

    def islands(self) -> list[list[int]]:
        """Return the GPUs of each connected component, in ascending order. Here GPUs may forward."""
        import networkx as nx

        whole: nx.Graph[int] = nx.Graph()
        whole.add_nodes_from(range(self.gpus))
        whole.add_edges_from(self.ends.tolist())
        parts = (sorted(node for node in nodes if node < self.gpus) for nodes in nx.connected_components(whole))
        return [gpus for gpus in parts if gpus]

    def node_name(self, node: int) -> str:
        return f"{KIND_NAMES[self.kind[node]]}{node}"

    def link_name(self, link: int) -> str:
        return f"{self.node_name(self.link_source[link])}->{self.node_name(self.link_target[link])}"

    def oversubscription(self, kind: int) -> float | None:
        """The worst ratio of capacity down to capacity up among switches of a kind; None if none has an uplink."""
        level = np.where(self.kind == NIC, GPU, self.kind)
        mine, other = level[self.link_source], level[self.link_target]
        down, up = (
            np.bincount(self.link_source[links], self.link_rate[links], self.nodes)
            for links in ((mine == kind) & (other < kind), (mine == kind) & (other > kind))
        )
        return float((down[up > 0] / up[up > 0]).max()) if up.any() else None
