"""The values that describe a layer: `Step`, with its `Cost` and `Message`; `Size`; `Weights`; and `Layer` itself."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from simfront.ops import Group, Op
from simfront.workload.program.model import Collective, Stream
from simfront.workload.program.spread import Spread

HALF, SINGLE = 2, 4  # bytes of a 16-bit and of a 32-bit value


class Size(NamedTuple):
    """A size in bytes, kept as a product of named factors so that tables can show its formula.

    >>> size = Size(2).times(seq=4096, hidden=1024).over(tp=4, cp=1)
    >>> size.bytes, size.formula
    (2097152, '2 * seq * hidden / tp = 2 * 4096 * 1024 / 4')
    """

    each: float = 1
    factors: tuple[tuple[str, str, float], ...] = ()

    def times(self, **factors: float) -> "Size":
        return Size(self.each, (*self.factors, *[("*", name, round(value, 6)) for name, value in factors.items()]))

    def over(self, **factors: int) -> "Size":
        return Size(self.each, (*self.factors, *[("/", name, value) for name, value in factors.items() if value != 1]))

    @property
    def bytes(self) -> int:
        above, below = self.each.as_integer_ratio()
        for sign, _, value in self.factors:
            top, bottom = value.as_integer_ratio()[:: 1 if sign == "*" else -1]
            above, below = above * top, below * bottom
        return -(-above // below)

    @property
    def formula(self) -> str:
        factors = sorted(self.factors, key=lambda factor: factor[0])
        names = "".join(f" {sign} {name}" for sign, name, _ in factors)
        values = "".join(f" {sign} {value}" for sign, _, value in factors)
        return f"{self.each}{names} = {self.each}{values}" if factors else str(self.each)


class Role(StrEnum):
    """The part of an iteration that a step belongs to."""

    FORWARD = "forward"
    RECOMPUTE = "recompute"
    INPUTS = "input_gradient"
    WEIGHTS = "weight_gradient"
    UPDATE = "update"


class Cost(NamedTuple):
    time_s: float = 0.0
    flops: float = 0.0  # as MFU counts them
    moved_bytes: float = 0.0  # to and from memory

    def plus(self, *others: "Cost") -> "Cost":
        return Cost(*map(sum, zip(self, *others, strict=True)))

    def scaled(self, factor: float) -> "Cost":
        return Cost(*(value * factor for value in self))


class Message(NamedTuple):
    """A collective that a step issues."""

    op: Op
    group: Group
    size: Size
    spread: Spread | None = None
    stream: Stream | None = None  # None if it blocks

    def sent_bytes(self, ranks: int) -> float:
        """Return the bytes that each of the group's ranks sends."""
        return self.size.bytes * self.op.bus_factor(ranks)


class Step(NamedTuple):
    """A unit of work: compute, then wait for a stream to empty, then issue a collective. Each is optional."""

    cost: Cost = Cost()
    message: Message | None = None
    cover: float = 0.0  # the share of the compute that overlaps the collective
    wait: Stream | None = None
    role: Role = Role.FORWARD
    module: str = ""  # names its row, and its collective
    operator: str = ""
    copied: Size | None = None  # to or from the host, in the time of `cost`

    def collective(self) -> Collective | None:
        if self.message is None:
            return None
        op, group, size, spread, stream = self.message
        return Collective(
            name=self.module,
            op=op,
            group=group,
            size_bytes=size.bytes,
            blocking=stream is None,
            stream=stream or Stream.GRADIENTS,
            cover_s=self.cover * self.cost.time_s,
            spread=spread,
        )


class Weights(NamedTuple):
    """Parameters on one rank."""

    held: int = 0
    trained: int = 0
    narrow: int = 0  # those of the held that are quantized, or that GEMMs in 8 or 4 bits use


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Layer:
    """What one rank does and stores for one micro-batch in one layer."""

    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    weights: tuple[Weights, Weights]  # the dense ones, and the routed experts'
    partial: int  # trained parameters that are replicated over TP, whose gradients are all-reduced
    saved_bytes: float  # activations, from the forward pass until the input gradients are done
    kept_bytes: float  # from then on, if the weight gradients are deferred
    working_bytes: float  # only while it runs
    kv_cache_bytes: float  # in inference


def total(weights: list[Weights]) -> Weights:
    return weights[0] if len(weights) == 1 else Weights(*map(sum, zip(*weights, strict=True)))
