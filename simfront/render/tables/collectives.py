"""The table of a run's collectives, in which like calls are merged."""

from functools import cache
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np

from simfront.arrays import Floats, Ints, offsets, totals_by
from simfront.engine.prepared import CollectiveSpec
from simfront.ops import PHASES, Op
from simfront.runner.run_data import RunData
from simfront.workload.program.model import NO_CALL, Program


class CollectiveEntry(TypedDict):
    name: str
    line: int | None
    op: str
    group: str
    ranks: int
    bytes: int
    count: float  # whole, unless the steps of a trace differ
    time_s: float
    algorithm: str
    busbw_bytes_per_s: float
    stages: list[int]


COLUMNS = tuple(CollectiveEntry.__annotations__)
Columns = dict[str, list[Any]]  # by those names. A file may have 100,000 entries.


def tabulate(run: RunData) -> Columns:
    """Return the columns of an entry for each name, operation, group and size, costliest first."""
    if not run.outcome.calls:
        return {name: [] for name in COLUMNS}
    rank_class, collectives, total_s = zip(*run.outcome.calls, strict=True)
    specs, numbers = [each.spec for each in collectives], dict[object, int]()
    keys = ((spec.name, spec.op, spec.communicator.category, spec.size_bytes) for spec in specs)
    entry = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    calls, classes = np.array([spec.mean_calls for spec in specs], np.float64), np.array(rank_class)
    time_s = np.bincount(entry, total_s) / np.bincount(entry, calls)
    count, line = np.zeros(len(numbers)), np.full(len(numbers), np.inf)
    on_one_class = np.unique(entry * (classes.max() + 1) + classes, return_inverse=True)[1]
    np.maximum.at(count, entry, totals_by(on_one_class, calls))
    np.minimum.at(line, entry, _first_lines(run.program, specs))
    line[np.isinf(line)] = 0
    order = np.lexsort((line, -count * time_s))
    stages = _stages(entry, np.array([each.stage for each in run.log.rank_classes])[classes])
    first = [collectives[at] for at in np.unique(entry, return_index=True)[1][order].tolist()]
    specs = [each.spec for each in first]
    ranks = [spec.communicator.members.shape[1] for spec in specs]
    bus_factor = cache(Op.bus_factor)
    bus_bytes = np.array([spec.size_bytes * bus_factor(spec.op, each) for spec, each in zip(specs, ranks, strict=True)])
    return {
        "name": [spec.name for spec in specs],
        "line": [each or None for each in line[order].astype(np.int64).tolist()],
        "op": [str(spec.op) for spec in specs],
        "group": [str(spec.communicator.category) for spec in specs],
        "ranks": ranks,
        "bytes": [spec.size_bytes for spec in specs],
        "count": [int(each) if each.is_integer() else each for each in count[order].tolist()],
        "time_s": time_s[order].tolist(),
        "algorithm": [each.algorithm for each in first],
        "busbw_bytes_per_s": (bus_bytes / np.where(time_s > 0, time_s, np.inf)[order]).tolist(),
        "stages": [stages[at] for at in order.tolist()],
    }


def entries(columns: Columns) -> list[CollectiveEntry]:
    return [
        {
            "name": name,
            "line": line,
            "op": op,
            "group": group,
            "ranks": ranks,
            "bytes": size,
            "count": count,
            "time_s": time_s,
            "algorithm": algorithm,
            "busbw_bytes_per_s": busbw,
            "stages": list(stages),
        }
        for name, line, op, group, ranks, size, count, time_s, algorithm, busbw, stages in zip(
            *columns.values(), strict=True
        )
    ]


def _stages(entry: Ints, stage: Ints) -> list[tuple[int, ...]]:
    """Return the stages of each entry, in order."""
    entry, stage = np.divmod(np.unique(entry * (stage.max() + 1) + stage), stage.max() + 1)
    in_order = tuple(stage.tolist())
    return [in_order[start:end] for start, end in pairwise(offsets(np.bincount(entry)).tolist())]


def _first_lines(program: Program | None, specs: list[CollectiveSpec]) -> Floats:
    """Return the first line of the workload file on which each collective is called, or infinity."""
    if program is None or program.table.lines is None:
        return np.full(len(specs), np.inf)
    table = program.table
    numbers, cells = np.unique(table.call, return_index=True)
    lines = np.full(len(table.collectives) + 1, np.inf)  # The last entry serves transfers.
    lines[numbers[numbers != NO_CALL]] = program.table.lines[cells[numbers != NO_CALL] // PHASES]
    return lines[[NO_CALL if spec.tag is None else spec.tag for spec in specs]]
