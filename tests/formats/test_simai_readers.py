import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import POLICY, errors, flat, found, row, workload
from support.simai_files import CLEAN, CLEAN_TOPOLOGY, ROWS, SAVED_AS, damaged

import simfront as sf
from simfront import limits
from simfront.files.text import Text
from simfront.formats.simai.workload import read_workload, write_workload
from simfront.ops import Group, Op
from simfront.units import parse_rate, parse_time


def read(path):
    return read_workload(Text(path))


def faults(path):
    return [(fault.code, fault.lines) for fault in read(path).diagnostics if fault.severity == "error"]


def test_the_column_and_the_suffix_pick_the_group(save):
    sync, block = read(save(CLEAN)).distinct
    assert [tuple(phase) for phase in block.phases] == [
        (1000, Op.ALLREDUCE, Group.TP, 3000000, True),
        (2000, Op.ALLTOALL, Group.EP, 5000000, True),
        (3000, Op.ALLGATHER, Group.DP, 7000000, False),
    ]
    assert (sync.phases[2].group, block.delay_ns) == (Group.DP_EP, 100)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            "\tmodel_parallel_NPU_group: 8 checkpoints: 0 checkpoint_initiates: 0",
            (8, None, None, None, None, None, None),
        ),
        (" model_parallel_NPU_group: 2 ep: 3 pp: 4 ga: 6 all_gpus: 48 checkpoints: 0", (2, 3, 4, None, 6, 48, None)),
        (" model_parallel_NPU_group: 2 ep: 3 pp: 4 vpp: 5 ga: 6 all_gpus: 48 pp_comm 7", (2, 3, 4, 5, 6, 48, 7)),
        (
            " model_parallel_NPU_group: 2 all_gpus: 48 mode: 1 vpp: 1 pp_comm: 5242880.0",
            (2, None, None, 1, None, 48, 5242880),
        ),
        (" ep:3 MODEL_PARALLEL_NPU_GROUP : 2 pp_comm: 3e9", (2, 3, None, None, None, None, 3 * 10**9)),
    ],
)
def test_header_dialects(save, keys, expected):
    trace = read(save(f"{POLICY}{keys}\n1\n{ROWS[0]}"))
    header = trace.header
    assert (header.tp, header.ep, header.pp, header.vpp, header.ga, header.gpus, header.pp_bytes) == expected
    assert not trace.diagnostics


@pytest.mark.parametrize(
    ("header", "extra", "tp"),
    [("DATA", "", 1), ("MODEL", "", 4), ("HYBRID_CUSTOMIZED model_parallel_NPU_group: 2", " DATA", 2)],
)
def test_inherited_policies_run_with_a_warning(run, header, extra, tp):
    result = run(f"{header}\n1\n{row(forward=(1000, 'NONE', 0))}{extra}\n", flat(4))
    assert (result.parallelism["tp"], result.iteration_time_s) == (tp, pytest.approx(1e-6))
    assert found(result.diagnostics, "inherited-policy").lines == (1,)


@pytest.mark.parametrize("how", SAVED_AS)
def test_files_as_people_save_them_read_the_same(save, run, how):
    saved = sf.run(save(SAVED_AS[how](CLEAN)), save(SAVED_AS[how](CLEAN_TOPOLOGY)), profile="ideal")
    clean = run(CLEAN, CLEAN_TOPOLOGY)
    assert (saved.iteration_time_s, saved.breakdown_s) == (clean.iteration_time_s, clean.breakdown_s)


def test_every_fault_is_reported_in_one_pass_on_its_own_line(save):
    rows = [
        row(forward=(1, "ALL_REDUCE", 4096)),
        "short -1 1 NONE 0",
        row(backward=(1, "ALLREDUCE", -5)),
        row(weights=(1, "ALLREDUCE_DP", 4096)),
        row(forward=("fast", "NONE", 0)),
        row(forward=(1, "ALLREDUCE", 1.5)),
        row(forward=(1, "ALLREDUCE", 2**64)),
        row(forward=(1, "ALL_REDUCE", 4096)),
    ]
    text = workload(*rows, gpus=8, tp=0).replace("\n8\n", "\n\n9\n")
    assert faults(save(text)) == [
        ("bad-header-value", (1,)),
        ("row-count", (3,)),
        ("unknown-collective", (4, 11)),
        ("field-count", (5,)),
        ("negative-number", (6,)),
        ("unknown-group", (7,)),
        ("bad-number", (8,)),
        ("bad-number", (9,)),
        ("too-large", (10,)),
    ]
    assert found(read(save(text)).diagnostics, "unknown-collective").help.startswith("did you mean ALLREDUCE")


