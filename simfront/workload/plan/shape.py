"""The shape that a job asks for: a preset or a config file, with the job's own values on top."""

from dataclasses import replace
from typing import Any

from simfront.diagnostics import Findings, SimfrontError
from simfront.diagnostics.phrases import quote, suggest
from simfront.workload.job import SETTINGS, SHAPE, Job, flag, lines_of, not_given
from simfront.workload.model_names import preset_for
from simfront.workload.models import Shape, Stack, Tower, presets, split_keys, styles

_SHAPE_SETTINGS = [setting.name for setting in SETTINGS if setting.metadata["section"] == SHAPE]
_TOWERS = ("vision", "second")
_NEEDED = ("layers", "hidden", "heads")
_TOWER_KEYS = (*_NEEDED, "kv_heads", "head_dim", "window", "ffn", "mlp", "norm", "bias")
_TOWER_COUNTS = ("tokens", "inputs", "full_every")


def shape_of(job: Job, from_config: Shape | None, findings: Findings) -> Shape:
    """Return a job's shape. `from_config` is the shape in the config.json that `job.model` names, if it names one."""
    values = {name: value for name in _SHAPE_SETTINGS if (value := getattr(job, name)) is not None}
    shape = from_config or _base_shape(job, values, findings)
    if "node_limit" in values:  # A job's own limit counts hosts, unless the job gives groups too.
        values.setdefault("expert_groups", 0)
    for name in values.keys() & _TOWERS:
        values[name] = _tower(job, name, getattr(shape, name), findings)
    findings.stop_on_errors()
    stack, rest = split_keys(values)
    return replace(shape, stack=replace(shape.stack, **stack), **rest) if values else shape


def _base_shape(job: Job, values: dict[str, Any], findings: Findings) -> Shape:
    """Return the job's preset or, without one, a GPT-3 or Llama shape of the job's sizes."""
    if job.model is not None and job.model.lower() in presets():
        return presets()[job.model.lower()]
    if job.model is not None and (preset := preset_for(job.model)):
        message = f"{quote(job.model)} is not a folder here, so it is taken by its name to be the preset {preset}"
        findings.note("job-defaults", message, "give its config.json if it differs", lines_of(job, "model"))
        return presets()[preset]
    if job.model is not None:
        remedy = f"{suggest(job.model, presets())}; or give the path of a Hugging Face config.json"
        findings.error(
            "unknown-model", f"unknown model {quote(job.model)}", remedy.replace("?;", "?"), lines_of(job, "model")
        )
    elif not all(name in values for name in _NEEDED):
        remedy = (
            "pass --model, with a preset such as llama3-8b or a config.json, or all of --layers, --hidden and --heads"
        )
        message, lines = not_given(job, "the model", "model-not-told")
        findings.error("missing-value", message, remedy, lines)
    findings.stop_on_errors()
    family, style = ("Llama", styles()["llama"]) if job.mlp == "swiglu" else ("GPT-3", styles()["gpt"])
    if assumed := [f"{name} {str(value).lower()}" for name, value in style.items() if name not in {*values, "seq"}]:
        findings.note("job-defaults", f"there is no preset, so these are as in {family}: {', '.join(assumed)}")
    stack, rest = split_keys(style | {name: values[name] for name in _NEEDED})
    return Shape(stack=Stack(**stack), **rest)


def _tower(job: Job, name: str, preset: Tower | None, findings: Findings) -> Tower | None:
    """Read `key=value,...`, which changes the model's own tower if it has one."""
    text, lines, known = getattr(job, name).lower(), lines_of(job, name), (*_TOWER_KEYS, *_TOWER_COUNTS)
    if text.strip() == "none":
        return None
    values: dict[str, Any] = {}
    for pair in filter(str.strip, text.split(",")):
        key, _, word = (piece.strip() for piece in pair.partition("="))
        value = int(word) if word.isascii() and word.isdigit() and len(word) < 20 else word
        if key not in known:
            findings.error("unknown-key", f"{name} has no key {quote(key)}", suggest(key, known), lines)
        elif key in values:
            findings.error("repeated-key", f"{name} gives {key} twice", "remove one of them", lines)
        else:
            checked_as = key if key in _TOWER_KEYS else "window" if key == "full_every" else "hidden"
            try:
                values[key] = getattr(Job(**{checked_as: value}), checked_as)  # type: ignore[arg-type]
            except SimfrontError as error:
                findings.error("bad-value", f"{name}'s {key} is {quote(word)}", error.diagnostics[0].help, lines)
    if preset is None and not findings.failed and (missing := [key for key in _NEEDED if key not in values]):
        remedy = f"write {flag(name)} layers=24,hidden=1024,heads=16"
        findings.error("missing-value", f"{name} does not give {', '.join(missing)}", remedy, lines)
    if findings.failed:
        return None
    stack, rest = split_keys(values)
    if preset is None:
        tower = Tower(stack=Stack(**stack), **rest)
        message = (
            f"{name} has GPT-3's layers but for the keys given, with tokens {tower.tokens} and inputs {tower.inputs}"
        )
        findings.note("job-defaults", message, "", lines)
        return tower
    return replace(preset, stack=replace(preset.stack, **stack), **rest)
