"""Why an iteration takes as long as it does, in figures and in a few sentences."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from simfront.diagnostics import Diagnostic
from simfront.report.words import CAUSE_NAMES
from simfront.units import format_time

if TYPE_CHECKING:
    import pandas as pd

SCHEMA = 1
_NOTABLE = 0.02  # Another draw of the path hash can change this much.
_SHARE_OF_BEST = 0.25  # Something amiss is named only if mending it gains this much of the best gain.
_BROKEN = ("slow_gpu", "fault")
_WHAT_IF_COLUMNS = ["change", "advice", "iteration_time_s", "gain", "fits", "cause"]
_BOUND_COLUMNS = ["name", "op", "group", "exposed_s", "link", "tier", "utilization"]


class Explanation:
    """What bounds an iteration, and what would shorten it. `Result.explain` makes one; printing it gives the summary.

    Attributes
    ----------
    summary : str
    cause : str
        The main one. Something amiss, if mending it gains much: "oversubscription", "slow_gpu", "fault",
        "micro_batches", "tp_across_hosts", "placement", "collisions" or "other_jobs". Otherwise the largest key of
        `critical_path_s`.
    critical_path_s : dict
        The time of the busiest rank, which sets the pace, by cause. It adds up to the iteration time.
    contention_s : float
        How much shorter the iteration is if each collective has the network to itself.
    bounds : pandas.DataFrame
        The collectives that this rank waits for longest, each with its busiest link and that link's `utilization`
        during a call.
    what_ifs : pandas.DataFrame
        Changes, each simulated, best first. `gain` is in throughput, and `advice` says how to make the change.
    """

    def __init__(
        self,
        *,
        iteration_time_s: float,
        stage: int | None,
        critical_path_s: dict[str, float],
        contention_s: float,
        bounds: list[dict[str, Any]],
        what_ifs: list[dict[str, Any]],
        diagnostics: tuple[Diagnostic, ...],
    ) -> None:
        self._total_s, self._stage, self._bounds, self._diagnostics = iteration_time_s, stage, bounds, diagnostics
        self._what_ifs = sorted(what_ifs, key=lambda tried: (not tried["fits"], -tried["gain"]))
        self.critical_path_s, self.contention_s = critical_path_s, contention_s
        helpful = [tried for tried in self._what_ifs if tried["fits"] and tried["gain"] >= _NOTABLE]
        amiss = _amiss(helpful)
        self.cause: str = amiss[0]["cause"] if amiss else max(critical_path_s, key=critical_path_s.__getitem__)
        self.summary = " ".join(self._sentences(amiss, helpful[0] if helpful else None))

    @cached_property
    def bounds(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._bounds, columns=_BOUND_COLUMNS)

    @cached_property
    def what_ifs(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._what_ifs, columns=_WHAT_IF_COLUMNS)

    def to_dict(self) -> dict[str, Any]:
        """Return what `simfront explain --json` prints."""
        return {
            "schema": SCHEMA,
            "summary": self.summary,
            "cause": self.cause,
            "iteration_time_s": self._total_s,
            "stage": self._stage,
            "critical_path_s": dict(self.critical_path_s),
            "contention_s": self.contention_s,
            "bounds": [dict(bound) for bound in self._bounds],
            "what_ifs": [{key: tried[key] for key in _WHAT_IF_COLUMNS} for tried in self._what_ifs],
            "diagnostics": [found.to_dict() for found in self._diagnostics],
        }

    def __repr__(self) -> str:
        return self.summary

    def _sentences(self, amiss: list[dict[str, Any]], best: dict[str, Any] | None) -> list[str]:
        def offer(tried: dict[str, Any]) -> str:
            return f"{tried['change']} ({tried['advice']}), for {tried['gain']:.0%} more throughput"

        total_s = self._total_s or 1
        parts = sorted(self.critical_path_s.items(), key=lambda part: -part[1])[:3]
        shares = ", ".join(
            f"{time_s / total_s:.0%} on {_phrase(cause)}" for cause, time_s in parts if time_s > _NOTABLE * total_s
        )
        who = "the busiest rank" + ("" if self._stage is None else f", in stage {self._stage},")
        leads = "Time is lost to", "More is lost to"
        sentences = [f"{lead} {tried['symptom']}: {offer(tried)}." for lead, tried in zip(leads, amiss, strict=False)]
        sentences.append(f"Of {format_time(self._total_s)} an iteration, {who} spends {shares or 'none on anything'}.")
        if self.contention_s > _NOTABLE * total_s:
            sentences.append(f"Collectives that meet on a link cost {self.contention_s / total_s:.0%}.")
        if best is None:
            sentences.append(f"No change that was tried gains {_NOTABLE:.0%}.")
        elif best not in amiss[: len(leads)]:
            sentences.append(f"The best change is to {offer(best)}.")
        return sentences


def _amiss(helpful: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the best change for each cause worth naming: broken parts first, and then by gain."""
    best: dict[str, dict[str, Any]] = {}
    for tried in helpful:
        if tried["cause"] in _BROKEN or (tried["cause"] and tried["gain"] >= _SHARE_OF_BEST * helpful[0]["gain"]):
            best.setdefault(tried["cause"], tried)
    if "oversubscription" in best:  # Flows collide because the links are too few.
        best.pop("collisions", None)
    return sorted(best.values(), key=lambda tried: tried["cause"] not in _BROKEN)


def _phrase(cause: str) -> str:
    name = CAUSE_NAMES[cause]
    return (
        f"{name.replace(' ', '-')} communication"
        if name.endswith("parallel")
        else f"the {name}"
        if cause == "bubble"
        else name
    )
