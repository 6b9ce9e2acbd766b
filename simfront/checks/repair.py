"""Mends the collectives that would stall SimAI, without removing any traffic."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from simfront import limits
from simfront.arrays import Ints
from simfront.checks.cells import describe
from simfront.checks.stalls import SMALL_BYTES, Ns3Rules
from simfront.cluster.model import Cluster
from simfront.diagnostics import Diagnostic, plural, printable, spans
from simfront.inputs import load_cluster
from simfront.units import format_time
from simfront.workload.rows import PHASES, Op, Phase
from simfront.workload.trace import Trace

if TYPE_CHECKING:
    from simfront.checks.timing import Timer


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """`time_change_s` is what it adds to the iteration under the simai profile, over all its lines; None if unknown."""

    code: str
    lines: tuple[int, ...]
    message: str
    effect: str = "no effect on the time"
    time_change_s: float | None = 0.0

    def to_dict(self) -> dict[str, Any]:
        keys = "code", "message", "effect", "time_change_s"
        return {"lines": list(self.lines)} | {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        place = f"line{'s' * (len(self.lines) > 1)} {spans(self.lines)}: " if self.lines else ""
        return printable(f"fixed[{self.code}]: {place}{self.message}; {self.effect}")


class Mender:
    """`notes` say what the times in the changes assume."""

    def __init__(self, rules: Ns3Rules, cluster: Cluster | None, conf: str | None, *, keep_small: bool = False) -> None:
        self._rules, self._cluster, self._conf, self._keep_small = rules, cluster, conf, keep_small
        self.notes: list[Diagnostic] = []

    def mend(self, trace: Trace) -> tuple[Trace, list[Change]]:
        rows = list(trace.distinct)
        found: dict[Change, list[Ints]] = {}
        mend_call = cache(self._mend_call)
        for kind, row in enumerate(trace.distinct):
            for at in range(PHASES):
                phase = row.phases[at]
                if phase.op and (mended := mend_call(at, Phase(0, *phase[1:]), row.delay_ns)):
                    new, change = mended
                    new = new._replace(compute_ns=new.compute_ns + phase.compute_ns)
                    rows[kind] = rows[kind]._replace(
                        phases=(*rows[kind].phases[:at], new, *rows[kind].phases[at + 1 :])
                    )
                    found.setdefault(change, []).append(trace.copies(kind))
        changes = [
            _over(change, sum(map(len, copies)), sorted(line for some in copies for line in trace.lines_of(some)))
            for change, copies in found.items()
        ]
        return replace(trace, distinct=tuple(rows)), changes

    def _mend_call(self, at: int, phase: Phase, delay_ns: float) -> tuple[Phase, Change] | None:
        rules, what, nothing = self._rules, describe(at, phase), phase._replace(op=None, size_bytes=0)
        if not phase.size_bytes:
            return nothing, Change(code="zero-bytes", lines=(), message=f"{what} became NONE")
        group = rules.build.group(at, phase)
        if group is None or phase.op is None or phase.op is Op.BROADCAST:
            return None
        if rules.is_small(at, phase):
            if self._keep_small:
                return None
            latency_ns = round(self._timer.latency_s(phase.op, group) * 1e9 + delay_ns)
            message = f"{what} became {format_time(latency_ns / 1e9)} of compute"
            change = Change(code="small-collective", lines=(), message=message)
            if not phase.blocking:
                change = replace(
                    change, effect="it no longer overlaps, which adds at most", time_change_s=latency_ns / 1e9
                )
            return nothing._replace(compute_ns=latency_ns), change

        def stalls(size: int) -> bool:
            failures = (build.failure(at, phase._replace(size_bytes=size)) for build in builds)
            return any(failure and failure.code == "flow-size" for failure in failures)

        builds = [rules.build, *(doubt.build for doubt in rules.older)]
        if not stalls(phase.size_bytes) or (size := nearest_size(phase.size_bytes, stalls)) is None:
            return None
        new = phase._replace(size_bytes=size)
        before, after = (self._timer.time_s(phase.op, group, rules.build.size(at, each)) for each in (phase, new))
        message = f"{what} became {size} bytes ({size - phase.size_bytes:+})"
        effect = "the time changes by" if phase.blocking else "the time changes by at most"
        return new, Change(code="flow-size", lines=(), message=message, effect=effect, time_change_s=after - before)

    @cached_property
    def _timer(self) -> "Timer":
        from simfront.checks.timing import Timer  # Only here are the kernels needed.

        build = self._rules.build
        gpu = "H100" if build.nvls else "A100"
        cluster = self._cluster or load_cluster(f"hpn{build.layout.world_size}:gpu={gpu}")
        return Timer(build, cluster, self._conf, self.notes)


def _over(change: Change, calls: int, lines: list[int]) -> Change:
    """Turn the change to one call into the change to all like it."""
    total_s = (change.time_change_s or 0.0) * calls
    amount = f" {'+' * (total_s >= 0)}{format_time(total_s)}" if change.code == "flow-size" or total_s else ""
    message = change.message + (f", in {plural(calls, 'row')}" if calls > 1 else "")
    return replace(change, lines=tuple(lines), message=message, effect=change.effect + amount, time_change_s=total_s)


def nearest_size(size: int, stalls: Callable[[int], bool]) -> int | None:
    """Return the closest size that is neither small nor stalls; the larger one in a tie.

    Sizes that stall come in runs over a hundred times shorter than the runs between them, so doubling the distance
    lands in the next good run, and halving finds its edge.

    >>> nearest_size(9000, lambda size: 8948 <= size <= 9008)
    9009
    """
    found = []
    for sign in (1, -1):
        bad, good = 0, 1
        while SMALL_BYTES <= size + sign * good <= limits.NUMBER and stalls(size + sign * good):
            bad, good = good, 2 * good
        while good - bad > 1:
            middle = (good + bad) // 2
            in_range = SMALL_BYTES <= size + sign * middle <= limits.NUMBER
            bad, good = (middle, good) if in_range and stalls(size + sign * middle) else (bad, middle)
        if SMALL_BYTES <= size + sign * good <= limits.NUMBER:
            found.append(size + sign * good)
    return min(found, key=lambda other: abs(other - size), default=None)
