"""SimAI topology files: counts, the switches' numbers, and links."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from itertools import chain, dropwhile
from typing import NamedTuple

import numpy as np

from simfront import limits
from simfront.cluster.model import Cluster, Graph
from simfront.diagnostics import Diagnostic, Findings, quote, refuse, spans
from simfront.formats.text import Text
from simfront.formats.words import Lines, check_count, next_words, number, rewrapped, split, swamped, whole
from simfront.units import parse_rate, parse_time

_LINK_FIELDS = 5
_COUNTS = (
    ("nodes", 1, limits.GPUS + limits.SWITCHES),
    ("GPUs per host", 1, limits.GPUS),
    ("NVSwitches", 0, limits.SWITCHES),
    ("switches", 0, limits.SWITCHES),
    ("links", 0, limits.CABLES),
)
_HEADER_HELP = "write: nodes, GPUs per host, NVSwitches, switches, links, GPU type; such as `164 8 4 128 544 A100`"
_NS3_RATE_UNITS = {prefix + unit for prefix in ("", "k", "K", "M", "G") for unit in ("bps", "b/s", "Bps", "B/s")} | {
    prefix + unit for prefix in ("Ki", "Mi", "Gi") for unit in ("b/s", "B/s")
}


class _Header(NamedTuple):
    nodes: int
    gpus_per_host: int
    nvswitches: int
    switches: int
    links: int
    gpu: str | None
    line: int

    @property
    def gpus(self) -> int:
        return self.nodes - self.nvswitches - self.switches


def read_topology(text: Text) -> Cluster:
    """Return the cluster, or raise SimfrontError with every fault of the file."""
    findings, lines = Findings(text.name), text.lines()
    header = _read_header(lines, findings)
    ids, ids_end, lines = _read_switches(lines, header, findings)
    links = _Links(text.name, header.nodes, lines)
    if links.misshapen:
        rest = dropwhile(lambda line: line[0] <= ids_end, text.lines())
        again = _Links(text.name, header.nodes, rewrapped(rest, _LINK_FIELDS, findings))
        links = again if not again.findings.failed and len(again.lines) == header.links else links
    findings.absorb(links.findings.diagnostics())
    if links.complete:
        check_count("link", header.links, links.lines, header.line, findings)
    findings.stop_on_errors()

    is_nvswitch = np.zeros(header.nodes, bool)
    is_nvswitch[ids[: header.nvswitches]] = True
    graph = Graph(
        gpus=header.gpus,
        is_nvswitch=is_nvswitch,
        ends=np.array(links.ends, np.int32).reshape(-1, 2),
        rate_bytes_per_s=np.array(links.rates, np.float64),
        latency_s=np.array(links.latencies, np.float64),
    )
    if header.gpus > 1 and len(loose := np.setdiff1d(np.arange(header.gpus), graph.ends)):
        message = f"no link reaches GPU {spans(loose.tolist())}"
        findings.warning("unlinked-gpu", message, "add its links, or use fewer GPUs", [header.line])
    if header.gpus % header.gpus_per_host:
        message = f"{header.gpus} GPUs do not fill hosts of {header.gpus_per_host}, so the last host has fewer"
        findings.warning("partial-host", message, "SimAI needs whole hosts", [header.line], "simai")
    return Cluster(
        name=text.name,
        gpu=header.gpu,
        gpus_per_host=min(header.gpus_per_host, header.gpus),
        graph=graph,
        file=text.name,
        diagnostics=findings.diagnostics(),
        line=header.line,
    )


def _read_header(lines: Lines, findings: Findings) -> _Header:
    at, words = next_words(lines, findings)
    if len(words) not in (len(_COUNTS), len(_COUNTS) + 1) or number(words[0]) is None:
        remedy = f"{_HEADER_HELP}. If this is a workload, pass it with -w"
        raise refuse("not-a-topology", "this is not the first line of a topology", remedy, findings.file, [at or 1])
    counts = [whole(word, low, high) for word, (_, low, high) in zip(words, _COUNTS, strict=False)]
    for count, word, (name, low, high) in zip(counts, words, _COUNTS, strict=False):
        if count is None:
            remedy = f"give a whole number from {low} to {high:,}"
            findings.error("bad-header-value", f"the number of {name} is {quote(word)}", remedy, [at])
    findings.stop_on_errors()
    nodes, per_host, nvswitches, switches, links = (count or 0 for count in counts)
    header = _Header(nodes, per_host, nvswitches, switches, links, words[5].upper() if words[5:] else None, at)
    if not 1 <= header.gpus <= limits.GPUS:
        message = f"{nodes} nodes less {nvswitches} NVSwitches and {switches} switches leaves {header.gpus:,} GPUs"
        remedy = f"there must be from 1 to {limits.GPUS:,} GPUs; {_HEADER_HELP}"
        raise refuse("bad-header-value", message, remedy, findings.file, [at])
    if header.gpu is None:
        message = "the first line has no GPU type, which today's SimAI needs; the links do not depend on it"
        findings.note("no-gpu-type", message, "append one, such as A100", [at], "simai")
    return header


def _read_switches(lines: Lines, header: _Header, findings: Findings) -> tuple[list[int], int, Lines]:
    """Return the switches' numbers, the last line that lists any, and the lines after it."""
    ids: list[int] = []
    listed_at = [header.line]
    while True:
        at, words = next_words(lines, findings)
        # A link has a rate with a unit. The numbers may take several lines, or none.
        if not words or (listed_at[1:] and len(ids) >= header.nodes - header.gpus) or _is_link(words):
            break
        listed_at.append(at)
        for word in words:
            if (node := whole(word, header.gpus, header.nodes - 1)) is None:
                message = (
                    f"{quote(word)} cannot be a switch: GPUs are nodes 0 to {header.gpus - 1}, and switches follow"
                )
                findings.error("bad-switch", message, f"number the switches {header.gpus} to {header.nodes - 1}", [at])
            ids.append(node or 0)
            if swamped(findings, at):
                findings.stop_on_errors()
    wanted = header.nodes - header.gpus
    if not findings.failed and (len(ids) != wanted or len(set(ids)) != wanted):
        message = f"{wanted} NVSwitches and switches declared, {len(ids)} listed, {len(set(ids))} of them different"
        remedy = "list each once, NVSwitches first, or correct the counts on the first line"
        findings.error("switch-count", message, remedy, listed_at[1:] or listed_at)
    return ids, listed_at[-1], chain([(at, " ".join(words))], lines)


