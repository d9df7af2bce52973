"""Fills a message's fields from Python values, with errors that name the field."""

import json
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from demask.errors import DemaskError, Reason, invalid

M = TypeVar("M", bound=Message)

SECRET_FIELDS = ("cache_salt",)  # An error never quotes these, because callers log errors.
TYPE_NAMES = {
    FieldDescriptor.TYPE_BOOL: "true or false",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_INT32: "a 32-bit integer",
    FieldDescriptor.TYPE_INT64: "a 64-bit integer",
    FieldDescriptor.TYPE_STRING: "Unicode text",
}


def build(kind: type[M], /, **fields: Any) -> M:
    """Makes a message. Unlike protobuf's own errors, ours name the field."""
    message = kind()
    known = kind.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        # protobuf cannot even look up a name that is not valid Unicode.
        if not name.isascii() or name not in known:
            text = f"{name!r:.80} is not a field; these are: {', '.join(known)}"
            raise invalid(text, name[:80], Reason.UNKNOWN_PARAMETER)
        try:
            _refuse_lookalikes(kind, name, value)
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError, OverflowError) as error:
            reason = _expectation(kind, name) or error
            if name in SECRET_FIELDS:
                raise invalid(f"{name} is not valid: {reason}", name) from None
            raise invalid(f"{name} cannot be {reprlib.repr(value)}: {reason}", name) from None
    return message


def _expectation(kind: type[Message], name: str) -> str | None:
    field = kind.DESCRIPTOR.fields_by_name.get(name)
    if field is None or field.type not in TYPE_NAMES:
        return None
    if field.is_repeated:
        return f"it takes a list, each item {TYPE_NAMES[field.type]}"
    return f"it takes {TYPE_NAMES[field.type]}"


def _refuse_lookalikes(kind: type[Message], name: str, value: Any) -> None:
    """protobuf would take True for 1, and a mapping for the list of its keys."""
    field = kind.DESCRIPTOR.fields_by_name.get(name)
    if field is None:
        return
    misplaced_bool = isinstance(value, bool) and field.type != field.TYPE_BOOL
    if misplaced_bool or isinstance(value, Mapping):
        raise TypeError("wrong type")


def json_text(name: str, value: Any) -> str:
    """For a field that travels as JSON text. A string is taken to be that text already."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"{name} cannot be written as JSON: {error!s:.200}", name) from None


def as_list(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise invalid(f"{name} must be a list, not {reprlib.repr(value)}", name)
    return list(value)


@contextmanager
def within(path: str) -> Iterator[None]:
    """Errors that are raised inside name their field as a part of this one."""
    try:
        yield
    except DemaskError as error:
        field = f"{path}.{error.field}" if error.field else path
        raise DemaskError(error.code, f"{path}: {error.message}", error.reason, field) from None