@pytest.mark.parametrize("line", ["# again", ROWS[0] + " # again"])
def test_a_repeated_comment_is_reported_on_each_of_its_lines(save, line):
    text = workload(*ROWS, gpus=8, tp=2, ep=2).rstrip("\n") + f"\n{line}\n\n{line}\n"
    assert found(read(save(text)).diagnostics, "comment").lines == (5, 7)


def test_faults_of_the_rows_the_layout_and_the_cluster_come_together(run):
    text = workload("short", gpus=8, tp=3)
    assert [fault.code for fault in errors(run, text, "hpn4")] == ["field-count", "too-few-gpus", "tp-does-not-divide"]
    assert [fault.code for fault in errors(run, text, "hnp4")] == ["not-found", "field-count"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace("\n2\n", "\n1\n"), [("row-count", (2,))]),
        (CLEAN.replace("\n2\n", "\n"), [("row-count", (2,))]),
        (CLEAN.replace(POLICY, "HYBRID_TRANSFORMR"), [("unknown-policy", (1,))]),
        (CLEAN.replace("model_parallel_NPU_group: 2", ""), [("missing-tp", (1,))]),
        (CLEAN.replace("ep: 2", "ep:"), [("bad-header-value", (1,))]),
        (CLEAN.replace("checkpoints: 0", "checkpoints: 1 7"), [("bad-checkpoint", (1,))]),
        (CLEAN.replace("initiates: 0", "initiates: 1 1"), [("bad-checkpoint", (1,))]),
        (CLEAN.replace("\t", ","), [("field-count", (3, 4))]),
        (workload(gpus=1), [("no-rows", (2,))]),
    ],
)
def test_single_faults(save, text, expected):
    assert faults(save(text)) == expected


def test_a_misspelt_header_key_is_not_passed_over(save):
    warning = found(read(save(CLEAN.replace("all_gpus", "all_gpu"))).diagnostics, "unknown-key")
    assert (warning.severity, warning.help) == ("warning", "did you mean all_gpus?")


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"", "empty-file"),
        (b"\xef\xbb\xbf \r\n", "empty-file"),
        (b"\x7fELF\x02\x01\x00\x00", "binary-file"),
        (gzip.compress(CLEAN.encode())[:-12], "bad-gzip"),
    ],
)
def test_files_that_are_not_text(save, content, code):
    (fault,) = errors(Text, save(content))
    assert (fault.code, fault.lines) == (code, (1,))


def test_swapped_files_are_recognised(run):
    assert [fault.code for fault in errors(run, CLEAN_TOPOLOGY, CLEAN)] == ["not-a-workload", "not-a-topology"]


def test_limits(save, monkeypatch):
    assert errors(read, save(CLEAN.replace("\n2\n", "\n10000001\n")))[0].code == "too-large"
    assert errors(sf.load_cluster, save("2000001 8 0 1 0 A100\n2000000\n"))[0].lines == (1,)
    monkeypatch.setattr(limits, "ROWS", 1)
    assert errors(read, save(CLEAN.replace("\n2\n", "\n1\n")))[0].code == "too-large"
    assert len(read(save(workload(ROWS[0], gpus=8).replace("\n", "\n\n"))).index) == 1
    monkeypatch.setattr(limits, "FILE_BYTES", 10**6)
    for content in (b"a\n" * 10**6, gzip.compress(b"a\n" * 10**6)):
        assert errors(Text, save(content))[0].code == "too-large"


def test_like_faults_are_one_finding_and_too_many_stop_the_reading(save, monkeypatch):
    text = workload(*(row(forward=(1, "NONE", -size)) for size in range(1, 3000)), gpus=1)
    assert faults(save(text)) == [("negative-number", tuple(range(3, 3002)))]
    monkeypatch.setattr("simfront.formats.simai.fields._MOST_ERRORS", 1000)
    assert faults(save(text))[-1] == ("too-many-faults", (1002,))


