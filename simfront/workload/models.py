"""Model shapes, and the presets in models.toml."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """A dense GPT."""

    layers: int
    hidden: int
    heads: int
    vocabulary: int = 51200
    positions: int = 2048

    def layer_parameters(self, tp: int = 1) -> int:
        """On one rank. Matrices and the QKV and MLP-in biases are split; the other biases and two norms are not."""
        return (12 * self.hidden**2 + 7 * self.hidden) // tp + 6 * self.hidden

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters() + (self.vocabulary + self.positions + 2) * self.hidden

    def flops_per_token(self, seq: int) -> int:
        """Forward and backward, as MFU counts them: attention in full, and no recomputation."""
        return 6 * self.hidden * (self.layers * (12 * self.hidden + 2 * seq) + self.vocabulary)


@cache
def presets() -> dict[str, Shape]:
    tables = tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))
    return {name: Shape(**table) for name, table in tables.items()}
