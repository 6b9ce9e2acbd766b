"""From what a user names as a workload to the program that runs."""

from dataclasses import replace
from typing import NamedTuple

from simfront.cluster.model import Cluster
from simfront.diagnostics import Findings, SimfrontError, remark
from simfront.inputs.jobs import load_job, names_a_job, set_up
from simfront.inputs.paths import PathLike
from simfront.inputs.workloads import load_workload
from simfront.workload.as_simai import simai_header, simai_rows
from simfront.workload.from_job import job_program
from simfront.workload.from_trace import trace_layout, trace_program
from simfront.workload.job import Job, overridden
from simfront.workload.program import Program
from simfront.workload.to_trace import job_trace
from simfront.workload.trace import Header, Trace

_LONGEST_PLACEHOLDER_S = 2.5e-9  # 1 ns in the file, and the 1 ns that the simai profile adds


class Built(NamedTuple):
    title: str
    program: Program
    as_simai: Header | None  # under SimAI's reading: the header of the trace that it came from
    plan: Job | None = None  # with its defaults filled in


def load_source(workload: Job | Trace | PathLike) -> Job | Trace:
    if isinstance(workload, Job | Trace):
        return workload
    return load_job(workload) if names_a_job(workload) else load_workload(workload)


def build(
    source: Job | Trace, cluster: Cluster, room: int | None, vpp: int | None, small_bytes: int, *, literal: bool
) -> Built:
    """`room` is the GPUs that the workload was given, if not the whole cluster. `literal` asks for SimAI's reading."""
    if isinstance(source, Trace):
        program = _trace_program(source, room or cluster.gpus, vpp, small_bytes, literal=literal)
        if program.table.compute_s.max() > _LONGEST_PLACEHOLDER_S:
            note = remark(
                "compute-from-file", "compute times are the file's own, whichever accelerator the cluster has"
            )
            program = replace(program, diagnostics=(*program.diagnostics, note))
        return Built(source.file or "", program, source.header if literal else None)

    title = (source._origin.file if source._origin else source.model) or "custom GPT"
    values = {"vpp": vpp, "gpus": None if source.gpus else room}
    setup = set_up(overridden(source, {name: value for name, value in values.items() if value}), cluster)
    own, plan = job_program(setup), setup.job
    if not literal:
        return Built(title, own, None, plan)
    trace = job_trace(setup)
    exported = _trace_program(trace, room or cluster.gpus, None, small_bytes, literal=True)
    exported = replace(exported, gpu=own.gpu, memory=own.memory, diagnostics=own.diagnostics + exported.diagnostics)
    if exported.layout.world_size == own.layout.world_size:  # Otherwise SimAI has run another job.
        exported = replace(exported, tokens=own.tokens, time_at_peak_s=own.time_at_peak_s)
    return Built(title, exported, trace.header, plan)


def _trace_program(source: Trace, gpus: int, vpp: int | None, small_bytes: int, *, literal: bool) -> Program:
    findings = Findings(source.file)
    findings.absorb(found for found in source.diagnostics if found.severity == "error")
    header = source.header and (simai_header(source.header, gpus, findings) if literal else source.header)
    layout = trace_layout(header, gpus, findings) if header else None
    if findings.failed or layout is None:
        raise SimfrontError(source.diagnostics + findings.diagnostics())
    trace = replace(source, header=header)
    if literal:
        trace = simai_rows(trace, layout, small_bytes, findings)
    return trace_program(trace, layout, vpp and int(vpp), findings)
