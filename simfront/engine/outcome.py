"""The totals of one job's iteration, which every driver returns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from simfront.arrays import Floats
from simfront.engine.congestion.log import CongestionLog
from simfront.engine.events import EventLog
from simfront.engine.flow_log import LoggedFlows
from simfront.engine.prepared import PreparedCollective
from simfront.ops import CAUSES


@dataclass(slots=True, eq=False)
class CallTotals:
    """All the calls that one rank class makes of one collective."""

    rank_class: int
    collective: PreparedCollective
    total_s: float  # from start to end, summed


class CellTotals(NamedTuple):
    """Rank 0's totals for each cell of a program's table, which SimAI's EndToEnd.csv lists."""

    runs: Floats
    exposed_s: Floats  # communication that it waited for
    total_s: Floats  # communication from the call to its end
    pipeline_s: float  # and, over all cells, its waits on other stages
    bubble_s: float


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Outcome:
    """One job's iteration time and where it went. If the job repeated, these are means, with the first one's log."""

    iteration_s: float
    breakdown_s: dict[str, float]  # the mean over stages
    calls: list[CallTotals]
    link_bytes: Floats
    log: EventLog
    iterations: int = 1
    rank0: CellTotals | None = None  # if it ran a program
    flows: LoggedFlows | None = None  # of all the jobs, if they ran step by step
    congestion: CongestionLog = field(default_factory=CongestionLog)


def mean_of(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the mean of one job's iterations, with the log of the first."""
    first, count = outcomes[0], len(outcomes)
    if count == 1:
        return first
    cells = [each.rank0 for each in outcomes if each.rank0]
    return replace(
        first,
        iterations=count,
        iteration_s=sum(each.iteration_s for each in outcomes) / count,
        breakdown_s={cause: sum(each.breakdown_s[cause] for each in outcomes) / count for cause in CAUSES},
        calls=[
            replace(alike[0], total_s=sum(calls.total_s for calls in alike) / count)
            for alike in zip(*(each.calls for each in outcomes), strict=True)
        ],
        link_bytes=np.mean([each.link_bytes for each in outcomes], axis=0),
        rank0=CellTotals._make(sum(values) / count for values in zip(*cells, strict=True)) if cells else None,
    )


def busiest_totals(calls: list[CallTotals]) -> tuple[float, float]:
    """Return the count and the time of some calls, on the rank class that makes the most of them."""
    if len(calls) == 1:
        return calls[0].collective.spec.mean_calls, calls[0].total_s
    counts = defaultdict[int, float](int)
    for totals in calls:
        counts[totals.rank_class] += totals.collective.spec.mean_calls
    if not counts:
        return 0, 0.0
    busiest, count = max(counts.items(), key=lambda pair: pair[1])
    return count, sum(totals.total_s for totals in calls if totals.rank_class == busiest)
