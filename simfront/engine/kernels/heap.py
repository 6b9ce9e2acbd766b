"""A min-heap of numbered items whose keys can change."""

import numpy as np

from simfront.arrays import Records
from simfront.jit import helper


@helper
def lowest(heap: Records) -> float:
    """Return the smallest key, or infinity if the heap is empty."""
    return float(heap[1]["key"]) if heap[0]["item"] else np.inf


@helper
def put(heap: Records, item: int, key: float) -> None:
    """Insert an item, or give it a new key."""
    at = np.int64(heap[item]["place"])
    if at == 0:
        heap[0]["item"] += 1
        at = np.int64(heap[0]["item"])
    size = heap[0]["item"]
    while True:
        other = at // 2
        if other == 0 or heap[other]["key"] <= key:
            other = 2 * at
            if other < size and heap[other + 1]["key"] < heap[other]["key"]:
                other += 1
            if other > size or heap[other]["key"] >= key:
                break
        heap[at]["key"] = heap[other]["key"]
        heap[at]["item"] = heap[other]["item"]
        heap[heap[at]["item"]]["place"] = at
        at = other
    heap[at]["key"] = key
    heap[at]["item"] = item
    heap[item]["place"] = at


@helper
def pop(heap: Records) -> int:
    """Remove and return the item with the smallest key."""
    top: int = heap[1]["item"]
    last = heap[heap[0]["item"]]
    heap[0]["item"] -= 1
    if heap[0]["item"]:
        heap[last["item"]]["place"] = 1
        put(heap, last["item"], last["key"])
    heap[top]["place"] = 0
    return top
