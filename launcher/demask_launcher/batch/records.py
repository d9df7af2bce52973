"""What is written for each line."""

import json
import re
from dataclasses import asdict
from typing import Any

from demask import DemaskError, Reply

Record = dict[str, Any]
WEIGHTS_KEYS = ("dtype", "quantization", "revision", "weights_version")

# JSON allows these as they are, but they would steer a terminal, end a line for some readers, or
# not encode.
ESCAPED = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def answer_fields(reply: Reply, model: str) -> Record:
    """`model` is the one that was asked for. An older router's reply names none."""
    record: Record = {
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "usage": {
            "prompt_tokens": reply.usage.prompt_tokens,
            "completion_tokens": reply.usage.completion_tokens,
            "cached_tokens": reply.usage.cached_tokens,
        },
        "steps": reply.stats.steps,
        "seed": reply.seed,
        "token_ids": reply.token_ids,
        "model": reply.model or model,
    }
    for key in WEIGHTS_KEYS:
        if value := getattr(reply, key):
            record[key] = value
    if reply.stop_string:
        record["stop_string"] = reply.stop_string
    if reply.reasoning:
        record["reasoning"] = reply.reasoning
    if reply.tool_calls:
        record["tool_calls"] = reply.tool_calls
    if reply.logprobs:
        record["logprobs"] = reply.logprobs
        record["fixed_at"] = reply.fixed_at
    if reply.top_logprobs:
        record["top_logprobs"] = reply.top_logprobs
    if reply.tail:
        record["tail"] = asdict(reply.tail)
    return record


def error_fields(error: DemaskError) -> Record:
    details = {
        "code": error.code.name,
        "message": error.message,
        "reason": error.reason,
        "field": error.field,
    }
    return {"error": details}


def to_json(value: Any) -> str:
    return ESCAPED.sub(
        lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False)
    )
