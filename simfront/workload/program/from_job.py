"""`job_program`: turns a resolved job into the `Program` that the engine runs."""

from dataclasses import replace

import numpy as np

from simfront.arrays import freeze
from simfront.diagnostics import Findings, input_error
from simfront.hardware import Accelerator
from simfront.ops import INPUT_GRADIENT, PHASES, WEIGHT_GRADIENT
from simfront.workload.plan.counts import count_work
from simfront.workload.plan.memory import job_memory
from simfront.workload.plan.memory_advice import warn_if_too_large
from simfront.workload.plan.resolve import ResolvedJob
from simfront.workload.plan.uncertainty import measured_like, time_spread
from simfront.workload.program.cells import CellGrid, SharedCells
from simfront.workload.program.data_parallel import (
    HOST_ADAM_PER_S,
    PCIE_EFFICIENCY,
    LayerSteps,
    When,
    stage_work,
    transfer_size,
)
from simfront.workload.program.model import NO_CALL, NO_WAIT, Block, Blocks, Collective, Program, Stage, Table

_Placed = list[tuple[list[int], When]]  # the cells of each run of steps


def job_program(resolved: ResolvedJob) -> Program:
    config, layout, schedule = resolved.layer_config, resolved.layout, resolved.schedule
    flops, trained, masked_flops = count_work(resolved.shape, config)
    if config.job.trains and not trained:
        raise input_error(
            "bad-value",
            f"--freeze {resolved.asked.freeze} leaves nothing to train",
            "freeze less, or pass --phase prefill",
        )
    findings, memory = Findings(), job_memory(resolved)
    for gpu in dict.fromkeys(run.gpu for run in resolved.accelerators):
        _note_times(resolved, gpu, findings)
    warn_if_too_large(resolved, memory, findings)
    batches = layout.dp * schedule.micro_batches
    return replace(
        _passes(resolved, CellGrid()),
        tokens=batches * config.job.micro_batch * (1 if config.job.decodes else config.job.seq),
        time_at_peak_s=batches * flops / sum(gpu.flops_per_s * ranks for gpu, ranks in resolved.accelerators),
        flops_per_gpu=batches * (flops - masked_flops) / layout.world_size,
        spread=time_spread(resolved),
        accelerators=tuple(resolved.config_of(stage).gpu for stage in range(layout.pp)),
        memory=memory,
        diagnostics=resolved.diagnostics + findings.diagnostics(),
    )


def condensed_program(resolved: ResolvedJob) -> Program:
    """Return only a job's passes, with one set of cells for all the layers that are alike. That is far quicker."""
    return _passes(resolved, SharedCells())


def _passes(resolved: ResolvedJob, grid: CellGrid) -> Program:
    def place(stage: int, runs: list[LayerSteps]) -> _Placed:
        return [(grid.place_steps((stage, run.layer), run.steps), run.when) for run in runs]

    stages, schedule = [], resolved.schedule
    columns = (INPUT_GRADIENT, WEIGHT_GRADIENT) if schedule.defers_weights else ()
    for stage in range(resolved.layout.pp):
        work = stage_work(resolved, stage)
        before = _block(place(stage, work.before))
        chunks = []
        for chunk in work.chunks:
            forward, backward = place(stage, chunk.forward), place(stage, chunk.backward)
            split = [_blocks(_in_column(backward, column)) for column in columns]
            chunks.append((_blocks(forward), _blocks(backward), *split))
        stages.append(Stage(before=before, chunks=tuple(chunks), after=_block(place(stage, work.after))))
    return Program(
        layout=resolved.layout,
        table=_table(grid),
        stages=tuple(stages),
        schedule=schedule,
        transfer_bytes=transfer_size(resolved).bytes,
    )


def _block(placed: _Placed) -> Block:
    return np.array([cell for cells, _ in placed for cell in cells], np.int32)


def _in_column(placed: _Placed, column: int) -> _Placed:
    return [([cell for cell in cells if cell % PHASES == column], when) for cells, when in placed]


def _blocks(placed: _Placed) -> Blocks:
    special = [when for cells, when in placed if cells]
    return Blocks(
        (_block([(cells, when) for cells, when in placed if when is When.ALWAYS]),),
        first=_block(placed) if When.FIRST in special else None,
        last=_block(placed) if When.LAST in special else None,
    )


def _table(grid: CellGrid) -> Table:
    numbers: dict[Collective, int] = {}
    cells = grid.cells
    call = np.array([numbers.setdefault(cell.call, len(numbers)) if cell.call else NO_CALL for cell in cells], np.int32)
    wait = np.array([NO_WAIT if cell.wait is None else cell.wait for cell in cells], np.int8)
    costs = np.array([cell.cost for cell in cells], np.float64)
    compute_s, work = costs[:, 0].copy(), costs[:, 1:]
    freeze(call, wait, compute_s, work)
    names = tuple(grid.names)
    return Table(
        names=names, lines=None, compute_s=compute_s, call=call, collectives=tuple(numbers), wait=wait, work=work
    )


def _note_times(resolved: ResolvedJob, gpu: Accelerator, findings: Findings) -> None:
    config, factor = resolved.layer_config, resolved.context.compute_efficiency
    message = (
        f"{'other ' if config.measured_s else ''}compute times are modelled for {config.job.software} on {gpu.name}"
    )
    if factor:
        message += f", at {factor} times the usual speed, as the cluster's compute_efficiency says"
    findings.note("roofline-compute", message)
    if not (gpu.measured or factor or config.measured_s):
        same_chip = measured_like(gpu)
        source = f"those fitted on {' and '.join(same_chip)}" if same_chip else "estimates"
        findings.note(
            "unmeasured-hardware",
            f"no measured training run is behind the times for {gpu.name}: its shares of the datasheet's rates are "
            f"{source}",
            "`simfront calibrate --step-time` fits them to a run of your own",
        )
    if resolved.settings.offload:
        sharing = gpu.gpus_per_cpu
        cpu = f"a CPU for every {sharing} GPUs" if sharing else "each host"
        findings.note(
            "offloaded-optimizer",
            f"the optimizer's step counts as compute: copies at {gpu.pcie_bytes_per_s * PCIE_EFFICIENCY / 1e9:.3g} "
            f"GB/s a GPU, and Adam at {HOST_ADAM_PER_S / 1e9:g} billion parameters a second on {cpu}",
        )
