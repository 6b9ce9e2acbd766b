"""The first line of a SimAI workload file, in all its dialects."""

import re
from typing import Any

from simfront import limits
from simfront.diagnostics import Findings, quote, suggest
from simfront.formats.words import whole
from simfront.workload.trace import INFERENCE_POLICY, MICRO_POLICY, STANDARD_POLICY, Header

CUSTOM_POLICY = "HYBRID_CUSTOMIZED"  # adds a thirteenth field to each row
_RUNNABLE = (STANDARD_POLICY, "HYBRID_TRANSFORMER", MICRO_POLICY, INFERENCE_POLICY)
_INHERITED = ("DATA", "MODEL", "HYBRID_DATA_MODEL", "HYBRID_MODEL_DATA", "HYBRID_DLRM", "HYBRID_DLRM_ENHANCED")
POLICIES = (*_RUNNABLE, *_INHERITED, CUSTOM_POLICY)

# Each key's field in Header, and its lowest and highest value.
_KEYS = {
    "model_parallel_NPU_group": ("tp", 1, limits.GPUS),
    "ep": ("ep", 1, limits.GPUS),
    "pp": ("pp", 1, limits.GPUS),
    "vpp": ("vpp", 1, limits.ROWS),
    "ga": ("ga", 1, limits.ROWS),
    "all_gpus": ("gpus", 1, limits.GPUS),
    "pp_comm": ("pp_bytes", 0, limits.NUMBER),
    "mode": ("mode", 0, 1),
}
_LISTS = {"checkpoints": "checkpoints", "checkpoint_initiates": "triggers"}
_SPELLING = {key.lower(): key for key in (*_KEYS, *_LISTS)}


def read_header(words: list[str], at: int, findings: Findings) -> Header | None:
    """Return the header, or None if it has a fault."""
    own = Findings()
    policy = words[0].upper()
    if policy not in POLICIES:
        own.error("unknown-policy", f"unknown policy {quote(words[0])}", suggest(words[0], POLICIES))
    elif policy not in _RUNNABLE:
        message = f"policy {policy} comes from ASTRA-sim 1, and SimAI cannot run it; ran the rows as HYBRID_TRANSFORMER"
        own.warning("inherited-policy", message, f"write {STANDARD_POLICY} and its keys", scope="simai")
    values = _values(re.split(r"[\s:]+", " ".join(words[1:]))[::-1], own)
    if "tp" not in values and policy.startswith("HYBRID") and policy in POLICIES:
        own.error("missing-tp", "the header does not give the TP size", "add `model_parallel_NPU_group: N`")
    findings.absorb(own.diagnostics(), [at])
    return None if own.failed else Header(policy=policy, line=at, **values)


def _values(pending: list[str], findings: Findings) -> dict[str, Any]:
    """Read keys and their values from the end of `pending` backwards."""

    def take(key: str, low: int, high: int) -> int | None:
        word = pending.pop() if pending and pending[-1].lower() not in _SPELLING else ""
        if (value := whole(word, low, high)) is None:
            message = f"{key} is {quote(word)}" if word else f"{key} lacks a value"
            findings.error("bad-header-value", message, f"give a whole number from {low} to {high:,}")
        return value

    values: dict[str, Any] = {}
    while pending:
        word = pending.pop()
        key = _SPELLING.get(word.lower())
        if key in _KEYS:
            field, low, high = _KEYS[key]
            value = take(key, low, high)
            if values.get(field, value) != value:
                findings.warning("repeated-key", f"{key} is given twice; used the last value", "remove one of them")
            values[field] = value
        elif key in _LISTS:
            count = take(key, 0, limits.ROWS) or 0
            values[_LISTS[key]] = tuple(
                take(f"a row of {key}", 0, limits.ROWS) for _ in range(min(count, len(pending) + 1))
            )
        elif word:
            value_too = f" and its value {pending.pop()}" if pending and whole(pending[-1]) is not None else ""
            findings.warning(
                "unknown-key", f"ignored the word {quote(word)}{value_too}", suggest(word, _SPELLING.values())
            )
    return values


def check_checkpoints(header: Header, rows: int, findings: Findings) -> None:
    if beyond := [row for row in header.checkpoints + header.triggers if row >= rows]:
        message = f"the checkpoint lists name row {beyond[0]}, and the file's rows are 0 to {rows - 1}"
        findings.error("bad-checkpoint", message, "count rows from 0", header.lines)
    if header.triggers and min(header.triggers) < min(header.checkpoints, default=rows):
        message = f"row {min(header.triggers)} sets off recomputation, but no checkpoint comes before it"
        findings.error("bad-checkpoint", message, "add an earlier row to `checkpoints`", header.lines)


def write_header(header: Header) -> str:
    """The dialect that every SimAI since December 2024 reads: these keys, in this order, as integers."""
    checkpoints, triggers = (" ".join(map(str, (len(rows), *rows))) for rows in (header.checkpoints, header.triggers))
    return (
        f"{header.policy} model_parallel_NPU_group: {header.tp} ep: {header.ep} pp: {header.pp} vpp: {header.vpp} "
        f"ga: {header.ga} all_gpus: {header.gpus} checkpoints: {checkpoints} checkpoint_initiates: {triggers} "
        f"pp_comm: {header.pp_bytes}"
    )
