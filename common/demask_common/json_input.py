"""JSON text from a caller."""

import json
from typing import Any

from demask.errors import invalid

MAX_DEPTH = 64  # of objects and arrays inside each other


def load_json(text: str, field: str) -> Any:
    """The result has only finite numbers and valid Unicode, so it cannot hold a seal."""
    too_deep = f"{field} is nested too deeply; the limit is {MAX_DEPTH} levels"
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise invalid(too_deep, field) from None
    except UnicodeError:
        raise invalid(f"{field} holds a lone surrogate, which is not Unicode text", field) from None
    except ValueError as error:
        raise invalid(f"{field} is not valid JSON: {error!s:.200}", field) from None
    if _depth(value) > MAX_DEPTH:
        raise invalid(too_deep, field)
    return value


def load_object(text: str, field: str) -> dict[str, Any]:
    value = load_json(text, field)
    if not isinstance(value, dict):
        raise invalid(f"{field} must be a JSON object", field)
    return value


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth
