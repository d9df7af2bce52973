"""What makes a generation valid for a model.

Each error is INVALID_ARGUMENT and names the field and its limit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import fields

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from demask.errors import DemaskError, Reason, invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_common.options import spec_of
from demask_common.settings import (
    CACHE_SETTINGS,
    CUT_OFFS,
    MAX_TOP_LOGPROBS,
    NO_CACHE,
    SAMPLING_SETTINGS,
    Settings,
)

SPECS = {declared.name: spec_of(declared) for declared in fields(Settings)}
MAX_SALT_CHARACTERS = 256
MAX_GRAMMAR_BYTES = 2 * 2**20
MAX_BIASED_TOKENS = 1024
LARGEST_BIAS = 100
MAX_SCORE_SAMPLES = 4096
PAGE_SIZE = 32  # positions of KV. A masking's own KV begins with a page.

# A model's own fields describe its default loop.
LoopDescription = pb.ModelInfo | pb.LoopInfo


def resolve_decoding(given: pb.Decoding, model: pb.ModelInfo) -> pb.Decoding:
    """The given settings over the model's defaults. One that would have no effect is refused."""
    resolved = pb.Decoding()
    resolved.MergeFrom(model.defaults)
    loop = loop_of(given, model)
    if isinstance(loop, pb.LoopInfo):
        resolved.MergeFrom(loop.defaults)
    resolved.MergeFrom(given)
    if not model.loops:
        resolved.ClearField("loop")  # It changes nothing, and older shards would refuse it.
    _check_values(resolved, model)
    in_use = {"loop", *settings_read(loop, resolved.rule)}
    for field, _ in given.ListFields():
        # Whether a shard can honour a sampling setting matters only if it asks for something.
        if field.name not in in_use and field.name not in SAMPLING_SETTINGS:
            readers = [rule.name for rule in loop.rules if field.name in rule.settings]
            if readers:
                raise unsupported(
                    f"{field.name} does not apply to rule {resolved.rule!r}, "
                    f"only to: {', '.join(readers)}",
                    field.name,
                )
            subject = f"the {given.loop or model.loop} loop"
            if not model.loops:
                subject = f"this model, which uses {subject}"
            raise unsupported(f"{field.name} does not apply to {subject}", field.name)
        if field.name in CACHE_SETTINGS and resolved.cache in NO_CACHE:
            raise unsupported(f"{field.name} does not apply without a cache", field.name)
    return resolved


def loop_of(decoding: pb.Decoding, model: pb.ModelInfo) -> LoopDescription:
    """The loop that the settings choose."""
    if decoding.loop in ("", model.loop):
        return model
    for loop in model.loops:
        if loop.name == decoding.loop:
            return loop
    names = " or ".join([loop.name for loop in model.loops] or [model.loop])
    raise invalid(f"loop must be {names} for this model, not {decoding.loop!r:.40}", "loop")


def settings_of(decoding: pb.Decoding) -> Settings:
    return Settings(**{field.name: value for field, value in decoding.ListFields()})


def settings_among(decoding: pb.Decoding, names: Sequence[str]) -> list[str]:
    """Those of the names that are set in the message."""
    return [field.name for field, _ in decoding.ListFields() if field.name in names]


def drop_idle_settings(decoding: pb.Decoding) -> None:
    """Clears the sampling settings that cannot change the answer, so that any shard may take it."""
    for name in SAMPLING_SETTINGS:
        is_neutral = getattr(decoding, name) == getattr(Settings, name)
        if is_neutral or (name in CUT_OFFS and not decoding.temperature):
            decoding.ClearField(name)  # type: ignore[arg-type]
    if decoding.top_k < 0:
        decoding.ClearField("top_k")


def settings_read(loop: LoopDescription, rule_name: str) -> set[str]:
    """The names of the settings that the loop reads, and those that the rule does."""
    names = set(loop.settings)
    for rule in loop.rules:
        if rule.name == rule_name:
            names.update(rule.settings)
    return names


