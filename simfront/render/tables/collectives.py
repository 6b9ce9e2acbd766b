"""The table of a run's collectives, in which like calls are merged."""

from collections.abc import Sequence
from typing import TypedDict, overload

import numpy as np

from simfront.arrays import Floats, Ints, offsets, totals_by
from simfront.engine.prepared import CollectiveSpec
from simfront.ops import PHASES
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


class CollectiveTable(Sequence[CollectiveEntry]):
    """An entry for each name, operation, group and size, costliest first.

    A file may have 100,000, of which a summary shows a few. So they are summed as arrays, and made only on demand.
    """

    def __init__(self, run: RunData) -> None:
        self._totals, numbers = run.outcome.calls, dict[object, int]()
        specs = [each.collective.spec for each in self._totals]
        keys = ((spec.name, spec.op, spec.communicator.category, spec.size_bytes) for spec in specs)
        entry = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        calls = np.array([spec.mean_calls for spec in specs], np.float64)
        rank_class = np.array([each.rank_class for each in self._totals], np.int64)
        self._first = np.unique(entry, return_index=True)[1]
        self._time_s = np.bincount(entry, [each.total_s for each in self._totals]) / np.bincount(entry, calls)

        self._count, line = np.zeros(len(numbers)), np.full(len(numbers), np.inf)
        np.maximum.at(self._count, entry, totals_by(_distinct_pairs(entry, rank_class)[2], calls))
        np.minimum.at(line, entry, _first_lines(run.program, specs))
        self._line = np.nan_to_num(line, posinf=0)
        stage = np.array([each.stage for each in run.log.rank_classes])[rank_class]
        of_entry, self._stages, _ = _distinct_pairs(entry, stage)
        self._first_stage = offsets(np.bincount(of_entry))
        self._order = np.lexsort((self._line, -self._count * self._time_s))

    def __len__(self) -> int:
        return len(self._order)

    @overload
    def __getitem__(self, at: int) -> CollectiveEntry: ...
    @overload
    def __getitem__(self, at: slice) -> list[CollectiveEntry]: ...
    def __getitem__(self, at: int | slice) -> CollectiveEntry | list[CollectiveEntry]:
        numbers = self._order[at].tolist()
        return list(map(self._entry, numbers)) if isinstance(at, slice) else self._entry(numbers)

    def _entry(self, number: int) -> CollectiveEntry:
        collective = self._totals[self._first.item(number)].collective
        spec, count, time_s = collective.spec, self._count.item(number), self._time_s.item(number)
        ranks = spec.communicator.members.shape[1]
        return {
            "name": spec.name,
            "line": int(self._line.item(number)) or None,
            "op": str(spec.op),
            "group": str(spec.communicator.category),
            "ranks": ranks,
            "bytes": spec.size_bytes,
            "count": int(count) if count.is_integer() else count,
            "time_s": time_s,
            "algorithm": collective.algorithm,
            "busbw_bytes_per_s": spec.size_bytes * spec.op.bus_factor(ranks) / time_s if time_s > 0 else 0.0,
            "stages": self._stages[self._first_stage.item(number) : self._first_stage.item(number + 1)].tolist(),
        }


def _distinct_pairs(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the two halves of the distinct pairs, in order, and which of those each pair is."""
    span = second.max(initial=0) + 1
    distinct, which = np.unique(first * span + second, return_inverse=True)
    return distinct // span, distinct % span, which


def _first_lines(program: Program | None, specs: list[CollectiveSpec]) -> Floats:
    """Return the first line of the workload file on which each collective is called, or infinity."""
    if program is None or program.table.lines is None:
        return np.full(len(specs), np.inf)
    table = program.table
    numbers, cells = np.unique(table.call, return_index=True)
    lines = np.full(len(table.collectives) + 1, np.inf)  # The last entry serves transfers.
    lines[numbers[numbers != NO_CALL]] = program.table.lines[cells[numbers != NO_CALL] // PHASES]
    return lines[[NO_CALL if spec.tag is None else spec.tag for spec in specs]]
