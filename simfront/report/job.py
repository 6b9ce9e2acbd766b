"""What `simfront generate` says about a job."""

from collections.abc import Iterable
from typing import Any

from simfront.diagnostics import Diagnostic, gravest_first
from simfront.workload.job import Setup
from simfront.workload.program import Program


def describe_job(setup: Setup, program: Program, more: Iterable[Diagnostic]) -> dict[str, Any]:
    entries = []
    for stage in range(program.layout.pp):
        counts = program.call_counts(program.cell_runs(stage))
        calls = [(program.table.collectives[call], count) for call, count in counts.items()]
        for backward in (False, True):
            calls.append((program.transfer(backward=backward), program.schedule.sends(stage, backward=backward)))
        entries += [
            {
                "name": made.name,
                "op": made.op.value,
                "group": made.group.value,
                "ranks": program.ranks(made),
                "bytes": made.size_bytes,
                "count": count,
                "stage": stage,
            }
            for made, count in calls
            if count
        ]
    return {
        "schema": 1,
        "parameters": setup.parameters,
        "active_parameters": setup.parameters,
        "peak_memory_bytes": None,
        "gpus": program.layout.world_size,
        "parallelism": program.layout.degrees(),
        "collectives": entries,
        "diagnostics": [found.to_dict() for found in gravest_first((*program.diagnostics, *more))],
    }
