"""The records that the kernels work on."""

import numpy as np

# A flow moves `remaining` units at `rate` units a second. Each unit puts `load` bytes on each link that it uses.
FLOW = np.dtype(
    [
        ("remaining", "f8"),  # as of `since`
        ("since", "f8"),
        ("rate", "f8"),
        ("share", "f8"),  # the solver's answer, which becomes `rate`
        ("weight", "f8"),  # sharing priority: flows held back by one link get rates in this proportion
        ("limit", "f8"),  # the highest rate it can use
        ("delay", "f8"),  # between being ready and starting
        ("first_use", "i4"),
        ("end_use", "i4"),
        ("first_follower", "i4"),
        ("end_follower", "i4"),
        ("leaders", "i4"),  # flows that must finish before it is ready
        ("awaited", "i4"),  # those of them that have not
        ("batch", "i4"),
        ("moving", "?"),
        ("rising", "?"),  # being solved, and not yet held back by anything
    ],
    align=True,
)

# One flow on one link. The uses of the moving flows form a doubly linked list per link.
USE = np.dtype([("load", "f8"), ("flow", "i4"), ("link", "i4"), ("next", "i4"), ("previous", "i4")], align=True)

LINK = np.dtype(
    [
        ("capacity", "f8"),
        ("spare", "f8"),  # solver: capacity not taken by flows that stopped rising
        ("demand", "f8"),  # solver: load times weight, over the flows still rising
        ("rising", "i4"),  # solver: how many those are
        ("head", "i4"),
        ("users", "i4"),
        ("queued", "?"),  # in the solver's list of links
    ],
    align=True,
)

# A binary heap from index 1 on; `item` at index 0 is its size. `place` is indexed by item: where that item is, or 0.
HEAP = np.dtype([("key", "f8"), ("item", "i4"), ("place", "i4")], align=True)

NOBODY = -1
