"""Packs a job's steps into the rows and cells of a `Table`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from simfront.ops import FORWARD, INPUT_GRADIENT, PHASES, WEIGHT_GRADIENT
from simfront.workload.layers.steps import Cost, Role, Step
from simfront.workload.program.model import Collective, Stream

Steps = tuple[Step, ...]

_COLUMNS = {
    Role.FORWARD: FORWARD,
    Role.RECOMPUTE: INPUT_GRADIENT,
    Role.INPUTS: INPUT_GRADIENT,
    Role.WEIGHTS: WEIGHT_GRADIENT,
    Role.UPDATE: WEIGHT_GRADIENT,
}


class Cell(NamedTuple):
    """Compute, then perhaps a wait for a stream, then perhaps a collective. `column` is its phase."""

    module: str = ""
    column: int = FORWARD
    cost: Cost = Cost()
    wait: Stream | None = None
    call: Collective | None = None


def merged(steps: Iterable[Step]) -> list[Cell]:
    """Convert steps to cells, merging each run of a module's compute with the wait or the collective that ends it."""
    cells: list[Cell] = []
    for step in steps:
        cell = Cell(step.module, _COLUMNS[step.role], step.cost, step.wait, step.collective())
        if cells and cells[-1][:2] == cell[:2] and cells[-1].wait is None and cells[-1].call is None:
            cell = cell._replace(cost=cells.pop().cost.plus(cell.cost))
        cells.append(cell)
    return cells


class CellGrid:
    """A table under construction, three cells a row. One module's cells in a layer share rows where they can."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.cells: list[Cell] = []
        self._rows: defaultdict[object, list[int]] = defaultdict(list)
        self._filled: Counter[object] = Counter()
        self._merged: dict[int, tuple[Steps, list[Cell]]] = {}

    def place_steps(self, owner: object, steps: Steps) -> list[int]:
        """Place the cells of some steps, and return their numbers."""
        if id(steps) not in self._merged:  # Like layers share one tuple. Holding it keeps its id from being reused.
            self._merged[id(steps)] = steps, merged(steps)
        return [self.place(owner, cell) for cell in self._merged[id(steps)][1]]

    def place(self, owner: object, cell: Cell) -> int:
        """Put a cell in the first free row of its owner and module, and return its number."""
        rows, at = self._rows[owner, cell.module], self._filled[owner, cell.module, cell.column]
        self._filled[owner, cell.module, cell.column] += 1
        if at == len(rows):
            rows.append(len(self.names))
            self.names.append(cell.module)
            self.cells += [Cell()] * PHASES
        number = rows[at] * PHASES + cell.column
        self.cells[number] = cell
        return number


class SharedCells(CellGrid):
    """A grid in which steps keep the cells that they got first, whoever owns them."""

    def __init__(self) -> None:
        super().__init__()
        self._by_identity: dict[int, tuple[Steps, list[int]]] = {}
        self._by_value: dict[Steps, list[int]] = {}

    def place_steps(self, owner: object, steps: Steps) -> list[int]:
        if id(steps) not in self._by_identity:
            if (numbers := self._by_value.get(steps)) is None:
                numbers = self._by_value[steps] = super().place_steps(owner, steps)
            self._by_identity[id(steps)] = steps, numbers
        return self._by_identity[id(steps)][1]
