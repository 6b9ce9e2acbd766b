"""A plan that a framework refuses is timed with a warning and is not written; the others launch the same model."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from support import errors, found

import simfront as sf

DENSE = sf.Job(model="llama3-8b", layers=8, gpus=16, gpu="H100", global_batch=32, seq=2048)
EXPERTS = replace(DENSE, model="mixtral-8x7b", ep=2)
TITAN = replace(DENSE, software="torchtitan", zero=3)


@pytest.mark.parametrize(
    ("rule", "job", "change"),
    [
        ("gather-overlap", replace(DENSE, zero=1), {"overlap_gather": True}),
        ("whole-rounds", replace(DENSE, pp=4, vpp=2), {"global_batch": 24}),
        ("cp-halves", replace(DENSE, cp=2, cp_mode="alltoall"), {"seq": 2050}),
        ("ep-overlap-interleaved", replace(EXPERTS, pp=2, vpp=2, overlap_ep=True), {"vpp": 1}),
        ("ep-overlap-recomputed", replace(EXPERTS, overlap_ep=True), {"recompute": "full"}),
        ("ep-overlap-mtp", replace(EXPERTS, overlap_ep=True, mtp_layers=1), {"mtp_layers": 2}),
        ("mtp-positions", replace(DENSE, mtp_layers=1), {"positions": 2048}),
        ("deepep-capacity", replace(EXPERTS, expert_capacity=1.25), {"dispatch": "deepep"}),
        ("expert-bias", replace(EXPERTS, tp=2, etp=1, bias="all"), {"etp": 2}),
        ("experts-sequence-parallel", replace(EXPERTS, tp=2), {"sequence_parallel": False}),
        ("expert-order", replace(EXPERTS, pp=2, cp=2, order="tp-cp-ep-pp-dp"), {"cp": 1}),
        ("fused-loss", DENSE, {"fused_loss": True}),
        ("fsdp-only", TITAN, {"zero": 1}),
        ("tp-sequence-parallel", replace(TITAN, tp=2, sequence_parallel=True), {"sequence_parallel": False}),
        ("etp-all-or-none", replace(TITAN, model="mixtral-8x7b", tp=4, ep=2), {"etp": 2}),
        ("equal-chunks", replace(TITAN, pp=4), {"chunk_layers": (3, 1, 2, 2)}),
        ("ring-only", replace(TITAN, cp=2), {"cp_mode": "alltoall"}),
        ("bf16-only", TITAN, {"precision": "fp16"}),
        ("sequence-pieces", replace(TITAN, tp=2, sequence_parallel=True), {"seq": 2050}),
        ("deepep-whole-experts", replace(TITAN, model="mixtral-8x7b", tp=2, ep=2), {"dispatch": "deepep"}),
        ("deepseek-limits", replace(TITAN, model="deepseek-v3"), {"cp": 2}),
        ("deepseek-limits", replace(TITAN, model="deepseek-v3", tp=2), {"precision": "fp8"}),
        ("qwen3-limits", replace(TITAN, model="qwen3-30b-a3b"), {"pp": 2}),
        ("qwen3-limits", replace(TITAN, model="qwen3-30b-a3b", ep=2), {"dispatch": "deepep"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_writer_refuses_a_plan_by_the_rule_that_it_breaks(rule, job, change):
    assert "would-not-launch" not in {each.code for each in sf.generate(job, output="good.sh").diagnostics}
    (error,) = errors(sf.generate, replace(job, **change), output="bad.sh")
    assert (error.code, rule in error.message, Path("bad.sh").exists()) == ("would-not-launch", True, False)


def test_such_a_plan_is_still_timed_with_a_warning():
    job = replace(DENSE, pp=4, vpp=2, global_batch=24)
    for report in (sf.run(job, "hpn16"), sf.generate(job)):
        warning = found(report.diagnostics, "would-not-launch")
        assert (warning.severity, "whole-rounds: Megatron-LM" in warning.message) == ("warning", True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "--norm-epsilon 1e-05 --rotary-base 500000 --seq-length"),
        ({"model": "meta-llama/Llama-3.1-8B"}, "--rotary-base 500000 --use-rope-scaling --rope-scaling-factor 8"),
        ({"model": "qwen3-30b-a3b"}, "--norm-epsilon 1e-06 --rotary-base 1000000 --moe-aux-loss-coeff 0.001"),
        ({"model": "deepseek-v3"}, "--moe-router-num-groups 8 --moe-router-group-topk 4"),
        ({"model": "deepseek-v3"}, "sigmoid --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias"),
        ({"model": "deepseek-v2"}, "--moe-router-pre-softmax --moe-router-topk-scaling-factor 16"),
        ({"zero": 3}, "--ckpt-format fsdp_dtensor"),
        ({"precision": "fp8", "recompute": "norm"}, "--fp8-recipe tensorwise"),
        ({"pp": 2, "chunk_layers": (5, 3), "mtp_layers": 1}, "'Et*5|t*3mL'"),
    ],
)
def test_the_flags_have_what_the_model_and_the_plan_need(change, words):
    assert words in replace(DENSE, **change).megatron_flags()


def test_a_config_gives_its_own_rotary_base_and_an_unknown_one_is_warned_of(save):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8}
    config |= {"intermediate_size": 2048, "vocab_size": 4096}
    known = save(json.dumps(config | {"rope_parameters": {"rope_theta": 2.5e6, "rope_type": "default"}}), "a.json")
    assert "--rotary-base 2500000 " in sf.Job(model=known, gpus=1).megatron_flags()
    report = sf.generate(sf.Job(model=save(json.dumps(config), "b.json"), gpus=1), output="launch.sh")
    assert "rotary base is not known" in found(report.diagnostics, "lost-in-export").message


@pytest.mark.parametrize(
    ("change", "connections"),
    [({}, None), ({"tp": 2}, "1"), ({"cp": 2}, "1"), ({"tp": 2, "gpu": "B200"}, None), ({"tp": 2, "zero": 3}, "32")],
)
def test_the_environment(change, connections):
    assert replace(DENSE, **change).megatron_environment().get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


def launched(job, *arguments):
    """Run a job's script with a torchrun that prints what it is given."""
    sf.generate(job, output="launch.sh")
    Path("torchrun").write_text('#!/bin/sh\necho "$CUDA_DEVICE_MAX_CONNECTIONS" "$@"\n')
    Path("torchrun").chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "NODE_RANK": "1", "CONFIG_FILE": "8b.toml"}
    return subprocess.check_output(["bash", "launch.sh", *arguments], env=environment, text=True).strip()