@pytest.mark.parametrize(
    ("text", "bytes_per_s"),
    [
        ("8bps", 1),
        ("8kb/s", 1e3),
        ("2MBps", 2e6),
        ("8Kib/s", 1024),
        ("1GiB/s", 2**30),
        ("1.6Tbps", 2e11),
        ("8GBPS", 1e9),
    ],
)
def test_rate_units(text, bytes_per_s):
    assert parse_rate(text) == bytes_per_s


@pytest.mark.parametrize("text", ["5", "-1ms", "1e999s", "1parsec", "nan", ""])
def test_times_that_are_refused(text):
    with pytest.raises(ValueError, match=r"time|minus"):
        parse_time(text)


def test_every_topology_fault_is_reported_in_one_pass(save):
    text = "5 1 0 2 9 A100\n3 3\n0 3 100 1us 0\n1 9 100Gbps 1us 0\n2 2 100Gbps soon 0\n2 3 0Gbps 1us 2\n3 4 100Gbps\n"
    assert [(fault.code, fault.lines) for fault in errors(sf.load_cluster, save(text))] == [
        ("link-count", (1,)),
        ("switch-count", (2,)),
        ("bad-quantity", (3,)),
        ("bad-node", (4,)),
        ("bad-node", (5,)),
        ("bad-quantity", (5,)),
        ("bad-quantity", (6,)),
        ("bad-number", (6,)),
        ("field-count", (7,)),
    ]


def test_what_a_topology_says_and_the_model_ignores_is_reported(save):
    cluster = sf.load_cluster(save("3 1 0 1 2\n2\n0 2 400G 1us 0\n1 2 400Gbps 1us 0.01\n"))
    assert [(note.code, note.lines) for note in cluster.diagnostics] == [
        ("no-gpu-type", (1,)),
        ("foreign-unit", (3,)),
        ("loss-ignored", (4,)),
    ]


TOKENS = ["NONE", *(op + suffix for op in ("ALLREDUCE", "ALLTOALL", "BROADCAST") for suffix in ("", "_EP", "_DP_EP"))]
phases = st.tuples(st.integers(0, 2**53), st.sampled_from(TOKENS), st.integers(0, 2**63)).map(
    lambda phase: (*phase[:2], 0 if phase[1] == "NONE" else phase[2])
)
rows = st.builds(row, st.text("abc<=,é", min_size=1), phases, phases, phases, st.integers(0, 1000))


@given(st.lists(rows, min_size=1, max_size=6))
def test_writing_gives_back_what_was_read(save, rows):
    text = workload(*rows, gpus=8, tp=2)
    assert "".join(write_workload(read(save(text)))) == text


@pytest.mark.parametrize("profile", ["nccl", "simai"])
@given(
    st.one_of(st.tuples(damaged(CLEAN), st.just(CLEAN_TOPOLOGY)), st.tuples(st.just(CLEAN), damaged(CLEAN_TOPOLOGY)))
)
def test_damaged_files_give_a_time_or_a_located_fault(run, profile, texts):
    try:
        assert 0 < run(*texts, profile).iteration_time_s < 1e12
    except sf.SimfrontError as error:
        fault = error.diagnostics[0]
        assert fault.severity == "error"
        assert all([fault.file, fault.lines, fault.message, fault.help])


@given(
    st.lists(st.integers(0, 10**19), min_size=7, max_size=7),
    st.lists(st.sampled_from(["NONE", "ALLREDUCE", "ALLTOALL_EP", "ALLGATHER_DP_EP", "SUM"]), min_size=3, max_size=3),
)
def test_a_row_reads_the_same_in_lower_case(numbers, tokens):
    """Only a row that is written as usual takes the quick way through the parser."""

    def parsed(words):
        text = workload(row("a", *zip(numbers[:3], words, numbers[3:6], strict=True), numbers[6]), gpus=8)
        read = read_workload(Text.of("a.txt", text.splitlines(keepends=True)))
        return read.distinct, [(each.code, each.field) for each in read.diagnostics]

    assert parsed(tokens) == parsed([token.lower() for token in tokens])
