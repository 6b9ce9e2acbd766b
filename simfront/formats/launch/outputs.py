"""The files that launch a job: a script for Megatron-LM or torchtitan, and a DeepSpeed configuration."""

import json
from collections.abc import Iterator, Mapping

from simfront.diagnostics import Findings, SimfrontError, input_error
from simfront.formats.launch.writer import Flags, megatron_command, megatron_environment, spelt
from simfront.workload.choices import Dispatch, Precision, Recompute, Software
from simfront.workload.job import as_flags
from simfront.workload.plan.launch_rules import report_broken_rules
from simfront.workload.plan.resolve import ResolvedJob

TRIAL = "--mock-data --tokenizer-type NullTokenizer --train-iters 20 --lr 1e-4 --eval-iters 0 --eval-interval 20"
_TITAN_SCHEDULES = {  # by a schedule's name, and whether it is interleaved
    ("1f1b", False): "1F1B",
    ("1f1b", True): "Interleaved1F1B",
    ("gpipe", False): "GPipe",
    ("zero-bubble", True): "InterleavedZeroBubble",
}
_TITAN_RECOMPUTATION = {Recompute.NONE: "none", Recompute.PER_OP: "selective", Recompute.FULL: "full"}


def launch_script(resolved: ResolvedJob, findings: Findings) -> Iterator[str]:
    """Yield the lines of a script that each host runs. Its own arguments go on to the framework."""
    job, environment = resolved.settings, dict[str, str]()
    if job.software is Software.TORCHTITAN:
        flags = _torchtitan_flags(resolved)
        program, advice = '-m torchtitan.train --job.config_file "$CONFIG_FILE"', "CONFIG_FILE names the model's TOML."
    else:
        flags, environment = megatron_command(resolved, findings), megatron_environment(resolved)
        program, advice = "pretrain_gpt.py", "Pass it the flags for data, tokenizer and learning rate."
    per_host = min(resolved.gpus_per_host, job.gpus)
    if job.gpus % per_host:
        message = f"torchrun starts as many ranks on every host, and {job.gpus} GPUs do not fill hosts of {per_host}"
        raise input_error("lost-in-export", message, f"use a multiple of {per_host} GPUs")
    yield "#!/bin/bash\n# Run this in the framework's folder on each host, with NODE_RANK and MASTER_ADDR set.\n"
    yield f"# {advice}\nset -eu\n"
    yield from (f"export {name}={value}\n" for name, value in environment.items())
    if job.software is not Software.TORCHTITAN:
        yield f'# Without any, it runs a few steps on made-up data.\nif [ "$#" -eq 0 ]; then\n  set -- {TRIAL}\nfi\n'
    launcher = f"torchrun --nnodes {job.gpus // per_host} --nproc_per_node {per_host}"
    hosts = '--node_rank "${NODE_RANK:-0}" --master_addr "${MASTER_ADDR:-localhost}"'
    yield " \\\n  ".join([launcher, hosts, program, *spelt(flags), '"$@"\n'])


