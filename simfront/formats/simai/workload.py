"""SimAI workload files: a header, a row count, and rows of twelve fields."""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, dropwhile
from typing import NamedTuple

import numpy as np

from simfront import limits
from simfront.diagnostics import Diagnostic, Findings, input_error
from simfront.diagnostics.phrases import quote, suggest
from simfront.files.text import Text
from simfront.formats.simai.fields import (
    Lines,
    check_count,
    next_words,
    notes_start,
    number,
    rewrapped,
    split,
    too_many_errors,
    warn_of_notes,
    whole,
)
from simfront.formats.simai.header import CUSTOM_POLICY, POLICIES, check_checkpoints, read_header, write_header
from simfront.ops import PHASES, WEIGHT_GRADIENT, Group, Op
from simfront.workload.simai.model import SimaiWorkload
from simfront.workload.simai.rows import Phase, Row

FIELDS = 12
PHASE_NAMES = ("forward", "input-gradient", "weight-gradient")
_ROW_HELP = (
    "write a name without spaces, -1, then time, collective and size for each of forward, input gradient and "
    "weight gradient, and a delay"
)
_SUFFIXES = {"": None, "_EP": Group.EP, "_DP_EP": Group.DP_EP}
_TOKENS: dict[str, tuple[Op | None, Group | None]] = {"NONE": (None, None)} | {
    op.name + suffix: (op, group) for op in Op if op is not Op.SENDRECV for suffix, group in _SUFFIXES.items()
}
_USUAL_GROUP = {True: Group.TP, False: Group.DP}  # by whether the phase blocks
_PLAIN_NUMBERS = re.compile(r"[0-9]{1,18}(?: [0-9]{1,18})*")
_BLANK, _INVALID = -1, -2
TIME, TOKEN, SIZE = range(3)


def field_of(phase: int, part: int) -> int:
    """Return the number, from 1, of the field that holds a phase's TIME, TOKEN or SIZE."""
    return 3 + 3 * phase + part


def is_hashed_row(line: str) -> bool:
    """Whether a line is a whole row whose name starts with #."""
    return "#" in line and len(words := line.split()) == FIELDS and words[0][0] == "#" and words[1] == "-1"


def token_of(phase: Phase) -> str:
    suffix = next((suffix for suffix, group in _SUFFIXES.items() if group is phase.group), "")
    return phase.op.name + suffix if phase.op else "NONE"


class WorkloadFile(NamedTuple):
    """A parsed workload, with the text and the positions that syntax checks and repairs need."""

    workload: SimaiWorkload
    header_at: int
    header_words: list[str]
    count_at: int  # 0 if no line gives the number of rows
    row_texts: list[str]  # of each distinct row
    row_lines: Sequence[int]  # of every row, invalid ones too; empty if reading stopped early
    rewrapped: bool  # rows do not keep to a line each


def read_workload(text: Text) -> SimaiWorkload:
    """Read a whole file. Its errors are all in the workload's diagnostics; only a file beyond the limits raises."""
    return parse_workload(text).workload


