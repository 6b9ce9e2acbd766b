"""`Job`: a model and its parallel plan. Each field's metadata also defines its flag and its key in a job file."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from simfront import limits
from simfront.diagnostics import Diagnostic, Findings
from simfront.workload.choices import (
    CpMode,
    Dispatch,
    JobPhase,
    LoraTargets,
    Part,
    Precision,
    Quantization,
    Recompute,
    Software,
)
from simfront.workload.measurement import Measurement
from simfront.workload.schedules import BY_NAME
from simfront.workload.values import LARGEST, READERS

if TYPE_CHECKING:
    from simfront.cluster.model import Cluster
    from simfront.files.paths import PathLike

SCHEDULES = tuple(BY_NAME)
_RECOMPUTE_POLICIES = (Recompute.NONE, Recompute.SELECTIVE, Recompute.PER_OP, Recompute.FULL)
_RECOMPUTE_MODULES = ",".join(choice for choice in Recompute if choice not in _RECOMPUTE_POLICIES)
_FREEZABLE = [part for part in Part if part is not Part.ROUTER]

MODEL, PLAN, SHAPE = "the model and the batch", "the plan", "the shape, in place of the model's"


class Origin(NamedTuple):
    """The file that a job was read from, the line that set each field, and what the reader assumed."""

    file: str
    lines: Mapping[str, int]
    diagnostics: tuple[Diagnostic, ...] = ()
    measured: Measurement | None = None  # if the file is a log
    rank_batch: int | None = None  # a data-parallel rank's sequences in a step, if only that is told of the batch


def _field(section: str, kind: str, summary: str, default: Any = None, **rules: Any) -> Any:
    return field(default=default, metadata={"section": section, "kind": kind, "summary": summary, **rules})


def _count(section: str, summary: str, default: int | None = None, low: int = 1, high: int = LARGEST) -> Any:
    return _field(section, "count", summary, default, low=low, high=high)


def _choice(section: str, summary: str, *choices: str) -> Any:
    return _field(section, "choice", summary, choices=tuple(map(str, choices)))


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Job:
    """A model, and the plan by which it is trained or served.

    Each field is also a flag of `simfront run` and `simfront generate`, whose `--help` describes it, and a key of a job
    file. A field left at None takes a default that may depend on the model or the cluster; the result says which.

    Parameters
    ----------
    model
        A preset, such as "llama3-70b", its name on a hub, or the path of a Hugging Face config.json.
        The shape's fields override it;
        `layers`, `hidden` and `heads` together replace it.
    gpus, gpu, cluster
        How many accelerators, and which; by default, the cluster's. `cluster` is used where a run names none.
    tp, pp, vpp, cp, ep
        Tensor-parallel ranks, pipeline stages, chunks per stage, context-parallel and expert-parallel ranks. There are
        gpus / (tp * pp * cp) data-parallel ranks.
    seq, global_batch, micro_batch
        Tokens in a sequence, and sequences in an iteration and in a micro-batch.

    Examples
    --------
    >>> Job(model="mixtral-8x7b", ep=8, recompute=["norm", "mlp"])
    Job(model='mixtral-8x7b', ep=8, recompute='norm,mlp')
    """

    model: str | None = _field(MODEL, "path", "a preset or its hub name, such as llama3-70b, or a config.json")
    gpus: int | None = _count(MODEL, "how many GPUs (default: the cluster's)", high=limits.GPUS)
    gpu: str | None = _field(MODEL, "name", "the accelerator, such as A100 or H100 (default: the cluster's)")
    cluster: str | None = _field(MODEL, "path", "the cluster to use where none is named")
    seq: int | None = _count(MODEL, "tokens in a sequence (default: the model's usual length)")
    global_batch: int | None = _count(
        MODEL, "sequences in an iteration (default: the fewest that fill the pipeline)", high=2**31
    )
    micro_batch: int = _count(MODEL, "sequences in a micro-batch (default 1)", 1)
    phase: str | None = _choice(MODEL, "a training step (the default), or a forward one", *JobPhase)
    image_tokens: int | None = _count(MODEL, "tokens of a sequence that are an image (default: a quarter)", low=0)

    software: str | None = _choice(PLAN, "whose kernels run it (default megatron: today's Megatron-Core)", *Software)
    tp: int = _count(PLAN, "tensor-parallel ranks (default 1)", 1)
    sequence_parallel: bool | None = _field(PLAN, "switch", "split the norms' tokens over TP (default: with experts)")
    pp: int = _count(PLAN, "pipeline stages (default 1)", 1)
    vpp: int = _count(PLAN, "interleaved chunks per stage (default 1, or the workload file's)", 1)
    schedule: str | None = _choice(PLAN, "the pipeline's schedule (default 1f1b)", *SCHEDULES)
    chunk_layers: tuple[int, ...] | None = _field(PLAN, "counts", "layers in each chunk, such as 7,9,9,7")
    balance_layers: bool | None = _field(PLAN, "switch", "split the layers so that the chunks take equally long")
    cp: int = _count(PLAN, "context-parallel ranks (default 1)", 1)
    cp_mode: str | None = _choice(PLAN, "how they share a sequence (default ring)", *CpMode)
    ep: int = _count(PLAN, "expert-parallel ranks (default 1)", 1)
    etp: int | None = _count(PLAN, "tensor-parallel ranks of an expert (default: tp)")
    dispatch: str | None = _choice(
        PLAN, "a copy of a token per expert, or per host (default: deepep with a node limit)", *Dispatch
    )
    expert_skew: float | None = _field(PLAN, "number", "standard deviation of the experts' loads over their mean")
    expert_capacity: float | None = _field(PLAN, "factor", "pad or cut each expert's tokens to this, over their mean")
    routing_seed: int | None = _count(PLAN, "draws the experts' loads (default 0)", low=0, high=limits.SEED)
    zero: int = _count(PLAN, "shard the optimizer (1), gradients too (2), or weights too (3: FSDP)", 0, low=0, high=3)
    zero_group: int | None = _count(PLAN, "ranks that share one sharded copy (default: all of dp x cp)")
    offload: bool | None = _field(PLAN, "switch", "keep and run the optimizer on the host")
    overlap_dp: bool | None = _field(PLAN, "switch", "reduce gradients during backward passes (default: from ZeRO 2)")
    overlap_gather: bool | None = _field(PLAN, "switch", "prefetch sharded weights (default: as overlap_dp)")
    bucket: int | None = _count(PLAN, "parameters in a bucket of gradients (default: Megatron's)", high=2**40)
    overlap_tp: bool | None = _field(PLAN, "switch", "run TP collectives beside their GEMMs")
    overlap_ep: bool | None = _field(PLAN, "switch", "hide all-to-all behind another micro-batch (default: dualpipe)")
    order: str | None = _field(PLAN, "order", "axes of the ranks, fastest first (default tp-cp-ep-dp-pp)")
    recompute: str | None = _field(
        PLAN,
        "names",
        f"none (the default), selective, per_op, full, or some of {_RECOMPUTE_MODULES}",
        choices=tuple(map(str, Recompute)),
        remedy=f"give none, selective, per_op, full, or some of {_RECOMPUTE_MODULES}",
    )
    precision: str | None = _choice(PLAN, "of the GEMMs (default bf16)", *Precision)
    quantization: str | None = _choice(PLAN, "of frozen weights, under 16-bit GEMMs (default none)", *Quantization)
    kv_precision: str | None = _choice(
        PLAN, "of the KV cache (default: the activations')", "fp32", "bf16", "fp16", "fp8"
    )
    grad_precision: str | None = _choice(
        PLAN, "of the gradients (default fp32; fp16 with fp16)", "fp32", "bf16", "fp16"
    )
    master_weights: bool | None = _field(
        PLAN, "switch", "Adam keeps FP32 weights and moments; if off, only 16-bit moments (default: on)"
    )
    flash_attention: bool | None = _field(PLAN, "switch", "fused attention, which keeps no scores (default: on)")
    fused_loss: bool | None = _field(PLAN, "switch", "cross-entropy in place, in one kernel (default: the software's)")
    dropout: bool | None = _field(PLAN, "switch", "dropout, whose masks are kept (default: off)")
    cuda_graphs: bool | None = _field(PLAN, "switch", "the host launches no kernels (default: on in inference)")
    lora_rank: int | None = _count(PLAN, "freeze the model, and train adapters of this rank")
    lora_targets: str | None = _choice(PLAN, "the matrices that get adapters (default all)", *LoraTargets)
    freeze: str | None = _field(
        PLAN,
        "names",
        f"parts not trained: language, or some of {','.join(_FREEZABLE[1:])}",
        choices=tuple(map(str, _FREEZABLE)),
        remedy=f"give language, or some of {','.join(_FREEZABLE[1:])}",
    )
    aiob: str | None = _field(PLAN, "path", "an AIOB file of measured compute times")
    kernel_times: str | None = _field(PLAN, "path", "a CSV file of measured kernel times, to fit the kernels' rates to")

    layers: int | None = _count(SHAPE, "layers", high=10_000)
    hidden: int | None = _count(SHAPE, "hidden size")
    heads: int | None = _count(SHAPE, "attention heads")
    kv_heads: int | None = _count(SHAPE, "key and value heads")
    head_dim: int | None = _count(SHAPE, "width of a head; in latent attention, without its rotary part")
    window: int | None = _count(SHAPE, "tokens that a token attends to; 0 for all", low=0)
    ffn: int | None = _count(SHAPE, "width of a dense MLP")
    mlp: str | None = _choice(SHAPE, "two matrices, or three with a gate", "gelu", "swiglu")
    norm: str | None = _choice(SHAPE, "the kind of norm", "layer", "rms")
    bias: str | None = _choice(SHAPE, "the matrices that have a bias", "none", "qkv", "attention", "all")
    vocab: int | None = _count(SHAPE, "tokens in the vocabulary")
    positions: int | None = _count(SHAPE, "learned positions; 0 for rotary ones", low=0)
    tied_embeddings: bool | None = _field(SHAPE, "switch", "the output layer shares the embedding's weights")
    experts: int | None = _count(SHAPE, "routed experts in a layer; 0 for a dense model", low=0, high=2**16)
    top_k: int | None = _count(SHAPE, "experts that a token goes to")
    expert_ffn: int | None = _count(SHAPE, "width of an expert")
    shared_ffn: int | None = _count(SHAPE, "width of all the shared experts together", low=0)
    dense_layers: int | None = _count(SHAPE, "leading layers without experts", low=0)
    node_limit: int | None = _count(SHAPE, "hosts, or expert groups, that a token may use; 0 for any", low=0)
    expert_groups: int | None = _count(
        SHAPE, "groups of experts that node_limit counts; 0 for hosts", low=0, high=2**16
    )
    kv_rank: int | None = _count(SHAPE, "latent attention: rank of the keys and values; 0 for plain attention", low=0)
    q_rank: int | None = _count(SHAPE, "latent attention: rank of the queries; 0 for full", low=0)
    rope_dim: int | None = _count(SHAPE, "latent attention: rotary width of a head", low=0)
    mtp_layers: int | None = _count(SHAPE, "layers that each predict one more token (default 0)", low=0, high=64)
    vision: str | None = _field(SHAPE, "name", "a vision tower, such as layers=24,hidden=1024,heads=16; or none")
    second: str | None = _field(SHAPE, "name", "a transformer after the main one, given likewise")

    _origin: Origin | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        findings = Findings(file_of(self))
        for setting in SETTINGS:
            value = getattr(self, setting.name)
            if value is setting.default:
                continue
            try:
                object.__setattr__(self, setting.name, READERS[setting.metadata["kind"]](value, setting.metadata))
            except ValueError as error:
                findings.error("bad-value", f"{setting.name} is {value!r}", str(error), lines_of(self, setting.name))
        findings.stop_on_errors()

    def __repr__(self) -> str:
        return f"Job({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"

    def megatron_flags(self, cluster: "Cluster | PathLike | None" = None) -> str:
        """Return the flags of Megatron-LM's `pretrain_gpt.py` for this model and plan, quoted for a shell.

        `cluster` gives the defaults of `gpus` and `gpu`. SimfrontError is raised for a plan that breaks one of
        Megatron-LM's rules, or has a setting for which it has no flag.
        """
        from simfront.api.generate import megatron_launch

        return megatron_launch(self, cluster)[0]

    def megatron_environment(self, cluster: "Cluster | PathLike | None" = None) -> dict[str, str]:
        """Return the environment variables that go with `megatron_flags`."""
        from simfront.api.generate import megatron_launch

        return megatron_launch(self, cluster)[1]

    def _repr_html_(self) -> str:
        from simfront.render.notebook import job_html

        return job_html(given(self))


SETTINGS: tuple[Field[Any], ...] = tuple(setting for setting in fields(Job) if setting.metadata)
_DEFAULTS = {setting.name: setting.default for setting in SETTINGS}


def given(job: Job) -> dict[str, Any]:
    """Return the fields that are not at their defaults."""
    return {name: value for name, default in _DEFAULTS.items() if (value := getattr(job, name)) != default}


def file_of(job: Job) -> str | None:
    return job._origin.file if job._origin else None


def lines_of(job: Job, *names: str) -> list[int]:
    """Return the lines of the job's file that set these fields."""
    lines = job._origin.lines if job._origin else {}
    return sorted({lines[name] for name in names if name in lines})


def not_given(job: Job, what: str, note_code: str) -> tuple[str, list[int]]:
    """Return the message and the lines for a missing value, with the reason that the job's file gave in a note."""
    notes = (each for each in job._origin.diagnostics if each.code == note_code) if job._origin else iter(())
    note = next(notes, None)
    return (f"{what} is not given: {note.message}", list(note.lines)) if note else (f"{what} is not given", [])


def overridden(job: Job, values: Mapping[str, Any]) -> Job:
    """Return a job with some fields replaced, as by flags. An error in a new value does not point at the job's file."""
    origin = job._origin
    if origin:
        origin = origin._replace(lines={name: line for name, line in origin.lines.items() if name not in values})
    return replace(job, **values, _origin=origin)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_flags(values: Mapping[str, Any]) -> str:
    """Format settings as command-line flags.

    >>> as_flags({"ep": 8, "offload": True, "overlap_tp": False, "chunk_layers": (1, 2)})
    '--ep 8 --offload --no-overlap-tp --chunk-layers 1,2'
    """
    words = []
    for name, value in values.items():
        if value is None:
            words.append(f"without {flag(name)}")
        elif isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words.append(f"{flag(name)} {','.join(map(str, value)) if isinstance(value, tuple) else value}")
    return " ".join(words)
