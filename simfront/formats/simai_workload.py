"""SimAI workload files: a header, a row count, and rows of twelve fields."""

from array import array
from collections.abc import Iterator
from itertools import chain, dropwhile

import numpy as np

from simfront import limits
from simfront.diagnostics import Diagnostic, Findings, quote, refuse, suggest
from simfront.formats.simai_header import CUSTOM_POLICY, POLICIES, check_checkpoints, read_header, write_header
from simfront.formats.text import Text
from simfront.formats.words import Lines, check_count, next_words, number, rewrapped, split, swamped, whole
from simfront.workload.layout import Group
from simfront.workload.rows import PHASES, WEIGHT_GRADIENT, Op, Phase, Row
from simfront.workload.trace import Trace

_FIELDS = 12
_PHASE_NAMES = ("forward", "input-gradient", "weight-gradient")
_ROW_HELP = (
    "write a name without spaces, -1, then time, collective and size for each of forward, input gradient and "
    "weight gradient, and a delay"
)
_SUFFIXES = {"": None, "_EP": Group.EP, "_DP_EP": Group.DP_EP}
_TOKENS: dict[str, tuple[Op | None, Group | None]] = {"NONE": (None, None)} | {
    op.name + suffix: (op, group) for op in Op if op is not Op.SENDRECV for suffix, group in _SUFFIXES.items()
}
_BLANK, _FAULTY = -1, -2


def read_workload(text: Text) -> Trace:
    """Read a whole file. Its faults are all in the trace's diagnostics; only a file beyond the limits raises."""
    findings, lines = Findings(text.name), text.lines()
    header_at, words = next_words(lines, findings)
    if not words:
        raise refuse("empty-file", "the file holds only comments", "add a header, a row count and rows", text.name, [1])
    if words[0].upper() not in POLICIES and whole(words[0]) is not None:
        remedy = "if this is a topology, pass it with -n; if it is a workload, restore its first line"
        raise refuse("not-a-workload", "the file starts with a number, not a header", remedy, text.name, [header_at])
    header = read_header(words, header_at, findings)
    width = _FIELDS + (words[0].upper() == CUSTOM_POLICY)

    count_at, words = next_words(lines, findings)
    declared = whole(words[0]) if words else None
    if declared is None:
        message = f"expected the number of rows, found {quote(words[0]) if words else 'the end of the file'}"
        findings.error("row-count", message, "put the number of rows after the header", [count_at or header_at])
        lines = chain([(count_at, " ".join(words))] if len(words) > 1 else [], lines)
    elif declared > limits.ROWS:
        raise _too_many_rows(text.name, count_at)

    body = _Body(text.name, width, lines)
    if body.misshapen:
        rest = dropwhile(lambda line: line[0] <= count_at, text.lines())
        again = _Body(text.name, width, rewrapped(rest, width, findings), hasty=True)
        body = again if not again.findings.failed and len(again.lines) == declared else body
    findings.absorb(body.findings.diagnostics())
    if declared is not None and body.complete:
        check_count("row", declared, body.lines, count_at, findings)
    if declared == 0 == len(body.lines):
        findings.error("no-rows", "the workload has no rows", "add rows, and their number here", [count_at])
    if header and body.lines:
        check_checkpoints(header, len(body.lines), findings)
    index = np.frombuffer(body.index, np.int32)
    return Trace(
        header=header,
        distinct=tuple(body.distinct),
        index=index[index >= 0],
        lines=np.frombuffer(body.lines, np.int32)[index >= 0],
        file=text.name,
        diagnostics=findings.diagnostics(),
    )


def _too_many_rows(file: str, at: int) -> Exception:
    message = f"the workload has over {limits.ROWS:,} rows, which is the limit"
    return refuse("too-large", message, "list fewer micro-batches", file, [at])


