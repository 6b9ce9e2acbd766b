"""A layer's work: compute, then perhaps a collective, in each of three phases."""

from enum import StrEnum
from typing import NamedTuple

from simfront.workload.layout import Group


class Op(StrEnum):
    ALLREDUCE = "allreduce"
    ALLGATHER = "allgather"
    REDUCESCATTER = "reducescatter"
    ALLTOALL = "alltoall"
    BROADCAST = "broadcast"
    SENDRECV = "sendrecv"

    def bus_factor(self, ranks: int) -> float:
        """Bytes that each rank sends per byte of the buffer: nccl-tests' ratio of busbw to algbw."""
        if self in (Op.BROADCAST, Op.SENDRECV):
            return 1.0
        return (2 if self is Op.ALLREDUCE else 1) * (ranks - 1) / ranks


FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = range(3)
PHASES = 3


class Phase(NamedTuple):
    compute_ns: float = 0
    op: Op | None = None
    group: Group = Group.TP
    size_bytes: int = 0  # the whole buffer, as in nccl-tests
    blocking: bool = True  # otherwise it runs on the background stream


class Row(NamedTuple):
    name: str
    phases: tuple[Phase, ...]  # forward, input gradient, weight gradient
    delay_ns: float = 0  # after each of its collectives
