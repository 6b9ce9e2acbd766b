"""The base class of NCCL's algorithms, with the cost model that they share. algorithms.py has the algorithms."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar

import numpy as np

from simfront.arrays import Floats, Ints
from simfront.collectives.base import CollectiveRequest
from simfront.collectives.nccl.curve import TimeCurve
from simfront.collectives.nccl.groups import ProcessGroups
from simfront.collectives.nccl.tuning import GB, NETWORK, US, Tuning, Variant
from simfront.collectives.patterns import Pattern
from simfront.ops import Op

PROTOCOLS = ("LL", "LL128", "Simple")
# How NCCL counts channels (src/graph/search.cc and connect.cc).
_PCIE_CHANNELS, _ENOUGH_CHANNELS, _MOST_CHANNELS = 4, 16, 64
_FAST_NIC, _WIDEST_CHANNEL = 45 * GB, 50 * GB
_MOST_HOPS_KEPT = 2**16


class Algorithm(ABC):
    """One algorithm, applied to the process groups of one collective. Arrays have an entry per group."""

    name: ClassVar[str]  # as `--algorithm` takes it
    ops: ClassVar[tuple[Op, ...]]  # the collectives that it can run
    protocols: ClassVar[tuple[str, ...]] = PROTOCOLS
    connections: ClassVar[int] = 2  # for each hop of its pattern
    lone_gpu_hops_as_tree: ClassVar[bool] = False  # with one GPU in each host, a network hop takes the tree's time

    def __init__(self, groups: ProcessGroups) -> None:
        self.groups = groups
        self.passes = 2 if groups.op is Op.ALLREDUCE else 1
        self._kept: Pattern | None = None

    @property
    def is_automatic(self) -> bool:
        """Whether the automatic choice considers it. If not, it runs only under `--algorithm`."""
        return True

    def missing(self, tuning: Tuning) -> str | None:
        """Return, in words, what it needs to run here and lacks; None if it can run."""
        return None

    @abstractmethod
    def pattern(self) -> Pattern:
        """Return who sends how much to whom. The planner routes it to find the bottleneck link."""

    @property
    @abstractmethod
    def hops(self) -> tuple[Ints | Floats, Ints | Floats]:
        """How many hops a chunk crosses one after another, inside hosts and between them. They set the latency."""

    @property
    @abstractmethod
    def sent(self) -> tuple[Floats, Floats]:
        """A lower bound on what the busiest GPU sends, per byte of the buffer: inside its host, and out of it."""

    def pattern_for(self, request: CollectiveRequest) -> Pattern:
        """Return `pattern`, moved to the hosts of a request whose groups are like these."""
        pattern = self._kept or self.pattern()
        if pattern.source.size <= _MOST_HOPS_KEPT:
            self._kept = pattern
        return pattern.moved(self.groups.distance_to(request))

    def curve(self, protocol: str, tuning: Tuning) -> TimeCurve:
        groups, variant, wire = self.groups, self._variant(protocol, tuning), tuning.protocols[protocol]
        inside, between = self.hops
        nvlink_us = variant.nvlink_us * (tuning.chip.ll_pace if protocol == "LL" else 1)
        inside_us = nvlink_us * (1 - groups.on_pcie) + variant.pcie_us * groups.on_pcie
        network_s = self._network_hop_us(protocol, tuning) * US + wire.waits * tuning.hop_latency_s
        overhead = 1 / (tuning.efficiency * wire.payload_share)
        overhead[NETWORK] /= variant.network_efficiency
        zeros = ll_s_per_byte = np.zeros(groups.count)
        if protocol == "LL":
            inside_rate = np.where(groups.on_pcie > 0, tuning.pcie_ll_gb_per_s, tuning.chip.ll_gb_per_s)
            rate = np.where(groups.hosts > 1, np.minimum(inside_rate, tuning.network_ll_gb_per_s), inside_rate)
            ll_s_per_byte = np.maximum(*self.sent) / (rate * GB)
        threads = tuning.gpus_per_thread
        curve = TimeCurve(
            fixed_s=(tuning.chip.launch_us + variant.start_us) * US + self._cable_s,
            hops_s=inside * inside_us * US + between * network_s,
            overhead=overhead,
            channel_s_per_byte=zeros,
            copy_s_per_byte=zeros,
            ramp_s=wire.ramp_us * US,
            stagger_s=threads * self._launch_us(tuning) * US if threads > 1 else 0.0,
        )
        curve = self._adjust(curve, tuning)
        # A channel moves flags as it does payload.
        return curve._replace(channel_s_per_byte=curve.channel_s_per_byte / wire.payload_share).at_least(ll_s_per_byte)

    def _adjust(self, curve: TimeCurve, tuning: Tuning) -> TimeCurve:
        """Add the costs that are this algorithm's own, such as a limit on each channel's rate."""
        return curve

    def _variant(self, protocol: str, tuning: Tuning) -> Variant:
        return tuning.variants[f"{self.name}/{protocol}"]

    def _network_hop_us(self, protocol: str, tuning: Tuning) -> Floats | float:
        usual, lone = self._variant(protocol, tuning).network_us, tuning.variants[f"tree/{protocol}"].network_us
        return np.where(self.groups.most_per_host == 1, lone, usual) if self.lone_gpu_hops_as_tree else usual

    def _launch_us(self, tuning: Tuning) -> float:
        return tuning.launch_per_gpu_us

    @cached_property
    def _cable_s(self) -> Floats:
        return np.asarray(self.hops[0] * self.groups.inside_cable_s + self.hops[1] * self.groups.farthest_cable_s)

    @cached_property
    def _nic_bytes_per_s(self) -> float:
        return float(self.groups.cluster.host.nic_bytes_per_s.max(initial=0)) or _WIDEST_CHANNEL

    def _network_channels(self, rails: Ints | int) -> Ints:
        """Count channels: two for each NIC, or each 400 Gb/s of it, and twice that where fast NICs would have few."""
        nics = np.minimum(rails, self.groups.cluster.host.nics or rails)
        channels = 2 * nics * math.ceil(self._nic_bytes_per_s / _WIDEST_CHANNEL)
        few = (channels < _ENOUGH_CHANNELS) & (self._nic_bytes_per_s > _FAST_NIC)
        return np.asarray(np.minimum(np.where(few, 2 * channels, channels), _MOST_CHANNELS))

    def _channels(self, tuning: Tuning) -> Ints:
        groups = self.groups
        inside = np.where(groups.on_pcie > 0, _PCIE_CHANNELS, tuning.chip.channels)
        return np.where(groups.hosts > 1, self._network_channels(groups.rails), inside)