def parse_workload(text: Text) -> WorkloadFile:
    findings, lines = Findings(text.name), text.lines()
    header_at, words = next_words(lines, findings)
    if not words:
        raise input_error(
            "empty-file", "the file holds only comments", "add a header, a row count and rows", text.name, [1]
        )
    if words[0].upper() not in POLICIES and whole(words[0]) is not None:
        remedy = "if this is a topology, pass it with -n; if it is a workload, restore its first line"
        raise input_error(
            "not-a-workload", "the file starts with a number, not a header", remedy, text.name, [header_at]
        )
    header, header_words = read_header(words, header_at, findings), words
    width = FIELDS + (words[0].upper() == CUSTOM_POLICY)

    count_at, words = next_words(lines, findings)
    declared = whole(words[0]) if 0 < len(words) < width else None
    if declared is None:
        message = f"expected the number of rows, found {quote(words[0]) if words else 'the end of the file'}"
        findings.error(
            "row-count", message, "put the number of rows after the header", [count_at or header_at], field=1
        )
        lines = chain([(count_at, " ".join(words))] if len(words) >= width - 1 else [], lines)
    if (declared or 0) > limits.ROWS or text.has_more_lines_than(limits.ROWS + 2):
        message = f"the workload has over {limits.ROWS:,} rows, which is the limit"
        raise input_error("too-large", message, "list fewer micro-batches", text.name, [count_at])

    counted = 0 < len(words) < width - 1
    body = by_line = _RowParser(text.name, width, lines)
    if body.findings.failed and (notes_at := notes_start(text.lines(), body.lines, declared, _resembles_row)):
        again = _RowParser(text.name, width, (line for line in text.lines() if count_at < line[0] < notes_at))
        if not again.misshapen:
            body = by_line = again
            warn_of_notes("row", notes_at, findings)
    if body.misshapen:
        rest = dropwhile(lambda line: line[0] <= count_at, text.lines())
        again = _RowParser(text.name, width, rewrapped(rest, width, findings), stop_at_error=True)
        body = again if not again.findings.failed and len(again.lines) == declared else body
    findings.absorb(body.findings.diagnostics())
    if declared is not None and body.complete:
        check_count("row-count", "row", declared, body.lines, count_at, 1, findings)
    if declared == 0 == len(body.lines):
        findings.error("no-rows", "the workload has no rows", "add rows, and their number here", [count_at])
    if header and body.lines:
        check_checkpoints(header, len(body.lines), findings)
    index = np.frombuffer(body.index, np.int32)
    workload = SimaiWorkload(
        header=header,
        distinct=tuple(body.distinct),
        index=index[index >= 0],
        lines=np.frombuffer(body.lines, np.int32)[index >= 0],
        file=text.name,
        diagnostics=text.with_excerpts(findings.diagnostics()),
    )
    row_lines = body.lines if body.complete else ()
    return WorkloadFile(
        workload, header_at, header_words, count_at if counted else 0, body.texts, row_lines, body is not by_line
    )


def _resembles_row(words: list[str]) -> bool:
    """Whether a line looks like a row, even a damaged one."""
    return words[1:2] == ["-1"] or sum(word.upper() in _TOKENS for word in words) >= PHASES


class _RowParser:
    """Parses the rows, each distinct line once. `misshapen` means that some line has the wrong number of fields."""

    def __init__(self, file: str, width: int, lines: Lines, *, stop_at_error: bool = False) -> None:
        self.findings = Findings(file)
        self.distinct: list[Row] = []
        self.texts: list[str] = []
        self.index, self.lines = array("i"), array("i")
        self.misshapen, self.complete = False, True
        self._width = width
        self._unknown = cache(_unknown)  # suggestions are slow
        self._own = Findings()  # of the line being parsed
        seen: dict[str, int] = {}
        line_diagnostics: dict[str, tuple[Diagnostic, ...]] = {}
        for at, line in lines:
            kind = seen.get(line)
            if kind is None:
                kind = seen[line] = self._parse(self._words(line, at))
                if kind >= 0:
                    self.texts.append(line)
                if len(self._own):
                    line_diagnostics[line], self._own = self._own.diagnostics(), Findings()
            if line_diagnostics and line in line_diagnostics:
                self.findings.absorb(line_diagnostics[line], [at])
                if (stop_at_error and kind == _INVALID) or too_many_errors(self.findings, at):
                    self.complete = False
                    return
            if kind != _BLANK:
                self.index.append(kind)
                self.lines.append(at)

    def _words(self, line: str, at: int) -> list[str]:
        if not is_hashed_row(line):
            return split(line, at, self._own)
        message = "a # before a row's name does not switch it off: SimAI runs the row, and so does simfront"
        self._own.warning("commented-row", message, "delete the line, or the #", field=1)
        return line.split()

    def _parse(self, words: list[str]) -> int:
        if not words:
            return _BLANK
        if len(words) != self._width:
            self.misshapen = True
            commas = "separate the fields with tabs or spaces" if len(words) == 1 and set(words[0]) & set(",;") else ""
            message = f"a row has {self._width} fields, and this one has {len(words)}"
            self._own.error("field-count", message, commas or _ROW_HELP, field=min(len(words), self._width) + 1)
            return _INVALID
        if words[1] != "-1" and number(words[1]) is None:
            self._own.error("bad-number", f"the second field is {quote(words[1])}, not a number", _ROW_HELP, field=2)
        row = _plain_row(words) or self._checked_row(words)
        if self._own.failed:
            return _INVALID
        self.distinct.append(row)
        return len(self.distinct) - 1

    def _checked_row(self, words: list[str]) -> Row:
        phases = tuple(self._checked_phase(at, words) for at in range(PHASES))
        return Row(words[0], phases, self._amount(words, FIELDS, "delay", "nanoseconds"))

    def _checked_phase(self, at: int, words: list[str]) -> Phase:
        name, token = PHASE_NAMES[at], words[field_of(at, TOKEN) - 1]
        if token.upper() not in _TOKENS:
            self._own.error(*self._unknown(token), field=field_of(at, TOKEN))
        compute_ns = self._amount(words, field_of(at, TIME), f"{name} compute time", "nanoseconds")
        size_bytes = int(self._amount(words, field_of(at, SIZE), f"{name} size", "bytes"))
        return _phase(compute_ns, token.upper(), size_bytes, blocking=at != WEIGHT_GRADIENT)

    def _amount(self, words: list[str], field: int, what: str, unit: str) -> float:
        word = words[field - 1]
        value = number(word)
        if value is None or (unit == "bytes" and isinstance(value, float)):
            self._own.error(
                "bad-number", f"the {what} is {quote(word)}", f"write a whole number of {unit}", field=field
            )
        elif value < 0:
            self._own.error(
                "negative-number", f"the {what} is negative: {word}", f"write 0 or more {unit}", field=field
            )
        elif value > limits.NUMBER:
            self._own.error(
                "too-large", f"the {what} is above 2^63: {word}", f"check that it is in {unit}", field=field
            )
        else:
            if not word.lstrip("+").isdigit():
                message = f"the {what} {word} is not a plain integer; SimAI would lose the rest of the file there"
                self._own.warning("not-an-integer", message, "write digits only", scope="simai", field=field)
            return value
        return 0


