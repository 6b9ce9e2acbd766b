"""Accelerator presets, from accelerators.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from simfront.diagnostics import suggest


@dataclass(frozen=True, slots=True, kw_only=True)
class Accelerator:
    name: str
    flops_per_s: float
    memory_bytes_per_s: float
    nvlink_bytes_per_s: float
    matmul_efficiency: float


@cache
def _presets() -> dict[str, Accelerator]:
    tables = tomllib.loads(Path(__file__).with_name("accelerators.toml").read_text(encoding="utf-8"))
    return {
        name.lower(): Accelerator(
            name=name,
            flops_per_s=table["tflops"] * 1e12,
            memory_bytes_per_s=table["memory_gb_per_s"] * 1e9,
            nvlink_bytes_per_s=table["nvlink_gb_per_s"] * 1e9,
            matmul_efficiency=table["matmul_efficiency"],
        )
        for name, table in tables.items()
    }


def accelerator(name: str) -> Accelerator:
    """Return a preset, in any letter case. For an unknown name, the ValueError offers the nearest ones."""
    presets = _presets()
    if name.lower() not in presets:
        raise ValueError(suggest(name, (preset.name for preset in presets.values())))
    return presets[name.lower()]
