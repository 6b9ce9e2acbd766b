"""Model shapes, and the presets in models.toml."""

import tomllib
from dataclasses import dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple


class LayerKind(NamedTuple):
    """What tells a layer apart from the others of its stack."""

    experts: bool
    full: bool  # It has full attention, where the others have a window or linear attention.
    shares_kv: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Stack:
    """A stack of transformer layers. The defaults are GPT-3's, and a width of 0 follows from the others."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int = 0
    head_dim: int = 0
    window: int = 0  # of sliding-window attention; 0 for full attention
    full_every: int = 0  # with a window or linear attention: every nth layer has full attention
    qk_norm: bool = False  # a norm on each head of the queries and the keys
    ffn: int = 0
    mlp: str = "gelu"  # two matrices; "swiglu" stands for any gated MLP, with three
    norm: str = "layer"  # with a bias; or "rms"
    norms: int = 2  # in a layer, not counting those inside attention
    bias: str = "all"  # or "none", "qkv", "attention" (which adds the output matrix), "mlp"

    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0  # leading ones
    moe_every: int = 1  # of the others, layer i has experts if i + 1 is a multiple of this
    node_limit: int = 0  # the groups that a token's experts may be in, or the hosts if there are no groups
    expert_groups: int = 0

    kv_rank: int = 0  # MLA, if not 0; `head_dim` is then the part of a head without RoPE
    q_rank: int = 0
    rope_dim: int = 0
    value_dim: int = 0

    # Only a config.json or a preset gives these. First Gemma 3n's and Gemma 4's, then Qwen3-Next's and Qwen3.5's.
    full_head_dim: int = 0  # of the layers with full attention
    full_kv_heads: int = 0
    kv_shared_layers: int = 0  # the last ones, which use an earlier layer's keys and values
    kv_shared_ffn_factor: int = 1  # how much wider their MLPs are
    layer_embedding: int = 0  # the width of an embedding table that each layer has for itself
    layer_vocab: int = 0
    output_gate: bool = False  # Attention's output is gated by a projection as wide as the queries.
    linear_value_heads: int = 0  # Gated DeltaNet, if not 0
    linear_key_heads: int = 0
    linear_key_dim: int = 0
    linear_value_dim: int = 0

    @property
    def gated(self) -> bool:
        return self.mlp != "gelu"

    def has_bias(self, matrix: Literal["qkv", "attention", "mlp"]) -> bool:
        """Return whether the QKV projection, attention's output projection, or the MLP has a bias."""
        return self.bias in (matrix, "all") or (matrix, self.bias) == ("qkv", "attention")

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_rank else self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden // self.heads

    @property
    def key_width(self) -> int:
        return self.head_width + (self.rope_dim if self.kv_rank else 0)

    @property
    def value_width(self) -> int:
        return self.value_dim or self.head_width

    @property
    def mlp_width(self) -> int:
        """Megatron-LM narrows a gated MLP to the parameters of a plain one, in steps of 64."""
        return self.ffn or (max(8 * self.hidden // 3 // 64, 1) * 64 if self.gated else 4 * self.hidden)

    @property
    def expert_width(self) -> int:
        return self.expert_ffn or self.mlp_width

    @property
    def routes_by_group(self) -> bool:
        """Whether the router first picks `node_limit` equal groups, which have room for a token's experts."""
        groups, limit = self.expert_groups, self.node_limit
        return 0 < limit < groups and self.experts % groups == 0 and self.top_k <= limit * self.experts // groups

    @property
    def all_have_experts(self) -> bool:
        return self.experts > 0 and not self.dense_layers and self.moe_every == 1

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers and (layer + 1) % self.moe_every == 0

    def kind_of(self, layer: int) -> LayerKind:
        full = self.full_every > 0 and (layer + 1) % self.full_every == 0
        return LayerKind(self.has_experts(layer), full, layer >= self.layers - self.kv_shared_layers)

    def of_kind(self, kind: LayerKind) -> "Stack":
        """Return a stack whose layers all have the attention and the widths of one kind."""
        changes: dict[str, Any] = {}
        if kind.full:
            changes = {"window": 0, "linear_value_heads": 0}
            changes |= {
                "head_dim": self.full_head_dim or self.head_dim,
                "kv_heads": self.full_kv_heads or self.kv_heads,
            }
        if kind.shares_kv:
            changes |= {"kv_shared_layers": self.layers, "ffn": self.mlp_width * self.kv_shared_ffn_factor}
        elif self.kv_shared_layers:
            changes["kv_shared_layers"] = 0
        return replace(self, **changes) if changes else self


@dataclass(frozen=True, slots=True, kw_only=True)
class Tower:
    """A second stack: a vision tower before the main one, or a transformer over each position's codes after it.

    A vision tower projects patches of `inputs` values, and joins `tokens` of them into one token of the main stack by
    a two-layer MLP. The other kind sees a sequence of `tokens` codes, each one of `inputs`, at every position.
    """

    stack: Stack
    tokens: int = 1
    inputs: int = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    """A model's architecture: its main stack of layers, its vocabulary, and any towers."""

    stack: Stack
    vocab: int = 51200
    positions: int = 2048  # learned; 0 where they are rotary
    seq: int = 2048  # for a job that gives none
    tied_embeddings: bool = True
    mtp_layers: int = 0
    vision: Tower | None = None
    second: Tower | None = None


STACK_KEYS = frozenset(field.name for field in fields(Stack))


def split_keys(values: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values that belong to a stack, and the others."""
    return (
        {key: value for key, value in values.items() if key in STACK_KEYS},
        {key: value for key, value in values.items() if key not in STACK_KEYS},
    )


@cache
def styles() -> dict[str, dict[str, Any]]:
    """Return the defaults of each family of models, which a preset names with `like`."""
    return dict(_tables()["style"])


@cache
def presets() -> dict[str, Shape]:
    tables = styles()
    shapes = {}
    for name, table in _tables().items():
        if name != "style":
            tables = tables | {name: tables.get(table.get("like", ""), {}) | table}
            shapes[name] = _shape(tables[name])
    return shapes


@cache
def _tables() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("models.toml").read_text(encoding="utf-8"))


def _shape(table: dict[str, Any]) -> Shape:
    stack, rest = split_keys({key: value for key, value in table.items() if key != "like"})
    for name in rest.keys() & {"vision", "second"}:
        inner, outer = split_keys(rest[name])
        rest[name] = Tower(stack=Stack(**inner), **outer)
    return Shape(stack=Stack(**stack), **rest)
