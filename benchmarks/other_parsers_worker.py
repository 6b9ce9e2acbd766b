"""The half of other_parsers.py that runs beside the frameworks. It reads launches, and prints what each one means.

Only the other ranks and the model's layers are pretended.
"""

import json
import logging
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

from deepspeed.runtime.config import DeepSpeedConfig
from torchtitan.config import ConfigManager
from torchtitan.distributed import ParallelDims, pipeline_parallel


def in_torchtitan(launch):
    config = ConfigManager().parse_args(launch["given"])
    plan, training, split = config.parallelism, config.training, [launch["layers"]]
    dims = ParallelDims(
        dp_shard=plan.data_parallel_shard_degree,
        dp_replicate=plan.data_parallel_replicate_degree,
        cp=plan.context_parallel_degree,
        tp=plan.tensor_parallel_degree,
        pp=plan.pipeline_parallel_degree,
        ep=plan.expert_parallel_degree,
        etp=plan.expert_tensor_parallel_degree,
        world_size=launch["gpus"],
    )
    dp = dims.dp_shard * dims.dp_replicate
    if dims.pp > 1:
        cut = MagicMock(return_value=([], []))
        with patch.multiple(pipeline_parallel, pipeline_module_split=cut, build_pipeline_schedule=MagicMock()):
            model = SimpleNamespace(n_layers=launch["layers"])
            pipeline_parallel.pipeline_llm(None, MagicMock(pp=dims.pp), config, None, model, None, None)
        split = [sum(name.startswith("layers.") for name in stage) for stage in cut.call_args.args[-1]]
    micro_batch = plan.pipeline_parallel_microbatch_size if dims.pp > 1 else training.local_batch_size
    return {"dp": dp, "micro_batches": training.global_batch_size / dp / micro_batch, "split": split}


def in_deepspeed(launch):
    with patch.multiple("deepspeed.comm", get_rank=lambda: 0, get_world_size=lambda: launch["gpus"]):
        config = DeepSpeedConfig(launch["given"])
    return {
        "dp": config.world_size,
        "micro_batches": config.gradient_accumulation_steps,
        "zero": config.zero_optimization_stage,
        "precision": "fp16" if config.float16_config.enabled else "bf16" if config.bfloat16_config.enabled else "fp32",
        "offload": config.zero_config.offload_optimizer is not None,
    }


def reading(launch):
    try:
        return (in_torchtitan if isinstance(launch["given"], list) else in_deepspeed)(launch)
    except (Exception, SystemExit) as error:
        return type(error).__name__


logging.disable()
print(json.dumps(list(map(reading, json.load(sys.stdin)))))