def _check_values(decoding: pb.Decoding, model: pb.ModelInfo) -> None:
    for field, value in decoding.ListFields():
        if violation := SPECS[field.name].violation(value):
            raise invalid(f"{field.name} {violation}", field.name)
    _check_fixed(decoding, model)
    if decoding.HasField("t_max") and decoding.t_max <= decoding.t_min:
        message = f"t_max must be above t_min, which is {decoding.t_min:g}, not {decoding.t_max:g}"
        raise invalid(message, "t_max")
    rules = [rule.name for rule in loop_of(decoding, model).rules]
    if rules and decoding.rule not in rules:
        raise invalid(
            f"rule must be one of {', '.join(rules)} in the {decoding.loop or model.loop} loop, "
            f"not {decoding.rule!r:.40}",
            "rule",
        )


def _check_fixed(decoding: pb.Decoding, model: pb.ModelInfo) -> None:
    for name in model.fixed_settings:
        value = getattr(decoding, name)
        fixed = getattr(model.defaults, name)
        if value != fixed:
            cause = f"under the {model.engine} engine"
            if model.engine == "native":
                cause = f"for {model.family} models"
            message = f"{name} is fixed at {fixed!r} {cause}, so it cannot be {value!r:.40}"
            raise unsupported(message, name)


def _check_engine(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    """Refuses what the model's engine would ignore."""
    supported = {
        "drafts": model.has_drafts,
        "logprobs": model.has_logprobs,
        "priority": model.has_priority,
        "cache_salt": honours_cache_salt(model),
        "grammar": model.has_grammar,
        "logit_bias": model.has_sampling,
        "top_logprobs": model.has_sampling,
        "infill_ids": model.has_infill,
        "return_tail": model.has_tail,
    }
    refused = [name for name, can in supported.items() if not can and getattr(request, name)]
    if not model.has_sampling:
        refused += settings_among(request.decoding, SAMPLING_SETTINGS)
    if refused:
        name = refused[0]
        if model.engine == "native":
            raise unsupported(f"{name} is not supported by shards of an older release", name)
        raise unsupported(f"{name} is not supported by the {model.engine} engine", name)


def honours_cache_salt(model: pb.ModelInfo) -> bool:
    """A shard without a prefix cache shares nothing, even if it has never heard of salts."""
    return model.has_cache_salt or not model.has_prefix_cache


def _check_salt(salt: str) -> None:
    if len(salt) > MAX_SALT_CHARACTERS:
        raise invalid(
            f"cache_salt has {len(salt)} characters; the limit is {MAX_SALT_CHARACTERS}",
            "cache_salt",
        )


def _check_grammar(request: shard_pb2.ShardGenerateRequest) -> None:
    if len(request.grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise invalid(f"grammar has more than the limit of {MAX_GRAMMAR_BYTES} bytes", "grammar")
    if request.grammar and not request.stop_token_ids:
        raise invalid("grammar needs a stop id to end the answer with", "stop_token_ids")


def _check_sampling(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    if not 0 <= request.top_logprobs <= MAX_TOP_LOGPROBS:
        message = f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}, not {request.top_logprobs}"
        raise invalid(message, "top_logprobs")
    most = request.answer_tokens + request.max_tokens
    if request.decoding.min_tokens > most:
        raise invalid(f"min_tokens must be at most max_tokens, which is {most}", "min_tokens")

    biases = request.logit_bias
    if len(biases) > MAX_BIASED_TOKENS:
        message = f"logit_bias has {len(biases)} tokens; the limit is {MAX_BIASED_TOKENS}"
        raise invalid(message, "logit_bias")
    check_token_ids("logit_bias", list(biases), model)
    if model.HasField("mask_id") and model.mask_id in biases:
        message = f"logit_bias holds the mask id {model.mask_id}, which no answer contains"
        raise invalid(message, "logit_bias")
    for token_id, bias in biases.items():
        if not -LARGEST_BIAS <= bias <= LARGEST_BIAS:
            limits = f"from -{LARGEST_BIAS} to {LARGEST_BIAS}"
            raise invalid(f"logit_bias of {token_id} must be {limits}, not {bias}", "logit_bias")


def _check_infill(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    if not request.infill_ids:
        return
    check_token_ids("infill_ids", request.infill_ids, model)
    rest = request.infill_ids[request.answer_tokens :]
    first_block = request.decoding.block_length or Settings.block_length
    if model.whole_blocks:
        first_block -= len(request.prompt_ids) % first_block
    if len(rest) != request.max_tokens or model.mask_id not in rest[:first_block]:
        message = "infill_ids must reach as far as max_tokens, and have a mask in the next block"
        raise invalid(message, "infill_ids")
    if request.grammar:
        raise invalid("infill_ids cannot go with a grammar", "infill_ids")
    if request.decoding.rule == "indel":
        raise unsupported("rule indel moves tokens, so it fills no holes: choose another", "rule")
    if model.shifted and not request.prompt_ids:
        raise unsupported(f"{model.name} needs at least 1 token before the first hole", "prompt")
    _refuse_reserved_ids("infill_ids", request.infill_ids, model)


def _check_scoring_fits(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    scoring, methods = request.scoring, model.score_methods
    if not methods:
        cause = "its shards run the sglang engine or an older release"
        if model.loop == "canvas":
            cause = "it has no mask and is not causal"
        raise unsupported(f"{model.name} cannot score text: {cause}", "continuation")
    if scoring.method not in methods:
        message = f"method must be {' or '.join(methods)} for {model.name}"
        raise invalid(f"{message}, not {scoring.method!r:.40}", "method")
    if not 1 <= scoring.samples <= MAX_SCORE_SAMPLES:
        message = f"samples must be from 1 to {MAX_SCORE_SAMPLES}, not {scoring.samples}"
        raise invalid(message, "samples")
    if scoring.method == "elbo" and request.top_logprobs:
        raise unsupported("top_logprobs does not apply to method 'elbo'", "top_logprobs")
    if not scoring.token_ids:
        raise invalid("continuation is empty; it needs at least 1 token", "continuation")
    is_causal = "elbo" not in methods  # Only masked models have that bound.
    if not request.prompt_ids and (is_causal or model.shifted):
        raise invalid(f"prompt is empty; {model.name} needs at least 1 token", "prompt")

    block_length = request.decoding.block_length or Settings.block_length
    fits_pages = block_length % PAGE_SIZE == 0 or (
        PAGE_SIZE % block_length == 0 and not model.shifted
    )
    if model.whole_blocks and not fits_pages:
        message = f"{model.name} cannot score text with a block_length of {block_length}"
        raise unsupported(
            f"{message}; start its shards with a multiple of {PAGE_SIZE}", "continuation"
        )
    prompt_length, length = len(request.prompt_ids), len(scoring.token_ids)
    if length > room_for_answer(prompt_length, request.decoding, model):
        cause = f"the prompt has {prompt_length} tokens, and the continuation {length}"
        raise context_overflow(model, cause, "continuation")


def _check_scored_ids(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    if not request.HasField("scoring"):
        return
    token_ids = request.scoring.token_ids
    check_token_ids("continuation", token_ids, model)
    _refuse_reserved_ids("continuation", token_ids, model)
    if model.HasField("mask_id") and model.mask_id in token_ids:
        raise invalid(f"continuation holds the mask id {model.mask_id}", "continuation")
    generates = (
        request.grammar or request.infill_ids or request.stop_token_ids or request.logit_bias
    )
    if generates or request.max_tokens != len(token_ids):
        message = (
            "scoring needs max_tokens ids, and cannot go with a grammar, holes, stops or biases"
        )
        raise invalid(message, "scoring")


def _refuse_reserved_ids(field: str, token_ids: Iterable[int], model: pb.ModelInfo) -> None:
    if not model.reserved_token_ids:
        return
    if found := set(model.reserved_token_ids).intersection(token_ids):
        meaning = "an image" if model.family == "gemma" else "an edit"
        raise invalid(
            f"{field} holds {min(found)}, which stands for {meaning}, not for text", field
        )


def check_token_ids(field: str, token_ids: Sequence[int], model: pb.ModelInfo) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < model.vocab_size:
            subject = "prompt token_ids" if field == "prompt" else field
            vocabulary = f"the vocabulary of 0 to {model.vocab_size - 1}"
            raise invalid(f"{subject} holds {token_id}, outside {vocabulary}", field)


def room_for_answer(prompt_length: int, decoding: pb.Decoding, model: pb.ModelInfo) -> int:
    block_length = decoding.block_length or Settings.block_length
    room = model.context_length - prompt_length
    if model.whole_blocks:
        return room - model.context_length % block_length
    if loop_of(decoding, model).whole_answer_blocks:
        return room - room % block_length
    return room


def check_generation(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    """Shards check too, because one bad id would crash a GPU kernel and every request in it."""
    check_fit(request, model)  # It comes first, so that an oversized prompt is never scanned.
    _check_salt(request.cache_salt)
    if not 0 <= request.answer_tokens <= len(request.prompt_ids):
        raise invalid("answer_tokens must be from 0 to the prompt's length", "answer_tokens")
    _check_grammar(request)
    _check_sampling(request, model)
    _check_infill(request, model)
    _check_scored_ids(request, model)
    prompt = list(request.prompt_ids)
    check_token_ids("prompt", prompt, model)
    _refuse_reserved_ids("prompt", prompt[: len(prompt) - request.answer_tokens], model)
    check_token_ids("stop_token_ids", request.stop_token_ids, model)
    if model.HasField("mask_id") and model.mask_id in prompt:
        index = prompt.index(model.mask_id)
        raise invalid(
            f"prompt token_ids holds the mask id {model.mask_id} at index {index}", "prompt"
        )


def check_fit(request: shard_pb2.ShardGenerateRequest, model: pb.ModelInfo) -> None:
    """The checks in which shards of one model can differ. None of them reads the prompt."""
    _check_values(request.decoding, model)
    _check_engine(request, model)
    prompt_length = len(request.prompt_ids)
    if request.HasField("scoring"):
        _check_scoring_fits(request, model)
    elif not prompt_length and not request.infill_ids:
        raise invalid("prompt is empty; it needs at least 1 token", "prompt")

    block_length = request.decoding.block_length or Settings.block_length
    room = room_for_answer(prompt_length, request.decoding, model)
    usable = prompt_length + room
    rounding = ""
    if usable < model.context_length:
        rounding = f" ({usable} positions fit in whole blocks of block_length {block_length})"
    left = model.context_length - prompt_length
    if room < 1 <= left and not model.whole_blocks:
        cause = f"an answer needs a whole block of block_length {block_length}"
        cause += f", and the prompt leaves {left} positions"
        raise context_overflow(model, cause, "prompt")
    if room < 1:
        cause = f"prompt is too long: its {prompt_length} tokens leave no room for an answer"
        raise context_overflow(model, cause + rounding, "prompt")
    limit = f"max_tokens must be from 1 to {room}, not {request.max_tokens}"
    if request.max_tokens < 1:
        raise invalid(limit, "max_tokens")
    if request.max_tokens > room:
        cause = f"{limit}: the prompt has {prompt_length} tokens"
        raise context_overflow(model, cause + rounding, "max_tokens")


def context_overflow(model: pb.ModelInfo, cause: str, field: str) -> DemaskError:
    """LiteLLM knows an overflow by OpenAI's sentence, and LangChain by its code in the text."""
    limit = f"This model's maximum context length is {model.context_length} tokens"
    message = f"{cause}. {limit} (context_length_exceeded)"
    return invalid(message, field, Reason.CONTEXT_LENGTH_EXCEEDED)


def refuse_unknown_fields(message: Message) -> None:
    """A setting from a newer release must not be dropped in silence, however deep it lies."""
    unknown = UnknownFieldSet(message)
    if len(unknown):
        number, kind = unknown[0].field_number, message.DESCRIPTOR.name
        raise invalid(
            f"field {number} of {kind} is not supported by this server",
            f"{kind}.{number}",
            Reason.UNKNOWN_PARAMETER,
        )
    for field, value in message.ListFields():
        if field.message_type is None or field.message_type.GetOptions().map_entry:
            continue
        for inner in value if field.is_repeated else [value]:
            refuse_unknown_fields(inner)