def test_the_script_runs_and_reads_back_as_the_same_job():
    job = replace(EXPERTS, tp=2, pp=2, vpp=2, etp=1, zero=1, dispatch="deepep")
    start = "1 --nnodes 2 --nproc_per_node 8 --node_rank 1 --master_addr localhost pretrain_gpt.py"
    assert launched(job, "--lr", "1") == f"{start} {job.megatron_flags()} --lr 1"
    assert "--mock-data" in launched(job)
    ours, theirs = sf.generate(job).to_dict(), sf.generate(replace(sf.load_job("launch.sh"), gpu="H100")).to_dict()
    assert [theirs[key] for key in ("memory", "collectives")] == [ours[key] for key in ("memory", "collectives")]


def test_torchtitans_overrides():
    words = launched(replace(TITAN, pp=2, vpp=2, chunk_layers=(1, 3, 3, 1), zero_group=4, recompute="per_op"))
    for expected in (
        "--job.config_file 8b.toml",
        "replicate-degree 2 --parallelism.data-parallel-shard-degree 4",
        "schedule Interleaved1F1B",
        "layers-per-stage 3 --parallelism.pipeline-parallel-first-stage-less-layers 2",
        "--training.global-batch-size 32 --training.local-batch-size 4",
        "mode selective --activation-checkpoint.selective-ac-option op",
    ):
        assert expected in words
    assert "--recompute norm" in errors(sf.generate, replace(TITAN, recompute="norm"), output="a.sh")[0].message


def test_a_shard_group_needs_an_older_deepspeed():
    job = replace(DENSE, software="deepspeed", zero=3)
    assert "would-not-launch" not in {each.code for each in sf.generate(job, output="whole.json").diagnostics}
    warning = found(sf.generate(replace(job, zero_group=8), output="ds.json").diagnostics, "would-not-launch")
    assert "0.19.6" in warning.help
    assert json.loads(Path("ds.json").read_text())["zero_optimization"]["mics_shard_size"] == 8


def test_deepspeeds_configuration():
    job = replace(DENSE, software="pytorch", zero=2, offload=True, grad_precision="bf16")
    sf.generate(job, output="ds.json")
    assert json.loads(Path("ds.json").read_text()) == {
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": True},
        "communication_data_type": "bf16",
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    assert "--tp 2" in errors(sf.generate, replace(job, tp=2), output="a.json")[0].message
    assert "software is megatron" in errors(sf.generate, DENSE, output="a.json")[0].message
