"""`simfront generate`."""

import argparse
from pathlib import Path

from simfront.cli.common import Commands, add_command, add_job_flags, job_flags, say_written, show
from simfront.diagnostics import quote, refuse

_EXAMPLES = ("simfront generate --model gpt-7b --gpus 32 --gpu A100 --tp 4 --seq 4096 --global-batch 256 -o gpt7b.txt",)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "generate", "list a job's collectives, or write its workload", _EXAMPLES, _generate)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.txt", help="write a SimAI workload file")
    add_job_flags(parser, "the job")


def _generate(options: argparse.Namespace) -> None:
    from simfront.formats.simai_workload import write_workload
    from simfront.report.files import write_files
    from simfront.report.job import describe_job
    from simfront.workload.from_job import job_program, job_trace
    from simfront.workload.job import Job, resolve

    output = options.output
    if output is not None and output.suffix.lower() != ".txt":
        message = f"the extension chooses the format, and there is none for {quote(output.name)}"
        raise refuse("unknown-format", message, "end the name in .txt for a SimAI workload", str(output))
    setup = resolve(Job(**job_flags(options)))
    trace = None if output is None else job_trace(setup)
    written = write_files(output.parent, {output.name: write_workload(trace)}) if trace else []
    show(describe_job(setup, job_program(setup), trace.diagnostics if trace else ()), "show_job", as_json=options.json)
    say_written(written)
