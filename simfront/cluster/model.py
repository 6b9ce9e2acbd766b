"""A cluster: accelerators in hosts, and a graph of cables."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from simfront.arrays import Bools, Floats, Ints, freeze
from simfront.diagnostics import Diagnostic

if TYPE_CHECKING:
    import networkx as nx

ROUTINGS = ("ecmp", "spray")

# A node's kind, and a cable's tier, which is named after the higher of its two ends.
GPU, NVSWITCH, TOR, AGGREGATION, CORE = range(5)
KIND_NAMES = ("gpu", "nvswitch", "tor", "agg", "core")
TIER_NAMES = ("nvlink", "nvlink", "nic", "aggregation", "core")


@dataclass(frozen=True, kw_only=True, eq=False)
class Graph:
    """GPUs are the first nodes. Cable c is two directed links: 2c from `ends[c, 0]` to `ends[c, 1]`, 2c + 1 back."""

    gpus: int
    gpus_per_host: int
    is_nvswitch: Bools  # per node
    ends: Ints
    rate_bytes_per_s: Floats  # per cable, in each direction
    latency_s: Floats

    def __post_init__(self) -> None:
        freeze(self.is_nvswitch, self.ends, self.rate_bytes_per_s, self.latency_s)

    @property
    def nodes(self) -> int:
        return len(self.is_nvswitch)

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
        """A network switch is a ToR if a GPU is plugged into it, aggregation if a ToR is, and core otherwise."""
        kind = np.where(self.is_nvswitch, NVSWITCH, CORE).astype(np.int8)
        kind[: self.gpus] = GPU
        for below, above in ((GPU, TOR), (TOR, AGGREGATION)):
            reached = self.link_target[kind[self.link_source] == below]
            kind[reached[kind[reached] == CORE]] = above
        return kind

    @cached_property
    def link_tier(self) -> Ints:
        tier = self.kind[self.ends].max(axis=1)
        between_hosts = (tier == GPU) & (np.ptp(self.ends // self.gpus_per_host, axis=1) > 0)
        return np.repeat(np.where(between_hosts, TOR, tier), 2)

    @cached_property
    def link_is_nvlink(self) -> Bools:
        return self.link_tier <= NVSWITCH

    @cached_property
    def last_between_its_ends(self) -> Bools:
        """Per cable: whether no later one joins the same two nodes."""
        pair = self.ends.min(axis=1).astype(np.int64) * self.nodes + self.ends.max(axis=1)
        last = np.zeros(len(pair), bool)
        last[len(pair) - 1 - np.unique(pair[::-1], return_index=True)[1]] = True
        return last

    def on_rail(self, gpu: Ints, rail: Ints) -> Ints:
        """Return each GPU's neighbour on a rail, counted round; or the GPU itself, if its host lacks that rail."""
        neighbour = gpu - gpu % self.gpus_per_host + rail % self.gpus_per_host
        return np.where(neighbour < self.gpus, neighbour, gpu)

    def islands(self) -> list[list[int]]:
        """Return the sets of GPUs that cables join, even through other GPUs, each in ascending order."""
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
        mine, other = self.kind[self.link_source], self.kind[self.link_target]
        down, up = (
            np.bincount(self.link_source[links], self.link_rate[links], self.nodes)
            for links in ((mine == kind) & (other < kind), (mine == kind) & (other > kind))
        )
        return float((down[up > 0] / up[up > 0]).max()) if up.any() else None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Cluster:
    """Accelerators and the fabric between them. `load_cluster` makes one.

    Attributes
    ----------
    name, gpu, gpus, gpus_per_host, hosts, routing
        GPU i is in host i // gpus_per_host. `gpu` is None where a topology file does not name the type.
    diagnostics
        What was assumed in reading or building it.
    """

    name: str
    gpu: str | None
    graph: Graph
    routing: str = "ecmp"
    file: str | None = None
    line: int | None = None  # of a topology file's header
    cable_lines: Ints | None = None
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def gpus(self) -> int:
        return self.graph.gpus

    @property
    def gpus_per_host(self) -> int:
        return self.graph.gpus_per_host

    @property
    def hosts(self) -> int:
        return -(-self.gpus // self.gpus_per_host)

    def to_dict(self) -> dict[str, Any]:
        """Return what `simfront topo show --json` prints. `switches` leaves out NVSwitches; `links` counts cables."""
        graph = self.graph
        nvswitches = int(graph.is_nvswitch.sum())
        columns = np.maximum(graph.link_tier[::2], NVSWITCH), graph.rate_bytes_per_s, graph.latency_s
        kinds = Counter(zip(*(column.tolist() for column in columns), strict=True))
        return {
            "schema": 1,
            "name": self.name,
            "gpu": self.gpu,
            "gpus": self.gpus,
            "hosts": self.hosts,
            "gpus_per_host": self.gpus_per_host,
            "nvswitches": nvswitches,
            "switches": graph.nodes - self.gpus - nvswitches,
            "links": len(graph.ends),
            "oversubscription": graph.oversubscription(TOR),
            "core_oversubscription": graph.oversubscription(AGGREGATION),
            "routing": self.routing,
            "tiers": [
                {"tier": TIER_NAMES[tier], "links": count, "rate_bytes_per_s": rate, "latency_s": latency}
                for (tier, rate, latency), count in sorted(kinds.items())
            ],
            "diagnostics": [found.to_dict() for found in self.diagnostics],
        }

    def to_networkx(self) -> "nx.MultiGraph[int]":
        """Return a copy to inspect or draw.

        Nodes have a `name` and a `kind`, and GPUs a `host`. Edges have a `tier`, `rate_bytes_per_s` and `latency_s`.
        """
        import networkx as nx

        graph = self.graph
        result: nx.MultiGraph[int] = nx.MultiGraph(name=self.name)
        for node, kind in enumerate(graph.kind.tolist()):
            host = {"host": node // self.gpus_per_host} if kind == GPU else {}
            result.add_node(node, name=graph.node_name(node), kind=KIND_NAMES[kind], **host)
        columns = graph.ends, graph.link_tier[::2], graph.rate_bytes_per_s, graph.latency_s
        for (a, b), tier, rate, latency in zip(*(column.tolist() for column in columns), strict=True):
            result.add_edge(a, b, tier=TIER_NAMES[tier], rate_bytes_per_s=rate, latency_s=latency)
        return result

    def __repr__(self) -> str:
        return f"<Cluster {self.name}: {self.gpus} x {self.gpu or 'GPU'} in hosts of {self.gpus_per_host}>"
