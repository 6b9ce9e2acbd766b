"""The profile `nccl`: finds the algorithms and protocols that can run each collective, and says what it assumed."""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from cachetools import LRUCache

from simfront.arrays import Floats, contents
from simfront.cluster.model import Cluster
from simfront.collectives.base import CollectiveRequest, Routing, Stopwatch
from simfront.collectives.nccl.algorithms import ALGORITHMS, Direct, Ring
from simfront.collectives.nccl.base import PROTOCOLS, Algorithm
from simfront.collectives.nccl.groups import ProcessGroups, ring_turns
from simfront.collectives.nccl.plan import Choice, NcclPlan
from simfront.collectives.nccl.tuning import NETWORK, NVLINK, PCIE, Tuning, architecture, media, table_for
from simfront.collectives.routed import PatternRouter
from simfront.diagnostics import Findings, input_error
from simfront.diagnostics.phrases import quote, suggest
from simfront.ops import Op

_LAYOUTS_KEPT = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class NcclProfile:
    name: str = "nccl"
    newest_first: bool = False
    algorithm: str | None = None  # None for the fastest
    protocol: str | None = None
    gpus_per_thread: int = 1

    def restricted_to(self, choice: str, other_names: Iterable[str] = ()) -> "NcclProfile":
        """Return the profile limited to an algorithm, a protocol or both, in NCCL's spelling or ours.

        >>> chosen = NcclProfile().restricted_to("NVLS_Tree/simple")
        >>> chosen.algorithm, chosen.protocol
        ('nvlstree', 'Simple')
        """
        words = [] if choice.lower() == "auto" else re.sub(r"[\s_-]", "", choice.lower()).split("/")
        protocol = next((name for name in PROTOCOLS if [name.lower()] == words[-1:]), None)
        rest = words[:-1] if protocol else words
        algorithm = "/".join(rest) if rest else None
        variants = [f"{name}/{each}" for name, kind in ALGORITHMS.items() for each in kind.protocols]
        known = f"{algorithm}/{protocol}" in variants if protocol else algorithm in ALGORITHMS
        if algorithm is not None and not known:
            choices = variants if len(words) > 1 else [*ALGORITHMS, *PROTOCOLS, *other_names]
            raise input_error("unknown-algorithm", f"unknown algorithm {quote(choice)}", suggest(choice, choices))
        return replace(self, algorithm=algorithm, protocol=protocol)

    def planner(
        self, cluster: Cluster, findings: Findings, *, stepwise: bool, **routing: Unpack[Routing]
    ) -> "NcclPlanner":
        return NcclPlanner(self, PatternRouter(cluster, **routing), findings, stepwise=stepwise)


