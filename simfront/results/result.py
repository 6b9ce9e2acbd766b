"""The result of a run."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from simfront.arrays import first_largest
from simfront.cluster.graph import TIER_NAMES
from simfront.costs.training import Training
from simfront.engine.critical_path import PathSegment, path_segments
from simfront.engine.outcome import busiest_totals
from simfront.engine.prepared import SMALL
from simfront.files.paths import PathLike, as_path
from simfront.formats.result_json import SCHEMA
from simfront.render.tables import collectives, congestion
from simfront.results.frames import DataFrame, data_frame
from simfront.results.job_report import memory_entries
from simfront.runner.draws import Draws
from simfront.runner.run_data import RunData
from simfront.workload.layout import Layout

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from simfront.results.explanation import Explanation


class SmallCollectives(TypedDict):
    count: int
    time_s: float


class BusiestLink(TypedDict):
    link: str | None
    tier: str | None
    utilization: float


class ResultDocument(TypedDict):
    """What `simfront run --json` prints."""

    schema: int
    workload: str
    cluster: str
    profile: str
    iteration_time_s: float
    measured_time_s: float | None
    iteration_time_range_s: list[float] | None
    faults: list[str]
    healthy_time_s: float | None
    slowdown: float | None
    alone_time_s: float | None
    draws: Draws | None
    gpus: int
    parallelism: dict[str, int]
    breakdown_s: dict[str, float]
    small_collectives: SmallCollectives
    bottleneck: BusiestLink
    congestion: congestion.CongestionDocument
    mfu: float | None
    tflops_per_gpu: float | None
    tokens_per_s: float | None
    peak_memory_bytes: int | None
    device_memory_bytes: int | None
    training: Training | None
    memory: list[Mapping[str, Any]]
    collectives: Sequence[collectives.CollectiveEntry]
    critical_path: list[PathSegment]
    diagnostics: list[Mapping[str, Any]]


class Result:
    """What one iteration costs. `run` makes one.

    Attributes
    ----------
    iteration_time_s : float
    iteration_time_range_s : tuple of float, or None
        The times between which a real run is likely to fall. None where the input gives compute times.
    measured_time_s : float or None
        The step time in the log or the trace that the workload came from, unless flags have made it another job.
    gpus : int
    parallelism : dict
        `tp`, `pp`, `dp`, `ep` and `cp`, as simulated. All are 1 for a trace, which does not tell them.
    breakdown_s : dict
        Time by cause, as a mean over stages. It adds up to the iteration time.
    small_collectives : dict
        The `count` and `time_s` of the collectives that cost a fixed latency.
    bottleneck : dict
        The `link` that carried the most for its rate, its `tier`, and its `utilization` over the iteration.
    congestion : dict
        The `backend`, and the `marks`, `pauses`, `drops` and `peak_queue_bytes` that its packets met, with the worst
        `ports`, the spread of `flow_completion_s`, and which back end ran each of the `collectives`.
    collectives, links, memory, critical_path : pandas.DataFrame
    diagnostics : tuple of Diagnostic
        Every assumption and substitution.
    mfu, tflops_per_gpu, tokens_per_s, peak_memory_bytes, device_memory_bytes
        None where the input does not tell. The last two are the fullest rank's tensors, and those with the reserve.
    faults : tuple of str
    healthy_time_s, slowdown
        With faults: the iteration time without them, and this one over that. Otherwise None.
    alone_time_s
        With other jobs on the fabric: the iteration time without them. Otherwise None.
    draws : dict
        If several seeds of the ECMP hash were run: the `seeds`, each one's `iteration_time_s` and `healthy_time_s`,
        and the mean `slowdown`. Otherwise None.
    training : dict
        With `tokens`: the whole run's `steps`, `days`, `gpu_hours`, `goodput`, `checkpoint_interval_s`, `cost` and
        more. Otherwise None.
    workload, cluster, profile : str
    """

    def __init__(self, run: RunData) -> None:
        self._run = run
        program, cluster, outcome = run.program, run.cluster, run.outcome
        self._collectives = collectives.CollectiveTable(run)
        count, time_s = busiest_totals([calls for calls in outcome.calls if calls.collective.algorithm == SMALL])
        self.workload, self.cluster, self.profile = run.title, cluster.name, run.profile
        self.iteration_time_s, self.measured_time_s = outcome.iteration_s, run.measured_s
        self.faults, self.healthy_time_s, self.alone_time_s = run.options.faults, run.healthy_s, run.alone_s
        self.slowdown = outcome.iteration_s / self.healthy_time_s if self.healthy_time_s else None
        self.draws = deepcopy(run.draws)
        self.gpus = len(run.log.gpus)
        self.parallelism = (program.layout if program else Layout()).degrees()
        self._memory = memory_entries(program) if program else []
        self.training = deepcopy(run.training)
        self.breakdown_s = dict(outcome.breakdown_s)
        self.small_collectives = SmallCollectives(count=round(count), time_s=time_s)
        self.congestion = congestion.tabulate(run)
        self.diagnostics = run.diagnostics
        self.mfu, self.tokens_per_s, self.peak_memory_bytes = run.mfu, run.tokens_per_s, run.peak_memory_bytes
        self.device_memory_bytes, self.tflops_per_gpu = run.device_memory_bytes, run.tflops_per_gpu
        self.iteration_time_range_s = run.iteration_time_range_s
        self.bottleneck: BusiestLink = {"link": None, "tier": None, "utilization": 0.0}
        if run.utilization.any():
            link = first_largest(run.utilization)
            self.bottleneck = {
                "link": cluster.graph.link_name(link),
                "tier": TIER_NAMES[cluster.graph.link_tier[link]],
                "utilization": float(run.utilization[link]),
            }

    @cached_property
    def collectives(self) -> DataFrame:
        """One row for each name, operation, group and size, costliest first. `count` is the calls on one rank."""
        entries = [entry | {"stages": tuple(entry["stages"])} for entry in self._collectives[:]]
        return data_frame(entries, collectives.COLUMNS).astype({"line": "Int64"})

    @cached_property
    def links(self) -> DataFrame:
        """One row for each direction of each cable, busiest first. `payload_bytes` is over the whole iteration."""
        return data_frame(self._run.link_columns())

    @cached_property
    def memory(self) -> DataFrame:
        """One row for each stage, with the bytes on its fullest rank. Empty where the input does not tell."""
        return data_frame(self._memory)

    @cached_property
    def critical_path(self) -> DataFrame:
        """The chain of compute and communication, across ranks, that sets the iteration time: a row for each segment.

        The segments are contiguous, and run from 0 to the iteration time. On a long path, one may join `count` pieces.
        """
        return data_frame(self._segments(), PathSegment.__annotations__)

    def _segments(self) -> list[PathSegment]:
        return path_segments(self._run.critical_path, self._run.log, self.iteration_time_s)

    def explain(self) -> "Explanation":
        """Say what bounds the iteration and what would shorten it. Each what-if is one more simulation."""
        from simfront.analysis.explain import explain
        from simfront.results.explanation import Explanation

        return Explanation(explain(self._run)[0])

    def figure(self, name: str = "timeline") -> "go.Figure":
        """Return one of the report's figures, which a notebook shows and plotly's methods can change or save.

        Parameters
        ----------
        name
            "timeline", "breakdown", "link_load", "fabric", "traffic", "memory", "queues" or "flow_times".

        Raises
        ------
        SimfrontError
            For any other name.
        """
        from simfront.render.figures.run import RunFigures

        return RunFigures(self._run).named(name).to_plotly()

    def to_dict(self) -> ResultDocument:
        """Return what `simfront run --json` prints."""
        return self._summary() | {"collectives": self._collectives[:], "critical_path": self._segments()}

    def _summary(self) -> ResultDocument:
        """Return the document for a short view: its collectives are made on demand, and it has no critical path."""
        return {
            "schema": SCHEMA,
            "workload": self.workload,
            "cluster": self.cluster,
            "profile": self.profile,
            "iteration_time_s": self.iteration_time_s,
            "measured_time_s": self.measured_time_s,
            "iteration_time_range_s": list(span) if (span := self.iteration_time_range_s) else None,
            "faults": list(self.faults),
            "healthy_time_s": self.healthy_time_s,
            "slowdown": self.slowdown,
            "alone_time_s": self.alone_time_s,
            "draws": deepcopy(self.draws),
            "gpus": self.gpus,
            "parallelism": dict(self.parallelism),
            "breakdown_s": dict(self.breakdown_s),
            "small_collectives": self.small_collectives.copy(),
            "bottleneck": self.bottleneck.copy(),
            "congestion": deepcopy(self.congestion),
            "mfu": self.mfu,
            "tflops_per_gpu": self.tflops_per_gpu,
            "tokens_per_s": self.tokens_per_s,
            "peak_memory_bytes": self.peak_memory_bytes,
            "device_memory_bytes": self.device_memory_bytes,
            "training": deepcopy(self.training),
            "memory": [dict(stage) for stage in self._memory],
            "collectives": self._collectives,
            "critical_path": [],
            "diagnostics": [diagnostic.to_dict() for diagnostic in self.diagnostics],
        }

    def write(self, folder: PathLike) -> list[Path]:
        """Write the JSON, the CSVs, the HTML report, a Perfetto trace and SimAI's EndToEnd.csv: all, or none.

        After a run with `flows`, they include the flow list.
        """
        from simfront.render.outputs import write_outputs

        return write_outputs(as_path("." if folder == "" else folder, "folder"), [(self.to_dict(), self._run)])

    def __repr__(self) -> str:
        return f"<Result {self.workload} on {self.cluster}: {self.iteration_time_s:.6g} s an iteration>"

    def _repr_html_(self) -> str:
        from simfront.render.notebook import result_html

        return result_html(self._summary(), self._run.cluster.gpu)
