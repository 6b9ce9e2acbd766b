"""The time of one algorithm and protocol, as a function of the size."""

from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats

_TINY_S = 1e-30


class PipelineFill(NamedTuple):
    """The time that the first chunk takes to cross a pipeline. It grows with the chunks, until they are full size."""

    growth_s: Floats  # it takes sqrt(growth * moving time) at first
    longest_s: Floats

    def time_s(self, moving_s: Floats) -> Floats:
        growing_s = np.sqrt(self.growth_s * moving_s)
        return np.asarray(growing_s * self.longest_s / np.maximum(np.hypot(growing_s, self.longest_s), _TINY_S))


class TimeCurve(NamedTuple):
    """The terms of a collective's time. Arrays have an entry per group. No term falls as the size grows."""

    fixed_s: Floats  # the launch and the cables' latency
    hops_s: Floats  # the software's latency, over all the hops that a chunk crosses
    overhead: Floats  # per medium: the time that its bytes take, over their time at line rate
    channel_s_per_byte: Floats  # what the channels need, however fast the links are
    copy_s_per_byte: Floats
    ramp_s: Floats | float
    overlaps: bool = False  # a ring has several chunks under way, so its transfers hide much of its latency
    fill: PipelineFill | None = None
    stagger_s: float = 0.0  # between the first rank's launch and the last one's

    def at_least(self, s_per_byte: Floats | float) -> "TimeCurve":
        """Return the curve with the channels' rate capped, however fast the links are."""
        return self._replace(channel_s_per_byte=np.maximum(self.channel_s_per_byte, s_per_byte))

    def link_s_per_byte(self, busy: Floats) -> Floats:
        """Add overheads to `busy[medium, group]`, the bottleneck link's time per byte of the buffer at line rate."""
        return np.asarray((busy * self.overhead[:, None]).max(axis=0))

    def time_s(self, size_bytes: float | Floats, busy: Floats) -> Floats:
        """Return each group's time, or [size, group]. Sizes lie together in memory, since they can be far more."""
        s_per_byte = np.maximum(self.link_s_per_byte(busy), self.channel_s_per_byte)
        moving_s, copying_s = (np.multiply(size_bytes, each, order="F") for each in (s_per_byte, self.copy_s_per_byte))
        hops_s = self.hops_s + self.fill.time_s(moving_s) if self.fill else self.hops_s
        time_s = np.hypot(hops_s, moving_s) if self.overlaps else hops_s + moving_s
        time_s += self.fixed_s + np.sqrt(self.ramp_s * moving_s) + copying_s
        return np.asarray(np.hypot(time_s, self.stagger_s) if self.stagger_s else time_s)
