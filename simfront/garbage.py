"""Tunes Python's garbage collector for simulations."""

import gc
from itertools import count

_OBJECTS_PER_COLLECTION = 2_000_000
_simulations = count()


def collect_rarely() -> None:
    """In a process of our own, search for cycles only now and then: it makes many objects, but few cycles."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def free_last_simulation() -> None:
    """Free a simulation that is over, before the next. It is a cycle of few objects, which hold large arrays."""
    if next(_simulations):
        gc.collect(1)
