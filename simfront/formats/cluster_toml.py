"""Cluster files: the settings of a fabric in TOML, either all of them or those that differ from a family's."""

import re
import tomllib
from typing import Any, NamedTuple

from simfront.cluster.spec import READERS
from simfront.diagnostics import Findings, quote, refuse, suggest
from simfront.formats.text import Text

VERSION = 1
_OWN_KEYS = ("version", "family", "description")


class ClusterFile(NamedTuple):
    family: str | None
    family_lines: list[int]
    description: str
    settings: dict[str, Any]


def read_setting(key: str, text: str, findings: Findings, lines: list[int]) -> dict[str, Any]:
    """Return one setting, or report why there is none."""
    if key.lower() not in READERS:
        findings.error("unknown-key", f"unknown cluster key {quote(key)}", suggest(key, READERS), lines)
        return {}
    try:
        return {key.lower(): READERS[key.lower()](text)}
    except ValueError as error:
        findings.error("bad-value", f"{key} is {quote(text)}", str(error), lines)
        return {}


def read_cluster_file(text: Text, findings: Findings) -> ClusterFile:
    source = [line for _, line in text.lines()]
    try:
        table = tomllib.loads("".join(source))
    except (ValueError, RecursionError) as error:
        at = int(match[1]) if (match := re.search(r"at line (\d+)", str(error))) else len(source)
        remedy = 'write one `key = value` a line, with text in quotes: nic = "400Gbps"'
        raise refuse("bad-toml", f"this is not valid TOML: {error}", remedy, text.name, [at]) from None

    def lines_of(key: str) -> list[int]:
        start = re.compile(rf"""[\s\["']*{re.escape(key)}["'\s]*[=\].]""", re.IGNORECASE)
        return [at for at, line in enumerate(source, 1) if start.match(line)][:1] or [1]

    own = {key.lower(): value for key, value in table.items() if key.lower() in _OWN_KEYS}
    if own.get("version") != VERSION:
        found = f"version {quote(str(own['version']))}" if "version" in own else "no version"
        message = f"the file has {found}, and this simfront reads version {VERSION}"
        findings.error("bad-version", message, f"write `version = {VERSION}`, or upgrade simfront", lines_of("version"))
    settings: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in settings:
            findings.error("repeated-key", f"{key.lower()} is given twice", "remove one of them", lines_of(key))
        elif key.lower() not in _OWN_KEYS:
            settings |= read_setting(key, str(value), findings, lines_of(key))
    family = str(own["family"]) if "family" in own else None
    return ClusterFile(family, lines_of("family"), str(own.get("description", "")), settings)
