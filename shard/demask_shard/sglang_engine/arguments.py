"""From our options to the arguments of `sglang.Engine`. What it would ignore is refused."""

import json
from pathlib import Path
from typing import Any

from demask.v1 import inference_pb2 as pb
from demask_common.errors import StartupError
from demask_common.settings import SAMPLING_SETTINGS
from demask_shard.decoding.rules import RULES
from demask_shard.engine.device import count_gpus_for
from demask_shard.models.loading.checkpoint import INDEX
from demask_shard.server.options import ShardOptions
from demask_shard.sglang_engine.folder import SglangCheckpoint, stage_folder

ALGORITHMS = {"threshold": "LowConfidence", "joint": "JointThreshold"}
NATIVE_ONLY = (
    *("step_tokens", "ranks_share_gpu", "profile_dir", "dp_attention", "role", "pull_timeout"),
    *("quantization", "pack_weights", "adapter"),
)


def refuse_native_flags(options: ShardOptions) -> None:
    for name in NATIVE_ONLY:
        value = getattr(options, name)
        # SGLang never packs, so --no-pack-weights is allowed.
        if value and value != getattr(ShardOptions, name):
            raise StartupError(
                f"--{name.replace('_', '-')} does not apply to --engine sglang; see --engine-option"
            )


def restrict(model: pb.ModelInfo, checkpoint: SglangCheckpoint) -> None:
    """Narrows a description to what SGLang does.

    That is greedy decoding, with one set of settings for all requests.
    """
    defaults = model.defaults
    mask = checkpoint.family.mask
    if defaults.rule not in ALGORITHMS:
        raise StartupError(
            f"--engine sglang has the rules {' and '.join(ALGORITHMS)}, not {defaults.rule!r}"
        )
    if defaults.temperature or not defaults.early_stop:
        raise StartupError("--engine sglang supports neither --temperature nor --no-early-stop")
    for field, _ in defaults.ListFields():
        if field.name in SAMPLING_SETTINGS:
            raise StartupError(f"--engine sglang does not support --{field.name.replace('_', '-')}")
    if mask and model.mask_id != mask.published_id:
        raise StartupError(
            f"SGLang takes id {mask.published_id} for this family's mask, "
            f"but {model.name} uses {model.mask_id}"
        )
    reads = RULES[defaults.rule].reads
    del model.rules[:]
    model.rules.add(name=defaults.rule, settings=reads)
    model.fixed_settings.extend(["rule", "temperature", "block_length", "early_stop", *reads])
    model.engine = "sglang"
    model.has_drafts = False
    model.has_logprobs = False
    model.has_priority = False
    model.has_cache_salt = False
    model.has_sampling = False
    model.has_infill = False
    model.has_tail = False
    del model.score_methods[:]
    model.settings[:] = [name for name in model.settings if name not in SAMPLING_SETTINGS]


def engine_arguments(
    checkpoint: SglangCheckpoint, model: pb.ModelInfo, options: ShardOptions, scratch: Path
) -> dict[str, Any]:
    """Also records in `model` whether these arguments leave SGLang's prefix cache on."""
    if not options.trust_remote_code:
        stage_folder(checkpoint, scratch, with_weights=options.load_format != "random")
    elif options.load_format != "random":
        _check_readable_in_place(checkpoint)
    settings = {name: getattr(model.defaults, name) for name in model.rules[0].settings}
    algorithm_file = scratch / "algorithm.yaml"
    lines = [
        f"{name}: {value:.17f}" if isinstance(value, float) else f"{name}: {value}"
        for name, value in settings.items()
    ]
    algorithm_file.write_text("\n".join([f"block_size: {model.defaults.block_length}", *lines]))

    required = {
        "model_path": options.model if options.trust_remote_code else str(scratch),
        "trust_remote_code": True,
        "skip_tokenizer_init": True,
        "incremental_streaming_output": False,
        "dllm_algorithm": ALGORITHMS[model.defaults.rule],
        "dllm_algorithm_config": str(algorithm_file),
    }
    if options.trust_remote_code and checkpoint.commit:
        required["revision"] = checkpoint.commit
    extra = _parse(options.engine_option)
    if reserved := sorted(extra.keys() & required.keys()):
        raise StartupError(
            f"--engine-option cannot set {reserved[0]}, which demask sets from its own flags"
        )
    arguments = _from_flags(options) | extra | required
    # SGLang is not told of salts, so it honours one only when it shares no prefix at all.
    model.has_prefix_cache = not arguments.get("disable_radix_cache")
    model.has_cache_salt = not model.has_prefix_cache
    return arguments


def _check_readable_in_place(checkpoint: SglangCheckpoint) -> None:
    """With --trust-remote-code SGLang reads the checkpoint's own folder, and believes all of it."""
    if checkpoint.has(INDEX) and not checkpoint.uses_index():
        raise StartupError(
            f"with --trust-remote-code, SGLang would follow {INDEX}, and demask "
            "model.safetensors: remove whichever is out of date"
        )
    if checkpoint.read_json("config.json").get("tie_word_embeddings") and (
        checkpoint.native and not checkpoint.config.tied_head
    ):
        raise StartupError(
            "with --trust-remote-code, SGLang would ignore the stored head: "
            "set tie_word_embeddings to false in config.json"
        )


def _from_flags(options: ShardOptions) -> dict[str, Any]:
    on_cpu = not count_gpus_for(options.device)
    fraction = options.gpu_memory_fraction
    auto_dtype = "float32" if on_cpu else "bfloat16"
    arguments = {
        "device": "cpu" if on_cpu else "cuda",
        "dtype": auto_dtype if options.dtype == "auto" else options.dtype,
        "load_format": "dummy" if options.load_format == "random" else "safetensors",
        "tp_size": options.tp,
        "ep_size": options.ep,
        "max_running_requests": options.max_running,
        "max_total_tokens": options.kv_tokens,
        "mem_fraction_static": None if fraction == ShardOptions.gpu_memory_fraction else fraction,
        "disable_cuda_graph": on_cpu or not options.cuda_graphs,
        "attention_backend": "torch_native" if on_cpu else "flashinfer",
        "disable_radix_cache": None if options.prefix_cache else True,
        "sleep_on_idle": on_cpu,
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _parse(entries: tuple[str, ...]) -> dict[str, Any]:
    """Values are JSON, or else text."""
    arguments = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not (name and equals):
            raise StartupError(f"--engine-option takes KEY=VALUE, not {entry!r}")
        as_json = {"True": "true", "False": "false"}.get(value, value)
        try:
            arguments[name.replace("-", "_")] = json.loads(as_json)
        except ValueError:
            arguments[name.replace("-", "_")] = value
    return arguments
