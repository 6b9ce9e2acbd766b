"""The settings that describe a fabric, and how each is read from text."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from simfront import limits
from simfront.cluster.model import ROUTINGS
from simfront.diagnostics import suggest
from simfront.hardware import accelerator
from simfront.units import parse_rate, parse_time


@dataclass(frozen=True, slots=True, kw_only=True)
class Spec:
    """Fields are named as the keys of a cluster file are. Rates are in bytes per second, and times in seconds."""

    gpus: int
    gpu: str
    gpus_per_host: int
    nvlink: float | None = None  # by default, the accelerator's
    nic: float  # per GPU, over all its ports
    ports: int
    planes: int
    hosts_per_segment: int
    aggs_per_plane: int
    uplink: float
    oversubscription: float | None = None  # if set, it decides the ToRs' uplinks
    segments_per_pod: int = limits.GPUS
    cores_per_plane: int = 8
    nvlink_latency: float
    link_latency: float
    routing: str


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 1 <= int(text) <= limits.GPUS):
        raise ValueError(f"give a whole number from 1 to {limits.GPUS:,}")
    return int(text)


def _ratio(text: str) -> float:
    try:
        ratio = float(text.removesuffix(":1"))
    except ValueError:
        ratio = math.nan
    if not 1e-3 <= ratio <= 1e6:
        raise ValueError("give a ratio from 0.001 to 1000000, such as 2 for 2:1")
    return ratio


def _routing(text: str) -> str:
    if text.lower() not in ROUTINGS:
        raise ValueError(suggest(text, ROUTINGS))
    return text.lower()


# A reader raises ValueError with the remedy.
READERS: dict[str, Callable[[str], object]] = {
    "gpus": _count,
    "gpu": lambda text: accelerator(text).name,
    "gpus_per_host": _count,
    "nvlink": parse_rate,
    "nic": parse_rate,
    "ports": _count,
    "planes": _count,
    "hosts_per_segment": _count,
    "aggs_per_plane": _count,
    "uplink": parse_rate,
    "oversubscription": _ratio,
    "segments_per_pod": _count,
    "cores_per_plane": _count,
    "nvlink_latency": parse_time,
    "link_latency": parse_time,
    "routing": _routing,
}