def _is_link(words: list[str]) -> bool:
    return len(words) > 2 and words[2][0].isdigit() and number(words[2]) is None


class _Links:
    def __init__(self, file: str, nodes: int, lines: Lines) -> None:
        self.findings = Findings(file)
        self.lines: list[int] = []
        self.ends: list[int] = []
        self.rates: list[float] = []
        self.latencies: list[float] = []
        self.misshapen, self.complete = False, True
        self._nodes = nodes
        for at, line in lines:
            if words := split(line, at, self.findings):
                self.lines.append(at)
                self._parse(words, at)
                if len(self.lines) > limits.CABLES:
                    message = f"the topology has over {limits.CABLES:,} links, which is the limit"
                    raise refuse("too-large", message, "merge parallel links", file, [at])
                if swamped(self.findings, at):
                    self.complete = False
                    return

    def _parse(self, words: list[str], at: int) -> None:
        findings = self.findings
        if len(words) != _LINK_FIELDS:
            self.misshapen = True
            remedy = "write: node, node, rate, delay, error rate; such as `0 36 100Gbps 0.0005ms 0`"
            findings.error(
                "field-count", f"a link has {_LINK_FIELDS} fields, and this one has {len(words)}", remedy, [at]
            )
            return
        ends = [whole(word, 0, self._nodes - 1) for word in words[:2]]
        for end, word in zip(ends, words, strict=False):
            if end is None:
                findings.error("bad-node", f"there is no node {quote(word)}", f"use 0 to {self._nodes - 1}", [at])
            self.ends.append(end or 0)
        if ends[0] is not None and ends[0] == ends[1]:
            findings.error("bad-node", f"the link joins node {ends[0]} to itself", "correct one of its ends", [at])
        self.rates.append(self._quantity(_rate, "rate", words[2], at))
        self.latencies.append(self._quantity(_delay, "delay", words[3], at))
        if self.rates[-1] and (unit := words[2].lstrip("+-.0123456789eE")) not in _NS3_RATE_UNITS:
            read_as = f"{parse_rate('1' + unit) * 8:.0f} bits per second"
            message = f"SimAI does not know the unit {quote(unit)}; read it as {read_as}"
            findings.note("foreign-unit", message, "write Gbps for gigabits, or GBps for gigabytes", [at], "simai")
        loss = 0 if words[4] == "0" else number(words[4])
        if loss is None or not 0 <= loss <= 1:
            findings.error("bad-number", f"the error rate is {quote(words[4])}", "give a probability from 0 to 1", [at])
        elif loss:
            message = "packet loss is not modelled, so these links were taken as error-free"
            findings.warning("loss-ignored", message, "lower the link's rate to stand for its losses", [at])

    def _quantity(self, parse: Callable[[str], float], what: str, word: str, at: int) -> float:
        try:
            return parse(word)
        except ValueError as error:
            self.findings.error(f"bad-{what}", f"the {what} is {quote(word)}", str(error), [at])
            return 0.0


# A file has millions of links at most, and a handful of rates and delays.
_rate, _delay = lru_cache(parse_rate), lru_cache(parse_time)


def export_losses(cluster: Cluster) -> tuple[Diagnostic, ...]:
    """Say what a topology file cannot hold of a cluster, or SimAI cannot take."""
    findings = Findings()
    if cluster.routing != "ecmp":
        message = f"the format has no routing setting, so routing={cluster.routing} is lost"
        findings.warning("routing-lost", message, "whatever reads the file will hash", scope="simai")
    if cluster.gpus % cluster.gpus_per_host:
        remedy = f"use a multiple of {cluster.gpus_per_host} GPUs"
        findings.warning("partial-host", "SimAI needs whole hosts, and the last one is not", remedy, scope="simai")
    return findings.diagnostics()


def write_topology(cluster: Cluster) -> Iterator[str]:
    """Yield the lines of a file that reads back as the same graph."""

    @lru_cache
    def digits(value: float, scale: str) -> str:
        return f"{(Decimal(repr(value)) * Decimal(scale)).normalize():f}"

    graph = cluster.graph
    nodes = np.arange(graph.gpus, graph.nodes)
    nvswitches, switches = nodes[graph.is_nvswitch[nodes]].tolist(), nodes[~graph.is_nvswitch[nodes]].tolist()
    counts = graph.nodes, cluster.gpus_per_host, len(nvswitches), len(switches), len(graph.ends)
    yield f"{' '.join(map(str, counts))} {cluster.gpu or 'UNKNOWN'}\n"
    yield f"{' '.join(map(str, nvswitches + switches))}\n"
    columns = graph.ends.tolist(), graph.rate_bytes_per_s.tolist(), graph.latency_s.tolist()
    for (a, b), rate, latency in zip(*columns, strict=True):
        yield f"{a} {b} {digits(rate, '8e-9')}Gbps {digits(latency, '1e3')}ms 0\n"