def _plain_row(words: list[str]) -> Row | None:
    """Read a row quickly, if it is written as usual and so needs no diagnostic."""
    digits = words[2], words[4], words[5], words[7], words[8], words[10], words[11]
    if not (_PLAIN_NUMBERS.fullmatch(" ".join(digits)) and _TOKENS.keys() >= {words[3], words[6], words[9]}):
        return None
    phases = (
        _phase(int(words[2]), words[3], int(words[4]), blocking=True),
        _phase(int(words[5]), words[6], int(words[7]), blocking=True),
        _phase(int(words[8]), words[9], int(words[10]), blocking=False),
    )
    return Row(words[0], phases, int(words[11]))


def _phase(compute_ns: float, token: str, size_bytes: int, *, blocking: bool) -> Phase:
    op, group = _TOKENS.get(token, (None, None))
    return Phase(compute_ns, op, group or _USUAL_GROUP[blocking], size_bytes if op else 0, blocking)


def _unknown(token: str) -> tuple[str, str, str]:
    """Return the code, the message and the help for a word that names no collective."""
    known = token.upper().partition("_")[0]
    if known in _TOKENS and known != "NONE":
        remedy = (
            f"write {known}, {known}_EP or {known}_DP_EP; without a suffix, the group is DP in the "
            "weight-gradient column and TP in the others"
        )
        return "unknown-group", f"unknown group suffix in {quote(token)}", remedy
    plain = [word for word, (_, group) in _TOKENS.items() if group is None or token.upper().endswith("EP")]
    return "unknown-collective", f"unknown collective {quote(token)}", suggest(token, plain)


def write_workload(workload: SimaiWorkload) -> Iterator[str]:
    """Yield the lines of a file. The workload must keep to what the format can express: see `to_simai_workload`."""
    assert workload.header is not None

    def fields(phase: Phase) -> str:
        return f"{round(phase.compute_ns)}\t{token_of(phase)}\t{phase.size_bytes}"

    rows = [
        "\t".join([row.name, "-1", *map(fields, row.phases), f"{round(row.delay_ns)}\n"]) for row in workload.distinct
    ]
    yield f"{write_header(workload.header)}\n{len(workload.index)}\n"
    yield from (rows[kind] for kind in workload.index.tolist())
