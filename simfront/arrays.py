"""Array types, and index arithmetic for ragged arrays that are stored flat, with row offsets as in CSR."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Records = NDArray[Any]

_CACHE_LINE = 64
_ODD = np.uint64(0x9E3779B97F4A7C15)


def freeze(*arrays: NDArray[Any]) -> None:
    """Make arrays read-only, so that the value which holds them cannot change."""
    for array in arrays:
        array.setflags(write=False)


def offsets(lengths: Ints | Bools) -> Ints:
    """Return where each row starts, and where the last one ends.

    >>> offsets(np.array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    start = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=start[1:])
    return start


def owners(start: Ints) -> Ints:
    """Return the row of each element.

    >>> owners(np.array([0, 2, 2, 5])).tolist()
    [0, 0, 2, 2, 2]
    """
    return np.arange(len(start) - 1).repeat(start[1:] - start[:-1])


def take_rows(start: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Return the offsets of the chosen rows once packed together, and the indices of their elements.

    >>> [part.tolist() for part in take_rows(np.array([0, 2, 2, 5]), np.array([2, 0]))]
    [[0, 3, 5], [2, 3, 4, 0, 1]]
    """
    lengths = start[rows + 1] - start[rows]
    packed = offsets(lengths)
    return packed, np.repeat(start[rows] - packed[:-1], lengths) + np.arange(packed[-1])


def exemplars(key: Ints) -> tuple[Ints, Ints]:
    """Return the positions of some keys, and for each key which of those it equals.

    It hashes, and so is several times as fast as `np.unique`, but a few of the chosen keys may be equal.

    >>> chosen, same_as = exemplars(key := np.array([7, 3, 7, 7]))
    >>> len(chosen), key[chosen][same_as].tolist()
    (2, [7, 3, 7, 7])
    """
    bits, own = len(key).bit_length() + 1, np.arange(len(key), dtype=np.int32)
    slot = (key.astype(np.uint64) * _ODD >> np.uint64(64 - bits)).view(np.int64)
    table = np.empty(2**bits, np.int32)
    table[slot] = own
    other = table.take(slot)
    other = np.where(key.take(other) == key, other, own)
    chosen = np.flatnonzero(other == own)
    table[chosen] = own[: len(chosen)]
    return chosen, table.take(other)


def renumbered(key: Ints) -> tuple[Ints, Ints]:
    """Return the distinct keys in order, and which of them each key is. It needs no sort, so none may be far above 0.

    >>> [part.tolist() for part in renumbered(np.array([7, 3, 7]))]
    [[3, 7], [1, 0, 1]]
    """
    occurs = np.zeros(key.max() + 1, bool)
    occurs[key] = True
    distinct, number = np.flatnonzero(occurs), np.empty(len(occurs), np.int32)
    number[distinct] = np.arange(len(distinct), dtype=np.int32)
    return distinct, number.take(key)


def totals_by(key: Ints, values: Floats) -> Floats:
    """Return, for each value, the sum of all that have its key. Keys that do not occur cost no time.

    >>> totals_by(np.array([7, 3, 7]), np.array([1.0, 2.0, 4.0])).tolist()
    [5.0, 2.0, 5.0]
    """
    key, table = key.astype(np.intp, copy=False), np.empty(key.max(initial=0) + 1)
    table[key] = 0.0
    np.add.at(table, key, values)
    return table.take(key)


def contents(*values: object) -> Hashable:
    """Return a key for a cache, which is equal for equal values even if some are arrays."""
    return tuple((each.shape, each.tobytes()) if isinstance(each, np.ndarray) else each for each in values)


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each value, so that two sums of the results are as good as never equal by chance."""
    for _ in range(3):
        values = (values ^ values >> np.uint64(31)) * _ODD
    return values


def first_largest(values: Floats) -> int:
    """Return the index of the largest value. Of values that differ only by rounding, the first wins.

    >>> first_largest(np.array([0.1, 0.3, 0.1 + 0.2]))
    1
    """
    return int(np.argmax(values >= values.max() * (1 - 1e-9)))


def occurrences(values: Ints) -> Ints:
    """Return, for each value, how often it has occurred before.

    >>> occurrences(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = np.argsort(values, kind="stable")
    earlier = np.empty(len(values), np.int64)
    earlier[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return earlier


def aligned_zeros(size: int, dtype: np.dtype[Any]) -> Records:
    """Return an array that begins at the start of a cache line, so that its records touch as few lines as they can."""
    raw = np.zeros(size * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(size, dtype, raw, -raw.ctypes.data % _CACHE_LINE)


def grown(array: Records, size: int) -> Records:
    """Return the array if it has this size, or else a copy that is at least twice as long, padded with zeros."""
    if size <= len(array):
        return array
    larger = aligned_zeros(max(size, 2 * len(array)), array.dtype)
    larger[: len(array)] = array
    return larger
