"""JSON bodies as pydantic models, with errors that name the field."""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from demask.errors import DemaskError, Reason, invalid

T = TypeVar("T")

Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # A long list of bad items costs one error.
# These errors of pydantic's are about an object's `type`.
UNKNOWN_TYPE = ("union_tag_invalid", "union_tag_not_found")


class Fields(BaseModel):
    """A JSON object in which null means unset, and nothing that could matter is ignored."""

    model_config = ConfigDict(strict=True, extra="allow", use_attribute_docstrings=True)

    # These fields cannot change the answer, whatever their values.
    labels: ClassVar[Collection[str]] = ()
    # We cannot honour these. Each is listed with the values at which it asks for nothing.
    neutral: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # These are kept in `model_extra`, and checked by whoever takes them from there.
    passed_on: ClassVar[Collection[str]] = ()
    # Clients send earlier replies back whole, with many empty fields that we do not know.
    ignores_empty: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in cls.model_fields or name in cls.passed_on:
                kept[name] = value
            elif name in cls.neutral:
                if value not in cls.neutral[name]:
                    raise _RefusedFieldError(name, cls.neutral[name])
            elif name not in cls.labels and (value or not cls.ignores_empty):
                raise _RefusedFieldError(name, neutral=None)
        return kept


class Body(Fields):
    ignores_empty = False
    # For a field of our requests, the fields of this body that it can come from.
    sources: ClassVar[Mapping[str, Sequence[str]]] = {}

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as failure:
            # A union has an error for each branch. The one that got furthest is the one meant.
            errors = failure.errors(include_url=False)
            furthest = max(errors, key=lambda error: _relevance(error, fields))
            raise _translate(furthest, _path_of(furthest, fields)) from None

    @classmethod
    def in_own_terms(cls, error: DemaskError, fields: Json) -> DemaskError:
        """Names the field at fault as the body does, and by its top level alone."""
        if error.field is None or error.field in fields:
            return error
        ours = error.field.partition("[")[0].partition(".")[0]
        theirs = next((name for name in cls.sources.get(ours, ()) if name in fields), ours)
        message = error.message if theirs in error.message else f"{theirs}: {error.message}"
        return DemaskError(error.code, message, error.reason, theirs, error.retry_after)


class TextPart(BaseModel):
    """Its other fields, such as annotations and hints for caches, are no part of the text."""

    model_config = ConfigDict(strict=True)

    text: str


def text_of(content: str | Sequence[TextPart]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


class _RefusedFieldError(ValueError):
    def __init__(self, name: str, neutral: Sequence[Any] | None) -> None:
        """`neutral` is None for a field that we do not know at all."""
        super().__init__()
        self.name = name[:80]
        self.neutral = neutral


def _relevance(error: ErrorDetails, fields: Json) -> tuple[int, bool]:
    """A part of the wrong type, such as an image, also lacks fields. Its type is the cause."""
    return len(_path_of(error, fields)), error["loc"][-1:] == ("type",)


def _path_of(error: ErrorDetails, fields: Json) -> list[str | int]:
    """The error's location, without the steps that only name a branch of a union."""
    path = []
    value: Any = fields
    for step in error["loc"]:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and isinstance(step, int)
        # A branch can have the name of one of its fields, as in {"type": "text", "text": ...}.
        is_branch = isinstance(value, dict) and step == value.get("type")
        if (is_key or is_index) and not is_branch:
            path.append(step)
            value = value[step]
    if error["type"] == "missing":
        path.append(error["loc"][-1])
    return path


def _translate(error: ErrorDetails, path: list[str | int]) -> DemaskError:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, _RefusedFieldError):
        field = _spell([*path, cause.name])
        if cause.neutral is None:
            return invalid(f"{field} is not supported", field, Reason.UNKNOWN_PARAMETER)
        unless = f" other than {cause.neutral[0]!r}" if cause.neutral else ""
        return invalid(f"{field}{unless} is not supported", field, Reason.UNSUPPORTED_PARAMETER)

    field = _spell(path)
    if error["type"] == "missing":
        return invalid(f"{field} is required", field, Reason.MISSING_REQUIRED_PARAMETER)
    if error["type"] in UNKNOWN_TYPE:
        kinds = error["ctx"].get("expected_tags", "a kind that is known here")
        message = f"{field}.type is not supported: it must be one of {kinds}"
        return invalid(message, field, Reason.UNSUPPORTED_PARAMETER)
    expected = "it must be an object" if error["type"] == "model_type" else error["msg"]
    return invalid(f"{field} cannot be {reprlib.repr(error['input'])}: {expected}", field)


def _spell(path: Sequence[str | int]) -> str:
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in path]
    return "".join(steps).removeprefix(".")
