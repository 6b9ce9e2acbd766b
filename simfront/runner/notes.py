"""Notes that can only be made after a run: idle options, repeated jobs, and collectives that made no flows."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from simfront.arrays import Ints
from simfront.cluster.health import Fault
from simfront.diagnostics import Diagnostic, Findings, input_note
from simfront.diagnostics.phrases import plural
from simfront.engine.outcome import Outcome, busiest_totals
from simfront.engine.prepared import FREE, SMALL, CollectiveSpec
from simfront.runner.options import RunOptions
from simfront.units import format_time
from simfront.workload.program.model import Program
from simfront.workload.traces.graph import TaskGraph

_NOTABLE = 0.02


def note_idle_seed(seed: int, findings: Findings) -> None:
    """Note a seed that chose no path. Call this after the planners have reported, unless it drew something else."""
    if seed and not findings.has("hashed-paths", "balanced-paths"):
        findings.note("no-effect", "--seed has no effect, since no path was chosen by a hash")


def note_faults(faults: list[Fault], job_gpus: list[Ints], end_s: float, findings: Findings) -> None:
    """Note the faults that strike after the iteration or on a GPU that no job uses, and GPUs that come back."""
    for fault in faults:
        if fault.at_s >= end_s:
            findings.note("no-effect", f"{fault.text} has no effect: the iteration is over at {format_time(end_s)}")
        elif len(fault.gpus) and not np.isin(fault.gpus, np.concatenate(job_gpus)).any():
            which = "that GPU" if len(fault.gpus) == 1 else "those GPUs"
            findings.note("no-effect", f"{fault.text} has no effect: no rank runs on {which}")
        elif fault.slows_compute and not fault.factor:
            message = f"under {fault.text}, the GPUs pause, keep their memory, and go on from where they were"
            findings.note("paused-gpus", message, "a GPU that is reset makes a real job restart from its checkpoint")


def repeat_notes(outcome: Outcome) -> Iterator[Diagnostic]:
    """Say so if a job's mean iteration is unlike its first, which is the one that its event log holds."""
    repeats = f"{outcome.iterations:,} iterations" if outcome.iterations > 1 else "the draws"
    if not math.isclose(outcome.iteration_s, outcome.log.end_s, rel_tol=_NOTABLE):
        message = (
            f"the time is the mean of {repeats}; the timeline, the link load, the critical "
            f"path and the explanation are from the first, which took {format_time(outcome.log.end_s)}"
        )
        remedy = "to study a fault's effect, let it apply from the start" if outcome.iterations > 1 else ""
        yield input_note("first-iteration", message, remedy)


def flowless_notes(program: Program | TaskGraph, outcome: Outcome, options: RunOptions) -> tuple[Diagnostic, ...]:
    """Say which collectives made no flows: small ones, empty ones, and those in groups of one rank."""
    findings = Findings(program.file if isinstance(program, Program) else None)

    def lines(specs: Iterable[CollectiveSpec]) -> list[int]:
        tags = [spec.tag for spec in specs if spec.tag is not None]
        return program.table.lines_of(tags) if isinstance(program, Program) else []

    if small := [totals for totals in outcome.calls if totals.collective.algorithm == SMALL]:
        count, time_s = busiest_totals(small)
        message = (
            f"{plural(round(count), 'collective')} under {options.small_bytes:,} bytes made no flows, "
            f"and cost a fixed latency: {format_time(time_s)} in all"
        )
        remedy = "--small-bytes and --small-latency change this"
        findings.note("small-collectives", message, remedy, lines(totals.collective.spec for totals in small))
    elif options.small_latency_s is not None:
        findings.note("no-effect", "--small-latency has no effect, since no collective is small")
    made = (totals.collective for totals in outcome.calls)
    free = [each.spec for each in made if each.algorithm == FREE and each.spec.tag is not None]
    if empty := [spec for spec in free if not spec.size_bytes]:
        findings.note("zero-bytes", "collectives of 0 bytes cost nothing", "write NONE in their place", lines(empty))
    for group in sorted({spec.communicator.category for spec in free if spec.size_bytes}):
        alone = lines(spec for spec in free if spec.size_bytes and spec.communicator.category is group)
        remedy = "the column picks the group: DP for weight gradients, TP otherwise; _EP and _DP_EP override it"
        findings.note("group-of-one", f"collectives in {group.name} groups of one rank cost nothing", remedy, alone)
    return findings.diagnostics()
