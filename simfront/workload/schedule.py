"""Pipeline schedules: the order of forward and backward passes on each stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from simfront.diagnostics import Findings


class Pass(NamedTuple):
    backward: bool
    chunk: int
    micro_batch: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    """One forward, one backward (1F1B), interleaved when a stage holds several chunks of the model.

    The order is that of Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters Using
    Megatron-LM" (SC 2021), section 2.2. Chunk c of stage s is part c * stages + s of the model.
    """

    stages: int = 1
    chunks: int = 1
    micro_batches: int = 1
    forward_only: bool = False

    def passes(self, stage: int) -> Iterator[Pass]:
        forwards, backwards = self._in_order(backward=False), self._in_order(backward=True)
        if self.forward_only:
            yield from forwards
            return
        later = self.stages - 1 - stage
        warm_up = later if self.chunks == 1 else 2 * later + (self.chunks - 1) * len(self._rounds()[0])
        yield from islice(forwards, warm_up)
        for forward in forwards:
            yield forward
            yield next(backwards)
        yield from backwards

    def source(self, stage: int, step: Pass) -> int | None:
        """Return the stage whose output this pass waits for, if that is another stage."""
        return self._neighbour(stage, step.chunk, 1 if step.backward else -1)

    def target(self, stage: int, step: Pass) -> int | None:
        """Return the stage that this pass sends its output to, if that is another stage."""
        return self._neighbour(stage, step.chunk, -1 if step.backward else 1)

    def sends(self, stage: int, *, backward: bool) -> int:
        """Return how many times a stage sends in one direction in an iteration."""
        direction = -1 if backward else 1
        chunks = sum(self._neighbour(stage, chunk, direction) is not None for chunk in range(self.chunks))
        return 0 if backward and self.forward_only else chunks * self.micro_batches

    def note_short_rounds(self, findings: Findings, lines: tuple[int, ...] = ()) -> None:
        if self.chunks > 1 and self.micro_batches % self.stages:
            findings.note(
                "uneven-rounds",
                f"interleaving takes micro-batches in rounds of {self.stages}, which does not divide "
                f"{self.micro_batches}; ran a first round of {len(self._rounds()[0])}",
                f"make the number of micro-batches a multiple of {self.stages} for the standard schedule",
                lines,
            )

    def _neighbour(self, stage: int, chunk: int, direction: int) -> int | None:
        part = chunk * self.stages + stage + direction
        return part % self.stages if self.stages > 1 and 0 <= part < self.chunks * self.stages else None

    def _rounds(self) -> list[range]:
        # Any remainder joins the first round: a short round of its own would starve the pipeline, or deadlock it.
        first = min(self.micro_batches, self.stages + self.micro_batches % self.stages)
        return [range(first), *(range(at, at + self.stages) for at in range(first, self.micro_batches, self.stages))]

    def _in_order(self, *, backward: bool) -> Iterator[Pass]:
        chunks = range(self.chunks)[::-1] if backward else range(self.chunks)
        return (Pass(backward, chunk, batch) for batches in self._rounds() for chunk in chunks for batch in batches)


def split_evenly(layers: int, parts: int) -> list[int]:
    """Share out layers. The end parts get the fewest, since they also hold the embedding and the loss.

    >>> split_evenly(10, 4)
    [2, 3, 3, 2]
    """
    size, extra = divmod(layers, parts)
    first = (parts - extra + 1) // 2
    return [size + (first <= part < first + extra) for part in range(parts)]
