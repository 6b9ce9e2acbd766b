"""Tells what kind of file something is, from its content."""

import re
from enum import Enum, auto
from itertools import islice

from simfront.formats import simai_conf
from simfront.formats.simai_header import POLICIES
from simfront.formats.simai_report import COLUMNS_START, SUMMARY_START
from simfront.formats.simai_workload import FIELDS
from simfront.formats.text import Text
from simfront.formats.words import number
from simfront.phrases import close_to

_LINES_READ = 200


class Kind(Enum):
    WORKLOAD = auto()
    TOPOLOGY = auto()
    CLUSTER_TOML = auto()
    JOB = auto()
    CONF = auto()
    REPORT = auto()


def kind_of(text: Text) -> Kind | None:
    lines = [words for _, line in islice(text.lines(), _LINES_READ) if (words := line.partition("#")[0].split())]
    if not lines:
        return None
    first, start = lines[0], " ".join(lines[0]).lower().lstrip('"')
    if start.startswith((SUMMARY_START, COLUMNS_START)):
        return Kind.REPORT
    if "model_parallel_npu_group" in start or first[0].upper() in POLICIES:
        return Kind.WORKLOAD
    if any(word.upper() in simai_conf.KEYS for words in lines for word in words):
        return Kind.CONF
    if any(re.match(r"(model|layers) ?=", " ".join(words), re.IGNORECASE) for words in lines):
        return Kind.JOB
    if any(re.match(r"(version|family) ?=", " ".join(words), re.IGNORECASE) for words in lines):
        return Kind.CLUSTER_TOML
    if len(first) > 1 and number(first[0]) is not None and number(first[1]) is not None:
        return Kind.TOPOLOGY
    if close_to(first[0], POLICIES) or any(len(words) == FIELDS and words[1] == "-1" for words in lines):
        return Kind.WORKLOAD
    return None
