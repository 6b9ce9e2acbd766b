"""Which ranks work together."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from simfront.arrays import Ints


class Group(StrEnum):
    TP = "tp"
    CP = "cp"
    EP = "ep"
    DP_EP = "dp_ep"  # the ranks that hold the same experts
    DP = "dp"
    PP = "pp"
    EMBEDDING = "embedding"  # the first and the last stage

    @property
    def cause(self) -> str:
        """The part of the time breakdown that this group's communication belongs to."""
        return {Group.DP_EP: Group.DP, Group.EMBEDDING: Group.PP}.get(self, self).value

    @property
    def spans_stages(self) -> bool:
        return self in (Group.PP, Group.EMBEDDING)


# Axes of the rank grid (pp, dp / ep, ep, cp, tp) along which the members of a group differ.
_AXES = {
    Group.TP: (4,),
    Group.CP: (3,),
    Group.EP: (2,),
    Group.DP_EP: (1,),
    Group.DP: (1, 2),
    Group.PP: (0,),
    Group.EMBEDDING: (0,),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """Parallel degrees, in Megatron's rank order: tp varies fastest, then cp, ep, the rest of dp, and pp.

    >>> Layout(tp=2, dp=8, ep=4).groups(Group.EP, stage=0)[0].tolist()
    [0, 2, 4, 6]
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1  # carved out of dp
    cp: int = 1

    @property
    def world_size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    def stage_ranks(self, stage: int) -> Ints:
        count = self.world_size // self.pp
        return np.arange(stage * count, (stage + 1) * count)

    def size(self, group: Group) -> int:
        sizes = {Group.DP_EP: self.dp // self.ep, Group.EMBEDDING: min(self.pp, 2)}
        return sizes[group] if group in sizes else int(getattr(self, group.value))

    def groups(self, group: Group, stage: int) -> Ints:
        """Return every group of a kind that has members in a stage: one row of ascending ranks each."""
        stages = {Group.PP: range(self.pp), Group.EMBEDDING: sorted({0, self.pp - 1})}.get(group, [stage])
        grid = np.concatenate([self.stage_ranks(index) for index in stages])
        grid = grid.reshape(-1, self.dp // self.ep, self.ep, self.cp, self.tp)
        axes = _AXES[group]
        return np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, self.size(group))

    def degrees(self) -> dict[str, int]:
        return {"tp": self.tp, "pp": self.pp, "dp": self.dp, "ep": self.ep, "cp": self.cp}


def nearest(wanted: int, options: list[int]) -> str:
    """Name the options on either side of a value that does not work.

    >>> nearest(3, [1, 2, 4, 8]), nearest(9, [1, 2, 4, 8])
    ('2 or 4', '8')
    """
    below = [option for option in options if option < wanted][-1:]
    above = [option for option in options if option > wanted][:1]
    return " or ".join(map(str, below + above))


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, int(number**0.5) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
