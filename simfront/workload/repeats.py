"""Finds the micro-batches and the layers in a trace, which marks neither."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from simfront.arrays import Ints
from simfront.diagnostics import Findings, plural
from simfront.workload.layout import divisors
from simfront.workload.rows import Row
from simfront.workload.trace import Trace

PLACEHOLDER_NS = 1  # AICB writes 0 or 1 where it has no measured time


class Repeat(NamedTuple):
    """`times` copies of `period` rows, from row `first` on."""

    first: int
    period: int
    times: int

    @property
    def end(self) -> int:
        return self.first + self.period * self.times


def row_keys(trace: Trace, *, by_name: bool = True) -> Ints:
    """Number the rows so that those with the same name and collectives match, whatever their compute times."""

    def key(row: Row) -> Hashable:
        return row.name if by_name else "", *(phase[1:] if phase.op else None for phase in row.phases)

    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key(row), len(numbers)) for row in trace.distinct])[trace.index]


def find_micro_batches(trace: Trace, wanted: int, findings: Findings, header_lines: tuple[int, ...]) -> Repeat:
    """Return the rows that the pipeline schedules. Where they are not `wanted` copies, say what stands in."""
    work = trace.where(
        lambda row: any(phase.compute_ns > PLACEHOLDER_NS or (phase.op and phase.blocking) for phase in row.phases)
    )
    single = Repeat(int(work[0]), int(work[-1] - work[0]) + 1, 1) if len(work) else Repeat(len(trace.index), 0, 1)
    if wanted == 1:
        return single
    keys = row_keys(trace)
    if found := _longest(keys, work, wanted, exactly=True):
        return found
    if found := _longest(row_keys(trace, by_name=False), work, wanted, exactly=True):
        message = f"no rows repeat {wanted} times by name; matched micro-batches by their collectives alone"
        findings.note("micro-batches-unnamed", message, "", header_lines)
        return found
    found = _longest(keys, work, wanted, exactly=False) or single
    findings.warning(
        "micro-batches-not-found",
        f"the header says ga: {wanted}, but no rows repeat {wanted} times; "
        f"scheduled the rows as {plural(found.times, 'micro-batch', 'micro-batches')}",
        "ga does not repeat rows: list every micro-batch in the file, or correct ga",
        header_lines,
    )
    return found


def _longest(keys: Ints, work: Ints, wanted: int, *, exactly: bool) -> Repeat | None:
    """Find the repeat with the most rows. It must hold work, and every copy of the row that it starts with."""
    order = np.argsort(keys, kind="stable")
    counts = np.bincount(keys)
    begins = np.cumsum(counts) - counts
    candidates = []
    for key in np.flatnonzero(counts > 1).tolist():
        rows = order[begins[key] : begins[key] + counts[key]]
        options: Iterable[int] = [wanted] if exactly else divisors(len(rows))[1:]
        candidates += [
            Repeat(int(rows[0]), int(rows[len(rows) // times] - rows[0]), times)
            for times in options
            if len(rows) % times == 0
        ]
    candidates.sort(key=lambda repeat: (repeat.first - repeat.end, abs(repeat.times - wanted), repeat.first))
    for repeat in candidates:
        first, period, _ = repeat
        holds_work = not len(work) or np.searchsorted(work, first) < np.searchsorted(work, repeat.end)
        if holds_work and np.array_equal(keys[first : repeat.end - period], keys[first + period : repeat.end]):
            return repeat
    return None


def layer_starts(keys: Ints) -> Ints:
    """Return where each layer of a micro-batch starts: at each copy of the first row that recurs.

    >>> layer_starts(np.array([9, 1, 2, 1, 2, 7])).tolist()
    [1, 3]
    """
    recurring = np.flatnonzero(np.bincount(keys)[keys] > 1)
    return np.flatnonzero(keys == keys[recurring[0]]) if len(recurring) else np.arange(len(keys))