def _torchtitan_flags(resolved: ResolvedJob) -> Flags:
    """Return the overrides of torchtitan 0.2's configuration."""
    job, split, findings = resolved.settings, resolved.split, Findings()
    report_broken_rules(resolved, "error", findings)
    findings.stop_on_errors()
    schedule = _TITAN_SCHEDULES.get((job.schedule.name, job.vpp > 1))
    recomputation = _TITAN_RECOMPUTATION.get(job.recompute[0]) if len(job.recompute) == 1 else None
    lost = {"schedule": not schedule, "recompute": not recomputation, "overlap_ep": job.overlap_ep}
    lost |= {"lora_rank": bool(job.lora_rank), "freeze": bool(job.freeze), "phase": not job.trains}
    lost |= {"offload": job.offload, "grad_precision": job.grad_precision is not Precision.FP32}
    lost["precision"] = job.precision not in (Precision.BF16, Precision.FP8)
    if any(lost.values()):
        raise _no_setting("torchtitan", resolved, lost)
    shards = job.zero_group // job.cp if job.zero else 1
    if not shards or job.dp % shards:
        raise _no_setting("torchtitan", resolved, {"zero_group": True})
    parallelism: Flags = {
        "data_parallel_replicate_degree": job.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": {2: "never", 3: "always"}.get(job.zero, False),
        "tensor_parallel_degree": job.tp,
        "enable_async_tensor_parallel": job.overlap_tp,
        "context_parallel_degree": job.cp,
        "context_parallel_rotate_method": "alltoall" if job.cp > 1 else False,  # which is its name for a ring
        "pipeline_parallel_degree": job.pp,
        "expert_parallel_degree": job.ep,
    }
    if job.pp > 1:
        parallelism |= {"pipeline_parallel_schedule": schedule, "pipeline_parallel_microbatch_size": job.micro_batch}
        parallelism["pipeline_parallel_layers_per_stage"] = max(split)
        parallelism["pipeline_parallel_first_stage_less_layers"] = max(split) - split[0]
        parallelism["pipeline_parallel_last_stage_less_layers"] = max(split) - split[-1]
    if job.ep > 1:
        parallelism["expert_tensor_parallel_degree"] = job.etp
        parallelism["expert_parallel_comm_backend"] = "deepep" if job.dispatch is Dispatch.DEEPEP else "standard"
    return {f"parallelism.{name}": value for name, value in parallelism.items()} | {
        "training.seq_len": job.seq,
        "training.global_batch_size": job.global_batch,
        "training.local_batch_size": job.global_batch // job.dp if job.pp > 1 else job.micro_batch,
        "activation_checkpoint.mode": recomputation,
        "activation_checkpoint.selective_ac_option": "op" if recomputation == "selective" else False,
        "model.converters": "quantize.linear.float8" if job.precision is Precision.FP8 else False,
        "compile.enable": True,
    }


def deepspeed_config(resolved: ResolvedJob, findings: Findings) -> list[str]:
    """Return the text of a DeepSpeed configuration. It holds the batch and the sharding, but not the model."""
    job = resolved.settings
    if job.software in (Software.MEGATRON, Software.TORCHTITAN):
        message = f"a .json file configures DeepSpeed, and the job's software is {job.software}"
        raise input_error("lost-in-export", message, "write a .sh file, or pass another --software")
    lost = {name: getattr(job, name) > 1 for name in ("tp", "pp", "cp", "ep")} | {"phase": not job.trains}
    lost |= {"zero_group": resolved.layout.replicas > 1 and job.zero < 3, "offload": job.offload and not job.zero}
    lost["precision"] = job.precision not in (Precision.BF16, Precision.FP16)
    if any(lost.values()):
        raise _no_setting("DeepSpeed's configuration", resolved, lost)
    zero: dict[str, object] = {"stage": job.zero, "overlap_comm": job.overlap_dp}
    if resolved.asked.bucket:
        zero["reduce_bucket_size"] = job.bucket
    if resolved.layout.replicas > 1:
        zero["mics_shard_size"] = job.zero_group
        message = "--zero-group needs MiCS, which DeepSpeed has refused since its release 0.19.7"
        findings.warning("would-not-launch", message, "use DeepSpeed 0.19.6 or older, or leave out --zero-group")
    if job.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    config = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        "gradient_accumulation_steps": resolved.schedule.micro_batches,
        job.precision.value: {"enabled": True},
        "communication_data_type": job.grad_precision.value,
        "zero_optimization": zero,
    }
    rest = {name: value for name in ("seq", "recompute", "lora_rank") if (value := getattr(resolved.job, name))}
    findings.note("lost-in-export", f"the trainer must be given the model, and its own form of {as_flags(rest)}")
    return [json.dumps(config, indent=2), "\n"]


def _no_setting(framework: str, resolved: ResolvedJob, lost: Mapping[str, bool]) -> SimfrontError:
    settings = as_flags({name: getattr(resolved.job, name) for name, is_lost in lost.items() if is_lost})
    return input_error("lost-in-export", f"{framework} has no setting for {settings}", "change the plan")
