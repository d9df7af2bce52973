"""What a shard tells routers about its model."""

import hashlib
import json
import logging
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.checks import SPECS, resolve_decoding
from demask_common.errors import StartupError
from demask_common.settings import SAMPLING_SETTINGS, Settings
from demask_shard.decoding.loops import LOOPS, SCORERS
from demask_shard.decoding.presets import choose_preset
from demask_shard.decoding.rules import ALL_RULES
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.server.options import ShardConfig

log = logging.getLogger(__name__)

MAX_NAME_CHARACTERS = 256


def describe(checkpoint: Checkpoint, vocabulary: Vocabulary, config: ShardConfig) -> pb.ModelInfo:
    """Everything but the context length and the dtype, which depend on the device.

    Bad options are refused before weights load.
    """
    family = checkpoint.family
    options = config.options
    loop = LOOPS[family.loop]
    mask_id, stop_ids = vocabulary.control_ids(options.mask_id, options.stop_id)
    preset = choose_preset(options.preset, family.name, checkpoint.name)
    loops = [_describe_loop(name, checkpoint) for name in (family.loop, *family.other_loops)]
    defaults = _defaults(preset.settings, loops, checkpoint)
    model = pb.ModelInfo(
        name=_served_name(options.served_model_name) or checkpoint.name,
        family=family.name,
        loops=loops if family.other_loops else [],
        vocab_size=checkpoint.config.vocab_size,
        mask_id=mask_id,
        stop_token_ids=stop_ids,
        has_tokenizer=vocabulary.has_tokenizer,
        has_chat_template=vocabulary.has_tokenizer and vocabulary.chat_template is not None,
        preset=preset.name,
        defaults=defaults,
        default_max_tokens=options.default_max_tokens or loop.default_max_tokens,
        fixed_settings=["block_length"] if family.fixed_block_length else [],
        reserved_token_ids=_reserved_ids(checkpoint),
        shifted=family.shifted,
        whole_blocks=loop.whole_blocks,
        engine="native",
        has_drafts=True,
        has_prefix_cache=options.prefix_cache and loop.exact_cache,
        has_logprobs=True,
        has_priority=True,
        has_cache_salt=True,
        has_sampling=True,
        has_tail=True,
        has_infill=loop.fills_holes,
        score_methods=SCORERS[loop].methods if loop in SCORERS else (),
        quantization="fp8" if checkpoint.is_fp8 else options.quantization,
        revision=checkpoint.commit or "",
    )
    _adopt_default_loop(model, loops)
    try:
        model.defaults.CopyFrom(resolve_decoding(pb.Decoding(**config.defaults), model))
    except DemaskError as error:
        raise StartupError(error.message) from None
    _adopt_default_loop(model, loops)  # A flag may have chosen another.
    return model


def _describe_loop(name: str, checkpoint: Checkpoint) -> pb.LoopInfo:
    loop = LOOPS[name]
    rules = [*loop.rules, *checkpoint.family.own_rules]
    if "indel" in rules and not checkpoint.config.indel_ids:
        rules.remove("indel")
    choice = ["loop"] if checkpoint.family.other_loops else []
    return pb.LoopInfo(
        name=name,
        settings=[*loop.reads, *choice, *SAMPLING_SETTINGS],
        rules=[pb.RuleInfo(name=rule, settings=ALL_RULES[rule].reads) for rule in rules],
        whole_answer_blocks=loop.whole_answer_blocks,
        defaults=pb.Decoding(**dict(loop.own_defaults)),
    )


def _defaults(preset: Settings, loops: list[pb.LoopInfo], checkpoint: Checkpoint) -> pb.Decoding:
    """The preset's settings that any loop or rule reads, under what the checkpoint's files say."""
    values = asdict(preset)
    values["block_length"] = checkpoint.block_length or preset.block_length
    if preset.rule == "indel" and not checkpoint.config.indel_ids:
        values["rule"] = "joint"  # It edits as well, but neither deletes nor inserts.
    file = "generation_config.json"
    generation = ConfigReader(checkpoint.read_json(file), file)
    for name, value in checkpoint.family.read_defaults(generation).items():
        if violation := SPECS[name].violation(value):
            raise generation.error(name, violation)
        values[name] = value

    readers: list[pb.LoopInfo | pb.RuleInfo] = [*loops]
    readers += [rule for loop in loops for rule in loop.rules]
    readable = {name for reader in readers for name in reader.settings}
    return pb.Decoding(**{name: values[name] for name in readable - {"seed", *SAMPLING_SETTINGS}})


def _adopt_default_loop(model: pb.ModelInfo, loops: list[pb.LoopInfo]) -> None:
    """Makes the model's own fields describe the loop that its defaults choose."""
    loop = next((loop for loop in loops if loop.name == model.defaults.loop), loops[0])
    model.loop = loop.name
    model.whole_answer_blocks = loop.whole_answer_blocks
    model.settings[:] = loop.settings
    del model.rules[:]
    model.rules.extend(loop.rules)


def _reserved_ids(checkpoint: Checkpoint) -> list[int]:
    config = ConfigReader(checkpoint.read_json("config.json"))
    image_keys = (
        ("image_token_id", "boi_token_id", "eoi_token_id") if checkpoint.config.gemma else ()
    )
    image_ids = [config.count(key, least=0) for key in image_keys if key in config]
    return [*image_ids, *(checkpoint.config.indel_ids or ())]


def _served_name(name: str | None) -> str | None:
    if name is None:
        return None
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS):
        raise StartupError(
            f"--served-model-name must have 1 to {MAX_NAME_CHARACTERS} printable characters"
        )
    return name.strip()


def trained_block_length(checkpoint: Checkpoint, model: pb.ModelInfo) -> int | None:
    """None unless the model is block-causal: no other is bound to one block length."""
    if not model.whole_blocks:
        return None
    preset = choose_preset(model.preset, model.family, checkpoint.name)
    return checkpoint.block_length or preset.settings.block_length


def log_description(model: pb.ModelInfo) -> None:
    in_use = set(model.settings)
    for rule in model.rules:
        if rule.name == model.defaults.rule:
            in_use.update(rule.settings)
    settings = [
        f"{field.name} {value!r}"
        for field, value in model.defaults.ListFields()
        if field.name in in_use
    ]
    log.info("preset %s; defaults: %s", model.preset, ", ".join(settings))
    if not model.has_tokenizer:
        log.warning("%s has no tokenizer: it serves token ids only", model.name)


def fingerprint(
    checkpoint: Checkpoint,
    weights_digest: str,
    model: pb.ModelInfo,
    tokenizer_files: dict[str, bytes],
) -> str:
    """Equal for shards that can stand in for each other. Later releases must give the same."""
    parts: dict[str, Any] = {
        "family": checkpoint.family.name,
        "config": _without_defaults(checkpoint.config),
        "weights": weights_digest,
        "quantization": model.quantization,
        "mask_id": model.mask_id if model.HasField("mask_id") else None,
        "stop_ids": list(model.stop_token_ids),
        "tokenizer": {
            name: hashlib.sha256(content).hexdigest() for name, content in tokenizer_files.items()
        },
    }
    if checkpoint.block_length:
        parts["block_length"] = checkpoint.block_length
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _without_defaults(config: Any) -> Any:
    """A dataclass as a dict, which a new field leaves as it was unless a model uses that field."""
    if not is_dataclass(config):
        return config
    values = {}
    for field in fields(config):
        value = getattr(config, field.name)
        if value != field.default:
            values[field.name] = _without_defaults(value)
    return values
