"""From a line to a request."""

import difflib
import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from demask import Options, Prompt
from demask.errors import Reason, invalid
from demask_launcher.batch.lines import Line

PROMPT_KEYS = ("prompt", "messages", "token_ids")
OPTION_KEYS = ("timeout", *Options.__annotations__)
KEYS = ("id", *PROMPT_KEYS, *OPTION_KEYS)


@dataclass(frozen=True)
class Defaults:
    """What the flags say of every request."""

    system: str | None
    raw: bool
    options: dict[str, Any]

    def prompt_for(self, text: str) -> Prompt:
        return text if self.raw else self.chat([{"role": "user", "content": text}])

    def chat(self, messages: list[dict[str, str]]) -> Prompt:
        if self.system is None or messages[0].get("role") == "system":
            return messages
        return [{"role": "system", "content": self.system}, *messages]


def fields_of(
    line: Line, json_lines: bool, text_hint: str = ", or use --input-format text"
) -> dict[str, Any]:
    if not line.is_text:
        raise invalid("it holds bytes that are not text; save the file as UTF-8 or UTF-16", None)
    if not json_lines:
        return {"prompt": line.text}
    try:
        fields = json.loads(
            line.text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
    except json.JSONDecodeError as error:
        hint = "each line must be one whole object" + text_hint
        raise invalid(
            f"not JSON at column {error.colno} ({error.msg.removesuffix(' at')}); {hint}", None
        ) from None
    except (ValueError, RecursionError):
        raise invalid(
            "its JSON is nested too deeply, or holds an integer that is too long", None
        ) from None
    if not isinstance(fields, dict):
        raise invalid('each line must be one JSON object, such as {"prompt": "Hi"}', None)
    return fields


def request_of(fields: dict[str, Any], defaults: Defaults) -> tuple[Prompt, dict[str, Any]]:
    """The prompt and keywords of `generate`.

    The client and the router check the values of the options.
    """
    for key in fields:
        if key not in KEYS:
            meant = difflib.get_close_matches(key[:80].lower(), KEYS, 1)
            hint = f"; did you mean {meant[0]!r}?" if meant else ""
            raise invalid(f"unknown key {key!r:.80}{hint}", key[:80], Reason.UNKNOWN_PARAMETER)
    timeout = fields.get("timeout")
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < 1e300):
        raise invalid(
            f"timeout must be a number of seconds above 0, not {timeout!r:.40}", "timeout"
        )
    options = {key: _whole(fields[key]) for key in OPTION_KEYS if key in fields}
    return _prompt_of(fields, defaults), defaults.options | options


def _whole(value: Any) -> Any:
    """Data frames write 32 as 32.0 in a column with gaps.

    From 2**53 on, digits of a seed may have been lost.
    """
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _prompt_of(fields: dict[str, Any], defaults: Defaults) -> Prompt:
    """Checks the types, as the client would take a string under any of these keys for raw text."""
    present = [(key, fields[key]) for key in PROMPT_KEYS if fields.get(key) is not None]
    match present:
        case [("prompt", str(text))]:
            return defaults.prompt_for(text)
        case [("messages", list(messages))] if messages and all(
            isinstance(each, dict) for each in messages
        ):
            return defaults.chat(messages)
        case [("token_ids", list(token_ids))] if all(type(each) is int for each in token_ids):
            return token_ids
        case [(key, value)]:
            kinds = {
                "prompt": "a string",
                "messages": "a list of one or more objects",
                "token_ids": "a list of ids",
            }
            raise invalid(f"{key} must be {kinds[key]}, not {value!r:.40}", key)
    raise invalid(
        f"it needs exactly one of prompt, messages and token_ids, and has {len(present)}", "prompt"
    )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise invalid(f"the key {key!r:.80} is given more than once", key[:80])
    return fields


def _finite(spelling: str) -> float:
    """Python reads NaN and infinity, but an id that echoed one would not be JSON."""
    number = float(spelling)
    if not math.isfinite(number):
        raise invalid(f"{spelling:.40} is not a finite number", None)
    return number
