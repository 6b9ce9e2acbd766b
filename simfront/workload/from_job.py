"""Turns a job into a program, or into the one stage that a SimAI file can hold."""

import numpy as np

from simfront import limits
from simfront.diagnostics import Findings, refuse
from simfront.workload.gpt import Gpt
from simfront.workload.job import Setup
from simfront.workload.layout import Group
from simfront.workload.program import Program, Stage, Table, backward_block, forward_block
from simfront.workload.roofline import MEMORY_EFFICIENCY
from simfront.workload.rows import WEIGHT_GRADIENT, Row
from simfront.workload.trace import Header, Trace


def job_program(setup: Setup) -> Program:
    gpt, layout, schedule = Gpt(setup), setup.layout, setup.schedule
    rows: list[Row] = []

    def place(more: list[Row]) -> tuple[int, int]:
        rows.extend(more)
        return len(rows) - len(more), len(rows)

    stages = []
    for stage in range(layout.pp):
        step = place(gpt.step(stage))
        chunks = [place(gpt.part(part)) for part in range(stage, len(setup.split), layout.pp)]
        stages.append(
            Stage(
                before=forward_block(*step),
                forward=tuple((forward_block(*chunk),) for chunk in chunks),
                backward=tuple((backward_block(*chunk),) for chunk in chunks),
                after=backward_block(*step),
            )
        )
    tokens = layout.dp * schedule.micro_batches * setup.micro_batch * setup.seq
    return Program(
        layout=layout,
        table=Table.of(rows, np.arange(len(rows)), None),
        stages=tuple(stages),
        schedule=schedule,
        transfer_bytes=gpt.activation_bytes,
        tokens=tokens,
        time_at_peak_s=tokens * setup.shape.flops_per_token(setup.seq) / (layout.world_size * setup.gpu.flops_per_s),
        diagnostics=_findings(setup).diagnostics(),
    )


def job_trace(setup: Setup) -> Trace:
    gpt, layout, schedule = Gpt(setup), setup.layout, setup.schedule
    findings = _findings(setup)
    stages = [
        [row for part in range(stage, len(setup.split), layout.pp) for row in gpt.part(part)]
        for stage in range(layout.pp)
    ]
    busiest = int(np.argmax([sum(phase.compute_ns for row in rows for phase in row.phases) for rows in stages]))
    if layout.pp > 1:
        findings.warning(
            "one-stage-only",
            f"SimAI's format holds one stage: it has the rows of stage {busiest}, the busiest, and not the tied "
            "embedding's all-reduce between the end stages",
            "pass the job's flags to `simfront run` to simulate every stage as it is",
            scope="simai",
        )
    step = [_in_background(row) for row in gpt.step(busiest) if row.phases[WEIGHT_GRADIENT].group is Group.DP]
    batch = stages[busiest]
    if len(step) + len(batch) * schedule.micro_batches > limits.ROWS:
        message = f"in SimAI's format the job has over {limits.ROWS:,} rows, which is the limit"
        raise refuse("too-large", message, "lower the global batch, or run the job from its flags under --profile nccl")
    header = Header(
        tp=layout.tp,
        ep=layout.ep,
        pp=layout.pp,
        vpp=schedule.chunks,
        ga=schedule.micro_batches,
        gpus=layout.world_size,
        pp_bytes=gpt.activation_bytes if layout.pp > 1 else 0,
    )
    index = np.concatenate([np.arange(len(step)), np.tile(len(step) + np.arange(len(batch)), schedule.micro_batches)])
    return Trace(header=header, distinct=(*step, *batch), index=index, diagnostics=findings.diagnostics())


def _in_background(row: Row) -> Row:
    """In SimAI's format the weight-gradient column never blocks."""
    return row._replace(phases=(*row.phases[:WEIGHT_GRADIENT], row.phases[WEIGHT_GRADIENT]._replace(blocking=False)))


def _findings(setup: Setup) -> Findings:
    findings = Findings()
    findings.absorb(setup.diagnostics)
    findings.note(
        "roofline-compute",
        f"compute times are a roofline estimate for {setup.gpu.name} ({setup.gpu.matmul_efficiency:.0%} of peak "
        f"FLOP/s, {MEMORY_EFFICIENCY:.0%} of memory bandwidth); whether the job fits in memory is not checked",
    )
    return findings
