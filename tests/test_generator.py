from pathlib import Path

import numpy as np
import pytest
from support import ROOT, errors, found

import simfront as sf

GPT7B = ["--model", "gpt-7b", "--gpus", 32, "--gpu", "A100", "--tp", 4, "--seq", 4096, "--global-batch", 256]


def test_the_bundled_workload_is_what_the_generator_makes(cli):
    assert cli("generate", *GPT7B, "-o", "again.txt").status == 0
    assert Path("again.txt").read_text() == (ROOT / "workloads/gpt7b.txt").read_text()


@pytest.mark.parametrize("profile", ["nccl", "simai", "ideal"])
def test_the_job_and_its_file_take_the_same_time(profile):
    job = sf.Job(model="gpt-7b", tp=4, seq=4096, global_batch=256)
    from_job, from_file = (sf.run(source, "hpn32", profile=profile) for source in (job, "gpt7b.txt"))
    assert from_job.iteration_time_s == pytest.approx(from_file.iteration_time_s)
    assert from_job.tokens_per_s == pytest.approx(256 * 4096 / from_job.iteration_time_s)
    # 72 B s L h^2 (1 + s / 6h + V / 12 L h), from Korthikanti et al., "Reducing Activation Recomputation", 2022.
    flops = 72 * 256 * 4096 * 36 * 4096**2 * (1 + 1 / 6 + 51200 / (12 * 36 * 4096))
    assert from_job.mfu == pytest.approx(flops / from_job.iteration_time_s / (32 * 312e12))
    assert (from_file.mfu, from_file.tokens_per_s) == (None, None)


@pytest.mark.parametrize(
    ("model", "parameters"), [("gpt-7b", 7_467_786_240), ("gpt-13b", 12_858_214_400), ("GPT-175B", 174_615_846_912)]
)
def test_parameter_counts(cli, model, parameters):
    assert cli("generate", "--model", model, "--gpus", 1, "--json").json["parameters"] == parameters


def test_each_layer_all_reduces_twice_each_way(cli):
    flags = [
        "--layers",
        2,
        "--hidden",
        2048,
        "--heads",
        16,
        "--gpus",
        16,
        "--tp",
        8,
        "--seq",
        1024,
        "--global-batch",
        6,
    ]
    entries = cli("generate", *flags, "--json").json["collectives"]
    layers = [entry for entry in entries if entry["name"] in ("attention_layer", "mlp_layer")]
    assert sum(entry["count"] for entry in layers) == 24
    assert {(entry["op"], entry["group"], entry["ranks"], entry["bytes"]) for entry in layers} == {
        ("allreduce", "tp", 8, 2 * 1024 * 2048)
    }


def test_the_stages_gradients_cover_the_model_and_a_second_embedding(cli):
    document = cli("generate", "--model", "gpt-7b", "--gpus", 10, "--pp", 5, "--json").json
    gradients = [entry["bytes"] for entry in document["collectives"] if entry["group"] == "dp"]
    assert sum(gradients) == 4 * (7_467_786_240 + 51200 * 4096)
    assert [entry["stage"] for entry in document["collectives"] if entry["group"] == "embedding"] == [0, 4]
    assert any("[7, 7, 8, 7, 7]" in note["message"] for note in document["diagnostics"])


def test_large_products_run_at_the_stated_share_of_peak():
    # So wide that matrix products are all but the whole time.
    job = sf.Job(layers=2, hidden=2**17, heads=1, seq=1024, micro_batch=512, gpu="A100")
    assert sf.run(job, "hpn1").mfu == pytest.approx(0.72, rel=0.01)


def test_interleaving_shrinks_the_bubble():
    def bubble(vpp):
        job = sf.Job(model="gpt-175b", tp=8, pp=4, vpp=vpp, global_batch=8)
        return sf.run(job, "hpn-dual32", profile="ideal").breakdown_s["bubble"]

    assert bubble(4) == pytest.approx(bubble(1) / 4, rel=0.25)


SHAPE = {"layers": 8, "hidden": 1024, "heads": 16}


@pytest.mark.parametrize(
    ("plan", "code", "words"),
    [
        ({"gpus": 24, "tp": 2, "pp": 4, "global_batch": 4}, "batch-does-not-divide", "3 or 6"),
        ({"gpus": 32, "tp": 4, "global_batch": 4}, "batch-does-not-divide", "at least 8"),
        ({"gpus": 24, "tp": 3}, "tp-does-not-divide", "2 or 4"),
        ({"gpus": 8, "pp": 3}, "pp-does-not-divide", "2 or 4"),
        ({"gpus": 8, "pp": 4, "vpp": 3}, "too-many-chunks", "8"),
        ({"gpus": 64}, "too-few-gpus", "hpn64"),
        ({"model": "gpt7b"}, "unknown-model", "gpt-7b"),
        ({"gpu": "A1000"}, "unknown-gpu", "A100"),
        ({"gpus": 1, "global_batch": 2**30}, "too-large", "batch"),
    ],
)
def test_impossible_plans_get_the_nearest_that_work(plan, code, words):
    assert words in found(errors(sf.run, sf.Job(**SHAPE, **plan), "hpn32"), code).help


@pytest.mark.parametrize("value", [0, -1, 2.5, "2", True, None])
def test_job_fields_are_checked_at_once(value):
    assert errors(sf.Job, tp=value)[0].code == "bad-value"


def test_numpy_integers_are_taken():
    assert sf.Job(tp=np.int32(2)) == sf.Job(tp=2)


def test_a_refused_job_writes_nothing(cli, tmp_path):
    assert cli("generate", *GPT7B[:-1], 4, "-o", "out.txt").status == 1
    assert cli("generate", *GPT7B, "-o", "out.yaml").status == 1
    assert not list(tmp_path.iterdir())


def test_a_pipelined_job_exports_one_stage_and_says_so(cli):
    done = cli("generate", *GPT7B, "--pp", 2, "--vpp", 2, "-o", "pp.txt", "--json")
    assert "one-stage-only" in [note["code"] for note in done.json["diagnostics"]]
    result = sf.run("pp.txt", "hpn32")
    assert (
        "2 chunks of 18 to 22 rows) as 64 micro-batches of 40 rows"
        in found(result.diagnostics, "pipeline-from-rows").message
    )
