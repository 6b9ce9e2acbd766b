"""Validation of a job's values: one reader for each kind of setting. A reader raises ValueError with the remedy."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Integral, Real
from typing import Any

from simfront.diagnostics.phrases import suggest

AXES = ("tp", "cp", "ep", "dp", "pp")
LARGEST = 2**24
_ALIASES = {  # as frameworks spell them. An MLP's kind says only how many matrices it has.
    **dict.fromkeys(("geglu", "reglu", "glu"), "swiglu"),
    **dict.fromkeys(("relu", "relu2", "squaredrelu"), "gelu"),
    **{"rmsnorm": "rms", "layernorm": "layer", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
    **{"ulysses": "alltoall", "a2a": "alltoall", "p2p": "ring"},
}


def _is_int_within(value: object, low: int, high: int) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool) and low <= int(value) <= high


def _read_count(value: Any, rules: Mapping[str, Any]) -> int:
    if isinstance(value, float) and value.is_integer():  # 5e8, or a column of pandas that has gaps
        value = int(value)
    if not _is_int_within(value, rules["low"], rules["high"]):
        raise ValueError(f"give a whole number from {rules['low']} to {rules['high']:,}")
    return int(value)  # numpy's integers overflow, and are not JSON


def _read_counts(value: Any, _: Mapping[str, Any]) -> tuple[int, ...]:
    if isinstance(value, str):
        value = [int(word) if word.isascii() and word.isdigit() and len(word) < 9 else None for word in _words(value)]
    counts = list(value) if isinstance(value, Iterable) else []
    if not counts or not all(_is_int_within(count, 0, LARGEST) for count in counts):
        raise ValueError("give whole numbers, such as 7,9,9,7")
    return tuple(map(int, counts))


def _read_factor(value: Any, _: Mapping[str, Any]) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0.01 <= float(value) <= 100:
        raise ValueError("give a number from 0.01 to 100, such as 1.25")
    return float(value)


def _read_number(value: Any, _: Mapping[str, Any]) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 100:
        raise ValueError("give a number from 0 to 100, such as 0.3")
    return float(value)


def _read_switch(value: Any, _: Mapping[str, Any]) -> bool:
    if not (isinstance(value, bool) or getattr(value, "dtype", None) == "bool"):
        raise ValueError("give true or false")
    return bool(value)


def _read_name(value: Any, _: Mapping[str, Any]) -> str:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("give a name")
    return str(value)


def _read_choice(value: Any, rules: Mapping[str, Any]) -> str:
    spelling = _spellings(tuple(rules["choices"]))
    if not isinstance(value, str) or _normalized(value) not in spelling:
        raise ValueError(suggest(str(value), rules["choices"]))
    return str(spelling[_normalized(value)])


@cache
def _spellings(choices: tuple[str, ...]) -> Mapping[str, str]:
    aliases = {name: choice for name, choice in _ALIASES.items() if choice in choices}
    return {_normalized(choice): choice for choice in choices} | aliases


def _read_names(value: Any, rules: Mapping[str, Any]) -> str:
    if isinstance(value, bool) and "full" in rules["choices"]:
        value = "full" if value else "none"
    words = _words(value) if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    names = list(dict.fromkeys(_read_choice(word, rules) for word in words))
    if not names or (len(names) > 1 and {"none", "per_op", "full"} & set(names)):
        raise ValueError(rules["remedy"])
    return ",".join(names)


def _read_order(value: Any, _: Mapping[str, Any]) -> str:
    axes = _words(value.lower().replace("-", ",")) if isinstance(value, str) else []
    if sorted(axes) != sorted(AXES):
        raise ValueError(f"name each of {', '.join(AXES)} once, such as tp-cp-ep-pp-dp")
    return "-".join(axes)


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _normalized(word: str) -> str:
    return word.lower().replace("-", "").replace("_", "").strip()


READERS = {
    "count": _read_count,
    "counts": _read_counts,
    "number": _read_number,
    "factor": _read_factor,
    "switch": _read_switch,
    "name": _read_name,
    "path": _read_name,
    "choice": _read_choice,
    "names": _read_names,
    "order": _read_order,
}