class NcclPlanner:
    def __init__(self, profile: NcclProfile, router: PatternRouter, findings: Findings, *, stepwise: bool) -> None:
        self.router, self.stepwise, self._profile, self._findings = router, stepwise, profile, findings
        cluster, graph = router.cluster, router.cluster.graph
        tuning = Tuning.of(cluster).calibrated(cluster.calibration, cluster.host.wiring)
        self.tuning = replace(tuning, gpus_per_thread=profile.gpus_per_thread)
        self.medium, self._turn = media(graph), ring_turns(cluster)
        self.capacity = graph.link_rate * self.tuning.efficiency[self.medium]
        own = graph.link_source < graph.gpus
        widest = np.bincount(graph.link_source[own] * 3 + self.medium[own], graph.link_rate[own], 3 * graph.gpus)
        self._widest: Floats = widest.reshape(-1, 3).max(axis=0)  # per medium: the most that leaves one GPU
        self._known = LRUCache[Hashable, list[Choice]](_LAYOUTS_KEPT)

    def plan(self, request: CollectiveRequest, stopwatch: Stopwatch | None = None) -> NcclPlan:
        """Plan a collective. Groups that lie alike on their hosts, as those of two stages do, share all but routes."""
        first = int(request.members[0, 0])
        first -= first % self.router.cluster.gpus_per_host
        key = contents(request.op, request.members - first, request.shares, request.among)
        if (choices := self._known.get(key)) and choices[0].algorithm.groups.are_cabled_like(request, self.router):
            return self._plan(request, choices)
        groups = ProcessGroups(request, self.router, self._turn)
        if groups.cluster.host.wiring in ("mesh", "mixed") and groups.most_per_host.max() > 2 and groups.op in Ring.ops:
            self._note_ring_order(groups)
        choices = self._known[key] = [
            Choice(algorithm, protocol, algorithm.curve(protocol, self.tuning), self._least_busy(algorithm))
            for algorithm, protocol in self._variants(groups)
        ]
        return self._plan(request, choices)

    def report(self) -> None:
        cluster, profile, findings = self.router.cluster, self._profile, self._findings
        nvlink, pcie, network = self.tuning.efficiency
        chosen = "/".join(filter(None, (profile.algorithm, profile.protocol)))
        choice = f"{chosen}, as asked" if chosen else "the fastest algorithm and protocol for each size"
        inside = f"NVLink at {nvlink:.0%}" + (f", PCIe at {pcie:.0%}" if cluster.graph.has_pcie else "")
        findings.note("profile", f"profile nccl: {choice}, with {inside} and the network at {network:.0%} of line rate")
        if measured := cluster.calibration.of_links:
            findings.note("calibrated", f"the cluster's own {', '.join(measured)} replaced the profile's")
        elif architecture(cluster) != (table := table_for(cluster)):
            message = f"{cluster.gpu or 'an unnamed GPU'} has no constants of its own, so it took {table.title()}'s"
            findings.note("borrowed-constants", message, "`simfront calibrate` fits them to your own nccl-tests logs")
        if cluster.sharp:
            message = "all-reduces between hosts may be summed in the switches, with NCCL's own constants for that"
            findings.note("sharp", message, "no measurement stands behind those times")
        self.router.report(findings)

    def _plan(self, request: CollectiveRequest, choices: list[Choice]) -> NcclPlan:
        return NcclPlan(request, choices, self.router, self.medium, self.tuning, stepwise=self.stepwise)

    def _variants(self, groups: ProcessGroups) -> list[tuple[Algorithm, str]]:
        """Return the algorithms and protocols to choose among, and note any that was asked for and cannot run."""
        name, protocol = self._profile.algorithm, self._profile.protocol
        kinds = [kind for kind in ALGORITHMS.values() if groups.op in kind.ops]
        algorithms = [Direct(groups)] if groups.request.shares is not None else [kind(groups) for kind in kinds]
        missing = {algorithm: algorithm.missing(self.tuning) for algorithm in algorithms}
        asked = next((algorithm for algorithm in algorithms if algorithm.name == name), None)
        if asked and not missing[asked]:
            candidates = [asked]
        else:
            candidates = [each for each in algorithms if each.is_automatic and not missing[each]]
            if name:
                self._fall_back(name, groups, missing[asked] if asked else None)
        variants = [(candidate, each) for candidate in candidates for each in candidate.protocols]
        usable = [(candidate, each) for candidate, each in variants if each != "LL128" or not groups.lacks_ll128]
        chosen = [(candidate, each) for candidate, each in usable if each == protocol]
        if protocol and not chosen:
            offered = any(each == protocol for _, each in variants)
            self._fall_back(protocol, groups, "NVLink, and each NIC on its GPU's PCIe switch" if offered else None)
        return chosen or usable

    def _least_busy(self, algorithm: Algorithm) -> Floats:
        """Bound `Candidate.busy` as if only the GPUs' own links counted, and all were as wide as the widest."""
        widest, (inside, outward) = self._widest, algorithm.sent
        busy = np.zeros((3, len(inside)))
        if widest[NVLINK] and algorithm.groups.all_on_nvlink:
            busy[NVLINK] = inside / widest[NVLINK]
        busy[NETWORK] = outward / ((widest[PCIE] + widest[NETWORK]) or np.inf)
        return busy

    def _note_ring_order(self, groups: ProcessGroups) -> None:
        if not (groups.on_mesh or groups.mesh_rings) or (groups.op is Op.BROADCAST and groups.spans_hosts):
            message = "some rings take one way round a host; a real library takes several, and uses more of its links"
            self._findings.note("ring-order", message)

    def _fall_back(self, name: str, groups: ProcessGroups, needs: str | None) -> None:
        cause = f"over {groups.ranks:,} ranks here: it needs {needs}" if needs else "at all"
        self._findings.note("algorithm-fallback", f"{name} cannot run {groups.op} {cause}; the fastest other way ran")
