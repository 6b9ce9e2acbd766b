"""`Result.explain`: where the busiest rank's time goes, and what each change would really gain."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from simfront.api.request import Request
from simfront.api.what_ifs import Subject, Trial, what_ifs
from simfront.arrays import first_largest
from simfront.cluster.graph import TIER_NAMES, Graph
from simfront.diagnostics import SimfrontError
from simfront.engine.record import LaneRecord
from simfront.engine.sites import Site
from simfront.progress import Progress
from simfront.report.explanation import Explanation
from simfront.report.result import Result

_BOUNDS_LISTED = 5
_ROUNDING = 1e-9


def explain(execute: Callable[[Request], list[Result]], subject: Subject, result: Result) -> Explanation:
    def again(request: Request) -> Result:
        results = execute(replace(request, progress=False))
        return results[subject.job if results[1:] else 0]

    def fits(other: Result) -> bool:
        """A job that is too large already may stay so, but not grow."""
        room = max(gpu.memory_bytes, result.peak_memory_bytes or 0) if (gpu := result._run.program.gpu) else 0
        return (other.peak_memory_bytes or 0) <= room

    def first_that_works(trials: list[Trial]) -> tuple[Trial, Result] | None:
        ran = []
        for trial in trials:
            try:
                ran.append((trial, again(trial.request)))
            except SimfrontError:  # The change makes a plan that does not divide.
                continue
            if fits(ran[-1][1]):
                return ran[-1]
        return ran[0] if ran else None

    progress, ideas, tried = Progress(enabled=subject.request.progress), list(what_ifs(subject, result)), []
    try:
        for done, (trials, cause, symptom) in enumerate(ideas):
            progress.update("trying changes", done / len(ideas))
            if found := first_that_works(trials):
                trial, other = found
                tried.append(
                    {
                        "change": trial.change,
                        "advice": trial.advice,
                        "iteration_time_s": other.iteration_time_s,
                        "gain": _gain(result, other),
                        "fits": fits(other),
                        "cause": cause or None,
                        "symptom": symptom or None,
                    }
                )
        uncontended_s = again(replace(subject.request, uncontended=True)).iteration_time_s
    finally:
        progress.close()

    record = result._run.record
    lane = max(record.lanes, key=lambda lane: sum(lane.breakdown_s[cause] for cause in ("compute", "tp", "cp", "ep")))
    return Explanation(
        iteration_time_s=sum(lane.breakdown_s.values()),
        stage=lane.stage if result.parallelism["pp"] > 1 else None,
        critical_path_s={
            **lane.breakdown_s,
            "compute": lane.breakdown_s["compute"] - lane.slowed_s,
            "slow_gpu": lane.slowed_s,
        },
        contention_s=max(result.iteration_time_s - uncontended_s, 0.0),
        bounds=_bounds(lane, subject.cluster.graph),
        what_ifs=tried,
        diagnostics=result.diagnostics,
    )


def _gain(before: Result, after: Result) -> float:
    """In throughput, since a change may alter the batch."""
    if before.tokens_per_s and after.tokens_per_s:
        return after.tokens_per_s / before.tokens_per_s - 1
    return before.iteration_time_s / after.iteration_time_s - 1 if after.iteration_time_s else 0.0


def _bounds(lane: LaneRecord, graph: Graph) -> list[dict[str, Any]]:
    """Return the collectives that a lane waits for longest, each with the link that it keeps busy for longest."""
    alike: dict[tuple[str, str, str], list[tuple[float, Site]]] = {}
    for site, exposed_s in lane.exposed_s.items():
        made = site.collective
        alike.setdefault((made.name, made.op.value, made.group.value), []).append((exposed_s, site))
    totals = {key: sum(exposed_s for exposed_s, _ in sites) for key, sites in alike.items()}
    least_s = _ROUNDING * sum(lane.breakdown_s.values())
    bounds = []
    for key in sorted((key for key in totals if totals[key] > least_s), key=totals.__getitem__, reverse=True)[
        :_BOUNDS_LISTED
    ]:
        site = max(alike[key], key=lambda pair: pair[0])[1]
        entry: dict[str, Any] = dict(zip(("name", "op", "group"), key, strict=True))
        entry |= {"exposed_s": totals[key], "link": None, "tier": None, "utilization": None}
        if site.flows is not None:
            busy_s = site.flows.link_bytes(site.collective.size_bytes, len(graph.link_rate)) / graph.link_rate
            link = first_largest(busy_s)
            tier, utilization = TIER_NAMES[graph.link_tier[link]], min(float(busy_s[link]) / site.alone_s, 1.0)
            entry |= {"link": graph.link_name(link), "tier": tier, "utilization": utilization}
        bounds.append(entry)
    return bounds
