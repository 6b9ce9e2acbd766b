"""SimAI.conf. Of its settings, only the packet size bears on a flow-level model."""

from typing import NamedTuple

from simfront.diagnostics import Diagnostic, Findings, quote
from simfront.formats.text import Text
from simfront.formats.words import number, whole

_PAYLOAD = "PACKET_PAYLOAD_SIZE"
_PAYLOAD_IF_ABSENT = 1000
# Settings that would change SimAI's answer: the value at which they do not, and what is left out otherwise.
_NOT_MODELLED = {
    "CC_MODE": (1, "congestion control other than DCQCN, or the larger headers that it may bring,"),
    "ERROR_RATE_PER_LINK": (0, "packet loss"),
    "LINK_DOWN": (0, "a failing link"),
}
_FAMILIAR = {
    _PAYLOAD,
    *_NOT_MODELLED,
    "ENABLE_QCN",
    "KMAX_MAP",
    "BUFFER_SIZE",
    "FCT_OUTPUT_FILE",
    "SIMULATOR_STOP_TIME",
}


class Conf(NamedTuple):
    payload_bytes: int
    diagnostics: tuple[Diagnostic, ...]


def read_conf(text: Text) -> Conf:
    findings = Findings(text.name)
    words = [(at, word) for at, line in text.lines() for word in line.partition("#")[0].split()]
    settings = {
        key.upper(): (at, value)
        for (at, key), (_, value) in zip(words, [*words[1:], (0, "")], strict=False)
        if key.upper() in _FAMILIAR
    }
    payload = None
    if not settings:
        findings.error("not-a-conf", "the file has none of SimAI's settings", "give SimAI.conf, or leave out -c", [1])
    elif _PAYLOAD not in settings:
        message = f"{_PAYLOAD} is absent, so packets carry {_PAYLOAD_IF_ABSENT} bytes, as in SimAI"
        findings.note("conf-default", message, f"add `{_PAYLOAD} 9000`", scope="simai")
    else:
        at, word = settings[_PAYLOAD]
        if (payload := whole(word, 1, 2**20)) is None:
            findings.error("bad-number", f"{_PAYLOAD} is {quote(word)}", "give a number of bytes, such as 9000", [at])
    for key, (harmless, what) in _NOT_MODELLED.items():
        if key in settings and number(settings[key][1]) != harmless:
            message = f"{what} is not modelled, so {key} was ignored"
            findings.warning("conf-ignored", message, f"set it to {harmless} to compare", [settings[key][0]], "simai")
    findings.stop_on_errors()
    return Conf(payload or _PAYLOAD_IF_ABSENT, findings.diagnostics())
