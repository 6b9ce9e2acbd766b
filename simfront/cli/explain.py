"""`simfront explain`."""

import argparse
from dataclasses import replace

from simfront.cli.common import Commands, add_command, show
from simfront.cli.job_flags import JOB_USAGE
from simfront.cli.run_flags import add_run_flags, simulate
from simfront.diagnostics import input_note

_EXAMPLES = (
    "simfront explain -w gpt7b.txt -n hpn32",
    "simfront explain --model llama3-8b --tp 2 --pp 4 --zero 1 -n hpn-dual64 --fault gpu:5:slow=1.5",
)


def add_to(commands: Commands) -> None:
    summary = "say what bounds an iteration, and what would help"
    add_run_flags(add_command(commands, "explain", summary, _EXAMPLES, _run, JOB_USAGE))


def _run(options: argparse.Namespace) -> None:
    from simfront.analysis.side_by_side import started_early

    with started_early():
        _explain(options)


def _explain(options: argparse.Namespace) -> None:
    from simfront.analysis.explain import explain
    from simfront.render.terminal.explanation import show_explanation

    first, *others = simulate(options)
    if others:
        note = input_note(
            "first-job", f"of the {len(others) + 1} jobs, the first is explained", "put another's -w first"
        )
        first = replace(first, diagnostics=(*first.diagnostics, note))
    document, sentences = explain(first)
    show(options, document, show_explanation, sentences, first.cluster.gpu)