class _Body:
    """The rows. Each different line is parsed once."""

    def __init__(self, file: str, width: int, lines: Lines, *, hasty: bool = False) -> None:
        self.findings = Findings(file)
        self.distinct: list[Row] = []
        self.index, self.lines = array("i"), array("i")
        self.misshapen, self.complete = False, True
        self._width = width
        self._own = Findings()  # of the line being parsed
        seen: dict[str, int] = {}
        remarks: dict[str, tuple[Diagnostic, ...]] = {}
        for at, line in lines:
            kind = seen.get(line)
            if kind is None:
                kind = seen[line] = self._parse(split(line, at, self.findings) if "#" in line else line.split())
                if len(self._own):
                    remarks[line], self._own = self._own.diagnostics(), Findings()
            if remarks and line in remarks:
                self.findings.absorb(remarks[line], [at])
                if (hasty and kind == _FAULTY) or swamped(self.findings, at):
                    self.complete = False
                    return
            if kind != _BLANK:
                self.index.append(kind)
                self.lines.append(at)
                if at > limits.ROWS and len(self.lines) > limits.ROWS:
                    raise _too_many_rows(file, at)

    def _parse(self, words: list[str]) -> int:
        if not words:
            return _BLANK
        if len(words) != self._width:
            self.misshapen = True
            commas = "separate the fields with tabs or spaces" if len(words) == 1 and set(words[0]) & set(",;") else ""
            message = f"a row has {self._width} fields, and this one has {len(words)}"
            self._own.error("field-count", message, commas or _ROW_HELP)
            return _FAULTY
        if words[1] != "-1" and number(words[1]) is None:
            self._own.error("bad-number", f"the second field is {quote(words[1])}, not a number", _ROW_HELP)
        phases = tuple(self._phase(at, *words[2 + 3 * at : 5 + 3 * at]) for at in range(PHASES))
        row = Row(words[0], phases, self._amount(words[11], "delay", "nanoseconds"))
        if self._own.failed:
            return _FAULTY
        self.distinct.append(row)
        return len(self.distinct) - 1

    def _phase(self, at: int, compute: str, token: str, size: str) -> Phase:
        name, background = _PHASE_NAMES[at], at == WEIGHT_GRADIENT
        op, group = _TOKENS.get(token.upper()) or self._unknown(token, name)
        compute_ns = self._amount(compute, f"{name} compute time", "nanoseconds")
        size_bytes = int(self._amount(size, f"{name} size", "bytes"))
        return Phase(
            compute_ns, op, group or (Group.DP if background else Group.TP), size_bytes if op else 0, not background
        )

    def _unknown(self, token: str, phase: str) -> tuple[None, None]:
        if known := next(
            (op.name for op in Op if op.name in _TOKENS and token.upper().startswith(op.name + "_")), None
        ):
            remedy = (
                f"write {known}, {known}_EP or {known}_DP_EP; without a suffix, the group is DP in the "
                "weight-gradient column and TP in the others"
            )
            self._own.error("unknown-group", f"unknown group suffix in {quote(token)}", remedy)
        else:
            plain = [word for word, (_, group) in _TOKENS.items() if group is None or token.upper().endswith("EP")]
            self._own.error("unknown-collective", f"unknown {phase} collective {quote(token)}", suggest(token, plain))
        return None, None

    def _amount(self, word: str, what: str, unit: str) -> float:
        value = number(word)
        if value is None or (unit == "bytes" and isinstance(value, float)):
            self._own.error("bad-number", f"the {what} is {quote(word)}", f"write a whole number of {unit}")
        elif value < 0:
            self._own.error("negative-number", f"the {what} is negative: {word}", f"write 0 or more {unit}")
        elif value > limits.NUMBER:
            self._own.error("too-large", f"the {what} is above 2^63: {word}", f"check that it is in {unit}")
        else:
            if not word.lstrip("+").isdigit():
                message = "read a number that is not a plain integer; SimAI would lose the rest of the file there"
                self._own.warning("not-an-integer", message, "write digits only", scope="simai")
            return value
        return 0


def write_workload(trace: Trace) -> Iterator[str]:
    """Yield the lines of a file. The trace must keep to what the format can say: see `job_trace`."""
    assert trace.header is not None
    suffixes = {group: suffix for suffix, group in _SUFFIXES.items()}

    def fields(phase: Phase) -> str:
        token = phase.op.name + suffixes.get(phase.group, "") if phase.op else "NONE"
        return f"{round(phase.compute_ns)}\t{token}\t{phase.size_bytes}"

    rows = ["\t".join([row.name, "-1", *map(fields, row.phases), f"{round(row.delay_ns)}\n"]) for row in trace.distinct]
    yield f"{write_header(trace.header)}\n{len(trace.index)}\n"
    yield from (rows[kind] for kind in trace.index.tolist())
